"""Mailboxes whose parcels the test carries itself."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.jobs.channel import WINDOW_BYTES, FragmentChannel, Gone, Interrupted
from potluck.jobs.protocol import Ended, Fragment
from tests.jobhost.rig import until
from tests.support.channels import channels


def mailbox(address, emit):
    facts = {"node": address, "host": "", "threads": 1, "may_run_code": False}
    return FragmentChannel(emit, address=address, leader="a", **facts)


def parcels(mail):
    return [each for each in list(mail) if isinstance(each, Fragment)]


@given(
    st.lists(st.tuples(st.sampled_from("xy"), st.integers(0, 300_000)), max_size=8), st.randoms()
)
def test_whatever_overtakes_what_every_letter_is_read_in_order_before_the_end(letters, chance):
    mail = []
    a, b = mailbox("a", mail.append), mailbox("b", lambda _: None)
    sent = [(topic, random.Random(size).randbytes(size)) for topic, size in letters]
    for topic, body in sent:
        a.send("b", topic, body)
    mail = [*parcels(mail), Ended("a", "b", "It ended.", len(parcels(mail)))]
    chance.shuffle(mail)
    for each in mail:
        assert b.gone("a") is None
        b.deliver(each)
    for topic, body in sorted(sent, key=lambda letter: letter[0]):
        assert b.receive(topic, "a", 0).body == body
    with pytest.raises(Gone, match="It ended"):
        b.receive("x", "a")


def test_a_sender_stops_at_its_window_until_parcels_arrive_or_the_receiver_is_gone():
    mail = []
    a = mailbox("a", mail.append)
    b = mailbox("b", a.deliver)

    def sent_bytes():
        return sum(len(parcel.payload) for parcel in parcels(mail))

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(a.send, "b", "x", bytes(4 * WINDOW_BYTES))
        until(lambda: sent_bytes() > 0.99 * WINDOW_BYTES)
        for parcel in parcels(mail):
            b.deliver(parcel)
        until(lambda: sent_bytes() > 1.98 * WINDOW_BYTES)
        a.deliver(Ended("b", "a", "It is out of reach."))
        assert isinstance(sending.exception(), Gone)
    assert sent_bytes() < 2.1 * WINDOW_BYTES


def test_only_what_could_hold_up_a_model_takes_the_bulk_connection():
    mail = []
    a = mailbox("a", mail.append)
    b = mailbox("b", a.deliver)
    for size in [100] * 1000 + [100_000, 100]:
        a.send("b", "x", bytes(size))
        b.deliver(mail[-1])
    assert [len(parcel.payload) for parcel in parcels(mail) if parcel.bulk] == [100_000]
    for _ in range(10):  # A flood of small ones is a transfer too.
        a.send("b", "x", bytes(10_000))
    assert mail[-1].bulk


def test_an_interrupt_frees_waiters_and_spares_other_topics():
    a, b = channels(2)
    with pytest.raises(TimeoutError):
        b.receive("round 1/x", timeout_s=0)
    a.send(b.address, "round 2/x", b"kept")
    threading.Timer(0.05, b.interrupt, ["round 1/"]).start()
    with pytest.raises(Interrupted):
        b.receive("round 1/x")
    assert b.receive("round 2/x").body == b"kept"
