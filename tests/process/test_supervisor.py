"""Each liveness policy and each kind of exit, on a real child."""

import queue
import time
from pathlib import Path

import psutil
import pytest

from potluck.process.supervisor import ChildProcess, Exit, Liveness


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    children = []

    def start(liveness, **options):
        received = queue.SimpleQueue()
        child = ChildProcess("puppet", liveness, received.put, received.put, **options)
        children.append(child)

        def ask(command):
            child.send(command.encode())
            return received.get(timeout=60)

        return child, ask, received

    yield start
    for child in children:
        child.kill()
        child.wait()


def test_a_crash_has_its_status_and_the_end_of_standard_error(start):
    _, ask, _ = start(Liveness(60))
    ending = ask("fail")
    assert ending == Exit("ended", 3, ("the cause",)) and str(ending) == "status 3; the cause"


def test_heartbeats_keep_a_child_alive_until_it_is_frozen(start):
    child, ask, received = start(Liveness(2, check_s=0.1))
    assert ask("beat") == b"beat"
    child.send(b"hang")
    with pytest.raises(queue.Empty):
        received.get(timeout=3)
    psutil.Process(child.pid).suspend()
    assert received.get(timeout=60) == Exit("frozen")
    child.wait()
    with pytest.raises(queue.Empty):  # Its death isn't reported a second time.
        received.get(timeout=0.5)


def test_without_heartbeats_only_an_awaited_reply_counts(start):
    _, ask, _ = start(Liveness(1.5, heartbeats=False, check_s=0.1))
    assert ask("echo") == b"echo"
    time.sleep(2)
    assert ask("echo") == b"echo"
    assert ask("hang") == Exit("frozen")


def test_a_silent_child_that_computes_is_given_longer(start):
    _, ask, _ = start(Liveness(1, working_silence_s=60, check_s=0.1))
    assert ask("spin") == b"spin" and ask("spin") == b"spin"
    assert ask("hang") == Exit("frozen")


def test_a_child_is_killed_at_its_memory_limit(start):
    _, ask, _ = start(Liveness(60, heartbeats=False, memory_bytes=200 << 20, check_s=0.05))
    assert ask("echo") == b"echo"
    assert ask("grow") == Exit("memory limit")


def test_what_a_child_started_ends_with_it(start):
    _, ask, _ = start(Liveness(60), owns_descendants=True)
    grandchild = psutil.Process(int(ask("fork")))
    assert ask("fail").status == 3
    alive = psutil.wait_procs([grandchild], timeout=5)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
