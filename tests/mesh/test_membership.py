import http.server
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.mesh.diagnosis import Outcome, Source
from potluck.mesh.identity import MEMBERS_FILE, belongs_to_cluster, load_identity
from tests.mesh.rig import closed_address, eventually, joined, outcomes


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
    assert Source.REMEMBERED in {attempt.source for attempt in c.diagnosis().attempts}


def test_a_member_that_starts_later_is_found_despite_a_damaged_address_file(rig):
    address = closed_address()
    (rig.folder / "a").mkdir()
    (rig.folder / "a" / MEMBERS_FILE).write_text("{")
    a = rig.mesh("a", address)
    eventually(lambda: outcomes(a)[address] == Outcome.REFUSED)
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
        waiting = pool.submit(a.request, child.id, "hang", b"", 120)
        a.request(child.id, "echo", b"", 30)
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
    assert a.peers()[child.id].bond == before.bond

    process.suspend()
    megabyte = bytes(1 << 20)
    with pytest.raises(UnavailableError, match="isn't keeping up"):
        for _ in range(1000):
            a.send(child.id, "unheard", megabyte)
    assert a.request(b.id, "echo", b"hi", 30) == b"hi"
    assert child.id in a.peers()  # So neither of those waited for it to be given up.
    joined(a, b)

    process.resume()
    joined(a, b, child)
    eventually(lambda: child.id in a.peers() and a.id in child.peers())
    after = a.peers()[child.id]
    assert after.incarnation == before.incarnation and after.bond != before.bond
    assert a.request(child.id, "echo", b"back", 30) == b"back"


def test_exit_without_close_and_with_a_stuck_handler(rig):
    child = rig.child("child")
    a = rig.mesh("a", *child.addresses)
    joined(a, child)
    with pytest.raises(UnavailableError):
        a.request(child.id, "hang", b"", 0.2)
    child.process.stdin.close()
    assert child.process.wait(30) == 0


def test_both_sides_name_another_version(rig):
    a = rig.mesh("a", version="engine 1")
    b = rig.mesh("b", *a.addresses(), version="engine 2")
    for mesh, words in (a, "b runs engine 2"), (b, "a runs engine 1"):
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
        closed_address(): Outcome.REFUSED,
        f"127.0.0.1:{web.server_port}": Outcome.NOT_POTLUCK,
        f"127.0.0.1:{silent.getsockname()[1]}": Outcome.NO_ANSWER,
        stranger.addresses()[0]: Outcome.OTHER_SECRET,
        original.addresses()[0]: Outcome.DUPLICATE,
        own: Outcome.SELF,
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
