import asyncio
import random
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from potluck.core.errors import (
    DoesNotFitError,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.core.protocol import Method
from potluck.mesh.protocol import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES
from tests.mesh.rig import closed_address, eventually, joined, method, request


@pytest.fixture
def pair(rig):
    a = rig.mesh("a")
    b = rig.mesh("b", *a.addresses())
    joined(a, b)
    return a, b


@pytest.fixture(params=["remote", "itself"])
def ends(request, rig):
    return request.getfixturevalue("pair") if request.param == "remote" else (rig.mesh("a"),) * 2


def test_a_relayed_message_to_this_node_is_handled_on_the_senders_thread(ends):
    a, b = ends
    got = []
    b.on("x", lambda *message: got.append((*message, threading.get_ident())))
    a.relay(b.id, "x", b"row")
    sender, payload, thread = eventually(lambda: got)[0]
    assert (sender, payload) == (a.id, b"row")
    assert (thread == threading.get_ident()) == (a is b)


def test_a_network_thread_keeps_its_state_from_one_message_to_the_next(pair):
    a, b = pair
    local, found = threading.local(), []

    def handle(_sender, _payload):
        found.append((threading.get_native_id(), hasattr(local, "seen")))
        local.seen = True

    b.on("x", handle)
    for _ in range(50):
        a.send(b.id, "x", b"")
    eventually(lambda: len(found) == 50)
    assert sum(not seen for _, seen in found) == len(dict(found)) < 50


def test_forwarding_a_message_runs_code_in_four_files(pair):
    a, b = pair
    files, returned = set(), []

    def forward(sender, payload):
        files.update(frame.filename for frame in traceback.extract_stack())
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        b.relay(sender, "back", payload)
        sys.setprofile(None)
        returned.append(sender)

    b.on("there", forward)
    a.send(b.id, "there", bytes(8192))
    eventually(lambda: returned)
    ran = {path.name for path in map(Path, files) if path.parts[-3:-1] == ("potluck", "mesh")}
    assert ran == {"mesh.py", "stream.py", "transport.py", "protocol.py"}


def test_messages_of_every_size_keep_their_order_across_channels(ends):
    a, b = ends
    rng = random.Random(1)
    sizes = [0, 1, 8192] * 200 + [MAX_PAYLOAD_BYTES + d for d in (-1, 0, 1)] + [MAX_MESSAGE_BYTES]
    rng.shuffle(sizes)
    sent = [(a.id, rng.choice("xy"), rng.randbytes(size)) for size in sizes]
    got = []
    for channel in "xy":
        b.on(channel, lambda sender, payload, c=channel: got.append((sender, c, payload)))
    for _, channel, payload in sent:
        a.send(b.id, channel, payload)
    eventually(lambda: len(got) >= len(sent))
    assert all(x == y for x, y in zip(got, sent, strict=True))
    with pytest.raises(InvalidRequestError, match="at most"):
        a.send(b.id, "x", bytes(MAX_MESSAGE_BYTES + 1))


def test_handlers_may_send_and_may_fail(ends):
    a, b = ends
    got = []
    b.on("bad", lambda *_: 1 / 0)
    b.on("there", lambda sender, payload: b.send(sender, "back", payload * 1000))
    a.on("back", lambda _, payload: got.append(len(payload)))
    a.send(b.id, "bad", b"")
    a.send(b.id, "nobody listens", b"")
    for size in range(200):
        a.send(b.id, "there", bytes(size))
    eventually(lambda: len(got) == 200)
    assert got == [size * 1000 for size in range(200)]


def test_requests_get_their_own_responses_and_errors(ends):
    a, b = ends

    def refuse(payload):
        raise DoesNotFitError(f"No room for {payload.decode()}")

    release = threading.Event()
    b.serve_blocking(method("refuse"), refuse)
    b.serve_blocking(method("crash"), lambda *_: 1 / 0)
    b.serve_blocking(method("slow"), lambda *_: release.wait() and b"")
    payloads = [bytes([n]) * n * 5000 for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda p: request(a, b.id, "echo", p, 30, bulk=len(p) % 3 == 0), payloads
        )
        assert list(responses) == payloads
    with pytest.raises(DoesNotFitError, match=f"No room for {a.id}"):
        request(a, b.id, "refuse", a.id.encode(), 30)
    with pytest.raises(PotluckError, match="ZeroDivisionError"):
        request(a, b.id, "crash", b"", 30)
    with pytest.raises(UnavailableError, match="doesn't serve"):
        request(a, b.id, "unknown", b"", 30)
    with pytest.raises(UnavailableError, match="didn't answer slow"):
        request(a, b.id, "slow", b"", 0.05)
    release.set()
    with pytest.raises(UnavailableError, match="out of reach"):
        a.send("nobody", "x", b"")


def test_hundreds_of_calls_wait_without_a_thread_each(ends):
    a, b = ends
    double = Method("double", int, tuple[int, str], 60)

    async def scenario():
        begun, release = [], asyncio.Event()

        async def handle(number):
            begun.append(number)
            await release.wait()
            return 2 * number, "ok"

        b.serve(double, handle)
        threads = threading.active_count()
        calls = asyncio.gather(*(a.ask(b.id, double, number) for number in range(300)))
        while len(begun) < 300 and not calls.done():
            await asyncio.sleep(0.01)
        assert threading.active_count() < threads + 20
        release.set()
        assert await calls == [(2 * number, "ok") for number in range(300)]
        with pytest.raises(InvalidRequestError, match="can't be read"):
            await a.ask(b.id, double, "not a number")
        with pytest.raises(UnavailableError, match="response can't be read"):
            await a.ask(b.id, Method("double", int, str, 60), 1)

    asyncio.run(scenario())


def test_a_full_bulk_pool_leaves_other_requests_alone(pair):
    a, b = pair
    begun, release = [], threading.Event()
    b.serve_blocking(
        method("file", bulk=True), lambda *_: begun.append(1) or (release.wait() and b"data")
    )
    with ThreadPoolExecutor(40) as pool:
        transfers = [pool.submit(request, a, b.id, "file", b"", 60, bulk=True) for _ in range(40)]
        try:
            eventually(lambda: len(begun) >= 4)
            assert request(a, b.id, "echo", b"hi", 30) == b"hi"
        finally:
            release.set()
        assert {transfer.result() for transfer in transfers} == {b"data"}


def test_a_connection_that_only_one_side_can_dial_serves_both(rig):
    a = rig.mesh("a")
    b = rig.mesh("b", *a.addresses(), advertise=closed_address())
    joined(a, b)
    for bulk in False, True:
        assert request(a, b.id, "echo", b"down", 30, bulk=bulk) == b"down"
        assert request(b, a.id, "echo", b"up", 30, bulk=bulk) == b"up"
    assert [(r.outbound, r.inbound) for r in a.diagnosis().peers] == [(False, True)]
    assert [(r.outbound, r.inbound) for r in b.diagnosis().peers] == [(True, False)]
    assert "can't dial b" in a.diagnosis().advice()[0]


def test_losing_the_connection_in_use_loses_no_message(rig):
    relays = rig.relay(), rig.relay()
    a = rig.mesh("a", advertise=closed_address())
    for relay in relays:
        relay.target = f"127.0.0.1:{a.port}"
    b = rig.mesh("b", *(relay.address for relay in relays), advertise=closed_address())
    eventually(lambda: sum(t.outcome == "connected" for t in b.diagnosis().attempts) == 2)
    before, got = b.peers()[a.id], []
    in_use = next(relay for relay in relays if relay.address == before.address)

    def take(_, payload):
        got.append(int.from_bytes(payload[:4]))
        if len(got) == 100:
            in_use.close()

    a.on("number", take)
    for number in range(1000):
        b.send(a.id, "number", number.to_bytes(4) + bytes(20_000))
    eventually(lambda: len(got) >= 1000)
    assert got == list(range(1000))
    after = b.peers()[a.id]
    assert after.session_id == before.session_id and after.address != before.address


def test_what_is_sent_just_before_closing_arrives(pair):
    a, b = pair
    got = []
    b.on("bye", lambda _, payload: got.append(payload))
    a.send(b.id, "bye", b"so long")
    a.close()
    eventually(lambda: got and not b.peers())
    with pytest.raises(UnavailableError):
        a.send(b.id, "bye", b"")
