"""Giving a machine back, on real nodes."""

import json
import re
import subprocess
import sys
import time

import openai
import psutil
import pytest

from potluck import Client, InvalidRequestError
from tests.product.asking import endless, eventually, load, placements, refusal, say

# It takes a quarter of a GiB for each line that it reads.
HOG = "import sys; kept = [b'x' * (1 << 28) for line in sys.stdin]"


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
    load(a, tiny, split=["a", "b"], context=32768)
    whole, stream = say(a, tiny), endless(a, tiny)
    with Client(a.url) as client:
        assert client.pause("B").paused.startswith("b was paused from a until someone runs")
        eventually(lambda: ready_on(a) and placements(a)[0]["activity"]["tokens"])
        assert set(*ready_on(a)) == {"a"} and placements(a)[0]["requests"] == 1
        stream.close()
        eventually(lambda: not stages_of(b), timeout_s=15)
        assert say(b, tiny) == whole, "It still serves its API."
        assert [node.devices[0].free_bytes > 0 for node in client.status().nodes] == [True, False]

        client.pause(for_s=3600)
        eventually(lambda: not stages_of(a), timeout_s=15)
        with pytest.raises(openai.APIStatusError, match=r"a was paused by its user until \d\d:"):
            say(b, tiny)

        for mistake, text in (({"node": "c"}, "are: a, b"), ({"device": "CUDA9"}, "It has cpu")):
            with pytest.raises(InvalidRequestError, match=text):
                client.pause(**mistake)
        assert client.resume("b").paused is None and client.resume().paused is None
        eventually(lambda: ready_on(a) == [["a", "b"]])
        assert say(b, tiny) == whole


@pytest.mark.sweep
def test_a_pause_outlasts_a_restart_and_ends_by_itself(nodes, tiny):
    a = nodes.start("a")
    nodes.wait_ready()
    load(a, tiny, context=2048)
    assert "not a duration" in refusal(a, "pause", "--for", "soon", status=2)
    assert "Add a unit" in refusal(a, "pause", "--for", "3", status=2)
    done = a.cli("pause", "--device", "CPU", "--for", "3h", "--json")
    assert "doesn't fit on the rest" in " ".join(done.stderr.split())
    assert not a.cli("pause", "--for", "3h").stderr, "This pause stopped no model."
    pause = json.loads(done.stdout)["node"]["devices"][0]["pause"]
    assert 10_000 < pause["until"] - time.time() <= 3 * 3600
    a.kill()
    a.restart()
    nodes.wait_ready()
    with pytest.raises(openai.APIStatusError, match="a was paused by its user until"):
        say(a, tiny)
    assert not stages_of(a)
    assert re.search(r"paused +this node *\na was paused by its user until", a.cli("status").stdout)
    assert "a was paused" in a.cli("pause", "a", "--for", "2s").stdout
    eventually(lambda: ready_on(a) == [["a"]])
    assert a.cli("resume").stdout == "a is available.\n"


@pytest.mark.sweep
def test_a_node_yields_to_a_program_that_takes_its_memory_and_returns(nodes, tiny):
    flags = ["--yield", "--yield-below", "1000T", "--yield-quiet", 2]  # So RAM is always short.
    a = nodes.start("a", flags=flags)
    nodes.wait_ready()
    assert a.cli("config", "yield").stdout == "true\n"
    load(a, tiny, context=2048)
    whole = say(a, tiny)
    time.sleep(3)  # What others take while its stage loads counts as having been there.
    with subprocess.Popen([sys.executable, "-c", HOG], stdin=subprocess.PIPE) as hog:
        hog.stdin.write(b"\n" * 8)
        hog.stdin.flush()
        eventually(lambda: not stages_of(a))
        time.sleep(5)
        with pytest.raises(openai.APIStatusError, match="because other programs want its memory"):
            say(a, tiny)
    eventually(lambda: ready_on(a))
    assert say(a, tiny) == whole


@pytest.mark.sweep
def test_jobs_save_and_go_on_elsewhere(nodes, tmp_path):
    from tests.product.test_evolution import TASK
    from tests.product.test_training import until
    from tests.train.leader import harness

    def workers_on(node):
        return [child for child in node.children() if "potluck.jobhost" in _command(child)]

    a, b = (nodes.start(name, env={"NODE": name}, flags=["--allow-code"]) for name in "ab")
    nodes.wait_ready()
    model, data = harness.write_model(tmp_path / "model"), harness.write_text(tmp_path / "data.txt")
    (tmp_path / "task.py").write_text(TASK)
    with Client(a.url) as client:
        client.pause("a")
        settings = {"data": data, "length": 32, "steps": 10**6, "wait": False}
        job = client.train(model, out=tmp_path / "trained", **settings).id
        step = until(client, job, lambda view: view.status.step > 3).status.step
        assert workers_on(b)
        client.pause("b")
        until(client, job, lambda _: not workers_on(b))
        client.resume("a")
        view = until(client, job, lambda view: "Going on" in " ".join(view.status.notes))
        notes = " ".join(view.status.notes)
        saved = re.search(r"b left at step ([\d,]+),.*checkpoint at step ([\d,]+)\.", notes)
        assert saved[1] == saved[2] and int(saved[1].replace(",", "")) >= step, notes
        until(client, job, lambda now: now.status.step > view.status.step + 3)
        client.cancel_job(job)

        client.resume("b")
        task, out = tmp_path / "task.py", tmp_path / "evolved"
        job = client.evolve(task, out=out, generations=10**6, population=16, wait=False).id
        until(client, job, lambda view: len(view.status.shares) == 2 and view.status.step > 3)
        client.pause("b")
        step = until(client, job, lambda _: not workers_on(b)).status.step
        client.configure("name", "attic")
        until(client, job, lambda view: view.status.step > step + 3)
        assert not workers_on(b)
        until(client, job, lambda view: view.submitter == "attic")
        client.cancel_job(job)
