"""The planner's entry point: check the wishes, place the model, and explain the result."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import Links, Machine
from potluck.core.memory import CONTEXT_STEP
from potluck.core.plan import Constraints, Drafting, Plan, Presence, Proposal
from potluck.core.shape import ModelShape
from potluck.planner.advice import does_not_fit
from potluck.planner.context import Solver, starting_contexts, stretch
from potluck.planner.counts import with_fixed_cuts
from potluck.planner.problem import Job, Packing, Problem
from potluck.planner.recut import recut
from potluck.planner.replicas import Replicator, remainder, seats
from potluck.planner.solve import FreeChoice, best_layout
from potluck.planner.split import Split
from potluck.planner.timing import request_s
from potluck.planner.unused import unused_devices

_MOST_PROMPT_TOKENS = 1 << 24


def plan(
    shape: ModelShape,
    machines: Sequence[Machine],
    links: Links,
    constraints: Constraints,
    *,
    head_extra_bytes: int = 0,
    drafting: Drafting | None = None,
    presence: Presence | None = None,
) -> Proposal:
    """The placement with the least predicted time for the typical request.

    `head_extra_bytes` is kept free on the head's device. Machines that store layers, by `presence`,
    win near ties. Raises InvalidRequestError for wishes that no cluster could meet, and
    DoesNotFitError for those that this one can't.
    """
    _check(shape, constraints)
    shape, constraints = with_fixed_cuts(shape, constraints)
    job = Job(shape, machines, links, constraints, head_extra_bytes)
    # The search knows nothing of shared cores or of guesses. They come in once it has chosen.
    plain = Problem(replace(job, machines=[replace(machine, cores="") for machine in machines]))
    free = constraints.split is None
    found = place(Problem(replace(plain.job, presence=presence)) if presence and free else plain)
    plans: list[Plan] = []
    for index, each in enumerate(found):
        others = [*plans, *found[index + 1 :]]
        plans.append(recut(remainder(job, seats([each]), others), each, drafting))
    alone = _single(plain)
    single = alone and recut(remainder(job, seats([alone]), []), alone, drafting)
    if free and len(plans) == 1 and len(plans[0].stages) > 1 and alone and single:
        long_enough = single.context >= min(plans[0].context, starting_contexts(job)[0])
        if long_enough and _lead(single, plans[0]) > max(1, _lead(alone, found[0])) + 1e-6:
            found, plans = [alone], [single]
    return Proposal(tuple(plans), unused_devices(plain, found), single)


def place(problem: Problem) -> list[Plan]:
    """A plan for each copy, or DoesNotFitError."""
    plans = _place(problem, problem.job.constraints.replicas)
    if plans is None:
        raise does_not_fit(replace(problem.job, presence=None), _fits)
    return plans


def _lead(one: Plan, other: Plan) -> float:
    """How many times quicker one is at the typical request."""
    one_s, other_s = (request_s(each.first_token_s, each.tokens_per_s) for each in (one, other))
    return other_s / one_s


def _check(shape: ModelShape, constraints: Constraints) -> None:
    if constraints.context is not None and not 1 <= constraints.context <= shape.trained_context:
        raise InvalidRequestError(
            f"A context of {constraints.context} is outside what this model was trained for. "
            f"Ask for at least 1 and at most --context {shape.trained_context}."
        )
    if constraints.kv_type not in shape.kv_types:
        raise InvalidRequestError(
            f"This model can't use a {constraints.kv_type} cache. "
            f"Give --kv-cache one of: {', '.join(shape.kv_types)}."
        )
    if not 1 <= constraints.prompt_tokens <= _MOST_PROMPT_TOKENS:
        raise InvalidRequestError(f"--prompt-tokens must be from 1 to {_MOST_PROMPT_TOKENS}.")
    if constraints.replicas < 1:
        raise InvalidRequestError("--replicas must be at least 1.")
    if constraints.replicas > 1 and constraints.split is not None:
        raise InvalidRequestError("--split places one copy. Leave out --split or --replicas.")


def _solver(problem: Problem) -> Solver:
    names = problem.job.constraints.split
    return FreeChoice() if names is None else Split(problem, names)


def _fits(job: Job) -> Plan | None:
    """Some plan that meets these wishes, without the search for a longer context."""
    context = starting_contexts(job)[-1]
    # One copy's choices decide whether the next fits, so replicas take no short cut.
    job = replace(job, constraints=replace(job.constraints, context=context))
    problem = Problem(replace(job, any_fit=job.constraints.replicas == 1))
    plans = _place(problem, job.constraints.replicas)
    return plans[0] if plans else None


def _place(problem: Problem, replicas: int) -> list[Plan] | None:
    job, solver = problem.job, _solver(problem)
    for context in starting_contexts(job):
        if replicas > 1:
            if plans := Replicator(problem, context).plans(replicas):
                return plans if job.constraints.context else _stretch_replicas(job, plans)
            continue
        packing = Packing(problem, context)
        if layout := solver.best(packing, np.inf):
            return [
                packing.plan(layout)
                if job.constraints.context
                else stretch(packing, layout, solver)
            ]
    return None


def _stretch_replicas(job: Job, plans: list[Plan]) -> list[Plan]:
    """All copies get one context, the least that any of them can stretch to on its own devices."""

    def replan(context: int | None) -> list[Plan]:
        done: list[Plan] = []
        wished = replace(job, constraints=replace(job.constraints, context=context))
        for place, old in enumerate(plans):
            others = [*(done if context else plans[:place]), *plans[place + 1 :]]
            done += _place(Problem(remainder(wished, seats([old]), others)), 1) or [old]
        return done

    # Copies that share a machine's RAM can't all have what each could alone.
    context = min(plan.context for plan in replan(None))
    while context > plans[0].context:
        stretched = replan(context)
        if all(plan.context == context for plan in stretched):
            return stretched
        context = context // (2 * CONTEXT_STEP) * CONTEXT_STEP
    return plans


def _single(problem: Problem) -> Plan | None:
    job = problem.job
    constraints = replace(job.constraints, split=None)
    weights = sum(layer.weight_bytes for layer in job.shape.layers)
    alone = [
        Problem(replace(job, machines=[machine], constraints=constraints))
        for machine in problem.machines
        if sum(machine.memory.values()) >= weights
    ]
    for context in starting_contexts(job):
        best, cutoff_s = None, np.inf
        for candidate in alone:
            packing = Packing(candidate, context)
            if layout := best_layout(packing, cutoff_s):
                best, cutoff_s = (packing, layout), layout.request_s
        if best:
            packing, layout = best
            return (
                packing.plan(layout)
                if constraints.context
                else stretch(packing, layout, FreeChoice())
            )
    return None
