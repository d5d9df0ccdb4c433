"""Giving a machine back, on real nodes."""

import time

import openai
import psutil
import pytest

from potluck import Client, InvalidRequestError
from tests.product.asking import ask, eventually, load, placements, refusal, say, succeed


def stages_of(node):
    return [child for child in node.children() if "potluck.stage" in " ".join(_command(child))]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def ready_on(node):
    ready = (each for each in placements(node) if each["state"] == "ready")
    return [[stage["node"] for stage in each["stages"]] for each in ready]


def test_an_answer_goes_on_through_a_pause_and_the_layers_return(nodes, tiny):
    a, b = (nodes.start(name, flags=["--no-standby"]) for name in "ab")
    nodes.wait_ready()
    load(a, tiny, split=["a", "b"], context=2048, speculate=False)
    options = {"max_tokens": 300, "extra": {"ignore_eos": True}}
    whole = say(a, tiny, **options)
    stream = ask(a, tiny, stream=True, **options)
    text = "".join(next(stream).choices[0].delta.content or "" for _ in range(5))
    with Client(a.url) as client:
        assert client.pause("B").paused.startswith("b was paused from a until someone runs")
        assert text + "".join(chunk.choices[0].delta.content or "" for chunk in stream) == whole
        eventually(lambda: not stages_of(b), timeout_s=15)
        assert whole.startswith(say(b, tiny, max_tokens=1)[:1]), "It still serves its API."
        assert [node.devices[0].free_bytes > 0 for node in client.status().nodes] == [True, False]

        client.pause(for_s=3600)
        eventually(lambda: not stages_of(a), timeout_s=15)
        with pytest.raises(openai.APIStatusError, match=r"a was paused by its user until \d\d:"):
            say(b, tiny)

        for mistake, text in (({"node": "c"}, "from a, b"), ({"device": "CUDA9"}, "It has cpu")):
            with pytest.raises(InvalidRequestError, match=text):
                client.pause(**mistake)
        assert client.resume("b").paused is None and client.resume().paused is None
        eventually(lambda: ready_on(a) == [["a", "b"]])
        assert say(b, tiny, **options) == whole


@pytest.mark.sweep
def test_a_pause_outlasts_a_restart_and_ends_by_itself(nodes, tiny):
    a = nodes.start("a")
    nodes.wait_ready()
    load(a, tiny, context=2048)
    assert "a time such as" in refusal(a, "pause", "--for", "soon", status=2)
    pause = succeed(a, "pause", "--device", "CPU", "--for", "3h")["node"]["devices"][0]["pause"]
    assert 10_000 < pause["until"] - time.time() <= 3 * 3600
    a.kill()
    a.restart()
    nodes.wait_ready()
    with pytest.raises(openai.APIStatusError, match="a was paused by its user until"):
        say(a, tiny)
    assert not stages_of(a)
    assert "a was paused" in a.cli("pause", "a", "--for", "2s").stdout
    eventually(lambda: ready_on(a) == [["a"]])
    assert a.cli("resume").stdout == "a is available.\n"
