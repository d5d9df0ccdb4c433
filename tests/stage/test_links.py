"""Two stages' links over real sockets. A queue for each stands for the mesh and for its pipe."""

import queue
import random
import socket
import threading
import time

import numpy as np
import pytest

from potluck.scheduler.protocol import Batch
from potluck.stage import links, protocol
from potluck.stage.connection import Connection, listen, new_key


class End:
    def __init__(self, ring, position, next_host):
        self.queue, self.received, self.meshed = queue.SimpleQueue(), [], 0
        self.post, self.loses = self.queue.put, False

        def write(*parts):
            envelope = b"".join(parts)
            self.meshed += 1
            if not self.loses:
                ring[protocol.read_destination(envelope).position].post(envelope)

        outbox = protocol.Outbox(write)
        outbox.placement = "p"
        self.links = links.Links(position, protocol.Route(2, "127.0.0.1", next_host), self, outbox)

    def pump(self):
        while not self.queue.empty():
            message = protocol.read_message(envelope := self.queue.get(), protocol.STAGE_INPUTS)
            if isinstance(message, protocol.Forward):
                self.received += self.links.in_order((time.perf_counter(), message, envelope))
            elif isinstance(message, protocol.Offer):
                self.links.dial(message)
            else:
                self.links.fall_back()
        self.received += self.links.overdue()


class Pair(list):
    """The head sends, and the first stage receives."""

    def __init__(self, next_host="127.0.0.1"):
        self += [End(self, position, next_host) for position in range(2)]
        self.first, self.head = self
        self.sent = []

    def send(self, size=8):
        self.sent.append(tensor := np.full(size, len(self.sent), np.float32))
        batch = Batch(len(self.sent) - 1, [], [], [], [], [])
        self.head.links.forward(0, batch, (), [tensor], len(self.first.received))
        self.head.links.note_progress(more_in_flight=True)

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            for end in self:
                end.pump()
            time.sleep(0.001)

    def settle(self):
        self.until(lambda: len(self.first.received) >= len(self.sent))
        self.head.links.note_progress(more_in_flight=False)

    def connect(self):
        self.until(lambda: (self.send(), self.settle()) and self.head.links._outgoing)

    def check(self):
        self.settle()
        for sent, (_, forward, envelope) in zip(self.sent, self.first.received, strict=True):
            assert np.array_equal(protocol.read_tensors(envelope, forward.tensors)[0], sent)
        for end in self:
            end.links.close()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(links, "_FIRST_BACKOFF_S", 0.01)


def test_batches_of_any_size_leave_the_mesh_alone_and_are_not_kept():
    (pair := Pair()).connect()
    before = pair.head.meshed
    for size in (1, 1 << 20, 5, 1 << 15, 1 << 21, 0, 3):
        pair.send(size)
    pair.settle()
    pair.send()
    assert pair.head.meshed == before and len(pair.head.links._kept) == 1
    pair.check()


@pytest.mark.parametrize("seed", range(4))
def test_every_batch_arrives_once_and_in_order_however_connections_fail(monkeypatch, seed):
    monkeypatch.setattr(links, "STALL_S", 0.1)
    pair, rng = Pair(), random.Random(seed)
    for fault in rng.sample(["sender", "receiver", "silence", "noise"], 4):
        pair.connect()
        pair.send(rng.choice([8, 1 << 18]))
        outgoing = pair.head.links._outgoing
        if fault == "silence":
            outgoing._write = lambda frame: None
        elif fault == "noise":
            outgoing._write = lambda frame, write=outgoing._write: write(frame[:-1] + b"?")
        else:
            (outgoing if fault == "sender" else pair.first.links._incoming or outgoing).close()
        for _ in range(5):
            pair.send(rng.choice([8, 1 << 18]))
        pair.settle()
    pair.check()


def test_the_mesh_serves_where_no_connection_can_be_made():
    pair = Pair(next_host="127.0.0.2")  # The receiver doesn't listen there.
    for _ in range(20):
        pair.send()
        pair.settle()
    assert pair.head.meshed == 20
    pair.check()


def test_a_batch_that_the_mesh_lost_is_not_waited_for_for_ever(monkeypatch):
    monkeypatch.setattr(links, "STALL_S", 0.05)
    monkeypatch.setattr(links, "_LOST_AFTER_S", 0.2)
    pair = Pair(next_host="127.0.0.2")
    for pair.head.loses in (True, False):
        pair.send()
    pair.until(lambda: pair.first.received)
    assert pair.first.received[0][1].batch.number == 1  # Its runner then fails the placement.
    pair.head.links.close()


def test_a_long_batch_makes_no_other_seem_lost_and_an_old_placement_gets_none_in(monkeypatch):
    monkeypatch.setattr(links, "_LOST_AFTER_S", 0.0)
    pair = Pair(next_host="127.0.0.2")

    def post(placement, number):
        batch = Batch(number, [], [], [], [], [])
        pair.first.post(b"".join(protocol.pack_forward(placement, 0, batch, (), [])))

    post("old", 0)
    post("p", 1)  # What came directly is read before what came through the mesh.
    pair.first.post(protocol.to_stage("p", 0, protocol.FallBack()))
    post("p", 0)
    pair.first.pump()
    assert [forward.batch.number for _, forward, _ in pair.first.received] == [0, 1]
    assert {protocol.read_destination(each[2]).placement for each in pair.first.received} == {"p"}
    pair.head.links.close()


def test_only_the_holder_of_the_key_gets_in_and_nothing_is_readable():
    key, accepted = new_key(), []
    with listen("127.0.0.1") as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=lambda: accepted.append(Connection.accept(listener, key)))
        thread.start()
        with pytest.raises(ConnectionError):
            Connection.dial(*address, new_key())
        with socket.create_connection(address) as echo:  # It returns the listener's own proof.
            echo.sendall(echo.recv(16))
            assert echo.recv(1) == b""
        sender = Connection.dial(*address, key)
        thread.join()
    (receiver,) = accepted
    sender.send([b"a secret ", b"activation"])
    frame = receiver._socket.recv(100, socket.MSG_PEEK)
    assert b"secret" not in frame
    sender._socket.sendall(frame)  # A repeat ends the connection.
    assert list(receiver.envelopes()) == [b"a secret activation"]
