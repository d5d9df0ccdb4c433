"""A node's control loop, as a state machine without I/O. Real nodes and the simulator drive it.

A driver calls an event method with the time, and then carries out each action that `next_action`
gives. It calls `tick` when `wake_at` comes.

Invariants:
- `cluster` changes only in `_step`, which always runs in one order: drop the peers that are lost,
  refresh this node's own report, reconcile its stages, and only then publish. So a node acts on
  its own changes directly, and its report already holds the result.
- A peer is a member only while the mesh lists it with the incarnation that it reported, and in an
  unbroken session. So no message between members is lost without one of them being seen to leave.
- At most one task (a load, an unload or a recovery action) is under way, so two plans never
  promise the same memory. Commands are answered in the order of their arrival, and alternate with
  recovery actions, so that neither kind starves the other.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from potluck.cluster import health, placement, recovery
from potluck.cluster.describe import EventLog
from potluck.cluster.placement import LoadRequest, ModelInfo
from potluck.cluster.reconcile import Reconciler
from potluck.cluster.recovery_policy import HANDOVER_S, Recover, RecoveryAction, RecoveryPolicy
from potluck.cluster.roster import Roster, StoredRoster, UnloadExpiry
from potluck.cluster.state import (
    Cluster,
    Deployment,
    Member,
    ModelRef,
    StageReport,
    StageSpec,
    Standby,
)
from potluck.core.errors import Failure, PotluckError, UnavailableError
from potluck.core.hardware import Link
from potluck.core.views import Event

_CHECK_S = 1.0  # How often a node looks for changes that raise no event, such as new requests.
_FAST_CHECK_S = 0.25  # For a loading stage's progress, and for a failure's backoff to end.
# A paused device's stages end after this long, even if no coordinator has moved them.
VACATE_S = HANDOVER_S + 2.0


class ListedPeer(Protocol):
    """Another node, as the mesh lists it."""

    @property
    def incarnation(self) -> str: ...

    @property
    def link(self) -> Link: ...

    @property
    def session_id(self) -> int: ...


@dataclass(frozen=True)
class Host:
    """What the loop may read of its surroundings. None of these blocks or changes anything."""

    describe: Callable[[], Member]  # This node's hardware, store and jobs.
    peers: Callable[[], Mapping[str, ListedPeer]]
    rotations: Callable[[], int]  # How often the mesh has dropped its peers to change the secret.
    unix_time: Callable[[], float]  # It dates events, and when members were last seen.


class UnloadRequest(NamedTuple):
    """Asks the coordinator to unload the model with this key."""

    key: str


Command = LoadRequest | UnloadRequest
Outcome = tuple[Deployment, ...] | Failure


class Publish(NamedTuple):
    """Send this node's report to these peers."""

    report: Member
    peers: tuple[str, ...]


class Notify(NamedTuple):
    """Tell the node's other parts that the cluster may have changed."""

    cluster: Cluster


class Log(NamedTuple):
    """Write an event to the node's log."""

    event: Event


class Persist(NamedTuple):
    """Store these for the next start. No placement survives a restart, so none is here."""

    deployments: tuple[Deployment, ...]
    roster: StoredRoster


class Poll(NamedTuple):
    """Have these members report afresh, and then call `polled`."""

    members: tuple[str, ...]


class RunPlanner(NamedTuple):
    """Call `run`, which can take seconds and may use any thread, and give `planned` its outcome."""

    cluster: Cluster
    task: Command | RecoveryAction
    node: str

    def run(self, read_model: Callable[[ModelRef], ModelInfo]) -> Outcome:
        cluster, task, node = self
        try:
            if isinstance(task, LoadRequest):
                return tuple(placement.load(cluster, task, node, read_model))
            if isinstance(task, UnloadRequest):
                return (placement.unload(cluster, task.key, node),)
            return tuple(recovery.carry_out(cluster, task, read_model, node))
        except PotluckError as error:
            # Whatever keeps a model from being recovered, its clients may try again later.
            return (error if isinstance(task, Command) else UnavailableError(str(error))).failure()


class Respond(NamedTuple):
    """Give this outcome to the caller of the oldest command that has had none."""

    outcome: Outcome


Action = Publish | Notify | Log | Persist | Poll | RunPlanner | Respond


