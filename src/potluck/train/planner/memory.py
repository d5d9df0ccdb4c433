"""The devices that can train, and the memory that a rank takes on one.

Nodes reserve that memory, so the sizes are upper bounds. As with serving, the process itself
(Python and torch) is not counted.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from potluck.core.errors import BadModelError
from potluck.core.hardware import RAM, Device, Links, Machine
from potluck.core.training import Workload

_TORCH_GPUS = ("CUDA", "ROCm", "MTL", "Metal")
_USEFUL_BESIDE_A_GPU = 0.25  # A CPU below this part of a GPU's speed only slows that GPU down.

_FP32 = 4
_TRAINED_BYTES = 4 * _FP32  # They hold the weight, its gradient, and AdamW's two moments.
_AVERAGING_BYTES = 2 * _FP32 + 2  # For the round's start, outer momentum and deltas in flight.
_HALVES = ("bfloat16", "float16")
_FOUR_BIT_BYTES = 0.5625  # That is 4 bits, and an fp32 scale for each 64 weights.
_LOGIT_TOKENS = 256  # Logits are made for so many tokens at a time.
_HEAD_BLOCK = {"cpu": 2**20, "gpu": 2**24}  # The LM head converts so many values at a time.
# Activations come and go, which leaves holes in the allocator. The CPU's share is measured.
_SLACK = {"cpu": 1.75, "gpu": 1.25}

_Size = Annotated[int, Meta(gt=0, le=1 << 20)]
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


class _Config(Struct):
    """The sizes in a model's config.json."""

    hidden_size: _Size
    intermediate_size: _Size
    vocab_size: _Size
    num_attention_heads: _Size
    num_hidden_layers: Annotated[int, Meta(gt=0, le=512)]
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    tie_word_embeddings: bool = False
    model_type: str = ""
    dtype: Any = None
    torch_dtype: Any = None  # This was the name of `dtype` before transformers 5.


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

    def __init__(self, config: dict[str, Any], workload: Workload) -> None:
        try:
            sizes = msgspec.convert(config, _Config, strict=False)
        except msgspec.ValidationError as error:
            raise BadModelError(f"config.json can't be used: {error}. Correct it.") from error
        self.workload = workload
        self.layers = sizes.num_hidden_layers
        self.width = width = sizes.hidden_size
        self._heads = heads = sizes.num_attention_heads
        self._vocabulary = sizes.vocab_size
        head = sizes.head_dim or (128 if sizes.model_type == "qwen3" else width // heads)
        self.query_width = queries = heads * head
        keys, inner = (sizes.num_key_value_heads or heads) * head, sizes.intermediate_size
        matrices = {
            "q_proj": (width, queries),
            "k_proj": (width, keys),
            "v_proj": (width, keys),
            "o_proj": (queries, width),
            "gate_proj": (width, inner),
            "up_proj": (width, inner),
            "down_proj": (inner, width),
        }
        self.layer_params = sum(rows * columns for rows, columns in matrices.values())
        self.head_params = sizes.vocab_size * width
        self._stored_bytes = 2 if (sizes.dtype or sizes.torch_dtype) in _HALVES else _FP32
        self._largest_matrix = width * max(inner, queries)
        # These are its norms, and its biases whether or not it has them.
        self._layer_vectors = 2 * (width + head) + sum(out for _, out in matrices.values())
        self._end_params = self.head_params * (1 if sizes.tie_word_embeddings else 2) + width
        # A layer keeps so many values for each token until its backward pass.
        self.activation_values = 6 * width + 5 * queries + 4 * inner
        if sizes.model_type == "qwen3":
            self.activation_values += 2 * (queries + keys)
        self._layer_trained = self.layer_params + self._layer_vectors
        if lora := workload.lora:
            adapted = [matrices[name] for name in lora.targets if name in matrices]
            self._layer_trained = lora.rank * sum(map(sum, adapted))
            self.activation_values += lora.rank * len(adapted)

    def trained_params(self, layers: int, *, last: bool) -> int:
        return layers * self._layer_trained + (last and not self.workload.lora) * self._end_params

    def memory(self, device: Device, load: RankLoad) -> dict[str, int]:
        """Bytes from each pool."""
        largest = max(self._largest_matrix, load.last * self.head_params)
        weights, working = self._weight_bytes(load), self._working_bytes(device, load)
        # One tensor at a time is loaded or saved, and is then held twice more in RAM.
        frozen = self.workload.lora is not None
        loading = 2 * largest * (self._stored_bytes if frozen else _FP32)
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
        if (lora := self.workload.lora) is None:
            return trained * _TRAINED_BYTES
        value = _FP32 if self.workload.precision == "fp32" else 2
        layer = self.layer_params * (_FOUR_BIT_BYTES if lora.four_bit else value)
        frozen = load.layers * (layer + _FP32 * self._layer_vectors)
        return int(frozen) + load.last * value * self._end_params + trained * _TRAINED_BYTES

    def _working_bytes(self, device: Device, load: RankLoad) -> int:
        """Activations count as fp32, since only the worker knows whether its device has bf16."""
        length = self.workload.length
        tokens = load.micro_rows * length
        # Each token has a row of the attention mask. Apple's GPUs also keep each head's scores.
        attention = length * (1 + 2 * self._heads * (device.kind == "gpu" and device.pool == RAM))
        layer = self.activation_values + attention
        kept = load.in_flight * load.layers * (self.width if load.recompute else layer)
        # The layer at work has its activations and their gradients, and one matrix converted.
        values = tokens * (kept + 2 * layer) + 2 * self._largest_matrix
        if load.last:
            logits = min(tokens, _LOGIT_TOKENS) * self._vocabulary
            values += logits + 3 * min(_HEAD_BLOCK[device.kind], max(logits, self.head_params))
        return int(_FP32 * values * _SLACK[device.kind])

    def _relayed_bytes(self, load: RankLoad) -> int:
        """A step's hidden states and their gradients, and its embedded rows, wait in RAM."""
        if load.layers == self.layers and load.last:
            return 0
        return 3 * _FP32 * self.workload.batch_rows * self.workload.length * self.width
