"""The planner's entry point: check the constraints, place the model, and explain the result."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError, InvalidRequestError
from potluck.core.hardware import Links, Machine
from potluck.core.memory import CONTEXT_STEP, for_batches, for_drafter
from potluck.core.plan import Constraints, Drafting, Plan, Presence, Proposal
from potluck.core.shape import ModelShape
from potluck.planner import drafter, offload
from potluck.planner.cost import request_s
from potluck.planner.explain import does_not_fit, unused_devices
from potluck.planner.prediction import RingPredictor, RingSpeed
from potluck.planner.problem import PlanInputs, Problem, SizedProblem
from potluck.planner.replicas import ReplicaSolver, restricted, used_devices
from potluck.planner.solve import FreeSolver, Solver, starting_contexts, with_longest_context
from potluck.planner.split import SplitSolver, equalised, with_fixed_cuts

_MOST_PROMPT_TOKENS = 1 << 24
_WORTH_MOVING = 0.999  # A cut is moved only if that takes a request's time below this share.
_WORTH_A_DEVICE = 1.02  # The speed-up for which a draft model takes a device of its own.
_MOST_UNEVEN = 1.15  # How much moved cuts may slow a full ring, in prefill or under many requests.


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

    `head_extra_bytes` is kept free on the device that drafts. Machines that store layers, by
    `presence`, win near ties. Raises InvalidRequestError for constraints that no cluster could
    meet, and DoesNotFitError for those that this one can't.
    """
    _check(shape, constraints)
    shape, constraints = with_fixed_cuts(
        for_drafter(shape, drafting.shape if drafting else None), constraints
    )
    inputs = PlanInputs(shape, machines, links, constraints, head_extra_bytes)
    apart = _with_drafter_apart(inputs, drafting, presence)
    try:
        together = _with_offloading(inputs, drafting, presence)
    except DoesNotFitError:
        if apart is None:
            raise
        return apart
    if apart and all(
        _speedup(one, other) > _WORTH_A_DEVICE
        for one, other in zip(apart.replicas, together.replicas, strict=True)
    ):
        return replace(apart, single=apart.single or together.single)
    return together


def _with_drafter_apart(
    inputs: PlanInputs, drafting: Drafting | None, presence: Presence | None
) -> Proposal | None:
    if not drafter.may_be_apart(inputs.machines, drafting):
        return None
    try:
        found = _with_offloading(replace(inputs, head_extra_bytes=0), drafting, presence)
    except DoesNotFitError:
        return None
    inputs = replace(inputs, shape=for_batches(inputs.shape, found.replicas[0].batch_rows))
    if (plans := drafter.with_drafters_apart(inputs, found.replicas, drafting)) is None:
        return None
    drafts = {(each.stages[-1].node, each.stages[-1].draft_device) for each in plans}
    unused = tuple(each for each in found.unused if (each.node, each.device) not in drafts)
    return Proposal(tuple(plans), unused, plans[0] if found.single == found.replicas[0] else None)


def _with_offloading(
    inputs: PlanInputs, drafting: Drafting | None, presence: Presence | None
) -> Proposal:
    shape, constraints = inputs.shape, inputs.constraints
    proposal = _propose(inputs, drafting, presence)
    if not offload.copies_weights(proposal.replicas):
        return proposal
    if (rows := shape.large_batches and shape.large_batches.rows) and (
        proposal.replicas[0].context >= rows
    ):
        with contextlib.suppress(DoesNotFitError):
            large_inputs = replace(inputs, shape=for_batches(shape, rows))
            large = _propose(large_inputs, drafting, presence)
            if offload.pays_for_large_batches(large.replicas, proposal.replicas):
                inputs, proposal = large_inputs, large
    plans = list(proposal.replicas)
    has_experts_in_ram = any(stage.experts_in_ram for each in plans for stage in each.stages)
    if has_experts_in_ram and not constraints.context and plans[0].context > offload.AMPLE_CONTEXT:
        plans = [_with_context(inputs, each, offload.AMPLE_CONTEXT, drafting) for each in plans]
    plans = offload.with_spare_memory_used(inputs, plans, drafting)
    single = plans[0] if proposal.single == proposal.replicas[0] else proposal.single
    return Proposal(tuple(plans), proposal.unused, single)


