"""Faults, as context managers. Entering one injects it, and leaving it heals the node."""

import contextlib
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.hang import hung_engine

_STALL_S = 2
_LOSS = 0.05
_EXIT_S = 60
_AT_WORK_S = 0.03


class Victim:
    """A node to inject a fault into. Make it before the requests, so that it can find the stage."""

    def __init__(self, node, crowd):
        """`crowd` is a context manager that fills the head's queue, and waits for it to empty."""
        self.node, self.crowd = node, crowd
        self.missed = False  # The requests ended before the fault could be injected.
        self._spent_s = self._cpu_s()

    def stage(self):
        """The child that has computed most since this was made."""
        deadline = time.monotonic() + 5
        while True:
            spent_s = {p: s - self._spent_s.get(p, 0) for p, s in self._cpu_s().items()}
            if max(spent_s.values(), default=0) >= _AT_WORK_S:
                return max(spent_s, key=spent_s.get)
            if time.monotonic() > deadline:
                raise RuntimeError(f"No process of {self.node.name} is computing.")
            time.sleep(0.01)

    def _cpu_s(self):
        spent_s = {}
        for child in self.node.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                spent_s[child] = sum(child.cpu_times()[:2])
        return spent_s


@contextmanager
def kill_node(victim):
    victim.node.kill()
    yield
    victim.node.restart()


@contextmanager
def kill_stage(victim):
    victim.stage().kill()
    yield


def freeze_node(victim):
    """Stops the node and its children, as closing a laptop's lid does."""
    return _frozen([psutil.Process(victim.node.process.pid), *victim.node.children()])


def freeze_stage(victim):
    return _frozen([victim.stage()])


@contextmanager
def hang_stage(victim):
    """Its engine stops inside a batch, and its heartbeats go on."""
    with hung_engine(victim.stage().pid, timeout_s=3) as is_hung:
        victim.missed = not is_hung
        yield


@contextmanager
def full_disk(victim):
    """A full disk shows only when a stage has to start, so one is killed."""
    filler = Path(victim.node.env["TMPDIR"], "filler")
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    with kill_stage(victim):
        yield
    filler.unlink()


@contextmanager
def full_queue(victim):
    """A stage is killed while the queue is full, so all that it held have to be taken in again."""
    with victim.crowd(), kill_stage(victim):
        yield


@contextmanager
def partition(victim):
    victim.node.host.cut()
    yield
    victim.node.host.reconnect()


@contextmanager
def loss(victim):
    victim.node.host.set_loss(_LOSS)
    yield
    victim.node.host.set_loss(0.0)


@contextmanager
def stall(victim):
    with partition(victim):
        time.sleep(_STALL_S)
    yield


@contextmanager
def restart(victim):
    node = victim.node
    node.process.terminate()
    yield
    try:
        status = node.process.wait(_EXIT_S)
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"{node.name} outlived SIGTERM by {_EXIT_S} s.") from None
    if status:
        raise RuntimeError(f"{node.name} exited with {status} after SIGTERM.")
    node.restart()


@contextmanager
def _frozen(processes):
    def signal_each(send):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # A node kills a frozen stage.
                send(process)

    signal_each(psutil.Process.suspend)
    try:
        yield
    finally:
        signal_each(psutil.Process.resume)


KINDS = (kill_node, freeze_stage, loss, restart, kill_stage, partition, stall, freeze_node)
KINDS += (hang_stage, full_disk, full_queue)
OF_A_STAGE = (kill_stage, freeze_stage, hang_stage, full_disk, full_queue)
NODE_STAYS = (*OF_A_STAGE, loss, stall)  # Its own clients must be served through these.
