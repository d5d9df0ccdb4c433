"""How long a request or a load waits for a model that isn't running."""

from potluck.cluster import health
from potluck.cluster.state import Cluster, Deployment
from potluck.core.errors import UnavailableError

_LEAST_PATIENCE_S = 2.0  # A verdict may come from a view that is about to change.
_PLANNING_S = 30.0  # The coordinator may be out of this node's sight, and so its verdict too.


class Wait:
    """Loading may take any time. Only that in which nothing is under way counts."""

    def __init__(self) -> None:
        self._stuck_at: float | None = None
        self._failed_at: float | None = None

    def restart(self) -> None:
        self._stuck_at = self._failed_at = None

    def check(self, cluster: Cluster, order: Deployment, now: float, patience_s: float) -> None:
        """Raises, with the reason, once patience has run out."""
        failure = health.stuck(cluster, order)
        if not failure and health.alive(cluster, order):
            self.restart()
            return
        if self._stuck_at is None:
            self._stuck_at = now
        stuck_s = now - self._stuck_at
        if not failure:
            self._failed_at = None
            if stuck_s >= max(patience_s, _PLANNING_S):
                raise _unplanned(cluster, order)
            return
        if self._failed_at is None:
            self._failed_at = now
        if stuck_s >= patience_s and now - self._failed_at >= _LEAST_PATIENCE_S:
            raise failure.error()


def _unplanned(cluster: Cluster, order: Deployment) -> UnavailableError:
    failures = filter(None, (health.failure_of(cluster, p) for p in order.placements))
    why = next((f"{failure.message} " for failure in failures), "")
    return UnavailableError(
        f"{order.model.name} isn't running, and no new plan for it has reached this node. {why}"
        "Check the links between the members with `potluck doctor`, or ask another node."
    )
