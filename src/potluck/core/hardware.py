"""Machines, their devices and the links between them, as measured."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from potluck.core.shape import Family

CPU = "cpu"  # The name of a machine's CPU device.
RAM = "ram"  # The name of its memory pool.
DISK = "disk"  # The planner treats the room in its store as one more pool.


def budget_pool(gpu: str) -> str:
    """The pool for the most RAM that a GPU with unified memory may use. Stages count in both."""
    return f"{gpu} budget"


def total_bytes(by_pool: Mapping[str, int]) -> int:
    return sum(size for pool, size in by_pool.items() if not pool.endswith(budget_pool("")))


class Correction(Struct, frozen=True):
    """What one model's stages take on one machine beyond the planner's figures, by pool.

    The first excess that a stage reports is taken to grow with the context, as buffers do, so that
    a shorter context can make room for it. If a stage then reports another, it is taken as fixed.
    """

    extra_bytes: dict[str, int] = {}
    context: int = 0  # At which it was measured.
    rounds: int = 0  # How many reports it comes from.

    def at(self, context: int) -> dict[str, int]:
        share = context / self.context if self.rounds == 1 else 1
        return {pool: math.ceil(size * share) for pool, size in self.extra_bytes.items()}

    def raised_by(self, excess: Mapping[str, int], context: int) -> "Correction":
        extra = Counter(self.at(context)) + Counter(excess)
        return Correction(dict(extra), context, self.rounds + 1)


class Speed(Struct, frozen=True):
    """How fast a device runs weights of one family of types, as its probe measured."""

    decode_bytes_per_s: float  # Bytes of weights read while decoding one token.
    prompt_params_per_s: float  # Multiply-adds against weights in a full prefill batch.
    decode_attention_per_s: float  # Multiply-adds against the KV cache while decoding.
    prompt_attention_per_s: float  # The same in a full prefill batch.
    layer_overhead_s: float = 0.0  # What a layer costs however small it is.


class Device(Struct, frozen=True):
    """A CPU or a GPU that can run a stage."""

    name: str  # CPU, or libllama's name for a GPU, such as CUDA0.
    kind: Literal["cpu", "gpu"]
    description: str
    pool: str  # Where its memory comes from: RAM for a CPU or unified memory, else its own name.
    speeds: dict[Family, Speed]


class Disk(Struct, frozen=True):
    """The room that a machine's store has for one model."""

    free_bytes: int
    layers: tuple[int, ...] = ()  # These need none. The index past the last means the head's.
    # The room that a fetch takes only while it converts: for a layer, and for the head's tensors.
    spool_bytes: tuple[int, int] = (0, 0)


class Machine(Struct, frozen=True):
    """A node as the planners see it: its devices, and the memory that it has to give."""

    id: str
    name: str
    devices: tuple[Device, ...]  # Those offered for stages, which need not include the CPU.
    memory: dict[str, int]  # Bytes that stages may take from each pool. Always has RAM.
    cores: str = ""  # Machines with the same label here compete for one CPU's cores.
    correction: Correction = Correction()  # For the model that is being planned.
    disk: Disk | None = None  # None if it has room for all of that model.


class Link(Struct, frozen=True):
    """The measured network path from one machine to another."""

    latency_ms: float  # One way.
    bytes_per_s: float


# Working links by the ids of sender and receiver. A missing pair can't be used.
Links = dict[tuple[str, str], Link]
