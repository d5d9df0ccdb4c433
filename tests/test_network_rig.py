"""The test network does what the tests and benchmarks on it take for granted."""

import contextlib
import http.server
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.network import Network

pytestmark = [
    pytest.mark.netns,
    pytest.mark.skipif(not Network.available(), reason="can't make network namespaces"),
]
PORT = 5000


@pytest.fixture
def net():
    with Network(3) as network:
        yield network


@pytest.fixture
def sockets(net):
    with contextlib.ExitStack() as stack:
        made = [host.call(lambda: socket.socket(type=socket.SOCK_DGRAM)) for host in net.hosts]
        for sock in made:
            stack.enter_context(sock).bind(("", PORT))
            sock.settimeout(10)
        yield made


def least_round_trip_ms(net, sockets, source, target):
    times = []
    for _ in range(5):
        start = time.monotonic()
        sockets[source].sendto(b"ping", (net.hosts[target].address, PORT))
        sockets[target].sendto(*sockets[target].recvfrom(16))
        sockets[source].recv(16)
        times.append(time.monotonic() - start)
    return 1000 * min(times)


def send_numbers(net, sockets, count):
    """Returns those that arrive at the second host."""
    for number in range(count):
        sockets[0].sendto(bytes([number]), (net.hosts[1].address, PORT))
    arrived = []
    sockets[1].settimeout(0.5)
    with contextlib.suppress(TimeoutError):
        while len(arrived) < count:
            arrived += sockets[1].recv(1)
    return arrived


def test_delay_is_one_way_and_changes_while_running(net, sockets):
    net.set_delay(20)
    assert 40 <= least_round_trip_ms(net, sockets, 0, 1) < 70
    net.set_delay([0, 0, 30])
    assert least_round_trip_ms(net, sockets, 0, 1) < 30
    assert 60 <= least_round_trip_ms(net, sockets, 2, 1) < 100


def test_jitter_keeps_order(net, sockets):
    net.set_delay(20, jitter_ms=15)
    assert send_numbers(net, sockets, 100) == list(range(100))


def test_cut_reconnect_and_loss(net, sockets):
    assert send_numbers(net, sockets, 1) == [0]
    net.hosts[1].cut()
    assert send_numbers(net, sockets, 10) == []
    net.hosts[1].reconnect()
    assert send_numbers(net, sockets, 10) == list(range(10))
    net.hosts[0].set_loss(0.5)
    assert 25 < len(send_numbers(net, sockets, 100)) < 75


def test_a_new_address_replaces_the_old(net, sockets):
    net.hosts[1].set_address("10.77.0.99")
    sockets[1].sendto(b"hello", (net.hosts[0].address, PORT))
    assert sockets[0].recvfrom(16) == (b"hello", ("10.77.0.99", PORT))


def test_multicast_reaches_every_host(net, sockets):
    group = "224.0.0.251"
    for host, sock in zip(net.hosts, sockets, strict=True):
        membership = socket.inet_aton(group) + socket.inet_aton(host.address)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
    sockets[0].sendto(b"anyone?", (group, PORT))
    assert [sock.recv(16) for sock in sockets[1:]] == [b"anyone?"] * 2


def test_http_reaches_the_loopback_of_one_host(net):
    address = ("127.0.0.1", PORT)
    handler = http.server.BaseHTTPRequestHandler
    with net.hosts[0].call(lambda: http.server.HTTPServer(address, handler)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        here, there = (httpx.Client(transport=host.transport()) for host in net.hosts[:2])
        assert here.get(f"http://127.0.0.1:{PORT}").status_code == 501
        with pytest.raises(httpx.ConnectError):
            there.get(f"http://127.0.0.1:{PORT}")


def test_a_killed_owner_leaves_nothing_behind():
    script = """
import subprocess, time
from tests.support.network import Network
with Network(1) as net:
    subprocess.Popen(net.hosts[0].wrap(["sh", "-c", "echo started; exec sleep 100"]))
    time.sleep(100)
"""
    root = Path(__file__).parent.parent
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=root, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        switch_and_guest = psutil.Process(owner.pid).children()
        owner.kill()
    assert len(switch_and_guest) == 2
    assert psutil.wait_procs(switch_and_guest, timeout=20)[1] == []
