"""The fastest layout at one context, with every choice left to the planner."""

from collections.abc import Iterable

import numpy as np

from potluck.planner.orders import any_order, one_of_each
from potluck.planner.problem import Layout, Packing, Problem, Role
from potluck.planner.search import search
from potluck.planner.sketch import sketches

EXACT_DEVICES = 7  # Up to here every ring is considered.
_SCOUTED_DEVICES = 9  # Up to here every order is open, but few partial rings are followed.
_SHORTLIST = 7
_SKETCH_ERROR = 1.01  # A sketch estimated this far above the best ring isn't worth cutting.


def best_whole(packing: Packing, devices: Iterable[int], cutoff_s: float = np.inf) -> Layout | None:
    """The fastest single stage on one of these devices."""
    problem, best = packing.problem, None
    for device in devices:
        if packing.running_bytes[-1] > sum(problem.devices[device][0].memory.values()):
            continue
        for role in problem.roles[device]:
            stages = ((role, problem.pieces),)
            if packing.fits(stages) and (whole_s := problem.whole_s(role)) < cutoff_s:
                best, cutoff_s = Layout(whole_s, stages), whole_s
    return best


def best_layout(packing: Packing, cutoff_s: float = np.inf) -> Layout | None:
    """None if nothing that fits is faster than the cutoff."""
    problem = packing.problem
    if packing.running_bytes[-1] > problem.room.clip(0).sum():
        return None
    devices = range(len(problem.devices))
    best = best_whole(packing, devices, cutoff_s)
    cutoff_s = best.request_s if best else cutoff_s
    if len(devices) < 2 or problem.pieces < 2:
        return best
    if len(devices) <= EXACT_DEVICES:
        return search(packing, any_order(devices), cutoff_s) or best

    best = _cut_sketches(packing, cutoff_s, None) or best
    cutoff_s = best.request_s if best else cutoff_s
    if best and packing.any_fit:
        return best
    if len(devices) <= _SCOUTED_DEVICES:
        return search(packing, any_order(devices), cutoff_s, exact=False) or best
    used = [role.device for role, _ in best.stages] if best else []
    if len(used) > _SHORTLIST or (not used and _too_large(packing)):
        return best
    return search(packing, any_order(_shortlist(packing, used)), cutoff_s) or best


class FreeChoice:
    """The solver for a model without --split."""

    def best(self, packing: Packing, cutoff_s: float) -> Layout | None:
        return best_layout(packing, cutoff_s)

    def near(self, packing: Packing, cutoff_s: float, known: Layout) -> Layout | None:
        exact = self.exact(packing.problem)
        ring = [role.device for role, _ in known.stages]
        if len(ring) == 1:
            found = best_whole(packing, range(len(packing.problem.devices)), cutoff_s)
        else:
            found = _cut(packing, ring, cutoff_s)
        if found or exact or packing.problem.pieces < 2:
            return found
        return _cut_sketches(packing, cutoff_s, known.stages[-1][0])

    def exact(self, problem: Problem) -> bool:
        return len(problem.devices) <= EXACT_DEVICES


def _cut(packing: Packing, ring: list[int], cutoff_s: float) -> Layout | None:
    return search(packing, one_of_each([[device] for device in ring]), cutoff_s, exact=False)


def _cut_sketches(packing: Packing, cutoff_s: float, head: Role | None) -> Layout | None:
    best = None
    tried: list[list[int]] = []
    for rings in sketches(packing, head):
        for estimate_s, ring in rings:
            if ring not in tried and estimate_s <= cutoff_s * _SKETCH_ERROR:
                tried.append(ring)
                if found := _cut(packing, ring, cutoff_s):
                    best, cutoff_s = found, found.request_s
        if best or (rings and rings[0][0] > cutoff_s * _SKETCH_ERROR):
            break
    return best


def _too_large(packing: Packing) -> bool:
    """Whether no shortlist can hold the model. A stage keeps layers in at most two pools."""
    return bool(packing.running_bytes[-1] > np.sort(packing.problem.room)[-2 * _SHORTLIST :].sum())


def _shortlist(packing: Packing, used: list[int]) -> list[int]:
    """The devices already used, and those that would hold layers beside them most cheaply."""
    problem = packing.problem
    cost_s = problem.hops[0]
    near = used or list(range(len(problem.devices)))
    hops_s = (cost_s[near].min(axis=0) + cost_s[:, near].min(axis=1)) / 2

    def whole_model_s(device: int) -> float:
        """As if enough copies of the device held everything."""
        options = [np.inf]
        for role in problem.roles[device]:
            share = min(
                (problem.room[draw.pool] - draw.fixed_bytes) / max(draw.running_bytes[-1], 1)
                for draw in packing.draws(role, head=False)
            )
            if share > 0:
                options.append(role.cost_s[-1] + (hops_s[device] + role.entry_s) / min(share, 1))
        return min(options)

    others = sorted(set(range(len(problem.devices))) - set(used), key=whole_model_s)
    return sorted([*used, *others][:_SHORTLIST])
