"""Keeping a node's stage processes in line with the cluster's deployments.

Invariants:
- Each assignment of this node is either bound to one process or has failed. It stays failed, and
  is reported so, until its placement is retired.
- A process without an assignment is a standby. It is kept while a plan is likely to want it: as a
  part of a ring that has lost another part, or of the deployment's likeliest next plan. Standbys
  give their memory up to any assignment. A paused device has none.
- Bound processes and jobs' workers together never pass the node's limits.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from potluck.cluster import health
from potluck.cluster.state import Cluster, Deployment, Member, Placement, StageReport, StageSpec
from potluck.core.errors import DoesNotFitError, Failure
from potluck.core.hardware import Correction

MAX_CORRECTIONS = 4  # For one node. An excess that doesn't grow with the context may take two.

StageId = tuple[str, int]  # A placement's id and a position in its ring.


class Assignment(NamedTuple):
    """One stage of a placement, for the node that has to run it."""

    deployment: Deployment
    placement: Placement
    position: int

    @property
    def id(self) -> StageId:
        return self.placement.id, self.position

    @property
    def spec(self) -> StageSpec:
        deployment, plan = self.deployment, self.placement.plan
        drafts = self.position == len(plan.stages) - 1 or self.placement.sends_states
        return StageSpec(
            deployment.model.key,
            plan.stages[self.position],
            plan.context,
            plan.kv_type,
            deployment.options.speculate,
            deployment.options.activations,
            deployment.draft.key if deployment.draft and drafts else None,
            plan.batch_rows,
        )


class StageHandle(Protocol):
    """What the reconciler needs of a stage's process. No method may block."""

    spec: StageSpec
    loaded: bool
    failure: Failure | None  # Its own, after which it is of no use.
    made_way: bool  # It was ended because a setting changed, which is no crash.
    excess: dict[str, int]  # If it failed by needing more memory than planned: how much, by pool.
    cut_off: int | None  # The position of a neighbour that it couldn't send to.

    def bind(self, assignment: Assignment | None) -> None:
        """Takes up an assignment. With None, it becomes a standby."""

    def report(self) -> StageReport: ...

    def end(self) -> None: ...


P = TypeVar("P", bound=StageHandle)


def assignments(deployment: Deployment, placement: Placement, node: str) -> Iterator[Assignment]:
    deployment = deployment if placement.drafts else replace(deployment, draft=None)
    for position, stage in enumerate(placement.plan.stages):
        if stage.node == node:
            yield Assignment(deployment, placement, position)