def _propose(inputs: PlanInputs, drafting: Drafting | None, presence: Presence | None) -> Proposal:
    machines, constraints = inputs.machines, inputs.constraints
    # The search knows nothing of shared cores or of draft tokens. `rebalance` brings them in.
    plain = Problem(replace(inputs, machines=[replace(machine, cores="") for machine in machines]))
    free = constraints.split is None
    found = place(Problem(replace(plain.inputs, presence=presence)) if presence and free else plain)
    plans: list[Plan] = []
    for index, each in enumerate(found):
        others = [*plans, *found[index + 1 :]]
        plans.append(rebalance(restricted(inputs, used_devices(each), others), each, drafting))

    # One machine takes a ring's place if it is faster, and shared cores or drafts add to its lead.
    alone = _best_on_one_machine(plain)
    single = alone and rebalance(restricted(inputs, used_devices(alone), []), alone, drafting)
    if free and len(plans) == 1 and len(plans[0].stages) > 1 and alone and single:
        long_enough = single.context >= min(plans[0].context, starting_contexts(inputs)[0])
        if long_enough and _speedup(single, plans[0]) > max(1, _speedup(alone, found[0])) + 1e-6:
            found, plans = [alone], [single]
    return Proposal(tuple(plans), unused_devices(plain, found), single)


def resized(inputs: PlanInputs, plan: Plan, context: int, drafting: Drafting | None) -> Plan:
    """The same stages with another context. Their machines must all be among the inputs."""
    shape = for_batches(
        for_drafter(inputs.shape, drafting.shape if drafting else None), plan.batch_rows
    )
    inputs, kept = replace(inputs, shape=shape), [stage.kept_experts for stage in plan.stages]
    apart = plan.stages[-1].draft_device
    own = replace(inputs, head_extra_bytes=0) if apart else inputs
    shorter = offload.keeping_experts(
        own, _with_context(own, plan, context, drafting), kept, drafting
    )
    return drafter.with_drafter_on(inputs, shorter, apart, drafting) if apart else shorter


def _with_context(inputs: PlanInputs, plan: Plan, context: int, drafting: Drafting | None) -> Plan:
    problem = Problem(inputs)
    stages = [(span.option, span.end) for span in problem.spans(plan.stages)]
    return SizedProblem(problem, context).plan(stages, drafting)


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


def place(problem: Problem) -> list[Plan]:
    """A plan for each replica. Raises DoesNotFitError."""
    plans = _try_to_place(problem, problem.inputs.constraints.replicas)
    if plans is None:
        raise does_not_fit(replace(problem.inputs, presence=None), _any_plan)
    return plans


def _try_to_place(problem: Problem, replicas: int) -> list[Plan] | None:
    inputs, split = problem.inputs, problem.inputs.constraints.split
    solver: Solver = FreeSolver() if split is None else SplitSolver(problem, split)
    for context in starting_contexts(inputs):
        if replicas > 1:
            if plans := ReplicaSolver(problem, context).plans(replicas):
                return plans if inputs.constraints.context else _lengthen_replicas(inputs, plans)
        elif solution := solver.best(sized := SizedProblem(problem, context), np.inf):
            return [with_longest_context(sized, solution, solver)]
    return None


def _any_plan(inputs: PlanInputs) -> Plan | None:
    """Some plan that meets these constraints, at the shortest context that they accept."""
    replicas = inputs.constraints.replicas
    inputs = inputs.constrained(context=starting_contexts(inputs)[-1])
    # One replica's choices decide whether the next fits, so replicas take no short cut.
    plans = _try_to_place(Problem(replace(inputs, any_fit=replicas == 1)), replicas)
    return plans[0] if plans else None


