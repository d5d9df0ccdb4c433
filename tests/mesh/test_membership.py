import http.server
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.mesh import stream
from potluck.mesh.addresses import MEMBERS_FILE
from potluck.mesh.diagnosis import AddressSource, DialOutcome
from potluck.mesh.identity import belongs_to_cluster, load_identity
from tests.mesh.rig import closed_address, eventually, joined, outcomes, request


def test_one_address_gives_a_full_mesh_that_forms_again_after_a_restart(rig):
    a = rig.mesh("a", secret=None)
    assert not belongs_to_cluster(rig.folder / "a")
    secret = load_identity(rig.folder / "a", None).secret
    b = rig.mesh("b", f"localhost:{a.port}", secret=secret)
    c = rig.mesh("c", *b.addresses(), secret=secret)
    joined(a, b, c)
    eventually(lambda: belongs_to_cluster(rig.folder / "a"))
    before = a.peers()[c.id]
    assert before.name == "c" and before.link.latency_ms > 0
    c.close()
    joined(a, b)

    c = rig.mesh("c", secret=None)  # On another port, and told of nobody.
    joined(a, b, c)
    assert a.peers()[c.id].incarnation == c.incarnation != before.incarnation
    assert AddressSource.REMEMBERED in {attempt.source for attempt in c.diagnosis().attempts}


def test_a_member_that_starts_later_is_found_despite_a_damaged_address_file(rig):
    address = closed_address()
    (rig.folder / "a").mkdir()
    (rig.folder / "a" / MEMBERS_FILE).write_text("{")
    a = rig.mesh("a", address)
    eventually(lambda: outcomes(a)[address] == DialOutcome.REFUSED)
    joined(a, rig.mesh("b", port=int(address.split(":")[1])))


