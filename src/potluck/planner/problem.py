"""A model and a cluster as the arrays that the search works on.

A *block* is a run of layers between two legal cuts, and usually a single layer. A *position* is an
edge of a block, from 0 to the number of blocks, so a stage runs from one position to a later one.
A cumulative array has an entry for each position, and every time or size of a stage is a fixed
part plus `cumulative[end] - cumulative[first]`.

Devices and memory pools are numbered in sorted order, so the order of the input never matters.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from potluck.core import memory
from potluck.core.hardware import CPU, DISK, RAM, Links, Machine, budget_pool
from potluck.core.plan import Constraints, Drafting, Plan, Presence, StagePlan
from potluck.core.shape import ModelShape
from potluck.planner.cost import OUTPUT_TOKENS, CostModel, Floats, Ints, device_named, working_link
from potluck.planner.prediction import predict

# A layer's cost is multiplied by this on a machine that must fetch it first, to break near ties.
_UNSTORED_PENALTY = 1.05


class PlanInputs(Struct, frozen=True):
    """Everything that the planner was given."""

    shape: ModelShape
    machines: Sequence[Machine]
    links: Links
    constraints: Constraints
    head_extra_bytes: int
    any_fit: bool = False  # The caller asks only whether something fits.
    presence: Presence | None = None

    def constrained(self, **changes: Any) -> "PlanInputs":
        """The same inputs with some constraints changed."""
        return replace(self, constraints=replace(self.constraints, **changes))

    def predicted(self, plan: Plan, stages: Sequence[StagePlan], drafting: Drafting | None) -> Plan:
        """The plan with other stages, and their speed."""
        tokens = self.constraints.prompt_tokens
        first_s, rate = predict(self.shape, self.machines, self.links, stages, tokens, drafting)
        return replace(plan, stages=tuple(stages), first_token_s=first_s, tokens_per_s=rate)


@dataclass(frozen=True, eq=False)
class StageOption:
    """One way for a device to hold a stage, and what that adds to the typical request's time.

    A stage costs `fixed_s + cost_s[end] - cost_s[first]`, and `head_s` more if it is the head.
    """

    device: int
    experts_in_ram: bool
    prompt_gpu: str | None
    cost_s: Floats  # Cumulative: every decode step and the first chunk of the prefill.
    chunk_s: Floats  # Cumulative: one chunk, which decides the bottleneck.
    fixed_s: float
    head_s: float


class Span(NamedTuple):
    """A stage as an option and the positions of its two ends."""

    option: StageOption
    first: int
    end: int


Stages = Sequence[tuple[StageOption, int]]  # In ring order, each with the position of its end.


class Solution(Struct, frozen=True):
    """A ring with its cuts, and its value of the objective."""

    request_s: float
    stages: Stages


class Problem:
    """The times of every possible stage and hop. None of them depends on the context."""

    def __init__(self, inputs: PlanInputs) -> None:
        self.inputs = inputs
        shape = inputs.shape
        self.machines = sorted(inputs.machines, key=lambda machine: (machine.name, machine.id))
        self.devices = [
            (machine, device)
            for machine in self.machines
            for device in sorted(machine.devices, key=lambda device: (device.kind, device.name))
        ]
        # [position] is the number of layers before it.
        self.edges = np.array([0, *(cut for cut in shape.cuts if cut > 0), len(shape.layers)])
        self.blocks = len(self.edges) - 1
        self.pools: dict[tuple[str, str], int] = {}  # Numbers, by machine id and pool name.
        free_bytes: list[int] = []
        for machine in self.machines:
            for name in sorted({RAM, *machine.memory, *(d.pool for d in machine.devices)}):
                self.pools[machine.id, name] = len(free_bytes)
                free_bytes.append(machine.memory.get(name, 0))
            if machine.disk:
                self.pools[machine.id, DISK] = len(free_bytes)
                free_bytes.append(machine.disk.free_bytes)
        # A network file system may report 8 EiB free, and sums with that would overflow.
        self.free_bytes = np.array([min(size, 1 << 50) for size in free_bytes], np.int64)  # [pool]
        self._model = CostModel(shape, inputs.constraints.prompt_tokens, ring=True)
        self.chunk_rows = self._model.chunk_rows
        self.later_chunks = self._model.chunks - 1  # The bottleneck's weight in the objective.
        # By device. A device's first option computes everything on the device itself.
        self.options = [self._options(index) for index in range(len(self.devices))]
        self.all_options = [option for options in self.options for option in options]

    def cumulative(self, per_layer: Floats | Ints) -> Floats:
        sums: Floats = np.concatenate(([0.0], np.cumsum(per_layer)))[self.edges]
        return sums

    def spans(self, stages: Sequence[StagePlan]) -> list[Span]:
        """Those of these stages that this model and cluster allow."""
        edges = self.edges.tolist()
        return [
            Span(option, edges.index(stage.first), edges.index(stage.end))
            for stage in stages
            if stage.first < stage.end and stage.first in edges and stage.end in edges
            for (machine, device), options in zip(self.devices, self.options, strict=True)
            if (machine.id, device.name) == (stage.node, stage.device)
            for option in options
            if option.experts_in_ram == stage.experts_in_ram
            and option.prompt_gpu == stage.prompt_gpu
        ]

    @cached_property
    def unstored_bytes(self) -> dict[str, tuple[Ints, int]]:
        """For each machine with little disk, what it lacks: of layers (cumulative) and the head."""
        shape, found = self.inputs.shape, {}
        every = np.array([*(layer.weight_bytes for layer in shape.layers), shape.head_bytes])
        for machine in self.machines:
            if machine.disk:
                sizes = every.copy()
                sizes[list(machine.disk.layers)] = 0
                found[machine.id] = self.cumulative(sizes[:-1]).astype(np.int64), int(sizes[-1])
        return found

    @cached_property
    def hop_cost_s(self) -> Floats:
        """[sender, receiver] is what that hop adds to the objective, or inf if it can't be used."""
        token_s, chunk_s, _ = self._hop_times
        cost_s: Floats = OUTPUT_TOKENS * token_s + chunk_s
        np.fill_diagonal(cost_s, np.inf)
        return cost_s

    @cached_property
    def hop_busy_s(self) -> Floats:
        """[sender, receiver] is how long one chunk occupies that link."""
        return np.where(np.isfinite(self.hop_cost_s), self._hop_times[2], 0.0)

    def single_stage_s(self, option: StageOption) -> float:
        """The objective for one stage with every layer. It has no hops, and larger chunks."""
        machine, device = self.devices[option.device]
        model = self._single_stage_model
        token_s, chunk_s = model.layers_s(machine, device, option.experts_in_ram, option.prompt_gpu)
        layers_s = (OUTPUT_TOKENS * token_s + model.chunks * chunk_s) * self._penalty(machine)
        return float(layers_s.sum()) + option.head_s

    @cached_property
    def _single_stage_model(self) -> CostModel:
        return CostModel(self.inputs.shape, self.inputs.constraints.prompt_tokens, ring=False)

    @cached_property
    def _hop_times(self) -> Floats:
        """[field of HopTimes, sending device, receiving device]"""
        ids = [machine.id for machine in self.machines]
        times = np.full((len(ids), len(ids), 3), np.inf)
        missing = (np.inf,) * 3
        for row, sender in enumerate(ids):
            links = (working_link(self.inputs.links, sender, receiver) for receiver in ids)
            times[row] = [self._model.hop(link) if link else missing for link in links]
            times[row, row] = self._model.hop(None)
        owner = np.array([ids.index(machine.id) for machine, _ in self.devices], dtype=np.int64)
        return np.moveaxis(times[np.ix_(owner, owner)], 2, 0)

    def _penalty(self, machine: Machine) -> Floats | float:
        if self.inputs.presence is None:
            return 1.0
        stored = list(self.inputs.presence.stored.get(machine.id, ()))
        layers = np.arange(len(self.inputs.shape.layers))
        return np.where(np.isin(layers, stored), 1.0, _UNSTORED_PENALTY)

    def _options(self, index: int) -> list[StageOption]:
        """A CPU may borrow a GPU for the prefill, and a GPU may leave its experts in RAM."""
        machine, device = self.devices[index]
        ways: list[tuple[bool, str | None]] = [(False, None)]
        if device.kind == "cpu":
            gpus = (gpu.name for gpu in machine.devices if gpu.kind == "gpu" and gpu.pool != RAM)
            ways += [(False, gpu) for gpu in sorted(gpus)]
        elif (
            device.pool != RAM
            and any(other.name == CPU for other in machine.devices)
            and any(layer.expert_bytes for layer in self.inputs.shape.layers)
        ):
            ways.append((True, None))
        options, penalty = [], self._penalty(machine)
        for experts_in_ram, prompt_gpu in ways:
            token_s, chunk_s = self._model.layers_s(machine, device, experts_in_ram, prompt_gpu)
            options.append(
                StageOption(
                    index,
                    experts_in_ram,
                    prompt_gpu,
                    cost_s=self.cumulative((OUTPUT_TOKENS * token_s + chunk_s) * penalty),
                    chunk_s=self.cumulative(chunk_s),
                    fixed_s=OUTPUT_TOKENS * self._model.wake_s(token_s),
                    head_s=(OUTPUT_TOKENS + 1) * self._model.logits_s(device)
                    + self._model.picture_s(device),
                )
            )
        return options


