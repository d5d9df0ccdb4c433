"""Comparing the stages that a node should run with those that it runs."""

from collections.abc import Collection
from typing import NamedTuple

from potluck.cluster.health import missing_stage, reported_failure
from potluck.cluster.state import Cluster, Order, Placement
from potluck.core.errors import Failure

StageId = tuple[str, int]  # A placement's id and a position in its ring.


class Duty(NamedTuple):
    order: Order
    placement: Placement
    position: int

    @property
    def id(self) -> StageId:
        return self.placement.id, self.position


class Changes(NamedTuple):
    """To be made in this order, so that memory is freed before it is taken."""

    drop: list[StageId]
    start: list[Duty]
    fail: list[tuple[StageId, Failure]]


def reconcile(cluster: Cluster, node: str, present: Collection[StageId]) -> Changes:
    """`present` includes failed stages: they stay failed, and reported, until they are dropped."""
    duties = [
        Duty(order, placement, index)
        for order, placement in cluster.placements()
        for index, stage in enumerate(placement.plan.stages)
        if stage.node == node
    ]
    wanted = {duty.id for duty in duties}
    return Changes(
        drop=[id for id in present if id not in wanted],
        start=[duty for duty in duties if duty.id not in present],
        fail=[(duty.id, failure) for duty in duties if (failure := _doom(cluster, duty))],
    )


def _doom(cluster: Cluster, duty: Duty) -> Failure | None:
    # A stage needs only its neighbours: it may have no link to the rest of a working ring.
    count = len(duty.placement.plan.stages)
    near = [(duty.position + offset) % count for offset in (0, -1, 1)]
    missing = (missing_stage(cluster, duty.placement, index) for index in near)
    return reported_failure(cluster, duty.placement) or next((f for f in missing if f), None)