def test_ipv6(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("No IPv6 loopback")
    a = rig.mesh("a", bind="::1")
    b = rig.mesh("b", f"[::1]:{a.port}", bind="[::1]")
    joined(a, b)
    assert a.peers()[b.id].address == f"[::1]:{b.port}"


def test_a_killed_peer_goes_and_fails_its_requests(rig):
    child = rig.child("child")
    a = rig.mesh("a", *child.addresses)
    joined(a, child)
    seen = []
    a.on_peers(lambda: seen.append(list(a.peers())))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(request, a, child.id, "hang", b"", 120)
        request(a, child.id, "echo", b"", 30)
        child.close()
        with pytest.raises(UnavailableError, match="has left"):
            waiting.result()
    eventually(lambda: [] in seen)
    again = rig.child("child")
    eventually(lambda: seen[-1] == [again.id])


def test_a_stall_is_survived_and_a_freeze_is_a_death_that_blocks_nobody(rig):
    child = rig.child("child")
    a, b = rig.mesh("a", *child.addresses), rig.mesh("b", *child.addresses)
    joined(a, b, child)
    process, before = psutil.Process(child.process.pid), a.peers()[child.id]
    process.suspend()
    for number in range(300):
        a.send(child.id, "number", number.to_bytes(4) + bytes(50_000))
    time.sleep(2)
    process.resume()
    eventually(lambda: child.ask("numbers") == list(range(300)))
    assert a.peers()[child.id].session_id == before.session_id

    their_session = child.peers()[a.id]["session_id"]
    process.suspend()
    megabyte = bytes(1 << 20)
    for _ in range(20):
        a.send(child.id, "unheard", megabyte)
    assert request(a, b.id, "echo", b"hi", 30) == b"hi"
    assert child.id in a.peers()  # So neither of those waited for it to be given up.
    joined(a, b)

    process.resume()  # As a machine wakes from sleep, unaware that it was given up.
    joined(a, b, child)
    eventually(lambda: child.id in a.peers() and a.id in child.peers())
    after = a.peers()[child.id]
    assert after.incarnation == before.incarnation and after.session_id != before.session_id
    assert child.peers()[a.id]["session_id"] != their_session
    assert request(a, child.id, "echo", b"back", 30) == b"back"


def test_a_message_refused_for_its_backlog_changes_the_session_on_both_sides(rig, monkeypatch):
    a = rig.mesh("a")
    b = rig.mesh("b", *a.addresses())
    joined(a, b)
    before = {a: a.peers()[b.id], b: b.peers()[a.id]}
    monkeypatch.setattr(stream, "MAX_BACKLOG_BYTES", 100_000)
    with pytest.raises(UnavailableError, match="isn't keeping up"):
        a.send(b.id, "unheard", bytes(200_000))
    for mesh, old in before.items():
        eventually(
            lambda mesh=mesh, old=old: mesh.peers().get(old.id, old).session_id != old.session_id
        )


def test_a_link_that_only_one_side_can_dial_works_both_ways_and_is_named(rig):
    a = rig.mesh("a")
    b = rig.mesh("b", *a.addresses(), advertise=closed_address())
    joined(a, b)
    for bulk in False, True:
        assert request(a, b.id, "echo", b"hi", 30, bulk=bulk) == b"hi"
    assert "This node can't dial b" in a.diagnosis().advice()[0]
    assert "a can't dial this node" in b.diagnosis().advice()[0]


def test_silent_strangers_keep_no_member_out(rig):
    a = rig.mesh("a")
    silent = [rig.own(socket.create_connection(("127.0.0.1", a.port))) for _ in range(20)]
    joined(a, rig.mesh("b", *a.addresses()))
    silent[-1].setblocking(False)
    with pytest.raises(BlockingIOError):  # It wasn't their timing out that let b in.
        silent[-1].recv(1)


def test_exit_without_close_and_with_a_stuck_handler(rig):
    child = rig.child("child")
    a = rig.mesh("a", *child.addresses)
    joined(a, child)
    with pytest.raises(UnavailableError):
        request(a, child.id, "hang", b"", 0.2)
    child.process.stdin.close()
    assert child.process.wait(30) == 0


def test_both_sides_name_another_version(rig):
    a = rig.mesh("a", version="engine 9")
    b = rig.mesh("b", *a.addresses(), version="engine 10")
    at_a = "b runs engine 10, and this node engine 9, so upgrade this node"
    for mesh, words in (a, at_a), (b, "a runs engine 9, and this node engine 10, so upgrade a"):
        eventually(lambda m=mesh, w=words: w in " ".join(m.diagnosis().advice()))
        assert not mesh.peers()


def test_a_lone_node_says_what_it_tried(rig):
    web = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=web.serve_forever, daemon=True).start()
    silent = rig.own(socket.create_server(("127.0.0.1", 0)))
    stranger, original = rig.mesh("stranger", secret="another secret"), rig.mesh("original")
    shutil.copytree(rig.folder / "original", rig.folder / "a")
    own = closed_address()
    expected = {
        closed_address(): DialOutcome.REFUSED,
        f"127.0.0.1:{web.server_port}": DialOutcome.NOT_POTLUCK,
        f"127.0.0.1:{silent.getsockname()[1]}": DialOutcome.NO_ANSWER,
        stranger.addresses()[0]: DialOutcome.OTHER_SECRET,
        original.addresses()[0]: DialOutcome.DUPLICATE,
        own: DialOutcome.SELF,
    }
    a = rig.mesh("a", *expected, port=int(own.split(":")[1]))
    try:
        eventually(lambda: expected.items() <= outcomes(a).items())
    finally:
        web.shutdown()
        web.server_close()
    advice = "\n".join(a.diagnosis().advice())
    assert all(address in advice for address in expected) and "loopback only" in advice
    assert not a.peers()


@pytest.mark.parametrize(
    ("peers", "settings", "flag"),
    [
        ((), {"bind": "den:80"}, "--bind"),
        ((), {"port": 70_000}, "--mesh-port"),
        (("http://den:80",), {}, "--peer"),
        (("den:0",), {}, "--peer"),
        ((), {"advertise": "0.0.0.0:5"}, "--advertise"),
    ],
)
def test_a_bad_setting_names_its_flag(rig, peers, settings, flag):
    with pytest.raises(InvalidRequestError, match=flag):
        rig.mesh("a", *peers, **settings)


def test_a_busy_port_names_its_flag_and_closing_frees_it(rig):
    a = rig.mesh("a")
    with pytest.raises(InvalidRequestError, match=r"in use.*--mesh-port"):
        rig.mesh("b", port=a.port)
    a.close()
    assert rig.mesh("b", port=a.port).port == a.port
