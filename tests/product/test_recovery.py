"""Real processes are lost, and the same HTTP stream goes on with the same text."""

import contextlib
import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.product.asking import ask, eventually, load, placements, say
from tests.support import real_models
from tests.support.nodes import Nodes, cap_with

# Greedy, or with the seed below, each token of their answers wins by 0.12 logits or more.
MONTHS = "List the twelve months of the year, numbered."
LONG = "Here is a list of fruit: " + "apple, pear, plum, " * 70 + "fig. Name the first three."


@pytest.fixture(scope="module")
def model():
    return str(real_models.gguf_path("135M", "F16"))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        for name in "abc":
            nodes.start(name, flags=["--no-standby"], env={"POTLUCK_DRAIN": 60})
        yield nodes


@pytest.fixture
def ring(three, model):
    """a is asked, and holds the first stage; c is the head."""
    for node in three.all:
        if node.process.poll() is not None:
            node.restart()
    three.wait_ready()
    eventually(lambda: all(len(status(node)["links"]) == 6 for node in three.all))
    load(three.all[0], model, split=["a=10", "b=10", "c"], context=1024)
    eventually(lambda: all(len(stages_of(node)) == 1 for node in three.all))
    return three.all


def status(node):
    return node.http.get("/v1/cluster").json()


def stage_of(node):
    (stage,) = stages_of(node)
    return stage


def stages_of(node):
    found = []
    for child in node.children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (child.cmdline()[-1:] == ["potluck.stage"])
    return found


def interrupted(node, model, prompt, after, fault, **options):
    """The text of a stream that meets `fault` once it has given so many chunks."""
    parts = []
    for chunk in ask(node, model, prompt, stream=True, extra={"cache_prompt": False}, **options):
        parts.append(chunk.choices[0].delta.content or "")
        if len(parts) == after:
            fault()
    assert len(parts) > after, "The stream was over before the fault."
    return "".join(parts)


@pytest.mark.parametrize(
    ("fault", "prompt", "after"),
    [
        ("stage killed", LONG, 1),  # The first chunk comes before the prefill.
        ("stage frozen", MONTHS, 5),
        ("head killed", MONTHS, 2),
        ("node frozen", MONTHS, 8),
    ],
    ids=[
        "stage killed mid-prompt",
        "stage frozen",
        "head killed at the first token",
        "node frozen",
    ],
)
def test_the_stream_goes_on_with_the_uninterrupted_text(ring, model, fault, prompt, after):
    a, b, c = ring
    options = {"max_tokens": 30, "temperature": 0.7, "seed": 3, "presence_penalty": 0.2}
    whole, kept, before = say(a, model, prompt, **options), stage_of(a), placements(a)[0]["id"]
    inject = {
        "stage killed": stage_of(b).kill,
        "stage frozen": stage_of(b).suspend,
        "head killed": c.kill,
        "node frozen": psutil.Process(b.process.pid).suspend,
    }[fault]
    try:
        assert interrupted(a, model, prompt, after, inject, **options) == whole
        eventually(lambda: placements(a)[0]["id"] != before)
    finally:
        psutil.Process(b.process.pid).resume()
    assert kept.is_running()


def test_a_stop_string_and_a_schema_hold_across_a_lost_head(ring, model):
    a, _, c = ring
    item = {"type": "string", "enum": ["apple", "pear", "plum"]}
    schema = {"type": "array", "items": item, "minItems": 6, "maxItems": 6}
    form = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": schema}}
    requests = [
        (MONTHS, {"max_tokens": 60, "stop": [say(a, model, MONTHS, max_tokens=30)[-12:]]}),
        ("List six fruits.", {"max_tokens": 60, "response_format": form}),
    ]
    for prompt, options in requests:
        whole = say(a, model, prompt, **options)
        assert interrupted(a, model, prompt, 3, stage_of(c).kill, **options) == whole
    assert len(json.loads(whole)) == 6


def test_a_stall_of_two_seconds_is_no_loss(ring, model):
    a, b, _ = ring
    stalled, before = [psutil.Process(b.process.pid), stage_of(b)], placements(a)[0]["id"]

    def stall():
        for process in stalled:
            process.suspend()
        time.sleep(2)
        for process in stalled:
            process.resume()

    assert interrupted(a, model, MONTHS, 3, stall) == say(a, model, MONTHS)
    assert placements(a)[0]["id"] == before


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM.")
def test_sigterm_finishes_the_node_s_own_answers_and_hands_its_layers_over(ring, model):
    a, _, c = ring
    whole = say(a, model, MONTHS, max_tokens=40)
    text = interrupted(c, model, MONTHS, 2, c.process.terminate, max_tokens=40)
    assert text == whole and c.process.wait(60) == 0
    assert say(a, model, MONTHS, max_tokens=40) == whole


def test_a_node_that_is_needed_is_named_and_waited_for_and_a_restart_brings_the_model_back(nodes):
    model = str(real_models.gguf_path("135M", "Q8_0"))
    a, b = (
        nodes.start(name, memory=cap_with(150, model), flags=["--patience", "3"]) for name in "ab"
    )
    nodes.wait_ready()
    load(a, model, context=256)
    whole = say(a, model)
    b.kill()
    with pytest.raises(openai.InternalServerError, match="b, which held layers") as refusal:
        say(a, model)
    assert refusal.value.status_code == 503 and model in status(a)["stuck"]
    assert "b, which held layers" in a.cli("run", model, "Hello").stderr
    b.restart()
    eventually(lambda: [p["state"] for p in placements(a)] == ["ready"], timeout_s=60)

    for step in (a.kill, b.kill, a.restart, b.restart):
        step()
    nodes.wait_ready()
    eventually(lambda: [p["state"] for p in placements(b)] == ["ready"], timeout_s=60)
    assert placements(b)[0]["context"] == 256 and say(b, model) == whole


def test_a_node_without_any_of_the_model_names_the_lost_one_too(nodes, tiny):
    a, b = nodes.start("a", memory="1M", flags=["--patience", "2"]), nodes.start("b")
    nodes.wait_ready()
    assert "--memory 1 MiB leaves no room" in a.log() and "leaves no room" not in b.log()
    load(a, tiny, context=256)
    b.kill()
    eventually(lambda: status(a)["stuck"])
    with pytest.raises(openai.InternalServerError, match="b, which held layers"):
        say(a, tiny)


def test_a_standby_stage_takes_over_without_loading_anything(nodes, tiny, tmp_path):
    path = tmp_path / "private.gguf"
    shutil.copy(tiny, path)
    a, b = (nodes.start(name, memory="2G") for name in "ab")
    nodes.wait_ready()
    load(a, path, split=["a", "b"], context=512)
    whole = say(a, str(path))
    # Whichever is thought the likelier to go, the other has its stage running.
    survivor = eventually(
        lambda: next((n for n in (a, b) if n.log().count("are loaded") > 1), None), 60
    )
    path.unlink()
    (b if survivor is a else a).kill()
    assert say(survivor, str(path)) == whole and survivor.log().count("are loaded") == 2


def test_a_crashing_engine_is_retried_and_then_reported(nodes, tiny):
    node = nodes.start("a")
    nodes.wait_ready()
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(node.http.post, "/v1/cluster/load", json={"model": tiny})
        while not loading.done():
            for stage in stages_of(node):
                with contextlib.suppress(psutil.Error):
                    stage.kill()
            time.sleep(0.02)
    assert "4 times running" in loading.result().text
    assert [placement["state"] for placement in placements(node)] == ["failed"]
    assert say(node, tiny)
