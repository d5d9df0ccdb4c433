"""A model and a cluster as the arrays that the search works on.

The model is a row of pieces, the runs of layers between legal cuts, and a position is an edge
between two. Every figure for a stage is a fixed part plus a difference of two running sums, and
every cost is in seconds of the typical request. Devices are sorted, so input order never matters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct

from potluck.core import memory
from potluck.core.hardware import CPU, RAM, Device, Links, Machine
from potluck.core.plan import Constraints, Drafting, Plan, Presence, StagePlan
from potluck.core.shape import ModelShape
from potluck.planner.prediction import predict
from potluck.planner.timing import ANSWER_TOKENS, Floats, Ints, Work, working_link

_UNSTORED = (
    1.05  # What a layer costs on a machine that must fetch it first, for settling near ties.
)


class Job(Struct, frozen=True):
    """Everything that the planner was given."""

    shape: ModelShape
    machines: Sequence[Machine]
    links: Links
    constraints: Constraints
    head_extra_bytes: int
    any_fit: bool = False  # Whether the question is only if something fits.
    presence: Presence | None = None


@dataclass(frozen=True, eq=False)
class Role:
    """One way for a device to hold a stage."""

    device: int
    experts_in_ram: bool
    prompt_gpu: Device | None
    cost_s: Floats  # Running sum: the answer's tokens and one chunk.
    chunk_s: Floats  # Running sum: one chunk.
    entry_s: float  # For having a stage at all.
    head_s: float  # For being the head.


class Draw(Struct, frozen=True):
    """What a stage takes from one pool."""

    pool: int
    fixed_bytes: int
    running_bytes: Ints


class Layout(Struct, frozen=True):
    request_s: float
    stages: tuple[tuple[Role, int], ...]  # Each with the position at which it ends.


class Problem:
    def __init__(self, job: Job) -> None:
        self.job = job
        shape = job.shape
        self.machines = sorted(job.machines, key=lambda machine: (machine.name, machine.id))
        self.devices = [
            (machine, device)
            for machine in self.machines
            for device in sorted(machine.devices, key=lambda device: (device.kind, device.name))
        ]
        self.edges = np.array([0, *(cut for cut in shape.cuts if cut > 0), len(shape.layers)])
        self.pieces = len(self.edges) - 1
        self.pools: dict[tuple[str, str], int] = {}
        room: list[int] = []
        for machine in self.machines:
            for name in sorted({RAM, *(device.pool for device in machine.devices)}):
                self.pools[machine.id, name] = len(room)
                room.append(machine.memory.get(name, 0))
        self.room = np.array(room, dtype=np.int64)
        self.work = Work(shape, job.constraints.prompt_tokens, ring=True)
        self.later_chunks = self.work.chunks - 1
        self.roles = [self._roles(index) for index in range(len(self.devices))]

    def running(self, per_layer: Floats | Ints) -> Floats:
        sums: Floats = np.concatenate(([0.0], np.cumsum(per_layer)))[self.edges]
        return sums

    def seated(self, stage: StagePlan) -> tuple[Role, int, int] | None:
        """A stage's role and the positions of its ends, if this cluster and model allow it."""
        edges = self.edges.tolist()
        if stage.first >= stage.end or stage.first not in edges or stage.end not in edges:
            return None
        for (machine, device), roles in zip(self.devices, self.roles, strict=True):
            for role in roles if (machine.id, device.name) == (stage.node, stage.device) else ():
                borrowed = role.prompt_gpu.name if role.prompt_gpu else None
                if (role.experts_in_ram, borrowed) == (stage.experts_in_ram, stage.prompt_gpu):
                    return role, edges.index(stage.first), edges.index(stage.end)
        return None

    @cached_property
    def hops(self) -> tuple[Floats, Floats]:
        """By sending and receiving device: a hop's cost, and how long a chunk occupies it."""
        ids = [machine.id for machine in self.machines]
        times = np.full((len(ids), len(ids), 3), np.inf)
        missing = (np.inf,) * 3
        for row, sender in enumerate(ids):
            links = (working_link(self.job.links, sender, receiver) for receiver in ids)
            times[row] = [self.work.hop_s(link) if link else missing for link in links]
            times[row, row] = self.work.hop_s(None)
        owner = np.array([ids.index(machine.id) for machine, _ in self.devices], dtype=np.int64)
        token_s, chunk_s, busy_s = np.moveaxis(times[np.ix_(owner, owner)], 2, 0)
        cost_s = ANSWER_TOKENS * token_s + chunk_s
        np.fill_diagonal(cost_s, np.inf)
        return cost_s, np.where(np.isfinite(cost_s), busy_s, 0.0)

    def whole_s(self, role: Role) -> float:
        machine, device = self.devices[role.device]
        work = self._whole_work
        borrowed = role.prompt_gpu.name if role.prompt_gpu else None
        token_s, chunk_s = work.layers_s(machine, device, role.experts_in_ram, borrowed)
        layers_s = (ANSWER_TOKENS * token_s + work.chunks * chunk_s) * self._surcharge(machine)
        return float(layers_s.sum()) + role.head_s

    @cached_property
    def _whole_work(self) -> Work:
        return Work(self.job.shape, self.job.constraints.prompt_tokens, ring=False)

    def _surcharge(self, machine: Machine) -> Floats | float:
        if self.job.presence is None:
            return 1.0
        stored = list(self.job.presence.stored.get(machine.id, ()))
        return np.where(np.isin(np.arange(len(self.job.shape.layers)), stored), 1.0, _UNSTORED)

    def _roles(self, index: int) -> list[Role]:
        machine, device = self.devices[index]
        ways: list[tuple[bool, Device | None]] = [(False, None)]
        if device.kind == "cpu":
            cards = (gpu for gpu in machine.devices if gpu.kind == "gpu" and gpu.pool != RAM)
            ways += [(False, gpu) for gpu in sorted(cards, key=lambda gpu: gpu.name)]
        elif (
            device.pool != RAM
            and any(other.name == CPU for other in machine.devices)
            and any(layer.expert_bytes for layer in self.job.shape.layers)
        ):
            ways.append((True, None))
        roles, surcharge = [], self._surcharge(machine)
        for experts_in_ram, gpu in ways:
            token_s, chunk_s = self.work.layers_s(
                machine, device, experts_in_ram, gpu.name if gpu else None
            )
            roles.append(
                Role(
                    index,
                    experts_in_ram,
                    gpu,
                    cost_s=self.running((ANSWER_TOKENS * token_s + chunk_s) * surcharge),
                    chunk_s=self.running(chunk_s),
                    entry_s=ANSWER_TOKENS * self.work.wake_s(token_s),
                    head_s=(ANSWER_TOKENS + 1) * self.work.output_s(device),
                )
            )
        return roles


