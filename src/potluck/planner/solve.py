"""Finds the fastest ring at one context, and then the longest context that is about as fast."""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from potluck.core.memory import CONTEXT_STEP
from potluck.core.plan import Plan
from potluck.core.shape import ModelShape
from potluck.planner.bounds import any_order, one_of_each
from potluck.planner.cost import OUTPUT_TOKENS
from potluck.planner.greedy import greedy_rings
from potluck.planner.problem import PlanInputs, Problem, SizedProblem, Solution, StageOption
from potluck.planner.search import search

# The graph of all orders of n devices has 2 ** n states, which is what limits these three.
EXACT_DEVICES = 7  # Up to here every ring is considered.
_BEAM_DEVICES = 9  # Up to here every order is open, but only a narrow beam is followed.
_SHORTLIST = 7  # In a larger cluster, every ring of this many promising devices is considered.

_GREEDY_ERROR = 1.01  # A greedy ring that is estimated this far above the best isn't searched.
LEAST_CONTEXT = 4096  # The planner chooses no less, unless the model was trained for less.
_ALLOWED_SLOWING = 1.02  # What a longer context may cost the typical request.


class Solver(Protocol):
    """Finds solutions that are faster than a cutoff."""

    def best(self, sized: SizedProblem, cutoff_s: float) -> Solution | None: ...

    def near(self, sized: SizedProblem, cutoff_s: float, known: Solution) -> Solution | None:
        """Looks quickly for one that resembles a known solution."""

    def is_exact(self, problem: Problem) -> bool:
        """Whether `best` misses nothing."""


class FreeSolver:
    """The solver for a model without --split, which may use any devices in any order."""

    def best(self, sized: SizedProblem, cutoff_s: float = np.inf) -> Solution | None:
        problem = sized.problem
        if sized.layer_bytes[-1] > problem.free_bytes.clip(0).sum():
            return None
        devices = range(len(problem.devices))
        best = best_single_stage(sized, devices, cutoff_s)
        cutoff_s = best.request_s if best else cutoff_s
        if len(devices) < 2 or problem.blocks < 2:
            return best
        if len(devices) <= EXACT_DEVICES:
            return search(sized, any_order(devices), cutoff_s) or best

        best = _best_greedy(sized, cutoff_s, None) or best
        cutoff_s = best.request_s if best else cutoff_s
        if best and sized.any_fit:
            return best
        if len(devices) <= _BEAM_DEVICES:
            return search(sized, any_order(devices), cutoff_s, exact=False) or best
        used = [option.device for option, _ in best.stages] if best else []
        # A stage keeps layers in at most two pools.
        shortlist_bytes = np.sort(problem.free_bytes.clip(0))[-2 * _SHORTLIST :].sum()
        if len(used) > _SHORTLIST or (not used and sized.layer_bytes[-1] > shortlist_bytes):
            return best
        return search(sized, any_order(_shortlist(sized, used)), cutoff_s) or best

    def near(self, sized: SizedProblem, cutoff_s: float, known: Solution) -> Solution | None:
        problem = sized.problem
        ring = [option.device for option, _ in known.stages]
        if len(ring) == 1:
            found = best_single_stage(sized, range(len(problem.devices)), cutoff_s)
        else:
            found = _best_cuts(sized, ring, cutoff_s)
        if found or self.is_exact(problem) or problem.blocks < 2:
            return found
        return _best_greedy(sized, cutoff_s, known.stages[-1][0])

    def is_exact(self, problem: Problem) -> bool:
        return len(problem.devices) <= EXACT_DEVICES


def best_single_stage(
    sized: SizedProblem, devices: Iterable[int], cutoff_s: float = np.inf
) -> Solution | None:
    """The fastest way for one of these devices to hold the whole model."""
    problem, best = sized.problem, None
    for device in devices:
        machine, _ = problem.devices[device]
        if sized.layer_bytes[-1] > sum(machine.memory.values()):
            continue
        for option in problem.options[device]:
            stages = [(option, problem.blocks)]
            if sized.fits(stages) and (time_s := problem.single_stage_s(option)) < cutoff_s:
                best, cutoff_s = Solution(time_s, stages), time_s
    return best


