"""A leader's workers: spawning them, talking to them, noticing their exits, and backing off."""

import contextlib
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from potluck.jobs.channel import Address, Channel, Gone, NodeResources
from potluck.jobs.protocol import COMMANDS, REPORTS, WorkerMessage
from potluck.jobs.status import StatusReporter

_MIN_BACKOFF_S = 1.0
MAX_BACKOFF_S = 300.0
_RESET_BACKOFF_AFTER_S = 900.0

State = TypeVar("State")
Report = TypeVar("Report")


@dataclass
class Backoff:
    """How long a node or a device is left alone after a failure."""

    _delay_s: float = 0.0
    _until: float = -math.inf

    @property
    def remaining_s(self) -> float:
        return max(0.0, self._until - time.monotonic())

    @property
    def ends_soon(self) -> bool:
        return 0 < self.remaining_s <= _MIN_BACKOFF_S

    def start(self, delay_s: float) -> None:
        self._delay_s, self._until = delay_s, time.monotonic() + delay_s

    def escalate(self) -> None:
        """Doubles the last delay, or starts from the shortest after a long time without failure."""
        recovered = time.monotonic() - self._until > _RESET_BACKOFF_AFTER_S
        self.start(_MIN_BACKOFF_S if recovered else min(2 * self._delay_s, MAX_BACKOFF_S))


class WorkerPool(Generic[State, Report]):
    """The workers of one leader, which calls it from one thread.

    Each kind of job extends it with its own policy: how many workers to spawn where, and what a
    failure means. `State` is what that job keeps about a worker, and `Report` is what workers send.

    - A worker is in `workers` from `spawn` until `stop`, also after it has died.
    - Sending never fails, so `exits` is the one place where a lost worker shows.
    - Nothing is received from a worker once it has been stopped.
    """

    def __init__(self, status: StatusReporter, reports: "msgspec.msgpack.Decoder[Report]") -> None:
        self.context, self.status = status.context, status
        self.workers: dict[Address, State] = {}
        # A key includes the node's incarnation, so that a restarted node is tried at once.
        self.backoffs: defaultdict[str, Backoff] = defaultdict(Backoff)
        self._reports = reports

    def willing_nodes(self) -> list[NodeResources]:
        """Lists the nodes that would run a worker, and tells the user why the others won't."""
        nodes = self.context.resources()
        for node in nodes:
            if node.refusal:
                self.status.note(f"{node.machine.name} is left out: {node.refusal}")
        return [node for node in nodes if not node.refusal]

    def spawn(self, machine: str, memory: dict[str, int], state: State) -> Address:
        """Raises DoesNotFitError or UnavailableError."""
        address = self.context.spawn(machine, memory)
        self.workers[address] = state
        return address

    def stop(self, address: Address) -> None:
        del self.workers[address]
        self.context.stop_worker(address)

    def send(self, address: Address, command: WorkerMessage) -> None:
        with contextlib.suppress(Gone):
            self.context.send(address, COMMANDS, msgspec.msgpack.encode(command))

    def receive(self, timeout_s: float) -> tuple[Address, Report] | None:
        """Takes the next report, or returns None if none comes in time."""
        with contextlib.suppress(TimeoutError):
            message = self.context.receive(REPORTS, timeout_s=timeout_s)
            while message.sender not in self.workers:
                message = self.context.receive(REPORTS, timeout_s=0)
            return message.sender, self._reports.decode(message.body)
        return None

    def exits(self) -> list[Gone]:
        """Lists the workers that are gone, oldest first. All that they sent can be received."""
        return [gone for address in self.workers if (gone := self.context.gone(address))]


def send_report(channel: Channel, report: WorkerMessage) -> None:
    """Is called by a worker. If its leader is gone, its next `receive` raises."""
    with contextlib.suppress(Gone):
        channel.send(channel.leader, REPORTS, msgspec.msgpack.encode(report))
