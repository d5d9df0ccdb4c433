"""Machines, their devices and the links between them, as measured."""

from typing import Literal

from msgspec import Struct

from potluck.core.shape import Family

CPU = "cpu"  # The name of a machine's CPU device.
RAM = "ram"  # The name of its memory pool.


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


class Machine(Struct, frozen=True):
    """A node as the planners see it: its devices, and the memory that it has to give."""

    id: str
    name: str
    devices: tuple[Device, ...]  # Those offered for stages, which need not include the CPU.
    memory: dict[str, int]  # Bytes that stages may take from each pool. Always has RAM.
    cores: str = ""  # Machines with the same label here compete for one CPU's cores.


class Link(Struct, frozen=True):
    """The measured network path from one machine to another."""

    latency_ms: float  # One way.
    bytes_per_s: float


# Working links by the ids of sender and receiver. A missing pair can't be used.
Links = dict[tuple[str, str], Link]