def _best_cuts(sized: SizedProblem, ring: list[int], cutoff_s: float) -> Solution | None:
    return search(sized, one_of_each([[device] for device in ring]), cutoff_s, exact=False)


def _best_greedy(sized: SizedProblem, cutoff_s: float, head: StageOption | None) -> Solution | None:
    best = None
    tried: list[list[int]] = []
    for rings in greedy_rings(sized, head):
        for ring in rings:
            if ring.devices not in tried and ring.request_s <= cutoff_s * _GREEDY_ERROR:
                tried.append(ring.devices)
                if found := _best_cuts(sized, ring.devices, cutoff_s):
                    best, cutoff_s = found, found.request_s
        if best or rings[0].request_s > cutoff_s * _GREEDY_ERROR:
            break
    return best


def _shortlist(sized: SizedProblem, used: list[int]) -> list[int]:
    """The devices already used, and those that would hold layers beside them most cheaply."""
    problem = sized.problem
    cost_s = problem.hop_cost_s
    near = used or list(range(len(problem.devices)))
    hops_s = (cost_s[near].min(axis=0) + cost_s[:, near].min(axis=1)) / 2

    def whole_model_s(device: int) -> float:
        """The cost if enough copies of the device held everything."""
        best_s = np.inf
        for option in problem.options[device]:
            share = min(
                (problem.free_bytes[use.pool] - use.fixed_bytes) / max(use.cumulative_bytes[-1], 1)
                for use in sized.uses(option, head=False)
            )
            if share > 0:
                overhead_s = (hops_s[device] + option.fixed_s) / min(share, 1)
                best_s = min(best_s, option.cost_s[-1] + overhead_s)
        return best_s

    others = sorted(set(range(len(problem.devices))) - set(used), key=whole_model_s)
    return sorted([*used, *others][:_SHORTLIST])


def starting_contexts(inputs: PlanInputs) -> list[int]:
    """Contexts to try in turn: one that holds the typical request, and the least acceptable."""
    if inputs.constraints.context is not None:
        return [inputs.constraints.context]
    longest = _longest_context(inputs.shape)
    request = -(-(inputs.constraints.prompt_tokens + OUTPUT_TOKENS) // CONTEXT_STEP) * CONTEXT_STEP
    contexts = {min(max(request, LEAST_CONTEXT), longest), min(LEAST_CONTEXT, longest)}
    return sorted(contexts, reverse=True)


def with_longest_context(sized: SizedProblem, solution: Solution, solver: Solver) -> Plan:
    """The plan with the longest context that is about as fast, unless the user fixed it.

    It bisects with cheap changes to the solution in hand, and then asks the solver for any
    solution that holds one step more. Contexts are counted in steps of CONTEXT_STEP tokens.
    """
    problem = sized.problem
    if problem.inputs.constraints.context:
        return sized.plan(solution.stages)
    cutoff_s = solution.request_s * _ALLOWED_SLOWING
    longest = _longest_context(problem.inputs.shape) // CONTEXT_STEP

    def at(steps: int, *, any_fit: bool = False) -> SizedProblem:
        return SizedProblem(problem, steps * CONTEXT_STEP, any_fit=any_fit)

    def most_steps(found: Solution, least: int) -> int:
        return last_true(lambda steps: at(steps).fits(found.stages), least, longest)

    low = most_steps(solution, sized.context // CONTEXT_STEP)
    while low < longest:
        high = longest
        while low < high:
            steps = max(math.isqrt(low * high), low + 1)
            if found := solver.near(at(steps), cutoff_s, solution):
                solution, low = found, most_steps(found, steps)
            else:
                high = steps - 1
        if low == longest or not solver.is_exact(problem):
            break
        found = solver.best(at(low + 1, any_fit=True), cutoff_s)
        if found is None:
            break
        solution, low = found, most_steps(found, low + 1)
    return SizedProblem(problem, max(low * CONTEXT_STEP, sized.context)).plan(solution.stages)


def _longest_context(shape: ModelShape) -> int:
    trained = shape.trained_context
    return trained if trained < LEAST_CONTEXT else trained // CONTEXT_STEP * CONTEXT_STEP


def last_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The greatest number up to `high` that holds, given that `low` does and higher is harder."""
    while low < high:
        middle = (low + high + 1) // 2
        if holds(middle):
            low = middle
        else:
            high = middle - 1
    return low
