"""A plan after a loss: the one that is quickest to get going and then to finish an answer.

It starts from every stage that is still in memory and fills the holes between them. Then it tries
giving up stages beside a hole, the fewest layers first. If nothing fits, it plans afresh.
"""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from potluck.core.hardware import Links, Machine
from potluck.core.plan import Constraints, Drafting, Plan, Presence
from potluck.core.shape import ModelShape
from potluck.planner.loading import Loading, load_time_s
from potluck.planner.patching import PAUSE_WEIGHT, Part, Patch, Patcher
from potluck.planner.problem import Job, Packing, Problem
from potluck.planner.propose import place
from potluck.planner.recut import recut
from potluck.planner.timing import request_s

_MOST_TRIES = 20_000  # Stages tried, after which no further way of keeping stages is begun.
_MUCH_SOONER = 0.25  # What it takes to change a ring that could simply start again.


def replan(
    shape: ModelShape,
    machines: Sequence[Machine],
    links: Links,
    old: Plan,
    presence: Presence,
    *,
    head_extra_bytes: int = 0,
    drafting: Drafting | None = None,
) -> Plan:
    """A plan with old's context and cache type, or DoesNotFitError.

    `machines` are those that are left, and their memory includes what hot stages hold.
    """
    job = Job(shape, machines, links, Constraints(old.context, old.kv_type), head_extra_bytes)
    problem = Problem(job)
    if problem.devices and (plan := _patched(problem, old, presence, drafting)):
        return plan
    (fresh,) = place(Problem(replace(job, presence=presence)))
    return recut(job, fresh, drafting)


def _patched(
    problem: Problem, old: Plan, presence: Presence, drafting: Drafting | None
) -> Plan | None:
    job, packing = problem.job, Packing(problem, old.context)
    patcher = Patcher(packing, Loading(job.shape, job.links, presence))
    seats = {Part(*seat) for stage in presence.hot if (seat := problem.seated(stage))}
    hot = sorted(seats, key=_order)
    before = [Part(*seat) for stage in old.stages if (seat := problem.seated(stage))]
    again, misfit = _assemble(patcher, before)
    intact = misfit is None and len(before) == len(old.stages)

    def wait_s(plan: Plan) -> float:
        return load_time_s(job.shape, job.links, plan, presence)

    def total_s(plan: Plan) -> float:
        return PAUSE_WEIGHT * wait_s(plan) + request_s(plan.first_token_s, plan.tokens_per_s)

    patches = list(_improving(patcher, hot, set(before), problem.pieces, keep_all=intact))
    best = packing.plan(patches[-1].layout, drafting) if patches else None
    if not intact:
        return best
    same = packing.plan(again.layout, drafting)
    if best and wait_s(best) < _MUCH_SOONER * wait_s(same) and total_s(best) < total_s(same):
        return best
    return same


def _improving(
    patcher: Patcher, hot: list[Part], before: set[Part], pieces: int, *, keep_all: bool
) -> Iterator[Patch]:
    """Whole rings, each cheaper than the last. `keep_all` never gives up a stage from `before`."""
    everything = tuple(range(len(hot)))
    queue, seen = [(0, everything)], {everything}
    cutoff_s = np.inf
    while queue and patcher.tries < _MOST_TRIES:
        given_up, numbers = heapq.heappop(queue)
        kept = [hot[number] for number in numbers]
        patch, misfit = _assemble(patcher, kept)
        if misfit is not None:
            doubtful = [part for part in kept if _clash(patcher, part, misfit, pieces)]
        else:
            if whole := patcher.fill(patch, cutoff_s):
                cutoff_s = whole.cost_s
                yield whole
            firsts, ends = {part.first for part in kept}, {part.end % pieces for part in kept}
            doubtful = [
                part
                for part in kept
                if part not in before or part.first not in ends or part.end % pieces not in firsts
            ]
        for part in doubtful:
            fewer = tuple(number for number in numbers if hot[number] != part)
            if fewer not in seen and not (keep_all and part in before):
                seen.add(fewer)
                heapq.heappush(
                    queue, (given_up + (part in before) * (part.end - part.first), fewer)
                )


def _assemble(patcher: Patcher, parts: Sequence[Part]) -> tuple[Patch, Part | None]:
    """The patch as far as it goes, and the first stage that it couldn't take."""
    patch = patcher.empty()
    for part in parts:
        if (grown := patcher.add(patch, part, hot=True)) is None:
            return patch, part
        patch = grown
    return patch, None


def _clash(patcher: Patcher, one: Part, other: Part, pieces: int) -> bool:
    """Whether they share layers, a hop or a machine."""
    return (
        (one.first <= other.end and other.first <= one.end)
        or pieces in (one.end - other.first, other.end - one.first)
        or patcher.node(one.role) == patcher.node(other.role)
    )


def _order(part: Part) -> tuple[int, int, int, bool, str]:
    role = part.role
    borrowed = role.prompt_gpu.name if role.prompt_gpu else ""
    return part.first, part.end, role.device, role.experts_in_ram, borrowed