class ControlLoop:
    """Owns one node's view of the cluster, and decides all that the node does about it.

    Stage processes are the one thing that it doesn't reach through actions: the reconciler starts,
    binds and ends them through handles that the driver supplies.
    """

    def __init__(
        self, node: str, host: Host, reconciler: Reconciler[Any], restored: Persist
    ) -> None:
        """The first event must be `publish`, which makes this node a member."""
        self.cluster = Cluster(floor=restored.roster.floor).with_deployments(restored.deployments)
        self.roster = Roster(restored.roster.members)
        self.event_log = EventLog()
        self.leaving = False
        self._node = node
        self._host = host
        self._reconciler = reconciler
        self._policy = RecoveryPolicy(node)
        self._unloads = UnloadExpiry()
        self._actions: deque[Action] = deque()
        self._sessions: dict[str, int] = {}  # The mesh's session with each other member.
        self._rotations = 0
        self._inbox: list[Member] = []  # Reports that wait to be read in one batch.
        self._serials = itertools.count()
        self._published_stages: object = None
        self._published_at = -math.inf
        self._persisted: object = None
        self._commands: deque[Command] = deque()
        self._paused_at: dict[str, float] = {}  # By device.
        self._task: Command | RecoveryAction | None = None
        self._commands_first = True
        # When the inbox is read, the report is sent, and the stages and backoffs are looked at.
        self._read_at = self._publish_at = self._recover_at = math.inf
        self._check_at = -math.inf

    def next_action(self) -> Action | None:
        return self._actions.popleft() if self._actions else None

    @property
    def wake_at(self) -> float:
        return min(self._read_at, self._publish_at, self._check_at, self._recover_at)

    # Events.

    def publish(self, now: float) -> None:
        """Something that the host describes has changed, or a fresh report is wanted at once."""
        self.apply((), now)

    def apply(self, deployments: Iterable[Deployment], now: float) -> None:
        """These were written here, or came in the coordinator's response."""
        self._publish_at = now
        self._step(self.cluster.with_deployments(deployments), now)

    def leave(self, now: float) -> None:
        """The node is shutting down, so plans should do without it."""
        self.leaving = True
        self.publish(now)

    def local_change(self, now: float) -> None:
        """A peer has come or gone, or a stage has become ready or has failed."""
        self._publish_soon(now)
        self._step(self.cluster, now)

    def receive(self, report: Member, now: float, *, paced: bool = True) -> None:
        self._inbox.append(report)
        self._read_at = min(self._read_at, now + self.cluster.pace_s if paced else now)
        if now >= self._read_at:
            self._step(self._read_inbox(), now)

    def submit(self, command: Command, now: float) -> None:
        """A member has asked this one, as the coordinator. Exactly one `Respond` follows."""
        self._commands.append(command)
        self._policy.watch(self.cluster, now)
        self._start_task(now)

    def polled(self, _now: float) -> None:
        assert self._task is not None
        self._actions.append(RunPlanner(self.cluster, self._task, self._node))

    def planned(self, outcome: Outcome, now: float) -> None:
        task, self._task = self._task, None
        assert task is not None
        if isinstance(task, RecoveryAction):
            self._policy.finish(task, outcome if isinstance(outcome, Failure) else None, now)
        self.apply(() if isinstance(outcome, Failure) else outcome, now)
        if isinstance(task, Command):
            self._actions.append(Respond(outcome))

    def tick(self, now: float) -> None:
        if now >= self._check_at:
            loading = any(stage.state == "loading" for stage in self._reconciler.reports())
            loading = loading or bool(self._loading())
            self._check_at = now + (_FAST_CHECK_S if loading else _CHECK_S)
            if self._is_report_due(now):
                self._publish_at = now
        if now >= min(self._read_at, self._publish_at):
            self._step(self._read_inbox(), now)
        else:
            self._policy.watch(self.cluster, now)
            self._start_task(now)

    # The step that every change goes through.

    def _step(self, cluster: Cluster, now: float) -> None:
        peers = self._host.peers()
        if (rotations := self._host.rotations()) != self._rotations:
            self._rotations = rotations
            self._policy.expect_reconnect(now)
        cluster = self._without_lost_peers(cluster, peers)
        if cluster.members.keys() != self.cluster.members.keys():
            self._publish_soon(now)  # A newcomer needs this node's report, and its links change.
        # A task may write a deployment that was read before it was unloaded.
        cluster = self._unloads.pruned(cluster, self.roster, now, hold=self._task is not None)
        if self._publish_at < math.inf:
            cluster = self._with_own_report(cluster, peers, now)
        while self._reconciler.follow(cluster):  # One stage's failure fails the rest of its ring.
            self._publish_soon(now)
            cluster = self._with_own_report(cluster, peers, now)
        self._policy.watch(cluster, now)
        if now >= self._publish_at:
            cluster = self._with_own_report(cluster, peers, now)
            self._send_report(cluster.members[self._node], peers, now)
        self.cluster = cluster
        self._actions += map(Log, self.event_log.watch(cluster, self._host.unix_time()))
        self._persist()
        self._actions.append(Notify(cluster))
        self._start_task(now)

    def _read_inbox(self) -> Cluster:
        reports, self._inbox, self._read_at = self._inbox, [], math.inf
        for report in reports:
            self.roster.note(report, self.cluster, self._host.unix_time())
        return reduce(Cluster.with_report, reports, self.cluster)

    def _without_lost_peers(self, cluster: Cluster, peers: Mapping[str, ListedPeer]) -> Cluster:
        # A peer that went and came back between two steps may have missed messages. It counts as
        # gone until its next report, which ends whatever depended on them.
        self._sessions = {
            id: peer.session_id
            for id, member in cluster.members.items()
            if (peer := peers.get(id))
            and peer.incarnation == member.incarnation
            and peer.session_id == self._sessions.get(id, peer.session_id)
        }
        return cluster.restricted_to({self._node, *self._sessions})

    def _persist(self) -> None:
        deployments = self.cluster.deployments
        versions = {key: deployment.version for key, deployment in deployments.items()}
        if (versions, self.roster.members, self.cluster.floor) != self._persisted:
            self.roster.note_loads(self.cluster)
            self._persisted = versions, self.roster.members, self.cluster.floor
            roster = StoredRoster(self.roster.members, self.cluster.floor)
            bare = (
                replace(deployment, placements=(), seen={}, standby=Standby())
                for deployment in deployments.values()
            )
            self._actions.append(Persist(tuple(bare), roster))

    # This node's report.

    def _with_own_report(
        self, cluster: Cluster, peers: Mapping[str, ListedPeer], now: float
    ) -> Cluster:
        roster = self.roster
        roster.expire(cluster, self._host.unix_time())
        if again := cluster.used_keys() & {key for key, _ in roster.removals()}:
            roster.mark(roster.members, again, removed=False)
        described = self._host.describe()
        self._paused_at = {device: self._paused_at.get(device, now) for device in described.pauses}
        report = replace(
            described,
            serial=next(self._serials),
            links={id: peer.link for id, peer in peers.items() if id in cluster.members},
            stages=self._reconciler.reports(),
            hot=self._reconciler.specs(),
            loading=self._loading(),
            deployments=tuple(cluster.deployments.values()),
            leaving=self.leaving,
            vacated=self._vacated(now),
            stuck=dict(self._policy.stuck),
            departures=dict(self._policy.departures),
            removals=roster.removals(),
            awaited=tuple(sorted(roster.loads_of(roster.absent(cluster)))),
            floor=cluster.floor,
        )
        return cluster.with_member(report)

    def _loading(self) -> tuple[StageSpec, ...]:
        return tuple(each.spec for each in self._reconciler.processes if not each.loaded)

    def _vacated(self, now: float) -> tuple[str, ...]:
        return tuple(device for device, at in self._paused_at.items() if now - at >= VACATE_S)

    def _publish_soon(self, now: float) -> None:
        self._publish_at = min(self._publish_at, now + self.cluster.pace_s)

    def _send_report(self, report: Member, peers: Iterable[str], now: float) -> None:
        self._publish_at, self._published_at = math.inf, now
        self._published_stages = _without_idle_times(report.stages), report.hot, report.loading
        self._actions.append(Publish(report, tuple(peers)))

    def _is_report_due(self, now: float) -> bool:
        """While a model is stuck, the free memory that it waits for is reported at every check."""
        cluster, reconciler = self.cluster, self._reconciler
        stages = _without_idle_times(reconciler.reports()), reconciler.specs(), self._loading()
        return (
            stages != self._published_stages
            or self._vacated(now) != cluster.members[self._node].vacated
            or now - self._published_at > cluster.quiet_s
            or any(health.stuck(cluster, deployment) for deployment in cluster.deployments.values())
        )

    # Loads, unloads and recovery, one at a time.

    def _start_task(self, now: float) -> None:
        cluster = self.cluster
        recovering = self._policy.sees_failure and cluster.coordinator == self._node
        self._recover_at = now + _FAST_CHECK_S if recovering else math.inf
        if self._task is not None:
            return
        task: Command | RecoveryAction | None = None
        if not (self._commands and self._commands_first):
            task = self._policy.next_action(cluster, now)
        if task is None and self._commands:
            task = self._commands.popleft()
        if task is None:
            return
        self._task, self._commands_first = task, not isinstance(task, Command)
        # A load needs each member's free memory as it is now. An unload may have overtaken the
        # report that holds its deployment.
        if (
            isinstance(task, LoadRequest)
            or (isinstance(task, UnloadRequest) and task.key not in cluster.deployments)
            or (isinstance(task, Recover) and self._lacked_room(task))
        ):
            self._actions.append(Poll(tuple(cluster.members)))
        else:
            self._actions.append(RunPlanner(cluster, task, self._node))

    def _lacked_room(self, task: Recover) -> bool:
        """A poll takes time, so only then does a recovery wait for members' present figures."""
        stage = task.old and health.failed_stage(self.cluster, task.old)
        refused = bool(stage and stage.failure and stage.failure.code in health.NO_ROOM)
        return refused or task.deployment.model.key in self._policy.stuck


def _without_idle_times(stages: Iterable[StageReport]) -> list[StageReport]:
    """An idle time grows by itself, so it is no reason to publish."""
    return [replace(stage, idle_s=0.0) for stage in stages]
