"""Signals, strangers and bad input: one clear message, and nothing hangs or is left behind."""

import re
import signal
import socket
import sys
from pathlib import Path

import openai
import psutil
import pytest
from gguf import GGUFValueType

from potluck.models.files import Folder
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Single
from tests.engine.chain import header_of
from tests.product.asking import (
    client,
    endless,
    eventually,
    load,
    placements,
    refusal,
    say,
    succeed,
)
from tests.support import real_models
from tests.support.blueprints import without_a_cut
from tests.support.hub import StandInHub
from tests.support.network import Network
from tests.support.nodes import cap_with
from tests.support.random_models import random_model


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", ["interrupt", "terminate", "kill"])
def test_no_child_outlives_its_node(nodes, tiny, how):
    if how == "interrupt" and sys.platform == "win32":
        pytest.skip("Windows can't send one process a Ctrl-C.")
    node = nodes.start("a")
    nodes.wait_ready()
    load(node, tiny)
    stream, children = endless(node, tiny), node.children()
    assert children
    if how == "interrupt":
        node.process.send_signal(signal.SIGINT)
    else:
        getattr(node.process, how)()
    status = node.process.wait(20)
    eventually(lambda: all(map(ended, children)), timeout_s=10)
    assert "Traceback" not in node.log() and (how == "kill" or status == 0)
    stream.close()


def test_an_invitation_joins_and_a_stranger_is_told_why_it_cannot(nodes):
    own_secret = {"POTLUCK_SECRET": None}
    first = nodes.start("first", env=own_secret)
    nodes.wait_ready()
    line = first.cli("invite").stdout.split()
    assert line[:3] == ["potluck", "up", "--join"]
    second = nodes.start("second", env=own_secret, peers=[], flags=line[2:])
    nodes.wait_ready()
    second.argv = second.argv[:-2]
    second.restart()
    nodes.wait_ready()

    stranger = nodes.start("stranger", peers=[first])
    nodes.wait_ready([stranger])
    eventually(lambda: "another cluster's secret" in stranger.cli("status").stdout)
    assert "first" not in stranger.http.get("/v1/cluster").text + stranger.log()
    assert "stranger" not in first.http.get("/v1/cluster").text
    assert line[3] not in nodes.logs() and nodes.secret not in nodes.logs()


def test_the_key_guards_every_route_but_health(nodes):
    node = nodes.start("a", env={"POTLUCK_API_KEY": "open sesame"})
    eventually(lambda: "is up" in node.log())
    assert node.http.get("/health").status_code == 200
    for path in ("/v1/cluster", "/v1/models", "/v1/chat/completions", "/nowhere"):
        assert node.http.get(path).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        client(node, "wrong").models.list()
    assert list(client(node, "open sesame").models.list()) == []
    assert succeed(node, "status")["node"] == "a"


@pytest.mark.parametrize("flag", ["--port", "--mesh-port"])
def test_a_busy_port_is_named(nodes, flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        node = nodes.start("a", flags=[flag, port])
        assert node.process.wait(60) == 1
    assert str(port) in node.log() and flag in node.log() and "Traceback" not in node.log()


def test_bad_models_get_one_clear_message_and_the_cluster_serves_on(nodes, tiny, tmp_path):
    with StandInHub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub cache"}
        a, _ = (nodes.start(name, memory=cap_with(40, tiny), env=env) for name in "ab")
        nodes.wait_ready()
        assert "nobody/nothing" in refusal(a, "run", "nobody/nothing", "Hi")
    load(a, tiny, context=512)
    truncated, foreign, big, whole = (tmp_path / f"{n}.gguf" for n in range(4))
    truncated.write_bytes(Path(tiny).read_bytes()[:-5000])
    foreign.write_text("<!DOCTYPE html><html></html>")
    random_model(big, layers=8, width=512, heads=8, feed_forward=2048)
    # It fits the two nodes together, but neither alone.
    random_model(whole, without_a_cut, layers=6, width=384, feed_forward=1536)
    assert "truncated" in refusal(a, "load", truncated)
    assert "HTML page" in refusal(a, "load", foreign)
    assert "no model at" in refusal(a, "load", tmp_path / "missing.gguf")
    assert "MiB" in refusal(a, "load", big)
    assert "can't be split" in refusal(a, "load", whole, "--split", "a,b")
    assert re.search("gemma4 model can't be split.*MiB on one device", refusal(a, "load", whole))
    assert "nowhere" in refusal(a, "load", tiny, "--split", "a,nowhere")
    assert "--context" in refusal(a, "load", tiny, "--context", "lots", status=2)
    assert [placement["state"] for placement in placements(a)] == ["ready"]
    assert say(a, tiny)


def test_a_very_long_word_does_not_overflow_a_recursive_tokenizer(nodes, tmp_path):
    source, path = real_models.gguf_path("135M", "Q8_0"), tmp_path / "recursive.gguf"
    header, offsets = header_of(source)
    # libllama has no splitter of its own for this one, and falls back on std::regex.
    header.metadata["tokenizer.ggml.pre"] = Single(GGUFValueType.STRING, "deepseek-llm")
    files = Folder(source.parent)
    write_gguf(path, header, lambda t: files.stream(source.name, offsets[t.name], t.nbytes))
    node = nodes.start("a")
    nodes.wait_ready()
    load(node, path, context=1024)
    for repeats, message in ((24_000, "context holds"), (26_000, "Break it up")):
        with pytest.raises(openai.BadRequestError, match=message):
            say(node, str(path), "ACGT" * repeats)
    assert [placement["state"] for placement in placements(node)] == ["ready"]


@pytest.mark.skipif(not Network.available(), reason="Mounting needs root on Linux.")
def test_a_full_disk_is_named_and_the_node_serves_on(nodes, tiny, tmp_path):
    big = tmp_path / "repo" / "big-F32.gguf"
    big.parent.mkdir()
    random_model(big, layers=8, width=512, heads=8, feed_forward=2048)
    node = nodes.start("a")
    nodes.start("b")
    nodes.wait_ready()
    node.stop()
    mount = 'mount -t tmpfs -o size=8m none "$POTLUCK_HOME/models" && exec "$@"'
    node.argv = ["unshare", "--mount", "sh", "-c", mount, "sh", *node.argv]
    with StandInHub() as hub:
        hub.publish("org/big", big.parent)
        node.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub cache"}
        node.restart()
        nodes.wait_ready()
        assert "Free some space" in refusal(node, "load", "org/big", "--split", "a,b")
    load(node, tiny, split=["a", "b"], context=512)
    assert say(node, tiny)
