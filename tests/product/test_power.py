"""Real nodes that sleep, wake and stay awake. Packets stay within the tests' own namespaces."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import psutil
import pytest

from potluck.mesh import wake
from tests.product.asking import eventually, load, placements, say, succeed
from tests.support import real_models
from tests.support.network import Network
from tests.support.nodes import Nodes

needs_namespaces = pytest.mark.skipif(not Network.available(), reason="It needs namespaces.")


def mac_of(host):
    shown = subprocess.check_output(host.wrap(["ip", "-json", "link", "show", "eth0"]))
    return json.loads(shown)[0]["address"].replace(":", "")


def magic(host):
    return b"\xff" * 6 + bytes.fromhex(mac_of(host)) * 16


def listener(host):
    """It stands for a sleeping network card."""
    udp = host.call(lambda: socket.socket(type=socket.SOCK_DGRAM))
    udp.bind(("0.0.0.0", 9))
    udp.settimeout(60)
    return udp


def received(udp):
    packets = set()
    udp.settimeout(0.1)
    with contextlib.suppress(TimeoutError):
        while True:
            packets.add(udp.recv(1000))
    udp.settimeout(60)
    return packets


def members(node):
    return {member["name"] for member in node.http.get("/v1/cluster").json()["nodes"]}


@needs_namespaces
def test_the_packet_is_broadcast_only_on_the_sleepers_own_network():
    with Network(2) as network, listener(network.hosts[1]) as card:
        here, there = network.hosts
        near, far = (mac_of(there), "10.77.0.0/24"), ("02aabbccddee", "10.78.0.0/24")
        assert not here.call(lambda: wake.wake("127.0.0.1", [near]))
        assert here.call(lambda: wake.wake("0.0.0.0", [far, near])) == {near}
        assert card.recv(1000) == magic(there) and not received(card)


@needs_namespaces
@pytest.mark.sweep
def test_a_request_wakes_the_members_that_allow_it(tmp_path, tiny):
    with Network(3) as network, Nodes(tmp_path) as nodes, ThreadPoolExecutor() as pool:
        hosts = network.hosts
        # a has no room for layers, so the model can run only on the others.
        a = nodes.start("a", host=hosts[0], memory="257M", flags=["--patience", 20])
        b = nodes.start("b", host=hosts[1], flags=["--allow-wake"])
        c = nodes.start("c", host=hosts[2])
        nodes.wait_ready()
        load(b, tiny, split=["b", "c"], context=512)
        answer = say(a, tiny)
        eventually(lambda: mac_of(hosts[1]) in (a.home / "roster.json").read_text())
        with listener(hosts[1]) as card:
            asleep = [psutil.Process(b.process.pid), *b.children()]
            for process in asleep:
                process.suspend()
            eventually(
                lambda: any(p["state"] == "ready" for p in placements(a)) and "b" not in members(a)
            )
            assert not received(card)
            assert say(a, tiny) == answer and "Waking" not in a.log()  # c serves meanwhile.
            assert card.recv(1000) == magic(hosts[1])
            c.kill()
            eventually(lambda: members(a) == {"a"})
            assert not received(card)
            request = pool.submit(say, a, tiny)
            assert card.recv(1000) == magic(hosts[1])
            for process in asleep:
                process.resume()
            assert request.result() == answer
            assert received(card) <= {magic(hosts[1])}

            succeed(a, "unload", tiny)
            b.stop()
            a.restart()
            nodes.wait_ready()
            with pytest.raises(openai.InternalServerError, match="Wake-on-LAN was sent to b, with"):
                say(a, tiny)
            assert received(card) == {magic(hosts[1])}
            a.restart()
            nodes.wait_ready()
            request = pool.submit(say, a, tiny)
            assert card.recv(1000) == magic(hosts[1])
            b.restart()
            assert request.result() == answer
        assert "Traceback" not in nodes.logs()


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("dbus-daemon"), reason="No D-Bus.")
def test_a_ring_stays_awake_while_it_serves_and_idle_models_unload(tmp_path, nodes, tiny):
    from tests.support.desktop import Desktop

    with Desktop(tmp_path / "a") as first, Desktop(tmp_path / "b") as second:
        a = nodes.start("a", env=first.env, memory="257M", flags=["--keep-alive", "2h"])
        b = nodes.start("b", env=second.env, flags=["--keep-alive", "3s"])
        nodes.wait_ready()
        assert not first.inhibitors and not second.inhibitors
        load(a, tiny, on_demand=True)
        eventually(lambda: not placements(a))  # b holds the layers, and its limit is the shorter.
        ollama.Client(a.url).generate(tiny, "Hi", keep_alive=-1, options={"num_predict": 2})
        eventually(lambda: first.inhibitors and second.inhibitors)
        eventually(lambda: not first.inhibitors and not second.inhibitors, timeout_s=120)
        assert placements(a)  # The request's own word outranks both settings.
        say(a, tiny)
        eventually(lambda: first.inhibitors and second.inhibitors)
        assert b.stop() == 0


@needs_namespaces
@pytest.mark.sweep
def test_bench_names_a_link_that_was_delayed_and_a_machine_that_is_busy(tmp_path):
    model = real_models.gguf_path("135M", "F16")
    with Network(2) as network, Nodes(tmp_path) as nodes:
        a, b = (
            nodes.start(name, host=host, cores=[0], flags=["--no-standby"])
            for name, host in zip("ab", network.hosts, strict=True)
        )
        nodes.wait_ready()
        load(a, model, split=["a", "b"], context=512, speculate=False)

        def findings():
            return " ".join(
                succeed(a, "bench", model, "--prompt-tokens", 1, "--max-tokens", 12)["slow"]
            )

        network.set_delay(100)
        eventually(
            lambda: all(
                link["latency_ms"] > 50 for link in a.http.get("/v1/cluster").json()["links"]
            )
        )
        assert "The link between b and a is slow" in findings()
        network.set_delay(0)
        for process in b.children():
            process.nice(10)  # The nodes share a core, and only b's stage gives way on it.
        with subprocess.Popen(["taskset", "-c", "0", "sh", "-c", "while :; do :; done"]) as busy:
            try:
                assert "b is slow: layers" in findings()
            finally:
                busy.kill()
