"""What has happened lately, as one node saw it."""

from collections import deque
from collections.abc import Iterator

from potluck.cluster import health
from potluck.cluster.state import Cluster, Deployment, Placement
from potluck.core.views import Event

_KEPT = 50
_STUCK_AFTER_S = 1.0  # Members notice a loss one by one, and meanwhile seem to disagree.


class Journal:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_KEPT)
        self._names: dict[str, str] = {}
        self._states: dict[str, str] = {}
        self._wanted: set[str] = set()
        self._stuck_since: dict[str, float | None] = {}  # None once it has been told.

    def watch(self, cluster: Cluster, now: float) -> list[Event]:
        """Gives the new events."""
        found = [*self._of_members(cluster, now), *self._of_placements(cluster, now)]
        found += self._of_orders(cluster, now)
        self.events += found
        return found

    def _of_members(self, cluster: Cluster, now: float) -> Iterator[Event]:
        before, self._names = self._names, cluster.names()
        for id in before.keys() - self._names.keys():
            yield Event(now, "left", before[id], f"{before[id]} left.")
        for id in self._names.keys() - before.keys():
            yield Event(now, "joined", self._names[id], f"{self._names[id]} joined.")

    def _of_placements(self, cluster: Cluster, now: float) -> Iterator[Event]:
        before, self._states = self._states, {}
        for order, placement in cluster.placements():
            state = health.state_of(cluster, placement)
            if before.get(placement.id) in ("ready", "failed") and state != "failed":
                state = "ready"
            if state != before.get(placement.id):
                yield _change(cluster, order, placement, state, now)
            self._states[placement.id] = state

    def _of_orders(self, cluster: Cluster, now: float) -> Iterator[Event]:
        before, self._wanted = self._wanted, {k for k, o in cluster.deployments.items() if o.wanted}
        for key in before - self._wanted:
            name = cluster.deployments[key].model.name
            yield Event(now, "unloaded", name, f"{name} was unloaded.")
        known, self._stuck_since = self._stuck_since, {}
        for key, order in cluster.deployments.items():
            if failure := health.stuck(cluster, order):
                since = self._stuck_since[key] = known.get(key, now)
                if since is not None and now - since >= _STUCK_AFTER_S:
                    self._stuck_since[key] = None
                    yield Event(now, "stuck", order.model.name, failure.message)


def _change(
    cluster: Cluster, order: Deployment, placement: Placement, state: str, now: float
) -> Event:
    name, where = order.model.name, ", ".join(dict.fromkeys(placement.names))
    if failure := health.failure_of(cluster, placement):
        return Event(now, "lost", name, f"{name}: {failure.message}")
    if state == "ready":
        return Event(now, "ready", name, f"{name} is ready on {where}.")
    if placement.recovered:
        return Event(now, "recovering", name, f"{name} is recovering on {where}.")
    return Event(now, "loading", name, f"{name} is loading on {where}.")
