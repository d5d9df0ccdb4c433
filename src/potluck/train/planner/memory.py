"""The devices that can train, and the memory that a rank takes on one.

Nodes reserve that memory, so the sizes are upper bounds. As with serving, the process itself
(Python and torch) is not counted.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from potluck.core.hardware import RAM, Device, Links, Machine
from potluck.core.training import ALL_LINEAR, Workload

_TORCH_GPUS = ("CUDA", "ROCm", "MTL", "Metal")
_USEFUL_BESIDE_A_GPU = 0.25  # A CPU below this part of a GPU's speed only slows that GPU down.

_FP32 = 4
_TRAINED_BYTES = 4 * _FP32  # They hold the weight, its gradient, and AdamW's two moments.
_AVERAGING_BYTES = 2 * _FP32 + 2  # For the round's start, outer momentum and deltas in flight.
_FOUR_BIT_BYTES = 0.5625  # That is 4 bits, and an fp32 scale for each 64 weights.
_LOGIT_TOKENS = 256  # Logits are made for so many tokens at a time.
_HEAD_BLOCK = {"cpu": 2**20, "gpu": 2**24}  # The LM head converts so many values at a time.
# Activations come and go, which leaves holes in the allocator. The CPU's share is measured.
_SLACK = {"cpu": 1.75, "gpu": 1.25}

_RamFor = Callable[[Device, int], int]


class TrainingCluster(NamedTuple):
    """The machines that a job may use."""

    machines: Sequence[Machine]
    threads: Mapping[str, int]  # By machine.
    links: Links


@dataclass(frozen=True, eq=False)
class TrainingDevice:
    """A device that a worker could use, with its share of the machine. Shares never overlap."""

    machine: Machine
    device: Device
    budget: dict[str, int]
    threads: int
    params_per_s: float  # It counts multiply-adds against weights.
    memory_only: bool = False  # It is a CPU that is worth using only for its memory.

    @property
    def name(self) -> str:
        several = len(self.machine.devices) > 1
        return f"{self.machine.name}'s {self.device.name}" if several else self.machine.name

    @property
    def free_bytes(self) -> int:
        return self.budget[self.device.pool]

    def holds(self, memory: dict[str, int]) -> bool:
        return all(size <= self.budget[pool] for pool, size in memory.items())


def training_devices(cluster: TrainingCluster, ram_for: _RamFor) -> list[TrainingDevice]:
    """`ram_for` is the most RAM that a rank could need on a GPU with so many bytes of its own."""
    sharing = Counter(machine.cores for machine in cluster.machines if machine.cores)
    found: list[TrainingDevice] = []
    for each in sorted(cluster.machines, key=lambda machine: (machine.name, machine.id)):
        found += _shares(each, cluster.threads.get(each.id, 1), sharing[each.cores], ram_for)
    return found


def torch_can_use(device: Device) -> bool:
    return device.kind == "cpu" or device.name.startswith(_TORCH_GPUS)


def _shares(
    machine: Machine, threads: int, sharing_cores: int, ram_for: _RamFor
) -> Iterator[TrainingDevice]:
    """Each GPU gets the RAM that it could need, up to an even share, and the CPU gets the rest."""

    def speed(device: Device) -> float:
        # Of the measured kernels, those for unquantised weights are most like torch's.
        measured = device.speeds.get("f16") or min(
            device.speeds.values(), key=lambda speed: speed.prompt_params_per_s
        )
        return measured.prompt_params_per_s / (max(1, sharing_cores) if device.kind == "cpu" else 1)

    # Of the devices that share a pool, the fastest gets all of it.
    usable = sorted(filter(torch_can_use, machine.devices), key=speed)
    owners = {device.pool: device for device in usable}
    in_ram = owners.pop(RAM, None)
    ram = machine.memory[RAM]
    for number, (pool, gpu) in enumerate(owners.items()):
        own = machine.memory.get(pool, 0)
        share = min(ram_for(gpu, own), ram // (len(owners) - number))
        ram -= share
        yield TrainingDevice(machine, gpu, {pool: own, RAM: share}, 1, speed(gpu))
    if in_ram:
        fastest = max(map(speed, owners.values()), default=0.0)
        spare = speed(in_ram) < _USEFUL_BESIDE_A_GPU * fastest
        left = max(1, threads - len(owners))
        yield TrainingDevice(machine, in_ram, {RAM: ram}, left, speed(in_ram), spare)


class LayerSizes(Struct, frozen=True, kw_only=True):
    """One layer of a model, as a probe found it. Values and work are for each token."""

    matrices: int  # Parameters that are held in fewer bits when frozen. Every expert counts.
    others: int  # Its other parameters.
    largest: int  # Its largest tensor.
    converted: int  # The most values that copies of its weights take during a product.
    projections: dict[str, int]  # By name, how many values a LoRA adapter has for each rank.
    multiply_adds: int  # Against weights. Only the experts that a token is sent to count.
    activations: int  # The values that it keeps until its backward pass.


class ModelSizes(Struct, frozen=True, kw_only=True):
    """What the planner needs to know of a model."""

    layers: tuple[LayerSizes, ...]
    width: int
    heads: int
    query_width: int
    vocabulary: int
    before: int  # Parameters outside the layers that the first rank holds.
    after: int  # Those that the last rank holds, with the embedding and output matrices.
    stored_bytes: int  # Of a value in the base model's files.
    divisible: bool = True


class RankLoad(Struct, frozen=True):
    """What one rank has to do, as far as it decides the rank's memory."""

    layers: int
    micro_rows: int
    in_flight: int  # The micro-batches that it has run forward and not yet backward.
    last: bool
    recompute: bool
    averaging: bool


