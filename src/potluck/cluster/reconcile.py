"""Keeping a node's stage processes in line with the cluster's orders.

Invariants:
- Each duty of this node is either bound to one process or has failed. It stays failed, and is
  reported so, until its placement is retired.
- A process without a duty is a spare. It is kept while a plan is likely to want it: as a part of a
  ring that has lost another part, or as a standby. Spares give their memory up to any duty.
- Bound processes and jobs' workers together never pass the node's limits.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from potluck.cluster import health
from potluck.cluster.state import Cluster, Deployment, Member, Placement, StageReport, StageSpec
from potluck.core.errors import DoesNotFitError, Failure

StageId = tuple[str, int]  # A placement's id and a position in its ring.


class Assignment(NamedTuple):
    deployment: Deployment
    placement: Placement
    position: int

    @property
    def id(self) -> StageId:
        return self.placement.id, self.position

    @property
    def spec(self) -> StageSpec:
        order, plan = self.deployment, self.placement.plan
        is_head = self.position == len(plan.stages) - 1
        return StageSpec(
            order.model.key,
            plan.stages[self.position],
            plan.context,
            plan.kv_type,
            order.options.speculate,
            order.options.activations,
            order.draft.key if order.draft and is_head else None,
        )


class StageHandle(Protocol):
    spec: StageSpec
    failure: Failure | None  # Its own, after which it is of no use.
    cut_off: int | None  # The position of a neighbour that it couldn't send to.

    def bind(self, assignment: Assignment | None) -> None:
        """Take up a duty with empty caches, or none."""

    def report(self) -> StageReport: ...

    def end(self) -> None: ...


P = TypeVar("P", bound=StageHandle)


def assignments(order: Deployment, placement: Placement, node: str) -> Iterator[Assignment]:
    order = order if placement.drafts else replace(order, draft=None)
    for position, stage in enumerate(placement.plan.stages):
        if stage.node == node:
            yield Assignment(order, placement, position)


class Reconciler(Generic[P]):
    def __init__(
        self,
        node: str,
        limits: Mapping[str, int],
        start: Callable[[Assignment], P],
        *,
        standby: bool,
    ) -> None:
        """`start` makes a process for a duty's role, as yet unbound."""
        self.bound: dict[StageId, P] = {}
        self.spares: list[P] = []
        self._node = node
        self._limits = limits
        self._start = start
        self._standby = standby
        self._failed: dict[StageId, StageReport] = {}
        self._tried: list[StageSpec] = []  # Standbys are started once, whatever becomes of them.

    @property
    def processes(self) -> list[P]:
        return [p for p in (*self.bound.values(), *self.spares) if not p.failure]

    def reports(self) -> tuple[StageReport, ...]:
        return (*(process.report() for process in self.bound.values()), *self._failed.values())

    def follow(self, cluster: Cluster) -> bool:
        """True if other members should hear of the result at once."""
        member = cluster.members[self._node]
        ours = {d.id: d for entry in cluster.placements() for d in assignments(*entry, self._node)}
        before = set(self._failed)
        self._release(cluster, ours)
        fresh = [d for d in ours.values() if d.id not in self.bound and d.id not in self._failed]
        unmanned = [assignment for assignment in fresh if not self._adopt(cluster, assignment)]
        standbys = list(self._standbys(cluster, member))
        hoped_for = [
            ours[id].spec for id in self._failed if not health.hopeless(cluster, ours[id].placement)
        ]
        self._thin_out(hoped_for + [assignment.spec for assignment in standbys])
        for assignment in unmanned:
            self._man(member, assignment)
        self._make_room(member, Counter())
        self._stand_by(member, standbys)
        return not self._failed.keys() <= before

    def _release(self, cluster: Cluster, ours: Mapping[StageId, Assignment]) -> None:
        self._failed = {id: report for id, report in self._failed.items() if id in ours}
        for id, process in list(self.bound.items()):
            if assignment := ours.get(id):
                failure = process.failure or _doom(cluster, assignment, process.cut_off)
                if failure is None:
                    continue
                self._fail(id, failure, at_fault=process.failure is not None)
                last = process.report()
                self._failed[id] = replace(self._failed[id], served=last.served, steady=last.steady)
            process.bind(None)
            self.spares.append(self.bound.pop(id))

    def _adopt(self, cluster: Cluster, assignment: Assignment) -> bool:
        """False if the duty needs a new process."""
        if failure := _doom(cluster, assignment, None):
            self._fail(assignment.id, failure, at_fault=False)
            return True
        for process in self.spares:
            if not process.failure and process.spec.matches(assignment.spec):
                self.spares.remove(process)
                self._bind(process, assignment)
                return True
        return False

    def _man(self, member: Member, assignment: Assignment) -> None:
        needed = Counter(assignment.spec.stage.memory)
        if not _within(_used(member, self.bound.values()) + needed, self._limits):
            # Members that couldn't hear each other have promised the same memory twice.
            message = f"Another model or a job took the memory on {member.name} first."
            self._fail(assignment.id, DoesNotFitError(message).failure(), at_fault=True)
            return
        self._make_room(member, needed)
        self._bind(self._start(assignment), assignment)

    def _make_room(self, member: Member, needed: Counter[str]) -> None:
        while self.spares and not _within(_used(member, self.processes) + needed, member.memory):
            self.spares.pop().end()

    def _thin_out(self, roles: list[StageSpec]) -> None:
        for process in list(self.spares):
            role = next((role for role in roles if process.spec.matches(role)), None)
            if role and not process.failure:
                roles.remove(role)
            else:
                self.spares.remove(process)
                process.end()

    def _standbys(self, cluster: Cluster, member: Member) -> Iterator[Assignment]:
        """This node's parts of each model's likeliest next plan, once it has their layers."""
        if not self._standby or member.leaving:
            return
        stored = {holding.model.key: set(holding.layers) for holding in member.holdings}
        for order in cluster.deployments.values():
            for placement in order.standby.placements[:1]:
                for assignment in assignments(order, placement, self._node):
                    stage, last = assignment.spec.stage, placement.plan.stages[-1].end
                    layers = range(stage.first, stage.end + (stage.end == last))
                    if stored.get(order.model.key, set()).issuperset(layers):
                        yield assignment

    def _stand_by(self, member: Member, standbys: list[Assignment]) -> None:
        self._tried = [role for role in self._tried if any(role == d.spec for d in standbys)]
        for assignment in standbys:
            role, used = assignment.spec, _used(member, self.processes)
            if role in self._tried or any(p.spec.matches(role) for p in self.processes):
                continue
            # Under a cap, all that is left is ours. Otherwise other programs keep half of it.
            room = {
                pool: (size - used[pool]) // (1 if size >= self._limits.get(pool, 0) else 2)
                for pool, size in member.memory.items()
            }
            if _within(role.stage.memory, room):
                self._tried.append(role)
                self.spares.append(self._start(assignment))

    def _bind(self, process: P, assignment: Assignment) -> None:
        self.bound[assignment.id] = process
        process.bind(assignment)

    def _fail(self, id: StageId, failure: Failure, at_fault: bool) -> None:
        self._failed[id] = StageReport(*id, "failed", failure=failure, at_fault=at_fault)


def memory_of(processes: Iterable[StageHandle]) -> Counter[str]:
    return sum((Counter(process.spec.stage.memory) for process in processes), Counter[str]())


def _used(member: Member, processes: Iterable[StageHandle]) -> Counter[str]:
    return sum(map(Counter, member.reserved.values()), memory_of(processes))


def _within(sizes: Mapping[str, int], room: Mapping[str, int]) -> bool:
    return all(size <= room.get(pool, 0) for pool, size in sizes.items())


def _doom(cluster: Cluster, assignment: Assignment, cut_off: int | None) -> Failure | None:
    if failure := health.reported_failure(cluster, assignment.placement):
        return failure
    # A stage needs only its neighbours: it may have no link to the rest of a working ring.
    count = len(assignment.placement.plan.stages)
    for index in ((assignment.position + offset) % count for offset in (0, -1, 1)):
        if index == cut_off or not health.is_present(cluster, assignment.placement, index):
            return health.lost(assignment.placement, index)
    return None
