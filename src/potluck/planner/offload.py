"""What a plan gains where a GPU computes on weights that lie in RAM.

Such weights cross PCIe for every prefill batch, so the batches are made large. And the GPU's memory
that is left holds the experts of some layers, ahead of a context that few requests would fill.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from potluck.core.hardware import RAM
from potluck.core.plan import Drafting, Plan, StagePlan
from potluck.planner.cost import device_named
from potluck.planner.prediction import predict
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
    used: Counter[tuple[str, str]] = Counter()
    for stage in (stage for plan in plans for stage in plan.stages):
        used.update({(stage.node, pool): size for pool, size in stage.memory.items()})

    def filled(stage: StagePlan) -> StagePlan:
        if not stage.experts_in_ram:
            return stage
        machine = machines[stage.node]
        pool = device_named(machine, stage.device).pool
        loaded = (each.kept_experts for each in hot if each.identity == stage.identity)
        most, kept, size = next(loaded, stage.end - stage.first), 0, 0
        for layer in reversed(inputs.shape.layers[stage.end - most : stage.end]):
            if used[stage.node, pool] + size + layer.expert_bytes > machine.memory[pool]:
                break
            kept, size = kept + 1, size + layer.expert_bytes
        used[stage.node, pool] += size
        moved = {pool: stage.memory[pool] + size, RAM: stage.memory[RAM] - size}
        return replace(stage, kept_experts=kept, memory=stage.memory | moved)

    def refilled(plan: Plan) -> Plan:
        if (stages := tuple(map(filled, plan.stages))) == plan.stages:
            return plan
        tokens = inputs.constraints.prompt_tokens
        first_s, rate = predict(
            inputs.shape, inputs.machines, inputs.links, stages, tokens, drafting
        )
        return replace(plan, stages=stages, first_token_s=first_s, tokens_per_s=rate)

    return [refilled(plan) for plan in plans]
