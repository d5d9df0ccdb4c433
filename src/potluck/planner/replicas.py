"""Several copies of a model on disjoint devices, for the most requests a second in all."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from msgspec.structs import replace

from potluck.core.hardware import Machine
from potluck.core.plan import Plan
from potluck.planner.problem import Job, Packing, Problem
from potluck.planner.solve import best_layout
from potluck.planner.timing import request_s

_EXACT_DEVICES = 6

Seat = tuple[str, str]  # A machine's id and a device's name.


def seats(plans: Iterable[Plan]) -> set[Seat]:
    """The devices that these plans compute on, borrowed ones included."""
    return {
        (stage.node, name)
        for plan in plans
        for stage in plan.stages
        for name in (stage.device, stage.prompt_gpu, "cpu" if stage.experts_in_ram else None)
        if name is not None
    }


def remainder(job: Job, group: Iterable[Seat], others: Sequence[Plan]) -> Job:
    """The job on these devices alone, with the memory that other copies leave."""
    group = set(group)
    machines: list[Machine] = []
    for machine in job.machines:
        devices = tuple(device for device in machine.devices if (machine.id, device.name) in group)
        if not devices:
            continue
        memory = dict(machine.memory)
        for stage in (stage for plan in others for stage in plan.stages):
            if stage.node == machine.id:
                for pool, size in stage.memory.items():
                    memory[pool] -= size
        machines.append(replace(machine, devices=devices, memory=memory))
    return replace(job, machines=machines)


class Replicator:
    def __init__(self, problem: Problem, context: int) -> None:
        self._problem = problem
        self._context = context
        self._seats = [(machine.id, device.name) for machine, device in problem.devices]
        self._solved: dict[object, Plan | None] = {}

    def plans(self, count: int) -> list[Plan] | None:
        """Fastest first, or None if that many don't fit."""
        if count > len(self._seats):
            return None
        if len(self._seats) <= _EXACT_DEVICES:
            best = self._partition(self._seats, count, [])
        else:
            attempts = (
                self._in_turn([self._seats] * count),
                self._in_turn(self._deal(count, whole_machines=True)),
                self._in_turn(self._deal(count, whole_machines=False)),
            )
            best = max(attempts, key=_requests_per_s)
        return sorted(best, key=lambda plan: -_requests_per_s([plan])) or None

    def _partition(self, free: list[Seat], count: int, chosen: list[Plan]) -> list[Plan]:
        """Tries every group for the next copy. Empty if none leaves room for the rest."""
        if count == 1:
            plan = self._solve(free, chosen)
            return [*chosen, plan] if plan else []
        best: list[Plan] = []
        tried: list[Plan] = []
        for size in range(1, len(free) - count + 2):
            for group in combinations(free, size):
                plan = self._solve(group, chosen)
                if plan is not None and plan not in tried:
                    tried.append(plan)
                    rest = [seat for seat in free if seat not in seats([plan])]
                    found = self._partition(rest, count - 1, [*chosen, plan])
                    best = max(best, found, key=_requests_per_s)
        return best

    def _in_turn(self, groups: Sequence[Sequence[Seat]]) -> list[Plan]:
        """Each copy chooses from its group and from what earlier copies passed over."""
        plans: list[Plan] = []
        offered: set[Seat] = set()
        for group in groups:
            offered.update(group)
            plan = self._solve(offered - seats(plans), plans)
            if plan is None:
                return []
            plans.append(plan)
        return plans

    def _deal(self, count: int, *, whole_machines: bool) -> list[list[Seat]]:
        """Groups with about equal memory: the largest share first, each to the poorest group."""
        shares: dict[object, tuple[list[Seat], dict[str, int]]] = {}
        for machine, device in self._problem.devices:
            key = machine.id if whole_machines else (machine.id, device.pool)
            members, pools = shares.setdefault(key, ([], {}))
            members.append((machine.id, device.name))
            pools[device.pool] = machine.memory.get(device.pool, 0)
        groups: list[list[Seat]] = [[] for _ in range(count)]
        sizes = [0] * count
        for members, pools in sorted(shares.values(), key=lambda share: -sum(share[1].values())):
            poorest = sizes.index(min(sizes))
            groups[poorest] += members
            sizes[poorest] += sum(pools.values())
        return [groups[index] for index in sorted(range(count), key=lambda index: -sizes[index])]

    def _solve(self, group: Iterable[Seat], others: Sequence[Plan]) -> Plan | None:
        job = remainder(self._problem.job, group, others)
        key = (frozenset(group), *(tuple(machine.memory.values()) for machine in job.machines))
        if key not in self._solved:
            packing = Packing(Problem(job), self._context)
            layout = best_layout(packing)
            self._solved[key] = packing.plan(layout) if layout else None
        return self._solved[key]


def _requests_per_s(plans: list[Plan]) -> float:
    return sum(1 / request_s(plan.first_token_s, plan.tokens_per_s) for plan in plans)