class Reconciler(Generic[P]):
    """Starts, reuses and ends one node's stage processes, and keeps the invariants above.

    It compares what should run with what does, so a first load and a recovery take one path.
    """

    def __init__(
        self,
        node: str,
        limits: Mapping[str, int],
        start: Callable[[Assignment], P],
        *,
        standby: bool,
    ) -> None:
        """`start` makes a process for an assignment's spec, as yet unbound."""
        self.bound: dict[StageId, P] = {}
        self.standbys: list[P] = []
        self._node = node
        self._limits = limits
        self._start = start
        self._starts_standbys = standby
        self._failed: dict[StageId, StageReport] = {}
        self._tried: list[StageSpec] = []  # Standbys are started once, whatever becomes of them.

    @property
    def processes(self) -> list[P]:
        return [p for p in (*self.bound.values(), *self.standbys) if not p.failure]

    def reports(self) -> tuple[StageReport, ...]:
        return (*(process.report() for process in self.bound.values()), *self._failed.values())

    def specs(self) -> tuple[StageSpec, ...]:
        return tuple(process.spec for process in self.processes)

    def follow(self, cluster: Cluster) -> bool:
        """True if an assignment has newly failed, which other members should learn at once."""
        member = cluster.members[self._node]
        ours = {a.id: a for entry in cluster.placements() for a in assignments(*entry, self._node)}
        before = set(self._failed)
        self._release(cluster, ours)
        fresh = [a for a in ours.values() if a.id not in self.bound and a.id not in self._failed]
        unbound = [assignment for assignment in fresh if not self._reuse(cluster, assignment)]
        upcoming = list(self._standby_assignments(cluster, member))
        reusable = [
            ours[id].spec
            for id in self._failed
            if not health.permanent_failure(cluster, ours[id].placement)
            and not member.is_paused(ours[id].spec.stage)
        ]
        self._prune_standbys(reusable + [assignment.spec for assignment in upcoming])
        for assignment in unbound:
            self._start_and_bind(member, assignment)
        self._make_room(member, Counter())
        self._start_standbys(member, upcoming)
        return not self._failed.keys() <= before

    def _release(self, cluster: Cluster, ours: Mapping[StageId, Assignment]) -> None:
        """Unbinds the processes whose assignments have been retired or have failed."""
        self._failed = {id: report for id, report in self._failed.items() if id in ours}
        for id, process in list(self.bound.items()):
            if assignment := ours.get(id):
                failure = process.failure or _peer_failure(cluster, assignment, process.cut_off)
                if failure is None:
                    continue
                # A figure that no correction satisfies counts as a crash, and so is given up.
                correction = assignment.placement.corrections.get(self._node, Correction())
                excess = process.excess if correction.rounds < MAX_CORRECTIONS else {}
                crashed = process.failure is not None and not (excess or process.made_way)
                self._fail(id, failure, at_fault=crashed)
                last = process.report()
                self._failed[id] = replace(
                    self._failed[id], served=last.served, steady=last.steady, excess=excess
                )
            process.bind(None)
            self.standbys.append(self.bound.pop(id))

    def _reuse(self, cluster: Cluster, assignment: Assignment) -> bool:
        """False if the assignment needs a new process."""
        if failure := _peer_failure(cluster, assignment, None):
            self._fail(assignment.id, failure, at_fault=False)
            return True
        for process in self.standbys:
            if not process.failure and process.spec.matches(assignment.spec):
                self.standbys.remove(process)
                self._bind(process, assignment)
                return True
        return False

    def _start_and_bind(self, member: Member, assignment: Assignment) -> None:
        needed = Counter(assignment.spec.stage.memory)
        if not _within(_used(member, self.bound.values()) + needed, self._limits):
            # Members that couldn't reach each other have promised the same memory twice.
            message = f"Another model or a job took the memory on {member.name} first."
            self._fail(assignment.id, DoesNotFitError(message).failure(), at_fault=True)
            return
        self._make_room(member, needed)
        self._bind(self._start(assignment), assignment)

    def _make_room(self, member: Member, needed: Counter[str]) -> None:
        while self.standbys and not _within(_used(member, self.processes) + needed, member.memory):
            self.standbys.pop().end()

    def _prune_standbys(self, specs: list[StageSpec]) -> None:
        """Keeps one standby for each of these specs, and ends the others."""
        for process in list(self.standbys):
            spec = next((spec for spec in specs if process.spec.matches(spec)), None)
            if spec and not process.failure:
                specs.remove(spec)
            else:
                self.standbys.remove(process)
                process.end()

    def _standby_assignments(self, cluster: Cluster, member: Member) -> Iterator[Assignment]:
        """This node's parts of each model's likeliest next plan, once it has their layers.

        A successor is about to be needed, so it waits for nothing.
        """
        if member.leaving:
            return
        stored = {holding.model.key: set(holding.layers) for holding in member.holdings}
        for deployment in cluster.deployments.values():
            for placement in deployment.standby.placements[:1]:
                for assignment in assignments(deployment, placement, self._node):
                    stage, last = assignment.spec.stage, placement.plan.stages[-1].end
                    layers = range(stage.first, stage.end + (stage.end == last))
                    has_layers = stored.get(deployment.model.key, set()).issuperset(layers)
                    wanted = deployment.standby.succeeds or (self._starts_standbys and has_layers)
                    if wanted and not member.is_paused(stage):
                        yield assignment

    def _start_standbys(self, member: Member, upcoming: list[Assignment]) -> None:
        self._tried = [spec for spec in self._tried if any(spec == a.spec for a in upcoming)]
        for assignment in upcoming:
            spec = assignment.spec
            if spec in self._tried or any(p.spec.matches(spec) for p in self.processes):
                continue
            used = _used(member, self.processes)
            # Under a cap, all that is left is ours. Otherwise other programs keep half of it.
            share = 1 if assignment.deployment.standby.succeeds else 2
            room = {
                pool: (size - used[pool]) // (1 if size >= self._limits.get(pool, 0) else share)
                for pool, size in member.memory.items()
            }
            if _within(spec.stage.memory, room):
                self._tried.append(spec)
                self.standbys.append(self._start(assignment))

    def _bind(self, process: P, assignment: Assignment) -> None:
        self.bound[assignment.id] = process
        process.bind(assignment)

    def _fail(self, id: StageId, failure: Failure, at_fault: bool) -> None:
        self._failed[id] = StageReport(*id, "failed", failure=failure, at_fault=at_fault)


def memory_of(processes: Iterable[StageHandle]) -> Counter[str]:
    total = Counter[str]()
    for process in processes:
        total.update(process.spec.stage.memory)
    return total


def _used(member: Member, processes: Iterable[StageHandle]) -> Counter[str]:
    return sum(map(Counter, member.reserved.values()), memory_of(processes))


def _within(sizes: Mapping[str, int], room: Mapping[str, int]) -> bool:
    return all(size <= room.get(pool, 0) for pool, size in sizes.items())


def _peer_failure(cluster: Cluster, assignment: Assignment, cut_off: int | None) -> Failure | None:
    """Why a stage can't work through no fault of its own."""
    placement = assignment.placement
    if failure := health.evicted(cluster, placement) or health.reported_failure(cluster, placement):
        return failure
    # A stage needs only its neighbours: it may have no link to the rest of a working ring.
    count = len(assignment.placement.plan.stages)
    for index in ((assignment.position + offset) % count for offset in (0, -1, 1)):
        if index == cut_off or not health.is_present(cluster, assignment.placement, index):
            return health.lost(assignment.placement, index)
    return None
