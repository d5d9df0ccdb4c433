"""Loading, sharing, evicting and removing models on real nodes."""

import contextlib
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import potluck
from potluck.core.units import MIB, parse_size
from tests.product.asking import ask, endless, eventually, load, placements, refusal, say, succeed
from tests.support import rpc_server
from tests.support.hub import StandInHub
from tests.support.network import Network
from tests.support.nodes import POTLUCK, Nodes, cap_with, without_settings
from tests.support.random_models import random_model

EXAMPLES = Path(__file__).parents[2] / "examples" / "clusters"
SIZEABLE = {"layers": 6, "width": 256, "heads": 8, "feed_forward": 1024, "context": 512}


def publish(hub, folder, repo, **options):
    folder.mkdir()
    random_model(folder / "model-F32.gguf", **options)
    hub.publish(repo, folder)
    return (folder / "model-F32.gguf").stat().st_size


def test_three_nodes_fetch_a_model_once_between_them_however_it_is_cut(nodes, tmp_path):
    with StandInHub() as hub:
        size = publish(hub, tmp_path / "repo", "org/model", **SIZEABLE)
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub cache"}
        a, b, c = (nodes.start(name, env=env, flags=["--no-standby"]) for name in "abc")
        nodes.wait_ready()
        succeed(a, "plan", "org/model")
        assert hub.sent_bytes < 0.1 * size and succeed(a, "models") == {"models": []}
        succeed(a, "load", "org/model", "--split", "a,b,c")
        answer = say(b, "org/model")

        def holdings():
            return c.http.get("/v1/cluster/models").json()["models"][0]["held_bytes"].values()

        eventually(lambda: sum(holdings()) > 0.99 * size)
        assert max(holdings()) < 0.5 * size
        succeed(c, "load", "org/model", "--split", "c,a")
        assert say(b, "org/model:f32") == answer
        assert hub.sent_bytes <= 1.1 * size

    assert "potluck unload" in refusal(b, "rm", "org/model")
    succeed(b, "unload", "org/model")
    eventually(lambda: not any(node.children() for node in (a, b, c)))
    assert say(b, "org/model") == answer  # From the stores, with the hub gone.
    succeed(b, "unload", "org/model")
    assert succeed(b, "rm", "org/model")["freed_bytes"] > size
    eventually(lambda: a.http.get("/v1/models").json()["data"] == [])


def test_idle_models_that_requests_loaded_make_room_and_pinned_ones_never(nodes, tmp_path):
    pinned, first, second = (str(tmp_path / f"{name}.gguf") for name in ("pinned", "one", "two"))
    for seed, path in enumerate((pinned, first, second)):
        random_model(path, seed=seed, **SIZEABLE)
    node = nodes.start("a", memory=cap_with(80, pinned, first))
    nodes.wait_ready()
    load(node, pinned)
    for path in (first, second):
        succeed(node, "pull", path)
        say(node, path)
        assert {placement["model"] for placement in placements(node)} == {pinned, path}


def test_an_automatic_context_makes_room_for_the_next_model(nodes, tmp_path):
    first, second = (str(tmp_path / f"{name}.gguf") for name in ("first", "second"))
    for seed, path in enumerate((first, second)):
        random_model(path, seed=seed, **SIZEABLE | {"context": 1 << 18})
    node = nodes.start("a", memory=cap_with(250, first, second))
    nodes.wait_ready()
    (alone,) = load(node, first)
    expected = say(node, first)
    load(node, second)
    assert say(node, first) == expected and say(node, second)
    contexts = {placement["model"]: placement["context"] for placement in placements(node)}
    assert 4096 <= contexts[first] < alone["context"] and contexts[second] >= contexts[first]


def test_status_shows_what_a_task_manager_does_with_standby_stages(nodes, tiny):
    a, _ = (nodes.start(name) for name in "ab")
    nodes.wait_ready()
    load(a, tiny, split=["a", "b"], context=512)
    eventually(lambda: any("on standby" in node.log() for node in nodes.all))

    def agrees(node):
        members = {m["name"]: m for m in node.http.get("/v1/cluster").json()["nodes"]}
        shown = members[node.name]["devices"][0]["used_bytes"]
        family = psutil.Process(node.process.pid), *node.children()
        with contextlib.suppress(psutil.NoSuchProcess):
            resident = [process.memory_info().rss for process in family]
            return sum(resident[1:]) > 30 * MIB and shown == pytest.approx(sum(resident), rel=0.05)

    for node in nodes.all:
        eventually(lambda node=node: agrees(node))


