"""Moving a chosen ring's cuts to suit speculation, under which the busiest stage sets the pace."""

from collections.abc import Iterator

from potluck.core.plan import Drafting, Plan
from potluck.planner.prediction import Pace, Ring
from potluck.planner.problem import Job, Layout, Packing, Problem
from potluck.planner.split import levelled
from potluck.planner.timing import request_s

_WORTH_MOVING = 0.999
_MOST_UNEVEN = 1.15  # How much slower a full ring may get, for prompts or for many requests.


def recut(job: Job, plan: Plan, drafting: Drafting | None) -> Plan:
    """The same devices and context, with the job's shared cores and the guesses predicted."""
    problem = Problem(job)
    packing = Packing(problem, plan.context)
    seated = [seat for stage in plan.stages if (seat := problem.seated(stage))]
    roles, ends = [role for role, _, _ in seated], [end for _, _, end in seated]
    if drafting is not None and len(roles) > 1:
        timed = levelled(problem, [role.device for role in roles]) if job.constraints.split else job
        prompt_tokens = job.constraints.prompt_tokens
        ring = Ring(job.shape, timed.machines, timed.links, plan.stages, prompt_tokens, drafting)

        def pace(ends: list[int]) -> Pace:
            return ring.pace(problem.edges[[0, *ends]].tolist())

        best = even = pace(ends)
        for _ in range(problem.pieces):
            options = [
                (pace(moved), moved)
                for moved in _moves(ends)
                if packing.fits(list(zip(roles, moved, strict=True)))
            ]
            better = [option for option in options if _better(option[0], best, even)]
            if not better:
                break
            best, ends = min(better, key=lambda option: _request_s(option[0]))
    return packing.plan(Layout(0.0, tuple(zip(roles, ends, strict=True))), drafting)


def _moves(ends: list[int]) -> Iterator[list[int]]:
    """One piece passed to a neighbour, or from the head to any stage."""
    head = len(ends) - 1
    spans = [(cut, cut + 1, step) for cut in range(head) for step in (1, -1)]
    for low, high, step in [*spans, *((cut, head, 1) for cut in range(head - 1))]:
        moved = [end + step * (low <= index < high) for index, end in enumerate(ends)]
        if moved[0] > 0 and len(set(moved)) == len(moved):
            yield moved


def _better(pace: Pace, best: Pace, even: Pace) -> bool:
    return (
        _request_s(pace) < _WORTH_MOVING * _request_s(best)
        and pace.chunk_gap_s <= _MOST_UNEVEN * even.chunk_gap_s
        and pace.step_gap_s <= _MOST_UNEVEN * even.step_gap_s
    )


def _request_s(pace: Pace) -> float:
    return request_s(pace.first_token_s, pace.tokens_per_s)