class PoolUse(Struct, frozen=True):
    """What a stage takes from one memory pool."""

    pool: int
    fixed_bytes: int
    cumulative_bytes: Ints

    def between(self, first: int, end: int) -> int:
        return self.fixed_bytes + int(self.cumulative_bytes[end] - self.cumulative_bytes[first])


class SizedProblem:
    """A problem at one length of context, which fixes the memory of every possible stage."""

    def __init__(self, problem: Problem, context: int, *, any_fit: bool = False) -> None:
        self.problem = problem
        self.any_fit = any_fit or problem.inputs.any_fit  # The first solution found will do.
        self.context = context
        shape, kv_type = problem.inputs.shape, problem.inputs.constraints.kv_type
        slots = memory.sequence_slots(shape, context)
        sizes = [memory.layer_bytes(layer, context, kv_type, slots) for layer in shape.layers]
        experts = [layer.expert_bytes for layer in shape.layers]
        tables = [layer.table_bytes for layer in shape.layers]
        # These three are cumulative. The first counts the layers' weights and their KV cache.
        self.layer_bytes = problem.cumulative(np.array(sizes)).astype(np.int64)
        self._expert_bytes = problem.cumulative(np.array(experts)).astype(np.int64)
        self._table_bytes = problem.cumulative(np.array(tables)).astype(np.int64)
        self._no_bytes = np.zeros_like(self.layer_bytes)
        self._buffer_bytes = memory.buffer_bytes(shape, context)
        self._largest_layer_bytes = max(
            each.weight_bytes - each.table_bytes for each in shape.layers
        )
        self._largest_expert_bytes = max(experts)
        both = (False, True)
        self._head_bytes = {
            (whole, on_gpu): memory.head_bytes(shape, whole=whole, on_gpu=on_gpu)
            for whole in both
            for on_gpu in both
        }
        self._host_bytes = {head: memory.host_bytes(shape, context, head=head) for head in both}
        self._uses: dict[tuple[StageOption, bool, bool], list[PoolUse]] = {}

    def uses(self, option: StageOption, *, head: bool, whole: bool = False) -> list[PoolUse]:
        """Up to three pools that a stage uses: its device's own first, and any disk last."""
        key = (option, head, whole)
        if key not in self._uses:
            self._uses[key] = self._count_uses(option, head, whole)
        return self._uses[key]

    def stage_bytes(self, stages: Stages) -> list[dict[int, int]]:
        """For each stage, its bytes by pool."""
        by_stage, first = [], 0
        for option, end in stages:
            head = end == self.problem.blocks
            uses = self.uses(option, head=head, whole=head and first == 0)
            by_stage.append({use.pool: use.between(first, end) for use in uses})
            first = end
        return by_stage

    def fits(self, stages: Stages) -> bool:
        """A pool that is already overdrawn does no harm unless a stage uses it."""
        left = self.problem.free_bytes.copy()
        for by_pool in self.stage_bytes(stages):
            for pool, size in by_pool.items():
                left[pool] -= size
        return bool((left >= np.minimum(self.problem.free_bytes, 0)).all())

    def plan(self, stages: Stages, drafting: Drafting | None = None) -> Plan:
        """These stages by names and layer numbers, with their predicted speed."""
        problem, inputs = self.problem, self.problem.inputs
        pool_names = [name for _, name in problem.pools]
        planned: list[StagePlan] = []
        for (option, end), by_pool in zip(stages, self.stage_bytes(stages), strict=True):
            machine, device = problem.devices[option.device]
            by_pool.pop(problem.pools.get((machine.id, DISK), -1), None)
            planned.append(
                StagePlan(
                    machine.id,
                    device.name,
                    first=planned[-1].end if planned else 0,
                    end=int(problem.edges[end]),
                    memory={pool_names[pool]: size for pool, size in by_pool.items()},
                    experts_in_ram=option.experts_in_ram,
                    prompt_gpu=option.prompt_gpu,
                )
            )
        tokens = inputs.constraints.prompt_tokens
        speed = predict(inputs.shape, inputs.machines, inputs.links, planned, tokens, drafting)
        kv_type, rows = inputs.constraints.kv_type, inputs.shape.batch_rows
        return Plan(tuple(planned), self.context, kv_type, *speed, rows)

    def _count_uses(self, option: StageOption, head: bool, whole: bool) -> list[PoolUse]:
        machine, device = self.problem.devices[option.device]
        shape, kv_type = self.problem.inputs.shape, self.problem.inputs.constraints.kv_type
        fixed = Counter({device.pool: self._buffer_bytes})
        cumulative = {device.pool: self.layer_bytes}
        if head:
            fixed[device.pool] += self._head_bytes[whole, device.kind == "gpu"]
            fixed[device.pool] += self.problem.inputs.head_extra_bytes
        if device.kind == "gpu":
            if kv_type != "f16" or device.pool == RAM:
                fixed[device.pool] += memory.cache_copy_bytes(shape, self.context)
            on_gpu = self.layer_bytes - self._table_bytes  # Lookup tables always lie in RAM.
            if device.pool != RAM:
                cumulative = {device.pool: on_gpu, RAM: self._table_bytes}
            elif (budget := budget_pool(device.name)) in machine.memory:
                fixed[budget], cumulative[budget] = fixed[RAM], on_gpu
            fixed[RAM] += self._host_bytes[head]
        kept_bytes = memory.kept_output_bytes(shape, self.context)
        fixed[RAM] += shape.head_process_bytes if head else shape.process_bytes + kept_bytes
        if device.kind == "gpu" or option.prompt_gpu:
            fixed[RAM] += memory.GPU_RUNTIME_BYTES
        # In a prefill, weights that live in RAM are copied to the GPU one layer at a time.
        if option.experts_in_ram:
            cumulative[device.pool] = cumulative[device.pool] - self._expert_bytes
            cumulative[RAM] = cumulative[RAM] + self._expert_bytes
            fixed[device.pool] += self._largest_expert_bytes
        if option.prompt_gpu:
            borrowed = device_named(machine, option.prompt_gpu)
            fixed[borrowed.pool] = self._buffer_bytes + self._largest_layer_bytes
        if machine.disk:
            cumulative[DISK], head_bytes = self.problem.unstored_bytes[machine.id]
            fixed[DISK] = head * head_bytes + max(machine.disk.spool_bytes[: 1 + head])
        pools, extra = self.problem.pools, Counter(machine.correction.at(self.context))
        return [
            PoolUse(
                pools[machine.id, pool], size + extra[pool], cumulative.get(pool, self._no_bytes)
            )
            for pool, size in fixed.items()
        ]
