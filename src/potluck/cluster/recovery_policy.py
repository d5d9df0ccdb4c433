"""When the coordinator should change a deployment unasked. `recovery.py` works out how."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from potluck.cluster import capacity, health
from potluck.cluster.roster import MAX_ABSENT
from potluck.cluster.state import Cluster, Deployment, Placement, Version
from potluck.core.errors import Failure

DISCOVERY_S = 3.0  # After a start or a wake, the other members have this long to be found.
STEADY_S = 10.0  # A working plan is reviewed once nothing has changed for this long.
HANDOVER_S = 4.0  # A paused placement serves for at most this long, while its successor loads.
_CRASH_BACKOFF_S = (0.0, 0.0, 1.0, 3.0)  # The wait before a replacement, by crash count.
_DISPUTED_LOSS_S = 1.0  # The wait when another member has lost a node that this one still sees.
_RETRY_S = 5.0  # A failed action is tried again, since free memory and links change unannounced.
_REVIEW_AGAIN_S = 20.0
_IDLE_S = 2.0  # A model is moved only when it has had no request for this long.
_ASLEEP_S = 3.0  # `watch` is called each second, so a longer gap means that the machine slept.
_LONGEST_PROBATION_S = 600.0

_ActionKey = tuple[str, Version, str]


class Recover(NamedTuple):
    """Replace a placement that has failed, is leaving or is paused, or add one that is missing."""

    deployment: Deployment
    old: Placement | None


class Prepare(NamedTuple):
    """Have the successor of a paused placement loaded, while that placement still serves."""

    deployment: Deployment
    old: Placement


class Retire(NamedTuple):
    """Remove a placement that isn't needed, as after a partition has healed."""

    deployment: Deployment
    old: Placement


class Review(NamedTuple):
    """Look for a better plan for the slowest replica, and for a lone one's to fall back on."""

    deployment: Deployment
    old: Placement
    idle: bool  # Or, which is as good, the plan to move to is loaded already.
    trusted: frozenset[str]  # The members that have stayed, and not failed, for long enough.
    risky_first: tuple[str, ...]  # The placement's nodes.


RecoveryAction = Recover | Prepare | Retire | Review


