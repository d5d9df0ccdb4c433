"""A conversation is prefilled once, whatever becomes of the nodes, and its text stays the same."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from potluck import Client
from tests.product.asking import ask, eventually, load, placements, succeed
from tests.support.nodes import Nodes
from tests.support.random_models import random_model

PROMPT = "".join(random.Random(0).choices("abcdefg hij", k=600))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        for name in "abc":
            nodes.start(name, flags=["--no-standby"])
        nodes.wait_ready()
        yield nodes


@pytest.fixture(scope="module", params=["llama", "qwen35"], ids=["attention", "hybrid"])
def model(request, three, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / f"{request.param}.gguf"
    random_model(path, request.param, layers=8)
    eventually(lambda: len(three.all[0].http.get("/v1/cluster").json()["links"]) == 6)
    load(three.all[0], path, split=["a=2", "b=4", "c"], context=2048)
    yield str(path)
    three.all[0].http.post("/v1/cluster/unload", json={"model": str(path)})


def answer(node, model, messages, tokens, fault=None, until=lambda: False, **extra):
    """Each token's bytes and logprob, and the last chunk."""
    options = {"max_tokens": tokens, "logprobs": True, "stream_options": {"include_usage": True}}
    found, extra = [], {"ignore_eos": True} | extra
    with ask(node, model, messages, stream=True, extra=extra, **options) as stream:
        for chunk in stream:
            for choice in chunk.choices:
                found += choice.logprobs.content if choice.logprobs else []
            if fault and len(found) >= 5:
                fault, _ = None, fault()
            if until():
                break
    return [token.bytes for token in found], [token.logprob for token in found], chunk


def assert_same(found, expected):
    assert found[0] == expected[0] and found[1] == pytest.approx(expected[1], abs=0.01)


def stage_of(node):
    (stage,) = (child for child in node.children() if child.cmdline()[-1:] == ["potluck.stage"])
    return stage


def test_a_lost_stage_alone_computes_its_rows_again(three, model):
    a, b, _ = three.all
    expected = answer(a, model, PROMPT, 100, cache_prompt=False)
    found = answer(a, model, PROMPT, 100, stage_of(b).kill, trace=True)
    assert_same(found, expected)
    prefills = [lap for lap in found[2].trace["laps"] if lap[2] > 20]
    assert sum(lap[2] for lap in prefills) > 300 and {len(lap[3]) for lap in prefills} == {1}


def test_a_paused_node_hands_its_caches_over_mid_answer(three, model):
    a, prompt, moved, later = three.all[0], PROMPT[::-1], [], itertools.count()

    def has_moved():
        """Then the stream is read on, past all that the old placement had sent."""
        if not moved and pause.done():
            moved.extend(each for each in placements(a) if each["activity"]["tokens"])
        return moved and next(later) > 60

    with ThreadPoolExecutor(1) as pool, Client(a.url) as client:
        begun = threading.Event()
        pause = pool.submit(lambda: begun.wait(60) and client.pause("b"))
        found = answer(a, model, prompt, 1500, begun.set, has_moved)
        client.resume("b")
    # A move saves what has been prefilled so far, so it must be over before the next request.
    eventually(lambda: [(p["state"], len(p["stages"])) for p in placements(a)] == [("ready", 3)])
    assert {stage["node"] for stage in moved[0]["stages"]} <= {"a", "c"}
    assert_same(found, answer(a, model, prompt, len(found[0]), cache_prompt=False))
    # A hybrid may have to go back to its prompt's end, and compute the answer so far again.
    assert moved[0]["activity"]["prompt_tokens"] < len(found[0]) + 64


def test_the_next_turn_after_a_restart_is_cached_and_removing_the_model_deletes_that(three, model):
    a, messages = three.all[0], [{"role": "user", "content": PROMPT.upper()}]
    first = answer(a, model, messages, 10)
    messages += [{"role": "assistant", "content": "Well."}, {"role": "user", "content": "And?"}]
    expected = answer(a, model, messages, 20, cache_prompt=False)
    for node in three.all:
        node.process.terminate()
    for node in three.all:
        node.restart()
    three.wait_ready()
    found = answer(a, model, messages, 20)
    assert_same(found, expected)
    assert found[2].usage.prompt_tokens_details.cached_tokens >= first[2].usage.prompt_tokens - 8
    succeed(a, "unload", model)
    succeed(a, "rm", model)
    eventually(lambda: not list(three.root.glob("*/**/caches/*/*")))


def test_a_cache_is_no_use_at_a_context_with_other_rope_factors(three, tmp_path):
    a, path, cached = three.all[0], tmp_path / "phi3.gguf", []
    random_model(path, "phi3", keys={"rope.scaling.original_context_length": 1024})
    for context in (1024, 1024, 2048):
        load(a, path, split=["a"], context=context)
        cached.append(ask(a, str(path), PROMPT).usage.prompt_tokens_details.cached_tokens > 0)
        a.http.post("/v1/cluster/unload", json={"model": str(path)}).raise_for_status()
    assert cached == [False, True, False]


def test_an_idle_ring_saves_unless_that_is_switched_off(three, tiny):
    a = three.all[0]
    load(a, tiny, split=["a"], context=2048)
    ask(a, tiny, PROMPT)
    eventually(lambda: list(three.root.glob("a/**/caches/*/*/5")))
    succeed(a, "config", "cache-disk", "0")
    eventually(lambda: not list(three.root.glob("a/**/caches/*/*")))
    ask(a, tiny, PROMPT[::-1])
    succeed(a, "unload", tiny)
    eventually(lambda: not any(child.cmdline()[-1:] == ["potluck.stage"] for child in a.children()))
    assert not list(three.root.glob("a/**/caches/*/*"))