class Footprint:
    """A model's sizes under one workload, and from them the memory of any rank.

    A rank holds its weights with their optimiser state, the activations of its micro-batches in
    flight, one tensor that is being loaded or saved, and what it relays to other ranks.
    """

    def __init__(self, sizes: ModelSizes, workload: Workload) -> None:
        self.workload, self._sizes, lora = workload, sizes, workload.lora
        # A model that can't be cut is planned as one layer, which spans all of its own.
        self._span = 1 if sizes.divisible else len(sizes.layers)
        self.layers = len(sizes.layers) // self._span
        self.width, self.head_params = sizes.width, sizes.vocabulary * sizes.width
        self.query_width = self._span * sizes.query_width
        # These two give a layer's time, so they are means.
        self.layer_params = sum(each.multiply_adds for each in sizes.layers) // self.layers
        self.activation_values = sum(each.activations for each in sizes.layers) // self.layers
        self._largest = max(each.largest for each in sizes.layers)
        self._converted = max(each.converted for each in sizes.layers)
        self._value_bytes = _FP32 if workload.precision == "fp32" else 2
        matrix_bytes = _FOUR_BIT_BYTES if lora and lora.four_bit else self._value_bytes
        frozen = [int(matrix_bytes * each.matrices) + _FP32 * each.others for each in sizes.layers]
        trained = [each.matrices + each.others for each in sizes.layers]
        activations = [each.activations for each in sizes.layers]
        for index, each in enumerate(sizes.layers) if lora else ():
            assert lora
            names = each.projections if ALL_LINEAR in lora.targets else lora.targets
            trained[index] = lora.rank * sum(each.projections.get(name, 0) for name in names)
            activations[index] += lora.rank * len(names)
        self._frozen, self._trained = _largest_runs(frozen), _largest_runs(trained)
        self._activations = _largest_runs(activations)

    def trained_params(self, layers: int, *, last: bool) -> int:
        ends = 0 if self.workload.lora else self._sizes.before + last * self._sizes.after
        return self._trained[layers * self._span] + ends

    def memory(self, device: Device, load: RankLoad) -> dict[str, int]:
        """Bytes from each pool."""
        largest = max(self._largest, load.last * self.head_params)
        weights, working = self._weight_bytes(load), self._working_bytes(device, load)
        # One tensor at a time is loaded or saved, and is then held twice more in RAM.
        frozen = self.workload.lora is not None
        loading = 2 * largest * (self._sizes.stored_bytes if frozen else _FP32)
        if device.pool != RAM:
            pools = {device.pool: weights + working, RAM: loading + self._relayed_bytes(load)}
        else:
            # Frozen tensors are all loaded before the first step, so the two never coincide.
            pools = {RAM: weights + (max(working, loading) if frozen else working + loading)}
            pools[RAM] += self._relayed_bytes(load)
        if load.averaging:
            pools[RAM] += _AVERAGING_BYTES * self.trained_params(load.layers, last=load.last)
        return pools

    def _weight_bytes(self, load: RankLoad) -> int:
        trained = self.trained_params(load.layers, last=load.last)
        if self.workload.lora is None:
            return trained * _TRAINED_BYTES
        # Only the embedding and output matrices are held in 16 bits.
        ends = min(self._sizes.after // self.head_params, 2) * self.head_params
        last = self._value_bytes * ends + _FP32 * (self._sizes.after - ends)
        frozen = self._frozen[load.layers * self._span] + _FP32 * self._sizes.before
        return frozen + load.last * last + trained * _TRAINED_BYTES

    def _working_bytes(self, device: Device, load: RankLoad) -> int:
        """Activations count as fp32, since only the worker knows whether its device has bf16."""
        length = self.workload.length
        tokens = load.micro_rows * length
        # Each token has a row of the attention mask. Apple's GPUs also keep each head's scores.
        scores = 2 * self._sizes.heads * (device.kind == "gpu" and device.pool == RAM)
        attention, layers = length * (1 + scores), load.layers * self._span
        layer, every = self._activations[1] + attention, self._activations[layers]
        kept = load.in_flight * (
            layers * self.width if load.recompute else every + layers * attention
        )
        # The layer at work has its activations and their gradients, and one matrix converted.
        values = tokens * (kept + 2 * layer) + self._converted
        if load.last:
            logits = min(tokens, _LOGIT_TOKENS) * self._sizes.vocabulary
            values += logits + 3 * min(_HEAD_BLOCK[device.kind], max(logits, self.head_params))
        return int(_FP32 * values * _SLACK[device.kind])

    def _relayed_bytes(self, load: RankLoad) -> int:
        """A step's hidden states and their gradients, and its embedded rows, wait in RAM."""
        if load.layers == self.layers and load.last:
            return 0
        return 3 * _FP32 * self.workload.batch_rows * self.workload.length * self.width


def _largest_runs(values: Sequence[int]) -> list[int]:
    """For each count of layers, the largest sum over so many in a row, since layers may differ."""
    sums = [0, *accumulate(values)]
    return [max(map(operator.sub, sums[count:], sums)) for count in range(len(sums))]
