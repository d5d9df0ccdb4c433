"""llama-server's own routes, and prompts far past the context."""

import json

import openai
import pytest

from tests.product.asking import ask, say

HI = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def post(split):
    def post(path, **body):
        response = split.node.http.post(path, json={"model": split.model} | body)
        assert response.is_success, response.text
        return response.json()

    return post


def test_tokens_and_text_convert_both_ways(post):
    text = "<|im_start|>A 🍲 for two"
    ids = post("/tokenize", content=text)["tokens"]
    assert ids[0] == 1 and post("/detokenize", tokens=ids) == {"content": text}
    plain = post("/tokenize", content=text, parse_special=False)["tokens"]
    assert 1 not in plain and post("/detokenize", tokens=plain) == {"content": text}
    entries = post("/tokenize", content=text, with_pieces=True)["tokens"]
    pieces = [entry["piece"] for entry in entries]
    assert [entry["id"] for entry in entries] == ids and any(isinstance(p, list) for p in pieces)
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()
    assert post("/tokenize") == {"tokens": []} and post("/detokenize") == {"content": ""}


def test_a_rendered_prompt_has_the_chats_count_and_its_answer(split, post):
    chat = ask(split.node, split.model, HI, max_tokens=6)
    prompt = post("/apply-template", messages=HI)["prompt"]
    assert prompt.endswith("<|im_start|>assistant\n")
    assert (
        post("/apply-template", messages=HI, add_generation_prompt=False)["prompt"] in prompt[:-9]
    )
    for path in ("/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"):
        assert post(path, messages=HI)["input_tokens"] == chat.usage.prompt_tokens
    body = {"prompt": prompt, "temperature": 0, "n_predict": 6}
    whole = post("/completion", **body)
    assert whole["content"] == chat.choices[0].message.content and whole["stop_type"] == "limit"
    assert whole["tokens_evaluated"] == chat.usage.prompt_tokens
    body |= {"model": split.model, "stream": True, "stop": " of"}
    lines = split.node.http.post("/completion", json=body).text.split("data: ")[1:]
    *chunks, last = map(json.loads, lines)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"].partition(" of")[0]
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", " of")


def test_openais_client_works_without_v1(split):
    client = openai.OpenAI(base_url=split.node.url, api_key="unused", http_client=split.node.http)
    assert split.model in [model.id for model in client.models.list()]
    chat = client.chat.completions.create(model=split.model, messages=HI, max_tokens=2)
    assert chat.choices[0].message.content
    assert client.responses.create(model=split.model, input="Hi", max_output_tokens=2).output_text
    assert client.completions.create(model=split.model, prompt="1, 2,", max_tokens=2).choices


def test_an_unnamed_model_is_the_only_one_or_a_choice(split, nodes, post):
    refused = split.node.http.post("/tokenize", json={"content": "Hi"})
    assert refused.status_code == 400 and split.tiny in refused.text and split.model in refused.text
    wrong = split.node.http.post("/detokenize", json={"model": split.model, "tokens": [1 << 30]})
    assert wrong.status_code == 400
    longest = max(
        post("/tokenize", content=" " * 200 + "=" * 200, with_pieces=True)["tokens"],
        key=lambda t: len(t["piece"]),
    )
    body = {"model": split.model, "tokens": [longest["id"]] * (1 << 20)}
    assert "over 16 MiB" in split.node.http.post("/detokenize", json=body).text
    node = nodes.start("a")
    nodes.wait_ready()
    node.cli("pull", split.tiny)
    assert node.http.post("/completion", json={"prompt": "a", "n_predict": 2}).json()["stop"]


@pytest.mark.parametrize(
    "text", ["<|im_end|> " * 190_000, "word " * 200_000], ids=["ends", "words"]
)
def test_a_prompt_far_past_the_context_gets_no_false_count(split, post, text):
    with pytest.raises(openai.BadRequestError, match="has more than 8,192 tokens"):
        say(split.node, split.model, text)
    raw = split.node.http.post("/v1/completions", json={"model": split.model, "prompt": text})
    assert "has more than 8,192 tokens" in raw.text
    messages = [{"role": "user", "content": text[: 20_000 if text[0] == "w" else 5000]}]
    count = post("/v1/chat/completions/input_tokens", messages=messages)["input_tokens"]
    with pytest.raises(openai.BadRequestError, match=f"has {count:,} tokens"):
        say(split.node, split.model, messages)