def test_nodes_asked_at_the_same_moment_agree_and_never_overcommit(nodes, tmp_path):
    paths = [str(tmp_path / f"{number}.gguf") for number in range(3)]
    for seed, path in enumerate(paths):
        random_model(path, seed=seed, **SIZEABLE)
    cap = cap_with(40, paths[0])
    a, b = (nodes.start(name, memory=cap) for name in "ab")
    nodes.wait_ready()
    with ThreadPoolExecutor(2) as pool:
        same = list(pool.map(lambda node: load(node, paths[0]), (a, b)))
        assert same[0][0]["id"] == same[1][0]["id"]
        rivals = pool.map(lambda node, path: node.cli("load", path), (a, b), paths[1:])
        assert sorted(result.returncode for result in rivals) == [0, 1]
    for node in (a, b):
        view = node.http.get("/v1/cluster").json()
        assert [placement["state"] for placement in view["placements"]] == ["ready", "ready"]
        devices = [device for member in view["nodes"] for device in member["devices"]]
        assert all(
            0 < d["planned_bytes"] <= parse_size(cap) - parse_size(cap_with(0)) for d in devices
        )
        assert all(0 < d["used_bytes"] <= d["memory_bytes"] == parse_size(cap) for d in devices)


def test_requests_go_to_the_least_loaded_replica_and_outlive_the_other(nodes, tiny):
    a, b, c = (nodes.start(name) for name in "abc")
    nodes.wait_ready()
    replicas = succeed(a, "load", tiny, "--replicas", 3, "--no-speculation")["placements"]
    assert sorted(stage["node"] for p in replicas for stage in p["stages"]) == ["a", "b", "c"]
    streams = [endless(a, tiny) for _ in range(3)]
    eventually(lambda: [placement["requests"] for placement in placements(b)] == [1, 1, 1])
    for stream in streams:
        stream.close()
    c.kill()
    eventually(lambda: "failed" in [placement["state"] for placement in placements(a)])
    assert say(a, tiny) == say(b, tiny)


def test_a_context_is_remembered_across_unloading_and_a_restart(nodes, tiny):
    node = nodes.start("a")
    nodes.wait_ready()
    assert load(node, tiny)[0]["context"] > 768
    load(node, tiny, context=768)
    node.restart()
    nodes.wait_ready()
    say(node, tiny)
    assert placements(node)[0]["context"] == 768 and placements(node)[0]["context_remembered"]
    assert "context is remembered" in node.cli("status").stdout
    (chosen,) = succeed(node, "load", tiny, "--context", "auto")["placements"]
    assert chosen["context"] > 768 and not chosen["context_remembered"]
    succeed(node, "unload", tiny)
    node.restart()
    nodes.wait_ready()
    assert load(node, tiny)[0]["context"] == chosen["context"]
    with potluck.Client(node.url) as client:
        assert client.load(tiny, context=512)[0].context_remembered
        assert client.plan(tiny, context="auto").placements[0].context == chosen["context"]
        assert client.plan(tiny).placements[0].context == 512
        assert client.load(tiny, context="auto")[0].context == chosen["context"]


@pytest.mark.skipif(not rpc_server.available(), reason="This libllama has no RPC back end.")
def test_a_gpu_and_a_cpu_on_one_node_share_a_model(nodes, tiny):
    with rpc_server.running(threads=1) as address:
        node = nodes.start("a", env={"POTLUCK_RPC_DEVICES": address})
        nodes.wait_ready()
        cpu, gpu = (device["name"] for device in succeed(node, "status")["nodes"][0]["devices"])
        checks = {check["subject"]: check["status"] for check in succeed(node, "doctor")["checks"]}
        assert checks[cpu] == checks[gpu] == "ok"
        # The server takes one client, so the prompt is too short for the CPU to borrow it for.
        load(node, tiny, split=["a:cpu"], prompt_tokens=8)
        expected = say(node, tiny)
        (placement,) = load(node, tiny, split=[f"a:{gpu}", "a:cpu"], prompt_tokens=8)
        assert [stage["device"] for stage in placement["stages"]] == [gpu, cpu]
        assert say(node, tiny) == expected
        node.stop()


@pytest.mark.skipif(not rpc_server.available(), reason="This libllama has no RPC back end.")
def test_a_gpu_that_computes_wrongly_is_left_out_unless_it_is_named(nodes, tiny):
    """Its matrix products are right. Only a model's output for 64 rows of 256 goes wrong."""

    def devices_and_problems(node):
        nodes.wait_ready()
        own = next(each for each in succeed(node, "status")["nodes"] if each["name"] == node.name)
        checks = json.loads(node.cli("doctor", "--json").stdout)["checks"]
        problems = [check["detail"] for check in checks if check["status"] == "problem"]
        assert all("RPC0 runs a model wrongly" in problem for problem in problems)
        return [device["name"] for device in own["devices"]], len(problems)

    wrong_sizes = set()
    with rpc_server.running(threads=1) as sound, rpc_server.faulty(sound, wrong_sizes) as address:
        node = nodes.start("a", env=(env := {"POTLUCK_RPC_DEVICES": address}))
        assert devices_and_problems(node) == (["cpu", "RPC0"], 0)
        node.stop()
        wrong_sizes.add(64 * 256 * 4)
        node.restart()
        assert devices_and_problems(node) == (["cpu"], 1) and "RPC0 is left out" in node.log()
        (placement,) = load(node, tiny)
        assert [stage["device"] for stage in placement["stages"]] == ["cpu"] and say(node, tiny)
        node.stop()
        named = nodes.start("b", env=env, flags=["--device", "RPC0"])
        assert devices_and_problems(named) == (["RPC0"], 1)
        named.stop()


