"""Settings, logs and stores, each reached from the other of two nodes."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from potluck import Client, ForbiddenError, InvalidRequestError, ModelNotFoundError
from potluck.core.errors import BusyError
from tests.product.asking import eventually, load, placements, refusal, say, succeed
from tests.support.hub import StandInHub
from tests.support.nodes import POTLUCK, Nodes
from tests.support.random_models import random_model

MODEL = "org/tiny"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("administration")
    (root / "repo").mkdir()
    random_model(root / "repo" / "tiny-F32.gguf", layers=4, context=512)
    with StandInHub() as hub, Nodes(root / "nodes") as nodes:
        hub.publish(MODEL, root / "repo")
        env = hub.environment(root / "hf")
        a, b = (nodes.start(name, "2G", env=env, flags=["--no-standby"]) for name in "ab")
        nodes.wait_ready()
        with Client(a.url) as at_a, Client(b.url) as at_b:
            yield SimpleNamespace(a=a, b=b, at_a=at_a, at_b=at_b, nodes=nodes, hub=hub)


def serving(node):
    return [
        [stage["node"] for stage in each["stages"]]
        for each in placements(node)
        if each["state"] == "ready"
    ]


def stage_of(node):
    return [child for child in node.children() if "potluck.stage" in child.cmdline()]


def held(client):
    return {
        node: size / model.total_bytes
        for model in client.models()
        for node, size in model.held_bytes.items()
    }


def test_a_prune_keeps_what_runs_and_one_whole_copy(pair):
    a, b, client = pair.a, pair.b, pair.at_a
    client.pull(MODEL)
    pair.at_b.pull(MODEL)
    (key,) = (path.name for path in (a.home / "models/models").iterdir())
    caches = [node.home / "caches" / key / "saved" for node in (a, b)]

    def save_caches():
        for cache in caches:
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_bytes(bytes(5000))

    save_caches()
    load(a, MODEL, split=["a", "b"], context=256)
    text, sent = say(a, MODEL), pair.hub.sent_bytes
    with pytest.raises(BusyError):
        client.remove(MODEL, node="b")

    planned = client.prune(dry_run=True)
    assert planned.freed_bytes and held(client) == {"a": 1, "b": 1}
    (trimmed,), (kept,) = client.prune().removed, planned.kept
    assert held(client)[kept.node] == 1 > held(client)[trimmed.node] > 0 and not trimmed.last
    assert all(each.last for each in client.prune(last_copies=True).removed)
    assert max(held(client).values()) < 1 and all(cache.exists() for cache in caches)
    assert all(n.store_bytes and n.cache_bytes >= 5000 for n in client.status().nodes)

    client.unload(MODEL)
    client.prune()  # Each now has layers that the other lacks.
    load(a, MODEL, split=["a", "b"], context=256)
    assert say(a, MODEL) == text and pair.hub.sent_bytes == sent
    client.unload(MODEL)
    client.pull(MODEL)
    save_caches()
    assert "kept: the last copy" in a.cli("prune").stdout and held(client) == {"a": 1}
    assert [cache.exists() for cache in caches] == [True, False]
    with pytest.raises(ModelNotFoundError, match="is not on b"):
        client.remove(MODEL, node="b")
    pair.at_b.pull(MODEL)
    assert succeed(b, "rm", MODEL, "--node", "A")["freed_bytes"] > 5000
    eventually(lambda: held(client) == {"b": 1})
    assert not caches[0].parent.exists()


def test_a_prune_never_deletes_a_users_file(pair, tiny):
    pair.at_a.pull(tiny)
    pair.at_a.prune(last_copies=True)
    assert [(model.name, model.held_bytes) for model in pair.at_a.models()] == [
        (tiny, {"a": pair.at_a.models()[0].total_bytes})
    ]
    assert pair.at_a.remove(tiny, node="a") and Path(tiny).stat().st_size


def test_guards_hold_on_the_node_that_is_changed(pair):
    for key, value in (("allow-code", True), ("peer", "127.0.0.1:1"), ("memory", "3G")):
        with pytest.raises(ForbiddenError, match="only on that machine"):
            pair.at_a.configure(key, value, node="b")
        body = {"key": key, "value": value}  # This caller is local, but shows no token.
        assert pair.b.http.post("/v1/cluster/config", json=body).status_code == 403
    with pytest.raises(InvalidRequestError, match="Another member"):
        pair.at_a.configure("name", "A", node="b")
    assert pair.at_b.configure("api-key", "sesame").settings["api-key"].pending
    assert "sesame" not in repr((pair.at_a.config("b"), pair.at_a.logs("b"))) + pair.b.log()
    assert not pair.at_b.configure("api-key", None).settings["api-key"].pending
    assert "Did you mean memory" in refusal(pair.a, "config", "b", "memroy", "1G")


def test_settings_reach_a_running_model(pair):
    a, b, client = pair.a, pair.b, pair.at_a
    load(a, MODEL, split=["a", "b"], context=256)
    text, (other,), (before,) = say(a, MODEL), stage_of(a), stage_of(b)
    assert a.cli("config", "b", "name", "attic").stdout == "attic has name = attic now.\n"
    eventually(lambda: serving(a) == [["a", "attic"]])
    assert say(a, MODEL) == text and stage_of(b) == [before]
    assert "peer attic" in [check.subject for check in client.doctor()]

    threads = before.num_threads()
    pair.at_b.configure("threads", 3)
    assert say(a, MODEL) == text and stage_of(a) == [other]
    assert stage_of(b)[0].num_threads() >= threads + 2

    client.configure("memory", "100M", node="attic")
    eventually(lambda: serving(a) == [["a"]] and not stage_of(b))
    assert say(a, MODEL) == text
    client.configure("memory", None, node="attic")
    client.configure("disk", "1M", node="attic")
    assert [node.disk_free_bytes < 1 << 20 for node in client.status().nodes] == [False, True]
    client.configure("disk", None, node="attic")
    client.configure("name", None, node="attic")
    client.unload(MODEL)


@pytest.mark.sweep
def test_a_prune_keeps_the_layers_that_return_after_a_pause(pair):
    a, client = pair.a, pair.at_a
    load(a, MODEL, split=["a", "b"], context=256)
    client.prune(last_copies=True)
    share = held(client)["b"]
    assert "b was paused from a" in client.pause("b").paused
    eventually(lambda: serving(a) == [["a"]])
    assert "b was paused from a" in refusal(a, "load", MODEL, "--split", "a,b")
    assert not client.prune(last_copies=True).skipped and held(client) == {"a": 1, "b": share}
    client.resume("b")
    eventually(lambda: serving(a) == [["a", "b"]])
    client.unload(MODEL)


@pytest.mark.sweep
def test_a_log_is_followed_as_text(pair):
    command = [*POTLUCK, "logs", "b", "--follow", "--lines", "1"]
    env = pair.a.client_environment()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as follower:
        try:
            follower.stdout.readline()
            pair.b.http.get("/%1b]0;title%07[bold]first")
            pair.b.http.get("/second")
            lines = [follower.stdout.readline() for _ in range(2)]
        finally:
            follower.terminate()
    assert "GET /]0;title[bold]first 404" in lines[0] and "GET /second" in lines[1]
    assert pair.a.http.get("/v1/cluster/logs?lines=9999").status_code == 400


@pytest.mark.sweep
def test_a_plain_restart_brings_a_renamed_node_back_with_its_layers(pair):
    a, b = pair.a, pair.b
    load(a, MODEL, split=["a", "b"], context=256)
    pair.at_a.configure("name", "gaming", node="b")
    for flag in ("--name", "--memory", "--threads"):
        del b.argv[b.argv.index(flag) : b.argv.index(flag) + 2]
    a.stop()
    b.name = "gaming"
    b.restart()
    a.restart()
    pair.nodes.wait_ready()
    eventually(lambda: serving(a) == [["a", "gaming"]])
    assert "Remembered: name gaming, memory 2G" in b.log()
