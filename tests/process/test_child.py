"""Both kinds of inbox, on real pipes."""

import os
import random
import sys
import threading
import time

import pytest

from potluck.process.child import ThreadedInbox, open_inbox
from potluck.process.supervisor import PipeWriter


@pytest.fixture(params=[ThreadedInbox, open_inbox], ids=["threaded", "this system's"])
def ends(request):
    reading, writing = os.pipe()
    left = threading.Event()
    with os.fdopen(reading, "rb", buffering=0) as pipe:
        writer = PipeWriter(os.fdopen(writing, "wb"))
        yield writer, request.param(pipe, left.set), left
        writer.close()
        assert left.wait(10)


def test_messages_of_any_size_come_whole_and_in_order(ends):
    writer, inbox, _ = ends
    rng = random.Random(0)
    sizes = [0, 1, 4096, 65_536, 1 << 20, 5 << 20] * 3
    bodies = [rng.randbytes(size) for size in rng.sample(sizes, len(sizes))]
    for body in bodies:
        writer.send(body)
    taken = []
    while len(taken) < len(bodies):
        taken += inbox.take(wait=True)
    assert [body for _, body in taken] == bodies
    assert inbox.take(wait=False) == []


def test_a_message_that_waited_keeps_its_time_of_arrival(ends):
    writer, inbox, _ = ends
    before_s = time.perf_counter()
    writer.send(b"batch")
    while inbox.empty():
        time.sleep(0.001)
    there_s = time.perf_counter()
    time.sleep(0.02)
    assert before_s <= inbox.get()[0] <= there_s


def test_a_message_that_was_waited_for_arrives_when_it_is_whole(ends):
    writer, inbox, _ = ends
    sent = []

    def send():
        writer.send(bytes(64 << 20))  # It returns long before the pipe has carried it all.
        sent.append(time.perf_counter())

    sender = threading.Timer(0.2, send)
    sender.start()
    arrived_s, _ = inbox.get()
    sender.join()
    assert arrived_s > sent[0]


@pytest.mark.skipif(sys.platform != "linux", reason="Scheduling policies are Linux's.")
def test_a_stage_has_the_batch_policy_only_while_it_waits(ends):
    writer, inbox, _ = ends
    policies = []

    def work():
        inbox.get()
        policies.append(os.sched_getscheduler(0))

    stage = threading.Thread(target=work, daemon=True)
    stage.start()
    if not isinstance(inbox, ThreadedInbox):
        deadline = time.monotonic() + 10
        while os.sched_getscheduler(stage.native_id) != os.SCHED_BATCH:
            assert time.monotonic() < deadline
            time.sleep(0.001)
    writer.send(b"batch")
    stage.join()
    assert policies == [os.SCHED_OTHER]


@pytest.mark.skipif(sys.platform != "linux", reason="Scheduling policies are Linux's.")
def test_a_message_that_is_waiting_costs_no_change_of_policy(ends, monkeypatch):
    writer, inbox, _ = ends
    changes = []
    monkeypatch.setattr(os, "sched_setscheduler", lambda *change: changes.append(change))
    writer.send(b"batch")
    assert inbox.get()[1] == b"batch" and not changes


def test_each_result_of_another_thread_wakes_the_reader(ends):
    _, inbox, _ = ends
    for turn in range(200):
        threading.Timer(turn % 3 / 1000, inbox.post, [b"%d" % turn]).start()
        assert [body for _, body in inbox.take(wait=True)] == [b"%d" % turn]
        assert inbox.empty()


def test_it_leaves_when_the_pipe_closes_though_nobody_reads(ends):
    writer, _, left = ends
    writer.send(b"unread")
    assert not left.wait(0.05)
    writer.close()
    assert left.wait(10)
