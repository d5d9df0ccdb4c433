"""The worker pool and the status reporter that both kinds of job use."""

import msgspec
import pytest

from potluck.jobs import pool as pools
from potluck.jobs.pool import Backoff, WorkerPool, send_report
from potluck.jobs.protocol import COMMANDS, WorkerMessage
from potluck.jobs.status import StatusReporter
from tests.support.channels import ThreadLeaderContext, node_resources


class Number(WorkerMessage, frozen=True):
    value: int


DECODER = msgspec.msgpack.Decoder(Number)


def wait_for_ever(channel):
    channel.receive(f"not {COMMANDS}")


@pytest.fixture
def pool():
    nodes = [node_resources("a"), node_resources("b", refusal="It lacks torch.")]
    with ThreadLeaderContext(wait_for_ever, nodes) as context:
        status = StatusReporter(context, unit="rows", window_s=20, max_notes=2)
        yield WorkerPool(status, DECODER)


def test_a_dead_worker_is_read_to_the_end_and_a_stopped_one_is_not(pool):
    stopped, dead = (pool.spawn("a", {}, name) for name in ("stopped", "dead"))
    for value, address in enumerate((stopped, dead)):
        send_report(pool.context.router.channels[address], Number(value))
    pool.stop(stopped)
    pool.context.stop_worker(dead, "It ran out of memory.", crashed=True)
    pool.send(dead, Number(2))
    (gone,) = pool.exits()
    assert (gone.address, str(gone), gone.crashed) == (dead, "It ran out of memory.", True)
    assert [pool.receive(0), pool.receive(0)] == [(dead, Number(1)), None]


def test_a_refusal_is_noted_once_and_notes_are_bounded(pool):
    for _ in range(3):
        assert [node.machine.name for node in pool.willing_nodes()] == ["a"]
    for text, key in [("First.", "slow"), ("The same again.", "slow"), ("One too many.", None)]:
        pool.status.note(text, key)
    pool.status.publish()
    assert pool.context.statuses[-1].notes == ("b is left out: It lacks torch.", "First.")


def test_a_rate_follows_recent_samples_and_starts_again_after_a_rollback(pool):
    status = pool.status
    for second in range(100):
        status.sample(second, {"rows": second if second < 50 else 3 * second})
    assert status.rate("rows") == 3 and 1 < status.rate("rows", until_s=120) < 2
    status.sample(10, {"rows": 10})
    assert status.rate("rows") == 0


def test_a_backoff_doubles_to_its_limit_and_resets_after_a_quiet_time(monkeypatch):
    backoff, delays = Backoff(), []
    for _ in range(10):
        backoff.escalate()
        delays.append(backoff.remaining_s)
    assert delays == pytest.approx([1, 2, 4, 8, 16, 32, 64, 128, 256, 300], abs=0.9)
    monkeypatch.setattr(pools, "_RESET_BACKOFF_AFTER_S", -1000)
    backoff.escalate()
    assert backoff.remaining_s <= 1
