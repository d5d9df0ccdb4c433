"""When the coordinator should change an order unasked. How is for the planner to say.

Every member keeps watch, so that any can take over; only the coordinator takes chores.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster, Deployment, Placement
from potluck.core.errors import Failure

SETTLE_S = 3.0  # After a start or a wake, for the other members to be found.
STEADY_S = 10.0  # Without a change, before a working plan is reviewed.
_BACK_OFF_S = (0.0, 0.0, 1.0, 3.0)  # By strikes.
_SECOND_OPINION_S = 1.0  # When another member has lost a node that this one still sees.
_RETRY_S = 5.0  # Free memory and links change without the members doing so.
_REVIEW_AGAIN_S = 20.0
_IDLE_S = 2.0
_ASLEEP_S = 3.0
_LONGEST_PROBATION_S = 600.0


class Recover(NamedTuple):
    """Replace a placement that has failed or is leaving, or add one that is missing."""

    deployment: Deployment
    old: Placement | None


class Retire(NamedTuple):
    deployment: Deployment
    old: Placement


class Review(NamedTuple):
    """Look for a better plan for the slowest replica, and for a lone one's to fall back on."""

    deployment: Deployment
    old: Placement
    idle: bool
    trusted: frozenset[str]  # The members that have stayed, and not failed, for long enough.
    risky_first: tuple[str, ...]  # The placement's nodes.


RecoveryAction = Recover | Retire | Review


class RecoveryPolicy:
    def __init__(self, node: str) -> None:
        self.stuck: dict[str, Failure] = {}
        self.departures: Counter[str] = Counter()
        self._node = node
        self._watched_at = self._awake_at = self._changed_at = float("-inf")
        self._arrived_at: dict[str, float] = {}
        self._blamed_at: dict[str, float] = {}  # By incarnation: a stage of its never got going.
        self._seen_alive: set[str] = set()
        self._states: dict[str, tuple[str, float]] = {}  # Each placement's, and since when.
        self._rests: dict[tuple[str, tuple[int, str], str], float] = {}  # Until when, by chore.
        self._basis: object = None

    def watch(self, cluster: Cluster, now: float) -> None:
        """Call on every change, and at least once a second."""
        if now - self._watched_at > _ASLEEP_S:
            self._awake_at = now
        self._watched_at = now
        if now - self._awake_at > SETTLE_S:  # Before that, it was this node that was away.
            self.departures.update(self._arrived_at.keys() - cluster.members.keys())
        self._arrived_at = {id: self._arrived_at.get(id, now) for id in cluster.members}
        # Links are only counted, since this runs for every report and they are N squared.
        basis = cluster.staying, sum(len(member.links) for member in cluster.members.values())
        if basis != self._basis:
            self._basis, self._changed_at = basis, now
            self._rests.clear()
        known, self._states = self._states, {}
        for _, placement in cluster.placements():
            state = health.state_of(cluster, placement)
            was = known.get(placement.id)
            self._states[placement.id] = was if was and was[0] == state else (state, now)
            failed_stage = health.failed_stage(cluster, placement) if state == "failed" else None
            if failed_stage and not health.is_proven(cluster, placement):
                self._blamed_at[placement.incarnations[failed_stage.index]] = now
        self._blamed_at = {
            id: at for id, at in self._blamed_at.items() if now - at < _LONGEST_PROBATION_S
        }
        self._seen_alive = {
            id
            for id, (state, _) in self._states.items()
            if state != "failed" or id in self._seen_alive
        }
        self._rests = {chore: until for chore, until in self._rests.items() if until > now}
        self.stuck = {
            key: failure
            for key, failure in self.stuck.items()
            if cluster.deployments[key].wanted
            and not health.alive(cluster, cluster.deployments[key])
        }

    def wake(self, now: float) -> None:
        """The other members are about to go and come back."""
        self._awake_at = now

    def next_chore(self, cluster: Cluster, now: float) -> RecoveryAction | None:
        self.watch(cluster, now)
        if cluster.coordinator != self._node:
            return None
        orders = sorted(cluster.deployments.values(), key=lambda order: not order.pinned)
        chores = (c for order in orders if order.wanted for c in self._chores(cluster, order, now))
        due = [chore for chore in chores if _name(chore) not in self._rests]
        return min(due, key=lambda chore: isinstance(chore, Review), default=None)

    def finish(self, chore: RecoveryAction, failure: Failure | None, now: float) -> None:
        if isinstance(chore, Review):
            self._rests[_name(chore)] = now + _REVIEW_AGAIN_S
        elif failure:
            self._rests[_name(chore)] = now + _RETRY_S
            self.stuck[chore.deployment.model.key] = failure

    def _chores(self, cluster: Cluster, order: Deployment, now: float) -> Iterator[RecoveryAction]:
        alive = health.ranked(cluster, order)
        asked = order.options.constraints.replicas
        steady_s = now - max(self._changed_at, self._awake_at)
        for surplus in alive[asked:]:
            heard = health.is_present(cluster, surplus, -1) and steady_s >= SETTLE_S
            if heard and not health.requests_of(cluster, surplus):
                yield Retire(order, surplus)
        # Alone after a start or a wake, this node can't yet tell who has really gone.
        woken = now - self._awake_at < SETTLE_S
        for placement in order.placements:
            if placement in alive:
                if placement in alive[:asked] and health.is_leaving(cluster, placement):
                    yield Recover(order, placement)
            elif self._is_due(cluster, placement, now, woken=woken):
                if len(alive) >= asked:
                    yield Retire(order, placement)
                elif not health.hopeless(cluster, placement):
                    yield Recover(order, placement)
        if len(order.placements) < asked and steady_s >= SETTLE_S:
            yield Recover(order, None)
        states = [self._states[placement.id] for placement in order.placements]
        if len(states) == asked and all(
            state == "ready" and min(steady_s, now - since) >= STEADY_S for state, since in states
        ):
            yield self._review(cluster, order, alive[-1], now)

    def _is_due(self, cluster: Cluster, placement: Placement, now: float, *, woken: bool) -> bool:
        """Whether a placement has looked failed for long enough to be replaced."""
        if woken and not placement.nodes <= cluster.members.keys():
            return False
        stages = range(len(placement.plan.stages))
        if health.failed_stage(cluster, placement):
            wait_s = _BACK_OFF_S[
                min(health.crash_count_of(cluster, placement), len(_BACK_OFF_S) - 1)
            ]
        elif all(health.is_present(cluster, placement, index) for index in stages):
            wait_s = _SECOND_OPINION_S
        elif placement.id in self._seen_alive or health.reported_failure(cluster, placement):
            wait_s = 0.0
        else:
            wait_s = SETTLE_S  # News of it may have come ahead of its nodes' own.
        return now - self._states[placement.id][1] >= wait_s

    def _review(
        self, cluster: Cluster, order: Deployment, placement: Placement, now: float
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
            order,
            placement,
            capacity.idle_s(cluster, order) >= _IDLE_S,
            frozenset(trusted | placement.nodes),
            tuple(sorted(placement.nodes, key=risk, reverse=True)),
        )


def _name(chore: RecoveryAction) -> tuple[str, tuple[int, str], str]:
    # A review that found the model busy is due again as soon as it is idle.
    kind = f"{type(chore).__name__} {isinstance(chore, Review) and chore.idle}"
    return kind, chore.deployment.version, chore.old.id if chore.old else chore.deployment.model.key
