"""Putting a draft model on another device of its head's machine, one that decoding leaves idle.

That frees the head's memory for layers, or drafts faster. It is never another machine's device,
since each draft token would then wait for the very links that it is meant to hide.

The device is chosen after the search. The search's objective has no draft tokens, so it couldn't
tell a fast device for them from a slow one.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from potluck.core.hardware import CPU, RAM, Machine, budget_pool
from potluck.core.memory import GPU_RUNTIME_BYTES
from potluck.core.plan import Drafting, Plan, memory_by_pool
from potluck.planner.cost import device_named
from potluck.planner.problem import PlanInputs


def may_be_apart(machines: Sequence[Machine], drafting: Drafting | None) -> bool:
    """A drafter that reads hidden states borrows the head's matrices, and so stays with them."""
    is_whole_model = drafting and drafting.shape and not drafting.shape.reader
    return bool(is_whole_model) and any(len(machine.devices) > 1 for machine in machines)


def with_drafters_apart(
    inputs: PlanInputs, plans: Sequence[Plan], drafting: Drafting | None
) -> list[Plan] | None:
    """Gives each plan, made without `head_extra_bytes`, the fastest idle device that has those."""
    done = list(plans)
    for index, plan in enumerate(plans):
        machine = _head_machine(inputs, plan)
        others = [*done[:index], *done[index + 1 :]]
        busy = {
            name
            for stage in (stage for each in done for stage in each.stages)
            if stage.node == machine.id
            for name in (stage.device, stage.draft_device, CPU if stage.experts_in_ram else None)
        }
        idle = (device.name for device in machine.devices if device.name not in busy)
        moved = (with_drafter_on(inputs, plan, name, drafting) for name in idle)
        fitting = [each for each in moved if _fits(machine, [each, *others])]
        if not fitting:
            return None
        done[index] = max(fitting, key=lambda each: each.tokens_per_s)
    return done


def with_drafter_on(inputs: PlanInputs, plan: Plan, name: str, drafting: Drafting | None) -> Plan:
    head = plan.stages[-1]
    taken = Counter(head.memory) + _added_bytes(inputs, plan, name)
    stages = (*plan.stages[:-1], replace(head, draft_device=name, memory=dict(taken)))
    return inputs.predicted(plan, stages, drafting)


def with_room_kept(inputs: PlanInputs, old: Plan, name: str) -> PlanInputs:
    """For planning all but the drafter, which is to stay on that device."""
    machine, left = _head_machine(inputs, old), []
    for each in inputs.machines:
        kept = _added_bytes(inputs, old, name) if each is machine else Counter()
        left.append(replace(each, memory={p: size - kept[p] for p, size in each.memory.items()}))
    return replace(inputs, machines=left, head_extra_bytes=0)


def _added_bytes(inputs: PlanInputs, plan: Plan, name: str) -> Counter[str]:
    machine, head = _head_machine(inputs, plan), plan.stages[-1]
    uses = (device_named(machine, each).pool for each in (head.device, head.prompt_gpu) if each)
    corrected = {RAM, budget_pool(head.device), *uses}  # The head's own figures cover these.
    correction, added = machine.correction.at(plan.context), Counter[str]()
    for pool in {device_named(machine, name).pool, budget_pool(name)} & machine.memory.keys():
        added[pool] = inputs.head_extra_bytes + (
            0 if pool in corrected else correction.get(pool, 0)
        )
    if head.device == CPU and not head.prompt_gpu:
        added[RAM] += GPU_RUNTIME_BYTES
    return added


def _head_machine(inputs: PlanInputs, plan: Plan) -> Machine:
    return next(machine for machine in inputs.machines if machine.id == plan.stages[-1].node)


def _fits(machine: Machine, plans: Sequence[Plan]) -> bool:
    taken = memory_by_pool(plans).items()
    return all(size <= machine.memory[pool] for (node, pool), size in taken if node == machine.id)