class RecoveryPolicy:
    """Chooses the next recovery action, from the cluster's state and its recent history.

    Every member keeps that history, so that any can take over, but only the coordinator is given
    actions. Replacing a lost placement comes before reviewing one that works, and an action that
    has failed backs off.
    """

    def __init__(self, node: str) -> None:
        self.stuck: dict[str, Failure] = {}
        self.departures: Counter[str] = Counter()
        self._node = node
        self._cluster: Cluster | None = None  # The last one that was watched.
        self._watched_at = self._awake_at = self._changed_at = float("-inf")
        self._arrived_at: dict[str, float] = {}
        self._blamed_at: dict[str, float] = {}  # When a stage crashed unproven, by incarnation.
        self._seen_alive: set[str] = set()
        self._states: dict[str, tuple[str, float]] = {}  # Each placement's, and since when.
        self._paused_at: dict[str, float] = {}  # By placement.
        self._backoffs: dict[_ActionKey, float] = {}  # Until when each action isn't repeated.
        self._topology: object = None  # The members and links. A change ends every backoff.
        self._planned_on: object = None  # The topology when the last action was given out.

    def watch(self, cluster: Cluster, now: float) -> None:
        """Call on every change, and at least once a second."""
        if now - self._watched_at > _ASLEEP_S:
            self._awake_at = now
        self._watched_at = now
        if cluster is not self._cluster:
            self._cluster = cluster
            self._watch_members(cluster, now)
            self._watch_placements(cluster, now)
        self._backoffs = {action: until for action, until in self._backoffs.items() if until > now}

    def _watch_members(self, cluster: Cluster, now: float) -> None:
        if now - self._awake_at > DISCOVERY_S:  # Before that, it was this node that was away.
            self.departures.update(self._arrived_at.keys() - cluster.members.keys())
            for id in list(self.departures)[:-MAX_ABSENT]:
                del self.departures[id]
        self._arrived_at = {id: self._arrived_at.get(id, now) for id in cluster.members}
        # Links are only counted, since this runs for every report and they are N squared.
        members = cluster.members.values()
        topology = cluster.staying, sum(len(m.links) + len(m.vacated) for m in members)
        if topology != self._topology:
            self._topology, self._changed_at = topology, now
            self._backoffs.clear()

    def _watch_placements(self, cluster: Cluster, now: float) -> None:
        known, self._states = self._states, {}
        for _, placement in cluster.placements():
            state = health.state_of(cluster, placement)
            was = known.get(placement.id)
            self._states[placement.id] = was if was and was[0] == state else (state, now)
            failed_stage = health.failed_stage(cluster, placement) if state == "failed" else None
            suspect = placement.moved or placement.crash_count  # Any stage may crash once.
            if failed_stage and suspect and not health.is_proven(cluster, placement):
                self._blamed_at[placement.incarnations[failed_stage.index]] = now
        self._paused_at = {
            placement.id: self._paused_at.get(placement.id, now)
            for _, placement in cluster.placements()
            if health.is_paused(cluster, placement)
        }
        self._blamed_at = {
            id: at for id, at in self._blamed_at.items() if now - at < _LONGEST_PROBATION_S
        }
        self._seen_alive = {
            id
            for id, (state, _) in self._states.items()
            if state != "failed" or id in self._seen_alive
        }
        self.stuck = {
            key: failure
            for key, failure in self.stuck.items()
            if (deployment := cluster.wanted(key)) and not health.alive(cluster, deployment)
        }

    @property
    def sees_failure(self) -> bool:
        return any(state == "failed" for state, _ in self._states.values())

    def expect_reconnect(self, now: float) -> None:
        """The other members are about to go and come back, as after a sleep."""
        self._awake_at = now

    def next_action(self, cluster: Cluster, now: float) -> RecoveryAction | None:
        """The most urgent action that is due, as of the last `watch`."""
        if cluster.coordinator != self._node:
            return None
        wanted = [deployment for deployment in cluster.deployments.values() if deployment.wanted]
        wanted.sort(key=lambda deployment: not deployment.pinned)
        actions = (action for each in wanted for action in self._actions(cluster, each, now))
        due = [action for action in actions if _key(action) not in self._backoffs]
        self._planned_on = self._topology
        return min(due, key=lambda action: isinstance(action, Review), default=None)

    def finish(self, action: RecoveryAction, failure: Failure | None, now: float) -> None:
        if isinstance(action, Review):
            self._backoffs[_key(action)] = now + _REVIEW_AGAIN_S
        elif failure:
            if self._planned_on == self._topology:  # Otherwise the failure may be out of date.
                self._backoffs[_key(action)] = now + _RETRY_S
            self.stuck[action.deployment.model.key] = failure

    def _actions(
        self, cluster: Cluster, deployment: Deployment, now: float
    ) -> Iterator[RecoveryAction]:
        alive = health.ranked(cluster, deployment)
        asked = deployment.options.constraints.replicas
        steady_s = now - max(self._changed_at, self._awake_at)
        for surplus in alive[asked:]:
            known = health.is_present(cluster, surplus, -1) and steady_s >= DISCOVERY_S
            if known and not health.requests_of(cluster, surplus):
                yield Retire(deployment, surplus)
        # Alone after a start or a wake, this node can't yet tell who has really gone.
        woken = now - self._awake_at < DISCOVERY_S
        for placement in deployment.placements:
            if placement in alive:
                if placement in alive[:asked] and health.is_leaving(cluster, placement):
                    yield Recover(deployment, placement)
                elif placement in alive[:asked] and placement.id in self._paused_at:
                    yield from self._handover(cluster, deployment, placement, now)
            elif self._is_due(cluster, placement, now, woken=woken):
                if len(alive) >= asked:
                    yield Retire(deployment, placement)
                elif not health.permanent_failure(cluster, placement):
                    yield Recover(deployment, placement)
        if len(deployment.placements) < asked and steady_s >= DISCOVERY_S:
            yield Recover(deployment, None)
        states = [self._states[placement.id] for placement in deployment.placements]
        if len(states) != asked or any(state != "ready" for state, _ in states):
            return
        if any(placement.id in self._paused_at for placement in alive):
            return
        returning = [placement for placement in alive if health.can_return(cluster, placement)]
        if returning or all(min(steady_s, now - since) >= STEADY_S for _, since in states):
            yield self._review(cluster, deployment, (returning or alive)[-1], now)

    def _handover(
        self, cluster: Cluster, deployment: Deployment, placement: Placement, now: float
    ) -> Iterator[Recover | Prepare]:
        """A deployment has one successor at a time, so its other paused replicas wait."""
        if (
            health.state_of(cluster, placement) != "ready"
            or health.successor_is_loaded(cluster, deployment, placement)
            or now - self._paused_at[placement.id] >= HANDOVER_S
        ):
            yield Recover(deployment, placement)
        elif deployment.standby.succeeds not in self._paused_at:
            yield Prepare(deployment, placement)

    def _is_due(self, cluster: Cluster, placement: Placement, now: float, *, woken: bool) -> bool:
        """Whether a placement has looked failed for long enough to be replaced."""
        if woken and not placement.nodes <= cluster.members.keys():
            return False
        stages = range(len(placement.plan.stages))
        if health.failed_stage(cluster, placement):
            crashes = health.crash_count_of(cluster, placement)
            wait_s = _CRASH_BACKOFF_S[min(crashes, len(_CRASH_BACKOFF_S) - 1)]
        elif health.is_underestimated(cluster, placement) or placement.id in self._paused_at:
            wait_s = 0.0
        elif all(health.is_present(cluster, placement, index) for index in stages):
            wait_s = _DISPUTED_LOSS_S
        elif placement.id in self._seen_alive or health.reported_failure(cluster, placement):
            wait_s = 0.0
        else:
            wait_s = DISCOVERY_S  # It may have been reported before its nodes were found.
        return now - self._states[placement.id][1] >= wait_s

    def _review(
        self, cluster: Cluster, deployment: Deployment, placement: Placement, now: float
    ) -> Review:
        departures: Counter[str] = Counter()
        for member in cluster.members.values():
            departures |= Counter(member.departures)

        def probation_s(id: str) -> float:
            """Longer each time that it has left, so that a flapping node is left out."""
            return min(_LONGEST_PROBATION_S, STEADY_S * 2.0 ** min(departures[id] - 1, 10))

        def risk(id: str) -> tuple[int, bool, int, str]:
            member = cluster.members[id]
            nearest_ms = min((link.latency_ms for link in member.links.values()), default=0.0)
            return departures[id], member.portable, int(nearest_ms / 2).bit_length(), id

        trusted = {
            id
            for id, at in self._arrived_at.items()
            if now - at >= probation_s(id)
            and cluster.members[id].incarnation not in self._blamed_at
        }
        return Review(
            deployment,
            placement,
            capacity.idle_s(cluster, deployment) >= _IDLE_S
            or health.successor_is_loaded(cluster, deployment, placement),
            frozenset(trusted | placement.nodes),
            tuple(sorted(placement.nodes, key=risk, reverse=True)),
        )


def _key(action: RecoveryAction) -> _ActionKey:
    # A review that found the model busy is due again as soon as it is idle.
    kind = f"{type(action).__name__} {isinstance(action, Review) and action.idle}"
    subject = action.old.id if action.old else action.deployment.model.key
    return kind, action.deployment.version, subject
