"""A plan's predicted times in the form that its scheduler starts from."""

from collections.abc import Sequence
from itertools import pairwise

from potluck.core.hardware import Links, Machine
from potluck.core.plan import StagePlan
from potluck.core.shape import ModelShape
from potluck.core.timing import RingCost, StageCost
from potluck.planner.prediction import resource_numbers
from potluck.planner.timing import Work

_PROMPT_TOKENS = 256


def ring_cost(
    shape: ModelShape,
    machines: Sequence[Machine],
    links: Links,
    stages: Sequence[StagePlan],
) -> RingCost:
    work = Work(shape, _PROMPT_TOKENS, ring=len(stages) > 1)
    rows = _PROMPT_TOKENS / work.chunks
    by_id = {machine.id: machine for machine in machines}
    costs = []
    for stage, resource in zip(stages, resource_numbers(machines, stages), strict=True):
        machine = by_id[stage.node]
        device = next(device for device in machine.devices if device.name == stage.device)
        token_s, chunk_s = work.layers_s(machine, device, stage.experts_in_ram, stage.prompt_gpu)
        layers = slice(stage.first, stage.end)
        step_s = float(token_s[layers].sum()) + (stage is stages[-1]) * work.output_s(device)
        costs.append(StageCost(step_s, float(chunk_s[layers].sum()) / rows, resource))
    ring = [stage.node for stage in (*stages, stages[0])] if len(stages) > 1 else []
    hops = [work.hop_s(links.get(pair)) for pair in pairwise(ring)]
    link_row_s = max((busy_s / rows for _, _, busy_s in hops), default=0.0)
    return RingCost(tuple(costs), sum(trip_s for trip_s, _, _ in hops), link_row_s)
