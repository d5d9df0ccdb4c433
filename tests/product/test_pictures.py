"""A model on three nodes reads pictures as libmtmd does on the whole model."""

import base64

import numpy as np
import openai
import pytest
from PIL import Image, ImageDraw

from tests.engine.chain import vocabulary_of
from tests.product.asking import ask, eventually, load, placements, say
from tests.product.test_recovery import stage_of, stages_of
from tests.support import real_models
from tests.support.nodes import Nodes
from tests.support.random_models import random_model
from tests.support.reference import Reference
from tests.support.vision import noise, qwen3vl, random_projector, read_pictures, saved

# A byte's token can't be told from a letter's by its text, so bytes are kept out.
NO_BYTES = dict.fromkeys(map(str, range(260)), -100)
MODELS = {
    "qwen3vl": (qwen3vl, "qwen3vl_merger", 2),  # M-RoPE, and rows for later layers.
    "qwen35": ("qwen35", "qwen3vl_merger", 0),  # M-RoPE on recurrent state.
    "gemma3": ("gemma3", "gemma3", 0),  # A picture's rows attend to each other.
}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        for name in "abc":
            nodes.start(name, flags=["--no-standby"])
        nodes.wait_ready()
        yield nodes.all


@pytest.fixture
def a(three):
    yield (node := three[0])
    for model in {placement["model"] for placement in placements(node)}:
        node.http.post("/v1/cluster/unload", json={"model": model}).raise_for_status()
    eventually(lambda: not any(map(stages_of, three)))


def shown(*parts):
    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        data = base64.b64encode(each if isinstance(each, bytes) else saved(each)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    return [{"role": "user", "content": list(map(part, parts))}]


def prompt_of(node, model, messages):
    """With {} at each picture."""
    body = {"model": str(model), "messages": messages}
    text = node.http.post("/apply-template", json=body).json()["prompt"]
    return "{}".join(part.rpartition("\ufdd2")[2] for part in text.split("\ufdd1"))


def check(node, folder, *parts, count=6, fault=None):
    """Compares each sampled token's logprob with the reference's. Gives the usage."""
    path, messages = folder / "model.gguf", shown(*parts)
    options = {"max_tokens": count, "logprobs": True, "logit_bias": NO_BYTES, "stream": True}
    found = []
    for chunk in ask(node, str(path), messages, stream_options={"include_usage": True}, **options):
        found += (chunk.choices and (each := chunk.choices[0].logprobs) and each.content) or []
        if fault and found:
            fault = fault()
    vocabulary, text = vocabulary_of(path), prompt_of(node, path, messages)
    ids = {vocabulary.piece(token): token for token in range(260, vocabulary.size)}
    images = [each for each in parts if not isinstance(each, str)]
    with Reference(path, context=2048) as reference:
        position = read_pictures(reference, folder / "mmproj.gguf", text[:-1], images)
        feed = vocabulary.tokenize(text[-1], False)
        for sampled in found:
            logits = reference.logits(feed, position)
            feed, position = [ids[bytes(sampled.bytes)]], position + len(feed)
            expected = logits[feed[0]] - np.logaddexp.reduce(logits)
            assert sampled.logprob == pytest.approx(expected, abs=0.005)
    assert len(found) == count
    return chunk.usage


@pytest.mark.parametrize("name", MODELS)
def test_pictures_give_the_whole_models_logits_and_are_cached(a, three, tmp_path, name):
    variant, kind, deep_layers = MODELS[name]
    random_model(tmp_path / "model.gguf", variant, layers=6)
    random_projector(tmp_path / "mmproj.gguf", kind, 64, deep_layers)
    load(a, tmp_path / "model.gguf", split=["a=1", "b=2", "c"], context=2048)
    first, second = noise(160, 120), noise(48, 64, seed=1)  # For Qwen, the first is two batches.
    words = "and now tell me what it is that you see in it"
    fresh = check(a, tmp_path, "look", first, words, second, words)
    assert fresh.prompt_tokens_details.cached_tokens == 0
    again = check(a, tmp_path, "look", first, words, second, words)
    assert again.prompt_tokens_details.cached_tokens >= fresh.prompt_tokens - 8
    other = check(a, tmp_path, "look", first, words, noise(48, 64, seed=2), words)
    assert other.prompt_tokens_details.cached_tokens < fresh.prompt_tokens - 40
    if name == "qwen3vl":
        assert other.prompt_tokens_details.cached_tokens > 300
        check(a, tmp_path, first, words, count=400, fault=stage_of(three[2]).kill)
        with pytest.raises(openai.BadRequestError, match="A picture is damaged"):
            say(a, str(tmp_path / "model.gguf"), shown(saved(first)[:200], words))


def test_a_model_without_a_projector_refuses_pictures(split):
    with pytest.raises(openai.BadRequestError, match="has no projector"):
        say(split.node, split.tiny, shown(noise(16, 16), "What is it?"))


@pytest.mark.sweep
def test_smolvlm_describes_a_picture_as_libmtmd_does(a, tmp_path):
    image = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(image).ellipse((176, 48, 336, 208), "red")
    name, messages = f"{real_models.SMOLVLM}:F16", shown(image, "Describe this picture.")
    load(a, name, split=["a=10", "b=10", "c"], context=2048)
    answer = say(a, name, messages, max_tokens=24)

    path = real_models.gguf_path(real_models.SMOLVLM, "F16")
    projector = tmp_path / "mmproj.gguf"
    real_models.convert_projector(real_models.folder(real_models.SMOLVLM), projector)
    vocabulary, text, tokens = vocabulary_of(path), prompt_of(a, name, messages), []
    with Reference(path, context=2048) as reference:
        position = read_pictures(reference, projector, text[:-1], [image])
        feed = vocabulary.tokenize(text[-1], False)
        while len(tokens) < 24 and not vocabulary.is_end(feed[0]):
            tokens.append(int(reference.logits(feed, position).argmax()))
            feed, position = tokens[-1:], position + 1
    assert answer.strip() == b"".join(map(vocabulary.piece, tokens)).decode().strip()
    assert "red" in answer and "circle" in answer
