"""Several replicas of a model on disjoint devices, for the most requests a second in all."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from msgspec.structs import replace

from potluck.core.hardware import CPU, Machine
from potluck.core.plan import Plan, memory_by_pool
from potluck.planner.cost import request_s
from potluck.planner.problem import PlanInputs, Problem, SizedProblem
from potluck.planner.solve import FreeSolver

_EXACT_DEVICES = 6  # Up to here every way to divide the devices is tried.

DeviceKey = tuple[str, str]  # A machine's id and a device's name.


def used_devices(*plans: Plan) -> set[DeviceKey]:
    """The devices that these plans compute on, borrowed ones included."""
    return {
        (stage.node, name)
        for plan in plans
        for stage in plan.stages
        for name in (stage.device, stage.prompt_gpu, CPU if stage.experts_in_ram else None)
        if name is not None
    }


def restricted(
    inputs: PlanInputs, group: Iterable[DeviceKey], others: Sequence[Plan]
) -> PlanInputs:
    """The inputs with these devices alone, and with the memory that other replicas leave."""
    group, taken = set(group), memory_by_pool(others)
    machines: list[Machine] = []
    for machine in inputs.machines:
        devices = tuple(device for device in machine.devices if (machine.id, device.name) in group)
        if not devices:
            continue
        memory = {pool: size - taken[machine.id, pool] for pool, size in machine.memory.items()}
        machines.append(replace(machine, devices=devices, memory=memory))
    return replace(inputs, machines=machines)


class ReplicaSolver:
    """Divides the devices among replicas, and solves for each replica on its own group.

    In a large cluster it takes the best of three divisions: each replica in turn chooses from all
    that is left, or machines or memory pools are first shared out in groups of equal memory.
    """

    def __init__(self, problem: Problem, context: int) -> None:
        self._problem = problem
        self._context = context
        self._devices = [(machine.id, device.name) for machine, device in problem.devices]
        self._solved: dict[object, Plan | None] = {}

    def plans(self, count: int) -> list[Plan] | None:
        """The fastest comes first. None means that so many don't fit."""
        if count > len(self._devices):
            return None
        if len(self._devices) <= _EXACT_DEVICES:
            best = self._best_partition(self._devices, count, [])
        else:
            attempts = (
                self._in_turn([self._devices] * count),
                self._in_turn(self._equal_groups(count, whole_machines=True)),
                self._in_turn(self._equal_groups(count, whole_machines=False)),
            )
            best = max(attempts, key=_requests_per_s)
        return sorted(best, key=lambda plan: -_requests_per_s([plan])) or None

    def _best_partition(self, free: list[DeviceKey], count: int, chosen: list[Plan]) -> list[Plan]:
        """Tries every group for the next replica. It is empty if none leaves room for the rest."""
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
                    rest = [device for device in free if device not in used_devices(plan)]
                    found = self._best_partition(rest, count - 1, [*chosen, plan])
                    best = max(best, found, key=_requests_per_s)
        return best

    def _in_turn(self, groups: Sequence[Sequence[DeviceKey]]) -> list[Plan]:
        """Each replica chooses from its group and from what earlier replicas passed over."""
        plans: list[Plan] = []
        offered: set[DeviceKey] = set()
        for group in groups:
            offered.update(group)
            plan = self._solve(offered - used_devices(*plans), plans)
            if plan is None:
                return []
            plans.append(plan)
        return plans

    def _equal_groups(self, count: int, *, whole_machines: bool) -> list[list[DeviceKey]]:
        """Gives each machine or pool, the largest first, to the group with the least memory."""
        shares: dict[object, tuple[list[DeviceKey], dict[str, int]]] = {}
        for machine, device in self._problem.devices:
            key = machine.id if whole_machines else (machine.id, device.pool)
            members, pools = shares.setdefault(key, ([], {}))
            members.append((machine.id, device.name))
            pools[device.pool] = machine.memory.get(device.pool, 0)
        groups: list[list[DeviceKey]] = [[] for _ in range(count)]
        sizes = [0] * count
        for members, pools in sorted(shares.values(), key=lambda share: -sum(share[1].values())):
            smallest = sizes.index(min(sizes))
            groups[smallest] += members
            sizes[smallest] += sum(pools.values())
        return [groups[index] for index in sorted(range(count), key=lambda index: -sizes[index])]

    def _solve(self, group: Iterable[DeviceKey], others: Sequence[Plan]) -> Plan | None:
        inputs = restricted(self._problem.inputs, group, others)
        key = (frozenset(group), *(tuple(machine.memory.values()) for machine in inputs.machines))
        if key not in self._solved:
            sized = SizedProblem(Problem(inputs), self._context)
            solution = FreeSolver().best(sized)
            self._solved[key] = sized.plan(solution.stages) if solution else None
        return self._solved[key]


def _requests_per_s(plans: list[Plan]) -> float:
    return sum(1 / request_s(plan.first_token_s, plan.tokens_per_s) for plan in plans)