class Packing:
    """A problem's memory at one context."""

    def __init__(self, problem: Problem, context: int, *, any_fit: bool = False) -> None:
        self.problem = problem
        self.any_fit = any_fit or problem.job.any_fit  # Whether the first layout found will do.
        self.context = context
        shape, kv_type = problem.job.shape, problem.job.constraints.kv_type
        slots = memory.sequence_slots(shape)
        sizes = [memory.layer_bytes(layer, context, kv_type, slots) for layer in shape.layers]
        experts = [layer.expert_bytes for layer in shape.layers]
        self.running_bytes = problem.running(np.array(sizes)).astype(np.int64)
        self._expert_bytes = problem.running(np.array(experts)).astype(np.int64)
        self._nothing = np.zeros_like(self.running_bytes)
        self._buffer_bytes = memory.buffer_bytes(shape, context)
        self._largest_bytes = max(layer.weight_bytes for layer in shape.layers)
        self._most_expert_bytes = max(experts)
        both = (False, True)
        self._head_bytes = {
            (whole, on_gpu): memory.head_bytes(shape, whole=whole, on_gpu=on_gpu)
            for whole in both
            for on_gpu in both
        }
        self._host_bytes = {head: memory.host_bytes(shape, context, head=head) for head in both}
        self._draws: dict[tuple[Role, bool, bool], list[Draw]] = {}

    def draws(self, role: Role, *, head: bool, whole: bool = False) -> list[Draw]:
        """One for each pool that the stage uses, its device's own first."""
        key = (role, head, whole)
        if key not in self._draws:
            self._draws[key] = self._count(role, head, whole)
        return self._draws[key]

    def taken(self, stages: Sequence[tuple[Role, int]]) -> list[dict[int, int]]:
        """For each stage, its bytes by pool."""
        taken, first = [], 0
        for role, end in stages:
            head = end == self.problem.pieces
            taken.append(
                {
                    draw.pool: draw.fixed_bytes
                    + int(draw.running_bytes[end] - draw.running_bytes[first])
                    for draw in self.draws(role, head=head, whole=head and first == 0)
                }
            )
            first = end
        return taken

    def left(self, stages: Sequence[tuple[Role, int]]) -> Ints:
        """What each pool has beside these stages. Negative where they don't fit."""
        room = self.problem.room.copy()
        for by_pool in self.taken(stages):
            for pool, size in by_pool.items():
                room[pool] -= size
        return room

    def fits(self, stages: Sequence[tuple[Role, int]]) -> bool:
        return bool((self.left(stages) >= np.minimum(self.problem.room, 0)).all())

    def plan(self, layout: Layout, drafting: Drafting | None = None) -> Plan:
        problem, job = self.problem, self.problem.job
        names = [name for _, name in problem.pools]
        stages: list[StagePlan] = []
        for (role, end), by_pool in zip(layout.stages, self.taken(layout.stages), strict=True):
            machine, device = problem.devices[role.device]
            stages.append(
                StagePlan(
                    machine.id,
                    device.name,
                    first=stages[-1].end if stages else 0,
                    end=int(problem.edges[end]),
                    memory={names[pool]: size for pool, size in by_pool.items()},
                    experts_in_ram=role.experts_in_ram,
                    prompt_gpu=role.prompt_gpu.name if role.prompt_gpu else None,
                )
            )
        prompt_tokens = job.constraints.prompt_tokens
        speed = predict(job.shape, job.machines, job.links, stages, prompt_tokens, drafting)
        return Plan(tuple(stages), self.context, job.constraints.kv_type, *speed)

    def _count(self, role: Role, head: bool, whole: bool) -> list[Draw]:
        job = self.problem.job
        machine, device = self.problem.devices[role.device]
        fixed = {device.pool: self._buffer_bytes}
        running = {device.pool: self.running_bytes}
        if head:
            fixed[device.pool] += (
                self._head_bytes[whole, device.kind == "gpu"] + job.head_extra_bytes
            )
        if device.kind == "gpu":
            fixed[RAM] = fixed.get(RAM, 0) + self._host_bytes[head]
        if role.experts_in_ram:
            running[device.pool] = self.running_bytes - self._expert_bytes
            running[RAM] = self._expert_bytes
            fixed[device.pool] += self._most_expert_bytes  # Copied over for a prompt batch.
        if role.prompt_gpu:
            fixed[role.prompt_gpu.pool] = self._buffer_bytes + self._largest_bytes
        return [
            Draw(self.problem.pools[machine.id, pool], size, running.get(pool, self._nothing))
            for pool, size in fixed.items()
        ]
