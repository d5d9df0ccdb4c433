"""What a plan gains where a GPU computes on weights that lie in RAM.

Such weights cross PCIe for every prefill batch, so the batches are made large. And the GPU's memory
that is left holds the experts of some layers, ahead of a context that few requests would fill.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from potluck.core.hardware import RAM
from potluck.core.plan import Drafting, Plan, StagePlan, memory_by_pool
from potluck.planner.cost import device_named
from potluck.planner.problem import PlanInputs

AMPLE_CONTEXT = 1 << 16  # A coding agent's long session fits in this.
_MOST_SLOWING = 0.95  # Large batches take memory, which may cost decoding this share of its speed.


def copies_weights(plans: Iterable[Plan]) -> bool:
    return any(stage.experts_in_ram or stage.prompt_gpu for plan in plans for stage in plan.stages)


def pays_for_large_batches(large: Sequence[Plan], small: Sequence[Plan]) -> bool:
    speeds = [min(plan.tokens_per_s for plan in plans) for plans in (large, small)]
    long_enough = large[0].context >= min(small[0].context, AMPLE_CONTEXT // 2)
    return copies_weights(large) and long_enough and speeds[0] >= _MOST_SLOWING * speeds[1]


def with_spare_memory_used(
    inputs: PlanInputs,
    plans: Sequence[Plan],
    drafting: Drafting | None,
    hot: Sequence[StagePlan] = (),
) -> list[Plan]:
    """Each GPU keeps the experts of as many of its last layers as fit, or as it has already."""
    machines = {machine.id: machine for machine in inputs.machines}
    used = memory_by_pool(plans)

    def fitting(stage: StagePlan) -> int:
        machine = machines[stage.node]
        pool = device_named(machine, stage.device).pool
        loaded = (each.kept_experts for each in hot if each.identity == stage.identity)
        most = next(loaded, stage.end - stage.first) * stage.experts_in_ram
        for kept, layer in enumerate(reversed(inputs.shape.layers[stage.end - most : stage.end])):
            if used[stage.node, pool] + layer.expert_bytes > machine.memory[pool]:
                return kept
            used[stage.node, pool] += layer.expert_bytes
        return most

    return [
        keeping_experts(inputs, plan, list(map(fitting, plan.stages)), drafting) for plan in plans
    ]


def keeping_experts(
    inputs: PlanInputs, plan: Plan, counts: Sequence[int], drafting: Drafting | None
) -> Plan:
    """The plan, with so many layers' experts moved from RAM to each stage's GPU."""
    if not any(counts):
        return plan
    machines, stages = {machine.id: machine for machine in inputs.machines}, []
    for stage, kept in zip(plan.stages, counts, strict=True):
        pool = device_named(machines[stage.node], stage.device).pool
        size = sum(each.expert_bytes for each in inputs.shape.layers[stage.end - kept : stage.end])
        moved = {pool: stage.memory[pool] + size, RAM: stage.memory[RAM] - size}
        stages.append(replace(stage, kept_experts=kept, memory=stage.memory | moved))
    return inputs.predicted(plan, stages, drafting)
