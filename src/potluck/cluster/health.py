"""How a placement is doing, going by its members' reports."""

from potluck.cluster.state import Cluster, Order, Placement, StageReport
from potluck.core.errors import Failure, UnavailableError
from potluck.core.views import State


def reports(cluster: Cluster, placement: Placement) -> list[StageReport | None]:
    """Each stage's latest report, in layer order."""
    found = {
        report.index: report
        for node in {stage.node for stage in placement.plan.stages} & cluster.members.keys()
        for report in cluster.members[node].stages
        if report.placement == placement.id
    }
    return [found.get(index) for index in range(len(placement.plan.stages))]


def reported_failure(cluster: Cluster, placement: Placement) -> Failure | None:
    failures = (report.failure for report in reports(cluster, placement) if report)
    return next((failure for failure in failures if failure), None)


def missing_stage(cluster: Cluster, placement: Placement, index: int) -> Failure | None:
    """Why that stage can't be running, if its node has gone or has restarted."""
    member = cluster.members.get(placement.plan.stages[index].node)
    if member and member.incarnation == placement.incarnations[index]:
        return None
    return lost(placement, index)


def lost(placement: Placement, index: int) -> Failure:
    stage = placement.plan.stages[index]
    return UnavailableError(
        f"{placement.names[index]}, which held layers {stage.first}-{stage.end - 1}, has gone. "
        "Ask again to load the model on the nodes that remain."
    ).failure()


def failure_of(cluster: Cluster, placement: Placement) -> Failure | None:
    missing = (missing_stage(cluster, placement, i) for i in range(len(placement.plan.stages)))
    return reported_failure(cluster, placement) or next((f for f in missing if f), None)


def state_of(cluster: Cluster, placement: Placement) -> State:
    if failure_of(cluster, placement):
        return "failed"
    ready = all(report and report.state == "ready" for report in reports(cluster, placement))
    return "ready" if ready else "loading"


def alive(cluster: Cluster, order: Order) -> list[Placement]:
    """The order's placements that are loading or ready."""
    return [p for p in order.placements if failure_of(cluster, p) is None]


def requests_of(cluster: Cluster, placement: Placement) -> dict[str, int]:
    head = reports(cluster, placement)[-1]
    return head.requests if head else {}