@pytest.mark.skipif(not rpc_server.available(), reason="This libllama has no RPC back end.")
def test_an_idle_gpu_drafts_for_a_slow_cpu(tmp_path, tiny):
    with rpc_server.running(threads=1) as address, Nodes(tmp_path, cache=tmp_path / "c") as nodes:
        node = nodes.start("a", env={"POTLUCK_RPC_DEVICES": address})
        nodes.wait_ready()
        # The CPU's probe, which is the earlier one, is made to have found it very slow.
        probes = {path: json.loads(path.read_text()) for path in nodes.cache.glob("speed-*.json")}
        path = min(probes, key=lambda path: probes[path]["data"][0])
        for speed in probes[path]["data"][1].values():
            speed["decode_bytes_per_s"] /= 1000
        path.write_text(json.dumps(probes[path]))
        node.restart()
        nodes.wait_ready()
        # The server takes one client, so the prompt is too short for the CPU to borrow it for.
        options = {"split": ["a:cpu"], "prompt_tokens": 8}
        load(node, tiny, speculate=False, **options)
        expected = say(node, tiny)
        (stage,) = load(node, tiny, draft=tiny, **options)[0]["stages"]
        assert stage["draft_device"].startswith("RPC")
        response = ask(node, tiny, extra={"trace": True})
        assert response.choices[0].message.content == expected
        assert placements(node)[0]["draft"] == tiny, "The drafter failed."
        assert f"drafts on {stage['draft_device']}" in " ".join(node.cli("status").stdout.split())


@pytest.mark.netns
@pytest.mark.skipif(not Network.available(), reason="Needs root on Linux.")
def test_three_hosts_discover_each_other_and_guess_ahead_without_changing_the_text(nodes):
    with Network(3, delay_ms=5) as net:
        a, b, c = (
            nodes.start(name, host=host, discovery=True)
            for name, host in zip("abc", net.hosts, strict=True)
        )
        nodes.wait_ready()
        checks = {check["subject"]: check["status"] for check in succeed(a, "doctor")["checks"]}
        assert checks["multicast"] == "ok" and {"peer b", "peer c"} <= checks.keys()

        def answers(model):
            extra = {"ignore_eos": True, "trace": True, "cache_prompt": False}
            return [
                ask(b, model, max_tokens=60, temperature=temperature, seed=3, extra=extra)
                for temperature in (0, 0.7)
            ]

        for variant in ("llama", "gemma3"):  # The second has sliding windows to roll back.
            model, draft = (str(Path(nodes.root) / f"{variant}-{role}.gguf") for role in "md")
            random_model(model, variant, layers=6, context=32768)
            # A coarser copy of the same weights is right often, but not always.
            random_model(draft, variant, layers=6, context=32768, quant="Q4_0")
            load(a, model, split=["a", "b", "c"], speculate=False)
            plain = answers(model)
            load(c, model, split=["a", "b", "c"], draft=draft)
            for guessed, expected in zip(answers(model), plain, strict=True):
                assert guessed.choices[0].message.content == expected.choices[0].message.content
                assert 10 < guessed.trace["guesses_accepted"] < guessed.trace["guesses_sent"]
                assert expected.trace["guesses_sent"] == 0
        for node in (a, b, c):
            node.stop()


@pytest.fixture
def alone(nodes, tmp_path):
    """The environment of a machine where no node runs and none ever has."""
    clean = without_settings()
    home = {"POTLUCK_HOME": str(tmp_path / "home"), "POTLUCK_CACHE": str(nodes.cache)}
    with socket.socket() as held:  # Ours, and nothing listens there.
        held.bind(("127.0.0.1", 0))
        yield clean | home | {"POTLUCK_PORT": str(held.getsockname()[1])}


def test_run_without_a_node_starts_one_that_listens_on_loopback_alone(alone, tiny):
    command = [*POTLUCK, "run", tiny, "Hi", "--max-tokens", "400", "--temperature", "0"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=alone, **pipes) as process:
        assert process.stdout.read(1)
        sockets = psutil.Process(process.pid).net_connections()
        process.stdout.read()
    assert process.returncode == 0
    assert sockets and {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_plan_works_for_machines_that_are_only_described(alone, tiny):
    command = [*POTLUCK, "plan", tiny, "--cluster", EXAMPLES / "home.toml"]
    text = subprocess.run(command, env=alone, capture_output=True, text=True, check=True).stdout
    assert all(part in text for part in ("tokens/s", "first token", "Unused", "single machine"))


def test_the_demo_answers_from_three_nodes_that_each_hold_part(alone, tmp_path):
    command = [*POTLUCK, "demo", "What is the capital of France?", "--json"]
    done = subprocess.run(command, env=alone, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    assert "Paris" in result["text"] and result["tokens_per_s"] > 0
    assert len({stage["node"] for stage in result["placement"]["stages"]}) == 3
