"""Channels whose packets the test carries itself."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.jobs.channel import WINDOW_BYTES, Channel, Gone, Interrupted
from potluck.jobs.protocol import Ended, Fragment
from tests.jobhost.rig import until
from tests.support.channels import channels


def channel_of(address, emit):
    facts = {"node": address, "host": "", "may_run_code": False}
    return Channel(emit, address=address, leader="a", **facts)


def fragments(packets):
    return [each for each in list(packets) if isinstance(each, Fragment)]


@given(
    st.lists(st.tuples(st.sampled_from("xy"), st.integers(0, 300_000)), max_size=8), st.randoms()
)
def test_whatever_overtakes_what_every_message_is_read_in_order_before_the_end(messages, shuffler):
    packets = []
    a, b = channel_of("a", packets.append), channel_of("b", lambda _: None)
    sent = [(topic, random.Random(size).randbytes(size)) for topic, size in messages]
    for topic, body in sent:
        a.send("b", topic, body)
    packets = [*fragments(packets), Ended("a", "b", "It ended.", len(fragments(packets)))]
    shuffler.shuffle(packets)
    for each in packets:
        assert b.gone("a") is None
        b.deliver(each)
    for topic, body in sorted(sent, key=lambda message: message[0]):
        assert b.receive(topic, "a", 0).body == body
    with pytest.raises(Gone, match="It ended"):
        b.receive("x", "a")


def test_a_sender_stops_at_its_window_until_fragments_arrive_or_the_receiver_is_gone():
    packets = []
    a = channel_of("a", packets.append)
    b = channel_of("b", a.deliver)

    def sent_bytes():
        return sum(len(fragment.payload) for fragment in fragments(packets))

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(a.send, "b", "x", bytes(4 * WINDOW_BYTES))
        until(lambda: sent_bytes() > 0.99 * WINDOW_BYTES)
        for fragment in fragments(packets):
            b.deliver(fragment)
        until(lambda: sent_bytes() > 1.98 * WINDOW_BYTES)
        a.deliver(Ended("b", "a", "It is out of reach."))
        assert isinstance(sending.exception(), Gone)
    assert sent_bytes() < 2.1 * WINDOW_BYTES


def test_only_what_could_hold_up_a_model_takes_the_bulk_connection():
    packets = []
    a = channel_of("a", packets.append)
    b = channel_of("b", a.deliver)
    for size in [100] * 1000 + [100_000, 100]:
        a.send("b", "x", bytes(size))
        b.deliver(packets[-1])
    assert [len(fragment.payload) for fragment in fragments(packets) if fragment.bulk] == [100_000]
    for _ in range(10):  # A flood of small ones is a transfer too.
        a.send("b", "x", bytes(10_000))
    assert packets[-1].bulk


def test_an_interrupt_frees_waiters_and_spares_other_topics():
    a, b = channels(2)
    with pytest.raises(TimeoutError):
        b.receive("round 1/x", timeout_s=0)
    a.send(b.address, "round 2/x", b"kept")
    threading.Timer(0.05, b.interrupt, ["round 1/"]).start()
    with pytest.raises(Interrupted):
        b.receive("round 1/x")
    assert b.receive("round 2/x").body == b"kept"
