"""Choosing the context: the most that fits without slowing the plan."""

from collections.abc import Callable

import numpy as np

from potluck.core.memory import CONTEXT_STEP
from potluck.core.plan import Plan
from potluck.core.shape import ModelShape
from potluck.planner.problem import Job, Layout, Packing, Problem
from potluck.planner.timing import ANSWER_TOKENS

_LEAST = 4096
_ALLOWED_SLOWING = 1.02

# The best layout that is faster than the given seconds.
Solver = Callable[[Packing, float], Layout | None]


def longest_context(shape: ModelShape) -> int:
    trained = shape.trained_context
    return trained if trained < _LEAST else trained // CONTEXT_STEP * CONTEXT_STEP


def starting_contexts(job: Job) -> list[int]:
    """Contexts to try in turn. The last is the least that the wishes accept."""
    if job.wishes.context is not None:
        return [job.wishes.context]
    longest = longest_context(job.shape)
    request = -(-(job.wishes.prompt_tokens + ANSWER_TOKENS) // CONTEXT_STEP) * CONTEXT_STEP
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
    cutoff_s = float(np.nextafter(layout.request_s * _ALLOWED_SLOWING, np.inf))
    high = longest_context(problem.job.shape) // CONTEXT_STEP
    low = _steps_held(problem, layout, packing.context // CONTEXT_STEP, high)
    # The two likeliest answers first: that no other layout holds more, and that one holds all.
    guesses = iter((low + 1, high))
    while low < high:
        steps = min(max(next(guesses, (low + high + 1) // 2), low + 1), high)
        if found := solver(Packing(problem, steps * CONTEXT_STEP), cutoff_s):
            layout, low = found, _steps_held(problem, found, steps, high)
        else:
            high = steps - 1
    return Packing(problem, max(low * CONTEXT_STEP, packing.context)).plan(layout)


def _steps_held(problem: Problem, layout: Layout, low: int, high: int) -> int:
    return last_true(
        lambda steps: Packing(problem, steps * CONTEXT_STEP).fits(layout.stages), low, high
    )
