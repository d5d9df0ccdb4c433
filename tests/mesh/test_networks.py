"""Discovery and faults on real interfaces, all inside namespaces of our own."""

import socket
import subprocess
import time

import pytest

from tests.mesh.rig import SECRET, eventually, joined
from tests.support.dns import NameServer
from tests.support.network import Network

pytestmark = [
    pytest.mark.netns,
    pytest.mark.skipif(not Network.available(), reason="Needs network namespaces"),
]

OPEN = {"bind": "0.0.0.0", "port": 8374}


def run(host, *commands):
    for command in commands:
        subprocess.run(host.wrap(command.split()), check=True)


def mdns_listener(address):
    listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("", 5353))
    group = socket.inet_aton("224.0.0.251") + socket.inet_aton(address)
    listener.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
    listener.setblocking(False)
    return listener


def drain(listener):
    received = b""
    try:
        while True:
            received += listener.recv(65536)
    except BlockingIOError:
        return received


def test_mdns_finds_members_and_tells_strangers_nothing(rig):
    with Network(4) as net:
        *ours, theirs = net.hosts
        listener = rig.own(theirs.call(lambda: mdns_listener(theirs.address)))
        members = [
            rig.child(f"kitchen-{n}", host=host, discovery=True, **OPEN)
            for n, host in enumerate(ours)
        ]
        joined(*members)
        received = drain(listener)
        assert b"_potluck" in received
        for word in "kitchen", SECRET, members[0].id, socket.gethostname() + "\x05local":
            assert word.encode() not in received

        stranger = rig.child("stranger", host=theirs, secret="another one", discovery=True, **OPEN)
        eventually(lambda: len(stranger.ask("diagnosis")["other_clusters"]) == 3)
        diagnosis = stranger.ask("diagnosis")
        assert diagnosis["multicast"] == "works" and not diagnosis["attempts"]
        advice = " ".join(stranger.ask("advice"))
        for words in "another cluster's secret", "TCP 8374", "WSL2", "Local Network":
            assert words in advice


def test_mdns_finds_members_that_both_have_new_addresses(rig):
    with Network(2) as net:
        a, b = (
            rig.child(name, host=host, discovery=True, **OPEN)
            for name, host in zip("ab", net.hosts, strict=True)
        )
        joined(a, b)
        net.hosts[0].set_address("10.77.0.50")
        net.hosts[1].set_address("10.77.0.51")
        eventually(lambda: b.peers().get(a.id, {}).get("address") == "10.77.0.50:8374")
        assert b.ask("echo", a.id, True) == 300_000


def test_a_name_for_many_members_is_looked_up_as_they_come_and_go(rig):
    with Network(4) as net, NameServer(net.hosts[3]) as dns:
        hosts = [dns.serving(host) for host in net.hosts[:3]]
        members = [rig.child(str(n), "all.test.", host=h, **OPEN) for n, h in enumerate(hosts)]

        def outcomes(member):
            return {a["address"]: a["outcome"] for a in member.ask("diagnosis")["attempts"]}

        eventually(lambda: outcomes(members[0]) == {"all.test.:8374": "no such name"})
        dns.records["all.test"] = [host.address for host in hosts]
        joined(*members)
        own = f"{hosts[0].address}:8374"
        eventually(lambda: outcomes(members[0]).get(own) == "this node's own address")

        # This one is told of nobody, so the others have to look again, though they aren't alone.
        members.pop().close()
        hosts[2].set_address("10.77.0.50")
        new = rig.child("new", host=hosts[2], **OPEN)
        gone = [f"10.77.0.{last}" for last in range(40, 45)]
        dns.records["all.test"][2:] = [*gone, "10.77.0.50"]
        eventually(lambda: all(new.id in member.peers() for member in members))


def test_loss_is_survived_and_a_cut_heals_even_at_a_new_address(rig):
    with Network(2, delay_ms=10) as net:
        a = rig.child("a", host=net.hosts[0], **OPEN)
        b = rig.child("b", *a.addresses, host=net.hosts[1], **OPEN)
        joined(a, b)
        before = b.peers()[a.id]
        assert before["link"]["latency_ms"] >= 10
        net.hosts[0].set_loss(0.05)
        b.ask("start_counting", a.id)
        eventually(lambda: len(a.ask("numbers")) > 400)
        count = b.ask("stop_counting")
        eventually(lambda: a.ask("numbers") == list(range(count)))
        assert b.peers()[a.id]["session_id"] == before["session_id"]

        net.hosts[0].set_loss(0)
        net.hosts[0].cut()
        eventually(lambda: not a.peers() and not b.peers())
        net.hosts[0].set_address("10.77.0.50")
        net.hosts[0].reconnect()
        joined(a, b)
        assert b.peers()[a.id]["address"] == "10.77.0.50:8374"


def test_a_blackout_of_two_seconds_and_a_new_address_cost_no_message(rig):
    with Network(2, delay_ms=10) as net:
        a = rig.child("a", host=net.hosts[0], **OPEN)
        b = rig.child("b", *a.addresses, host=net.hosts[1], **OPEN)
        joined(a, b)
        sessions = a.peers()[b.id]["session_id"], b.peers()[a.id]["session_id"]
        b.ask("start_counting", a.id)
        net.hosts[0].cut()
        time.sleep(2)
        net.hosts[0].reconnect()
        assert b.ask("echo", a.id, False) == 300_000
        time.sleep(1.5)  # For a round of pings, or the two silences would count as one.
        net.hosts[0].set_address("10.77.0.50")
        eventually(lambda: b.peers()[a.id]["address"] == "10.77.0.50:8374")
        count = b.ask("stop_counting")
        eventually(lambda: a.ask("numbers") == list(range(count)))
        assert (a.peers()[b.id]["session_id"], b.peers()[a.id]["session_id"]) == sessions


def test_the_faster_link_wins_and_its_loss_costs_no_message(rig):
    with Network(2, delay_ms=15) as net:
        near, far = net.hosts
        a = rig.child("a", host=near, **OPEN)
        b = rig.child("b", *a.addresses, host=far, **OPEN)
        joined(a, b)
        session = b.peers()[a.id]["session_id"]
        b.ask("start_counting", a.id)

        run(near, f"ip link add cable type veth peer name cable netns {b.process.pid}")
        run(near, "ip address add 10.78.0.1/24 dev cable", "ip link set cable up")
        run(far, "ip address add 10.78.0.2/24 dev cable", "ip link set cable up")
        eventually(lambda: b.peers()[a.id]["address"] == "10.78.0.1:8374")
        assert b.peers()[a.id]["link"]["latency_ms"] < 15
        assert b.ask("echo", a.id, True) == 300_000

        run(near, "ip link set cable down")
        eventually(lambda: b.peers()[a.id]["address"] == a.addresses[0])
        assert b.ask("echo", a.id, True) == 300_000
        count = b.ask("stop_counting")
        eventually(lambda: a.ask("numbers") == list(range(count)))
        assert b.peers()[a.id]["session_id"] == session


def test_a_node_on_loopback_without_discovery_sends_nothing_out(rig):
    with Network(2) as net:
        inside, outside = net.hosts
        listener = rig.own(outside.call(lambda: mdns_listener(outside.address)))
        server = rig.own(outside.call(lambda: socket.create_server((outside.address, 8374))))
        server.setblocking(False)
        a = rig.child("a", outside.address, host=inside)
        eventually(lambda: a.ask("diagnosis")["attempts"][0]["outcome"] == "not tried")
        time.sleep(0.5)
        assert not drain(listener)
        with pytest.raises(BlockingIOError):
            server.accept()
