"""Embeddings from a real cluster, through the official clients."""

import threading
from contextlib import closing

import numpy as np
import ollama
import openai
import pytest

from tests.product.asking import ask, client, eventually, load, placements
from tests.support.embedding_models import MINILM, RERANKER, encoder_of, minilm_folder
from tests.support.nodes import Nodes
from tests.support.real_models import convert_folder

MODEL = f"{MINILM}:F16"
LONG = "word " * 300


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The node to ask, and the one that holds the model."""
    minilm_folder()
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        a, b = (nodes.start(name, flags=["--no-standby"]) for name in "ab")
        nodes.wait_ready()
        load(a, MODEL, split=["b"])
        yield a, b


@pytest.fixture
def node(cluster):
    return cluster[0]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A text's tokens and its vector, straight from the engine."""
    path = convert_folder(minilm_folder(), "F16", tmp_path_factory.mktemp("minilm") / "model.gguf")
    with closing(encoder_of(path)) as encoder:

        def embed(text):
            tokens = encoder.truncated(encoder.vocabulary.tokenize(text, True))
            return tokens, encoder.embed([tokens])[0]

        yield embed


def assert_close(vectors, expected):
    assert np.linalg.norm(np.array(vectors) - expected, axis=1).max() < 0.005


def embed(node, inputs, model=MODEL):
    return client(node).embeddings.create(model=model, input=inputs)


def test_many_inputs_keep_their_order_and_are_counted(node, alone):
    texts = [f"text {index}" + " again" * (index % 5) for index in range(80)]
    tokens, vectors = zip(*map(alone, texts), strict=True)
    answer = embed(node, texts)
    assert_close([item.embedding for item in answer.data], vectors)
    assert answer.usage.prompt_tokens == sum(map(len, tokens))
    assert_close([item.embedding for item in embed(node, tokens[:2]).data], vectors[:2])

    eventually(lambda: placements(node)[0]["activity"]["tokens"] >= 82)
    eventually(lambda: placements(node)[0]["requests"] == 0)
    (placement,) = placements(node)
    assert placement["context"] == 256
    assert [(stage["node"], stage["layers"]) for stage in placement["stages"]] == [("b", [0, 6])]


def test_no_speed_in_tokens_is_predicted(node):
    for words in (["status"], ["plan", MODEL]):
        shown = node.cli(*words).stdout
        assert "For embeddings, of up to 256 tokens" in shown and "tokens/s" not in shown


def test_ollama_truncates_unless_told_not_to(node, alone):
    asker = ollama.Client(node.url, trust_env=False)
    answer = asker.embed(MODEL, ["Crème brûlée", LONG])
    assert_close(answer.embeddings, [alone("Crème brûlée")[1], alone(LONG)[1]])
    with pytest.raises(ollama.ResponseError, match="Input 0 has 302 tokens"):
        asker.embed(MODEL, LONG, truncate=False)


def test_refusals_name_the_cause(node, tiny):
    with pytest.raises(
        openai.BadRequestError, match="Input 1 has 302 tokens, and the limit is 256"
    ):
        embed(node, ["short", LONG, "short"])
    with pytest.raises(openai.BadRequestError, match=r"Input 1 .* are 0 to 30521"):
        embed(node, [[101], [99_999]])
    with pytest.raises(openai.NotFoundError, match=MINILM):
        embed(node, "text", "text-embedding-3-small")
    with pytest.raises(openai.BadRequestError, match="is an embedding model"):
        ask(node, MODEL)

    node.http.post("/v1/cluster/pull", json={"model": tiny}).raise_for_status()
    with pytest.raises(openai.BadRequestError, match=f"not an embedding model.*{MINILM}"):
        embed(node, "text", tiny)
    assert [placement["model"] for placement in placements(node)] == [MODEL]
    listed = node.http.get("/v1/cluster/models").json()["models"]
    assert {model["name"]: model["embeds"] for model in listed} == {MODEL: True, tiny: False}


def test_inputs_at_a_lost_stage_are_embedded_by_the_next(cluster, alone):
    node, holder = cluster
    texts = [f"text {index}" for index in range(70)]
    tokens, vectors = zip(*map(alone, texts), strict=True)
    (stage,) = holder.children()
    stage.suspend()
    killer = threading.Timer(0.5, stage.kill)
    killer.start()
    answer = embed(node, texts)
    killer.join()
    assert_close([item.embedding for item in answer.data], vectors)
    assert answer.usage.prompt_tokens == sum(map(len, tokens))


def test_reranking(node):
    minilm_folder(RERANKER)
    node.http.post("/v1/cluster/pull", json={"model": RERANKER}, timeout=120).raise_for_status()
    documents = [LONG * 9, "Berlin is known for its museums.", {"text": "Berlin has 3.5 million."}]
    body = {"model": RERANKER, "query": "How many people live in Berlin?", "documents": documents}
    answer = node.http.post("/v1/rerank", json=body, timeout=120).raise_for_status().json()
    assert [result["index"] for result in answer["results"]] == [2, 1, 0]
    assert answer["results"][0]["relevance_score"] > 0 > answer["results"][1]["relevance_score"]
    assert 512 < answer["usage"]["total_tokens"] < 560
    with pytest.raises(openai.BadRequestError, match="Send it to /v1/rerank"):
        embed(node, "text", RERANKER)
    refusal = node.http.post("/v1/rerank", json=body | {"model": MODEL})
    assert refusal.status_code == 400 and "is not a reranker" in refusal.text
