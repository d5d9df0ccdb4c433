"""A training job's workers, grouped into data-parallel replicas."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from potluck.core.training import Replica
from potluck.jobs.channel import Address
from potluck.jobs.pool import WorkerPool
from potluck.jobs.status import StatusReporter
from potluck.train import protocol
from potluck.train.leader.dispatch import Pace
from potluck.train.protocol import Command, Failed, Report, Response, Stepped

_CHECK_EVERY_S = 0.1


@dataclass(eq=False)
class ReplicaState:
    """What the leader knows of one running copy of the model, with a worker for each rank."""

    plan: Replica
    nodes: list[str]  # The name of each rank's node.
    addresses: list[Address] = field(default_factory=list)
    trained: dict[Address, list[str]] = field(default_factory=dict)  # Built ranks' tensor names.
    active: bool = False  # It has the job's weights, or has been told where to load them from.
    pace: Pace = field(default_factory=Pace)
    steps: deque[int] = field(default_factory=deque)  # The numbers of its pending steps.
    counted: int = 0  # Its weight in this round's mean.
    non_finite: bool = False  # This round's loss or weights stopped being finite.
    non_finite_streak: int = 0  # In rounds, or in steps if it trains alone.
    done: int = 0  # Tokens, or a task's examples.
    last_done: int = 0  # Those of its last step.

    @property
    def built(self) -> bool:
        return len(self.trained) == len(self.addresses)

    @property
    def machines(self) -> set[str]:
        return {rank.machine for rank in self.plan.ranks}

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(self.nodes))


@dataclass(frozen=True)
class ReplicaFailure:
    """Why a replica was dropped."""

    replica: ReplicaState
    rank: int | None  # The rank at fault, if that is known.
    reason: str
    report: Failed | None = None
    crashed: bool = False


class ReplicaPool(WorkerPool[ReplicaState, Report]):
    """Sends commands to whole replicas, and sorts their workers' reports.

    A replica fails as a whole when one of its workers does. That is noticed only within `poll`, so
    between polls the leader can rely on `replicas` staying as it is. `on_poll` is called several
    times a second however long a wait lasts, and may raise to end the job.
    """

    def __init__(self, status: StatusReporter, on_poll: Callable[[], None]) -> None:
        super().__init__(status, protocol.report_decoder)
        self.replicas: list[ReplicaState] = []
        self.failures: list[ReplicaFailure] = []  # The provisioner takes these.
        self.stepped: list[tuple[ReplicaState, Stepped]] = []  # The step runner takes these.
        # Replicas divide each batch, and a round is one step whose gradients are averaged.
        self.sync = False
        self._on_poll = on_poll
        self._responses: dict[Address, Response] = {}
        self._topics = itertools.count()
        self._checked_at = 0.0

    @property
    def active(self) -> list[ReplicaState]:
        return [replica for replica in self.replicas if replica.active]

    @property
    def ready(self) -> list[ReplicaState]:
        """The replicas that are built, and wait for the job's weights."""
        return [replica for replica in self.replicas if replica.built and not replica.active]

    def new_topic(self, purpose: str) -> str:
        """Makes a topic that has never been used, and is no prefix of another."""
        return f"{purpose}/{next(self._topics)}/"

    def broadcast(self, replica: ReplicaState, command: Command) -> None:
        for address in replica.addresses:
            self.send(address, command)

    def call(self, commands: Mapping[ReplicaState, Command]) -> dict[ReplicaState, list[Response]]:
        for replica, command in commands.items():
            self.broadcast(replica, command)
        return self.collect(commands)

    def collect(
        self,
        replicas: Iterable[ReplicaState],
        watch: Callable[[Iterable[Response]], None] = lambda _: None,
    ) -> dict[ReplicaState, list[Response]]:
        """Waits for a response from each of their ranks. A replica that fails is left out."""
        left = list(replicas)
        while any(a not in self._responses for replica in left for a in replica.addresses):
            self.poll()
            left = [replica for replica in left if replica in self.replicas]
            watch(self._responses.values())
        responses, self._responses = self._responses, {}
        return {replica: [responses[a] for a in replica.addresses] for replica in left}

    def poll(self, timeout_s: float = _CHECK_EVERY_S) -> None:
        """Handles at most one report, and now and then looks for workers that are gone."""
        if received := self.receive(timeout_s):
            self._handle(*received)
        if time.monotonic() - self._checked_at >= _CHECK_EVERY_S:
            self._checked_at = time.monotonic()
            self._handle_exits()
            self._on_poll()

    def fail(self, failure: ReplicaFailure) -> None:
        """Only a replica's first failure counts."""
        if failure.replica in self.replicas:
            self.failures.append(failure)
            self.stop_replica(failure.replica)

    def stop_replica(self, replica: ReplicaState) -> None:
        self.replicas.remove(replica)
        for address in replica.addresses:
            self.stop(address)

    def _handle(self, sender: Address, report: Report) -> None:
        replica = self.workers[sender]
        if isinstance(report, Failed):
            self._handle_exits()  # If another rank has died, that is the cause.
            rank = None if report.peer_lost else replica.addresses.index(sender)
            self.fail(ReplicaFailure(replica, rank, report.failure.message, report))
        elif isinstance(report, protocol.Built):
            replica.trained[sender] = report.trained
        elif not isinstance(report, Stepped):
            self._responses[sender] = report
        elif sender == replica.addresses[-1]:  # Only the last rank knows the loss.
            self.stepped.append((replica, report))

    def _handle_exits(self) -> None:
        for gone in self.exits():
            if replica := self.workers.get(gone.address):
                rank = replica.addresses.index(gone.address)
                self.fail(ReplicaFailure(replica, rank, str(gone), crashed=gone.crashed))
