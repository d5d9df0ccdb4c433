"""The reason that each device was left out."""

from collections.abc import Sequence

import numpy as np

from potluck.core.plan import Plan, Unused
from potluck.core.units import format_size
from potluck.planner.orders import any_order
from potluck.planner.problem import Packing, Problem
from potluck.planner.replicas import seats
from potluck.planner.search import search
from potluck.planner.solve import EXACT_DEVICES, best_whole
from potluck.planner.timing import request_s


def unused_devices(problem: Problem, plans: Sequence[Plan]) -> tuple[Unused, ...]:
    busy = seats(plans)
    judge = _Judge(problem, plans)
    return tuple(
        Unused(machine.id, device.name, judge.reason(index))
        for index, (machine, device) in enumerate(problem.devices)
        if (machine.id, device.name) not in busy
    )


class _Judge:
    """Weighs devices against the slowest copy, which has the most to gain."""

    def __init__(self, problem: Problem, plans: Sequence[Plan]) -> None:
        self._problem = problem
        self._alone = len(plans) == 1
        self._plan = plan = plans[-1]
        self._plan_s = request_s(plan.first_token_s, plan.tokens_per_s)
        self._packing = Packing(problem, plan.context)
        index = {(machine.id, d.name): i for i, (machine, d) in enumerate(problem.devices)}
        self._ring = np.array([index[stage.node, stage.device] for stage in plan.stages])
        self._dearest_s = max(problem.roles[device][0].cost_s[-1] for device in self._ring)

    def reason(self, device: int) -> str:
        problem = self._problem
        if problem.job.constraints.split is not None:
            return "not chosen by --split"
        if lack := self._lack(device):
            return lack
        whole = best_whole(self._packing, [device])
        whole_s = whole.request_s if whole else np.inf
        if problem.pieces == 1:
            if whole is None:
                return "the model can't be split, and this device can't hold all of it"
            return f"the model can't be split, and here it {self._slowing(whole_s)}"
        cost_s = problem.hops[0]
        for direction, hops_s in (
            ("from", cost_s[self._ring, device]),
            ("to", cost_s[device, self._ring]),
        ):
            if np.isinf(hops_s).all():
                return f"no working link {direction} the nodes that hold the model"
        if len(self._ring) == problem.pieces:
            return f"more devices than cuts: the model has only {problem.pieces} parts to hand out"
        with_s = min(whole_s, self._ring_s(device))
        if np.isinf(with_s):
            return "no ring through it has working links and room for every stage"
        return f"a plan with it {self._slowing(with_s)}"

    def _lack(self, device: int) -> str | None:
        """Why it can't hold even the smallest piece, if it can't."""
        problem = self._problem
        lacks = []
        for role in problem.roles[device]:
            draws = self._packing.draws(role, head=False)
            needs = np.array([d.fixed_bytes + np.diff(d.running_bytes) for d in draws])
            room = problem.room[[draw.pool for draw in draws]]
            if (needs <= room[:, None]).all(axis=0).any():
                return None
            pool = int((needs.min(axis=1) > room).argmax())
            lacks.append((pool, int(needs[pool].min()), max(int(room[pool]), 0)))
        pool, need, free = lacks[0]
        part = (
            "one layer" if problem.pieces == len(problem.job.shape.layers) else "the smallest stage"
        )
        if problem.pieces == 1:
            part = "a model that can't be split"
        kind = "RAM" if pool else "memory"
        return f"too little {kind} for {part}: needs {format_size(need)}, has {format_size(free)}"

    def _ring_s(self, device: int) -> float:
        """A good ring with this device; in a large cluster, this one with a piece moved to it."""
        problem = self._problem
        if self._alone and len(problem.devices) <= EXACT_DEVICES:
            orders = any_order(range(len(problem.devices)), including=device)
            layout = search(self._packing, orders, exact=False)
            return layout.request_s if layout else np.inf
        cost_s, before = problem.hops[0], np.roll(self._ring, 1)
        replaced_s = cost_s[before, self._ring] if len(before) > 1 else 0
        hops_s = (cost_s[before, device] + cost_s[device, self._ring] - replaced_s).min()
        role = problem.roles[device][0]
        moved_s = (role.cost_s[-1] - self._dearest_s) / problem.pieces
        return float(self._plan_s + hops_s + role.entry_s + moved_s)

    def _slowing(self, with_s: float) -> str:
        percent = 100 * (with_s / self._plan_s - 1)
        return f"would be about {percent:.0f}% slower" if percent >= 1 else "would be about as fast"
