"""Choosing the context: the most that fits without slowing the plan."""

import math
from collections.abc import Callable
from typing import Protocol

from potluck.core.memory import CONTEXT_STEP
from potluck.core.plan import Plan
from potluck.core.shape import ModelShape
from potluck.planner.problem import Job, Layout, Packing, Problem
from potluck.planner.timing import ANSWER_TOKENS

_LEAST = 4096
_ALLOWED_SLOWING = 1.02


class Solver(Protocol):
    """Finds layouts that are faster than a cutoff."""

    def best(self, packing: Packing, cutoff_s: float) -> Layout | None: ...

    def near(self, packing: Packing, cutoff_s: float, known: Layout) -> Layout | None:
        """A quick look for one that resembles a known layout."""

    def exact(self, problem: Problem) -> bool:
        """Whether `best` misses nothing."""


def longest_context(shape: ModelShape) -> int:
    trained = shape.trained_context
    return trained if trained < _LEAST else trained // CONTEXT_STEP * CONTEXT_STEP


def starting_contexts(job: Job) -> list[int]:
    """Contexts to try in turn. The last is the least that the wishes accept."""
    if job.constraints.context is not None:
        return [job.constraints.context]
    longest = longest_context(job.shape)
    request = -(-(job.constraints.prompt_tokens + ANSWER_TOKENS) // CONTEXT_STEP) * CONTEXT_STEP
    return sorted({min(max(request, _LEAST), longest), min(_LEAST, longest)}, reverse=True)


def last_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The greatest number up to `high` that holds, given that `low` does and higher is harder."""
    while low < high:
        middle = (low + high + 1) // 2
        if holds(middle):
            low = middle
        else:
            high = middle - 1
    return low


def stretch(packing: Packing, layout: Layout, solver: Solver) -> Plan:
    """The plan with the longest context that is about as fast as this layout."""
    problem = packing.problem
    cutoff_s = layout.request_s * _ALLOWED_SLOWING
    longest = longest_context(problem.job.shape) // CONTEXT_STEP
    low = _steps_held(problem, layout, packing.context // CONTEXT_STEP, longest)
    # Bisect with cheap changes to the layout in hand, then ask for any layout that holds one more.
    while low < longest:
        high = longest
        while low < high:
            steps = max(math.isqrt(low * high), low + 1)
            if found := solver.near(Packing(problem, steps * CONTEXT_STEP), cutoff_s, layout):
                layout, low = found, _steps_held(problem, found, steps, longest)
            else:
                high = steps - 1
        if low == longest or not solver.exact(problem):
            break
        found = solver.best(Packing(problem, (low + 1) * CONTEXT_STEP, any_fit=True), cutoff_s)
        if found is None:
            break
        layout, low = found, _steps_held(problem, found, low + 1, longest)
    return Packing(problem, max(low * CONTEXT_STEP, packing.context)).plan(layout)


def _steps_held(problem: Problem, layout: Layout, low: int, high: int) -> int:
    return last_true(
        lambda steps: Packing(problem, steps * CONTEXT_STEP).fits(layout.stages), low, high
    )