def _lengthen_replicas(inputs: PlanInputs, plans: list[Plan]) -> list[Plan]:
    """Gives all replicas one context: the longest that each can hold on its own devices."""

    def again(context: int | None) -> list[Plan]:
        done: list[Plan] = []
        for index, old in enumerate(plans):
            others = [*(done if context else plans[:index]), *plans[index + 1 :]]
            own = restricted(inputs.constrained(context=context), used_devices(old), others)
            done += _try_to_place(Problem(own), 1) or [old]
        return done

    # Replicas that share a machine's RAM can't all have what each could alone.
    context = min(plan.context for plan in again(None))
    while context > plans[0].context:
        longer = again(context)
        if all(plan.context == context for plan in longer):
            return longer
        context = context // (2 * CONTEXT_STEP) * CONTEXT_STEP
    return plans


def _best_on_one_machine(problem: Problem) -> Plan | None:
    inputs, solver = problem.inputs.constrained(split=None), FreeSolver()
    weight_bytes = sum(layer.weight_bytes for layer in inputs.shape.layers)
    candidates = [
        Problem(replace(inputs, machines=[machine]))
        for machine in problem.machines
        if sum(machine.memory.values()) >= weight_bytes
    ]
    for context in starting_contexts(inputs):
        best, cutoff_s = None, np.inf
        for candidate in candidates:
            sized = SizedProblem(candidate, context)
            if solution := solver.best(sized, cutoff_s):
                best, cutoff_s = (sized, solution), solution.request_s
        if best:
            return with_longest_context(*best, solver)
    return None


def rebalance(inputs: PlanInputs, plan: Plan, drafting: Drafting | None) -> Plan:
    """The same devices and context, predicted with shared cores and draft tokens.

    With pipelined drafts the busiest stage sets the speed, and the head also runs the draft model.
    So the cuts are moved by hill climbing, one block at a time.
    """
    problem = Problem(inputs)
    sized = SizedProblem(problem, plan.context)
    spans = problem.spans(plan.stages)
    options, ends = [span.option for span in spans], [span.end for span in spans]
    if drafting is not None and len(spans) > 1:
        devices = [option.device for option in options]
        timed = equalised(problem, devices) if inputs.constraints.split else inputs
        tokens = inputs.constraints.prompt_tokens
        ring = RingPredictor(
            timed.shape, timed.machines, timed.links, plan.stages, tokens, drafting
        )

        def speed(ends: list[int]) -> RingSpeed:
            return ring.speed(problem.edges[[0, *ends]].tolist())

        best = original = speed(ends)
        for _ in range(problem.blocks):
            neighbours = [
                (speed(moved), moved)
                for moved in _moves(ends)
                if sized.fits(list(zip(options, moved, strict=True)))
            ]
            better = [each for each in neighbours if _is_better(each[0], best, original)]
            if not better:
                break
            best, ends = min(better, key=lambda each: _request_s(each[0]))
    return sized.plan(list(zip(options, ends, strict=True)), drafting)


def _moves(ends: list[int]) -> Iterator[list[int]]:
    """The stages' ends after one block passes to a neighbour, or from the head to any stage."""
    head = len(ends) - 1
    shifts = [(cut, cut + 1, step) for cut in range(head) for step in (1, -1)]
    for low, high, step in [*shifts, *((cut, head, 1) for cut in range(head - 1))]:
        moved = [end + step * (low <= index < high) for index, end in enumerate(ends)]
        if moved[0] > 0 and len(set(moved)) == len(moved):
            yield moved


def _is_better(speed: RingSpeed, best: RingSpeed, original: RingSpeed) -> bool:
    return (
        _request_s(speed) < _WORTH_MOVING * _request_s(best)
        and speed.chunk_bottleneck_s <= _MOST_UNEVEN * original.chunk_bottleneck_s
        and speed.decode_bottleneck_s <= _MOST_UNEVEN * original.decode_bottleneck_s
    )


def _speedup(one: Plan, other: Plan) -> float:
    return _request_s(other) / _request_s(one)


def _request_s(predicted: Plan | RingSpeed) -> float:
    return request_s(predicted.first_token_s, predicted.tokens_per_s)
