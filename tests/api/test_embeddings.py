import base64
import struct

import openai
import pytest


def test_fewer_dimensions_still_have_length_one(node):
    shorter = pytest.approx([0.6, 0.8])
    body = {"model": "m/m", "input": [[1, 2], [3]], "dimensions": 2}
    response = node.openai.embeddings.create(**body, encoding_format="float")
    assert [entry.embedding for entry in response.data] == [shorter] * 2
    assert (node.last.inputs, node.last.truncate) == (((1, 2), (3,)), False)
    response = node.http.post("/v1/embeddings", json=body | {"encoding_format": "base64"}).json()
    assert struct.unpack("<2f", base64.b64decode(response["data"][1]["embedding"])) == shorter
    assert node.ollama.embed("m/m", "a", dimensions=2).embeddings == [shorter]
    with pytest.raises(openai.BadRequestError, match="3 dimensions"):
        node.openai.embeddings.create(**body | {"dimensions": 4})


def test_ollamas_older_route_gives_one_vector(node):
    assert node.ollama.embeddings("m/m", "a").embedding == pytest.approx([0.36, 0.48, 0.8])
    assert (node.last.inputs, node.last.truncate) == (("a",), True)


def test_keep_alive_reaches_the_request(node):
    node.ollama.embed("m/m", "a", keep_alive="2m")
    assert node.last.keep_alive_s == 120


@pytest.mark.parametrize("route", ["/v1/rerank", "/v1/reranking", "/rerank"])
def test_rerank(route, node):
    body = {"model": "m/m", "query": "q", "documents": [{"text": "a"}, "b"]}
    answer = node.http.post(route, json=body | {"top_n": 1, "return_documents": True}).json()
    best = {"index": 0, "relevance_score": pytest.approx(0.36), "document": {"text": "a"}}
    assert answer["results"] == [best]
    assert (node.last.query, node.last.inputs) == ("q", ("a", "b"))
    assert node.http.post(route, json=body | {"documents": []}).json()["results"] == []
    for wrong in ({"query": ""}, {"documents": [{"image": "a"}]}, {"documents": ["a"] * 2049}):
        assert node.http.post(route, json=body | wrong).status_code == 400
