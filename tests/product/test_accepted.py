"""A request that was accepted is finished, while any set of nodes could serve it."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from potluck.models.files import Folder
from potluck.models.gguf.format import write_gguf
from tests.engine.chain import header_of
from tests.product.asking import ask, eventually, load, placements, refusal, say, succeed
from tests.support import real_models
from tests.support.hang import can_hang, hung_engine
from tests.support.hub import StandInHub
from tests.support.libraries import random_safetensors
from tests.support.nodes import POTLUCK, cap_with
from tests.support.random_models import random_model


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repo").mkdir()
    random_model(tmp_path / "repo" / "m-F32.gguf", layers=8, width=384, feed_forward=1536)
    with StandInHub() as hub:
        hub.publish("org/m", tmp_path / "repo")
        hub.file = tmp_path / "repo" / "m-F32.gguf"
        hub.env = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": tmp_path / "none",
            "HF_HUB_OFFLINE": None,
        }
        yield hub


def stage_of(node):
    return next(child for child in node.children() if "potluck.stage" in child.cmdline())


def test_plans_know_about_disks(nodes, hub):
    small = nodes.start("a", flags=["--disk", "20M"], env=hub.env, threads=2)
    nodes.wait_ready()
    assert "Room for models: a " in refusal(small, "plan", "org/m")
    refused = small.http.post("/v1/cluster/plan", json={"model": "org/m"})
    assert refused.status_code == 507
    load(small, hub.file, context=512)  # It is read in place, and needs no disk.
    succeed(small, "unload", hub.file)

    nodes.start("b", env=hub.env)
    nodes.wait_ready()
    (placement,) = load(small, "org/m", context=512)
    assert placement["stages"][-1]["node"] == "b" and say(small, "org/m")
    (placement,) = load(small, "org/m", context=512, split=["a", "b"])
    assert placement["stages"][0]["layers"][1] <= 2 and say(small, "org/m")
    assert "failed" not in nodes.logs()


def test_the_room_that_conversion_takes_is_planned_for(nodes, hub, tmp_path):
    folder = random_safetensors(tmp_path / "source", layers=2, width=1024)
    hub.publish("org/converted", folder)
    # Either disk has room for all the tensors, of 15 MiB, but not for a source of 2 MiB as well.
    a, _ = (nodes.start(name, flags=["--disk", "16M"], env=hub.env) for name in "ab")
    nodes.wait_ready()
    (placement,) = load(a, "org/converted", context=256)
    assert len(placement["stages"]) == 2 and "failed" not in nodes.logs()


def test_a_draft_model_that_gives_no_numbers_is_dropped_and_named(nodes, tiny, tmp_path):
    source = Folder(tmp_path)
    random_model(tmp_path / "good.gguf", layers=2)
    header, offsets = header_of(tmp_path / "good.gguf")

    def spoilt(tensor):
        if tensor.name == "output_norm.weight":
            return [np.full(tensor.dims, np.nan, np.float32).tobytes()]
        return source.stream("good.gguf", offsets[tensor.name], tensor.nbytes)

    write_gguf(tmp_path / "nan.gguf", header, spoilt)
    a, b = (nodes.start(name, flags=["--no-standby"]) for name in "ab")
    nodes.wait_ready()
    load(a, tiny, split=["a", "b"], context=512, draft="none")
    plain = say(a, tiny)
    (placement,) = load(a, tiny, split=["a", "b"], context=512, draft=str(tmp_path / "nan.gguf"))
    assert say(a, tiny) == plain
    eventually(lambda: placements(a)[0]["draft"] is None)
    assert placements(a)[0]["id"] == placement["id"]
    assert b.log().count("nan.gguf. Its output is not a number.") == 1


@pytest.mark.skipif(not can_hang(), reason="Stopping one thread needs root on Linux.")
@pytest.mark.parametrize("victim", [0, 1], ids=["stage", "head"])
def test_an_engine_that_hangs_is_noticed_and_the_answer_goes_on(nodes, victim):
    model = str(real_models.gguf_path("135M", "F16"))
    both = [nodes.start(name, flags=["--no-standby"]) for name in "ab"]
    nodes.wait_ready()
    load(both[0], model, split=["a", "b"], context=512)
    stream = ask(
        both[0], model, "Count to fifty.", max_tokens=60, stream=True, extra={"ignore_eos": True}
    )
    chunks = [next(stream) for _ in range(4)]
    with hung_engine(stage_of(both[victim]).pid) as is_hung:
        chunks += stream
    assert is_hung and chunks[-1].choices[0].finish_reason == "length"
    assert "Its engine hung: a batch of at most" in both[victim].log()


def test_many_requests_at_once_share_one_load(nodes, tiny):
    node = nodes.start("a")
    nodes.wait_ready()
    succeed(node, "pull", tiny)
    process = psutil.Process(node.process.pid)
    before, most = process.num_threads(), 0
    with ThreadPoolExecutor(60) as pool:
        answers = [pool.submit(say, node, tiny, max_tokens=2) for _ in range(60)]
        while not all(answer.done() for answer in answers):
            most = max(most, process.num_threads())
    assert len({answer.result() for answer in answers}) == 1
    assert most < before + 25 and node.log().count("is loading on") == 1


def test_a_pull_from_a_hub_that_has_stalled_ends_when_its_client_does(nodes, hub):
    node = nodes.start("a", env=hub.env)
    nodes.wait_ready()
    succeed(node, "plan", "org/m")
    hub.faults.append(("stall", 3 << 20))
    with node.http.stream("POST", "/v1/cluster/pull", json={"model": "org/m"}) as pull:
        events = map(json.loads, filter(None, pull.iter_lines()))
        next(e for e in events if e["parts"]["org/m"]["done_bytes"] >= 3 << 20)

    def held():
        models = node.http.get("/v1/cluster/models").json()["models"]
        return models and models[0]["held_bytes"]["a"]

    eventually(lambda: held() == pytest.approx(3 << 20, rel=0.05), 20)  # Partial files count.
    assert succeed(node, "rm", "org/m")["freed_bytes"] > 3 << 20
    assert succeed(node, "pull", "org/m", timeout=30)["name"] == "org/m"


def test_the_terminal_says_why_an_answer_pauses_and_status_lists_the_model_once(nodes, hub):
    cap = cap_with(75, hub.file)
    a, b = (nodes.start(name, memory=cap, flags=["--no-standby"]) for name in "ab")
    nodes.wait_ready()
    load(a, hub.file, context=2048)
    command = [*POTLUCK, "run", hub.file, "Go on.", "--temperature", "2", "--seed", "3"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=a.client_environment(), text=True, **pipes) as run:
        try:
            assert run.stdout.read(1)
            b.kill()
            assert any("b, which held layers" in line for line in run.stderr)
        finally:
            run.kill()
    status = a.cli("status").stdout.partition("In the last hour")[0]
    assert status.count(f"{hub.file}:") == 1 and "context of 2048" in status
