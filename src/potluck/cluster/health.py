"""How a placement is doing, going by its members' reports."""

from potluck.cluster.state import Cluster, Deployment, Placement, StageReport
from potluck.core.errors import DoesNotFitError, Failure, UnavailableError
from potluck.core.timing import Activity
from potluck.core.views import State

MAX_CRASHES = 4
_MAY_PASS = (UnavailableError.code, DoesNotFitError.code)


def reports(cluster: Cluster, placement: Placement) -> list[StageReport | None]:
    """Each stage's latest report, in layer order."""
    found = {
        report.index: report
        for node in placement.nodes & cluster.members.keys()
        for report in cluster.members[node].stages
        if report.placement == placement.id
    }
    return [found.get(index) for index in range(len(placement.plan.stages))]


def failed_stage(cluster: Cluster, placement: Placement) -> StageReport | None:
    """The stage that failed by its own fault, as in a crash."""
    return next((r for r in reports(cluster, placement) if r and r.at_fault), None)


def reported_failure(cluster: Cluster, placement: Placement) -> Failure | None:
    failed = [report for report in reports(cluster, placement) if report and report.failure]
    return max(failed, key=lambda report: report.at_fault).failure if failed else None


def is_present(cluster: Cluster, placement: Placement, index: int) -> bool:
    """Whether that stage's node is in reach from here, and hasn't restarted."""
    member = cluster.members.get(placement.plan.stages[index].node)
    return member is not None and member.incarnation == placement.incarnations[index]


def lost(placement: Placement, index: int) -> Failure:
    name, stages = placement.names[index], placement.plan.stages
    held = [stage for stage in stages if stage.node == stages[index].node]
    layers = " and ".join(f"{stage.first}-{stage.end - 1}" for stage in held)
    return UnavailableError(f"{name}, which held layers {layers}, has gone.").failure()


def failure_of(cluster: Cluster, placement: Placement) -> Failure | None:
    if failure := reported_failure(cluster, placement):
        return failure
    for index, stage in enumerate(placement.plan.stages):
        if not (
            is_present(cluster, placement, index) or _is_only_out_of_sight(cluster, stage.node)
        ):
            return lost(placement, index)
    return None


def _is_only_out_of_sight(cluster: Cluster, node: str) -> bool:
    """Otherwise two members that can't see each other would each keep replacing the other."""
    return node not in cluster.members and any(node in m.links for m in cluster.members.values())


def state_of(cluster: Cluster, placement: Placement) -> State:
    if failure_of(cluster, placement):
        return "failed"
    ready = all(report and report.state == "ready" for report in reports(cluster, placement))
    return "ready" if ready else "loading"


def alive(cluster: Cluster, order: Deployment) -> list[Placement]:
    """The order's placements that are loading or ready."""
    return [p for p in order.placements if failure_of(cluster, p) is None]


def ranked(cluster: Cluster, order: Deployment) -> list[Placement]:
    """Those that are alive, best first. A healed partition leaves more than were asked for."""

    def rank(placement: Placement) -> tuple[bool, bool, float]:
        loading = state_of(cluster, placement) != "ready"
        return is_leaving(cluster, placement), loading, -placement.plan.tokens_per_s

    return sorted(alive(cluster, order), key=rank)


def is_leaving(cluster: Cluster, placement: Placement) -> bool:
    return any(cluster.members[id].leaving for id in placement.nodes & cluster.members.keys())


def is_proven(cluster: Cluster, placement: Placement) -> bool:
    """One steady stage proves nothing: it may only have waited for another to load and crash."""
    heard = [report for report in reports(cluster, placement) if report]
    return any(r.served for r in heard) or (bool(heard) and all(r.steady for r in heard))


def crash_count_of(cluster: Cluster, placement: Placement) -> int:
    """For the one that takes over from it."""
    before = 0 if is_proven(cluster, placement) else placement.crash_count
    return before + (failed_stage(cluster, placement) is not None)


def hopeless(cluster: Cluster, placement: Placement) -> Failure | None:
    """Its failure, if trying again can't help before a request or a new member comes."""
    report = failed_stage(cluster, placement)
    if not report or not report.failure or not set(cluster.staying) <= set(placement.among):
        return None
    failure, crash_count = report.failure, crash_count_of(cluster, placement)
    if crash_count >= MAX_CRASHES:
        return Failure(
            failure.code, f"{failure.message} That happened {crash_count} times running."
        )
    has_worked = placement.recovered or placement.moved or is_proven(cluster, placement)
    return None if has_worked or failure.code in _MAY_PASS else failure


def given_up(cluster: Cluster, order: Deployment) -> Failure | None:
    failures = [hopeless(cluster, placement) for placement in order.placements]
    return failures[0] if failures and all(failures) else None


def stuck(cluster: Cluster, order: Deployment) -> Failure | None:
    """Why a wanted model isn't running, and isn't about to."""
    if not order.wanted:
        return None
    if not (placements := alive(cluster, order)):
        told = cluster.members[cluster.coordinator].stuck.get(order.model.key)
        return given_up(cluster, order) or told
    unseen = [
        [name for index, name in enumerate(p.names) if not is_present(cluster, p, index)]
        for p in placements
    ]
    if not all(unseen):
        return None
    return UnavailableError(
        f"{order.model.name} runs on {unseen[0][0]}, which other members reach and this one can't. "
        "Check the firewalls between them with `potluck doctor`, or ask another node."
    ).failure()


def requests_of(cluster: Cluster, placement: Placement) -> dict[str, int]:
    head = reports(cluster, placement)[-1]
    return head.requests if head else {}


def activity_of(cluster: Cluster, placement: Placement) -> Activity:
    head = reports(cluster, placement)[-1]
    return head.activity if head else Activity()


# JOINED: How long a request or a load waits for a model that isn't running.

_LEAST_PATIENCE_S = 2.0  # A verdict may come from a view that is about to change.
_PLANNING_S = 30.0  # The coordinator may be out of this node's sight, and so its verdict too.


class ModelWait:
    """Loading may take any time. Only that in which nothing is under way counts."""

    def __init__(self) -> None:
        self._stuck_at: float | None = None
        self._failed_at: float | None = None

    def restart(self) -> None:
        self._stuck_at = self._failed_at = None

    def check(self, cluster: Cluster, order: Deployment, now: float, patience_s: float) -> None:
        """Raises, with the reason, once patience has run out."""
        failure = stuck(cluster, order)
        if not failure and alive(cluster, order):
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
    failures = filter(None, (failure_of(cluster, p) for p in order.placements))
    why = next((f"{failure.message} " for failure in failures), "")
    return UnavailableError(
        f"{order.model.name} isn't running, and no new plan for it has reached this node. {why}"
        "Check the links between the members with `potluck doctor`, or ask another node."
    )
