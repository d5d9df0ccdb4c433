"""This machine's devices and their memory.

These functions start GPU drivers, so they belong in a child process.
"""

import platform

import numpy as np
from msgspec import Struct

from potluck import ggml
from potluck.core.errors import UnavailableError
from potluck.core.hardware import CPU, RAM, Device, budget_pool
from potluck.engine import native
from potluck.engine.host import free_ram, total_ram
from potluck.engine.quantise import quantise

_CHECKED_TYPES = {"F16": 1, "Q8_0": 8, "Q4_K": 12}
_KERNEL_TOLERANCE = 0.03  # Kernels round activations to 8 bits, which costs about 0.007.


class MemoryPool(Struct, frozen=True):
    """RAM or one GPU's memory, as the system reports it."""

    free_bytes: int
    total_bytes: int


class DetectedDevices(Struct, frozen=True):
    """What libllama can compute on here, and the pools that those devices draw on."""

    devices: tuple[Device, ...]  # The CPU comes first. Their speeds are empty.
    pools: dict[str, MemoryPool]


def detect_devices() -> DetectedDevices:
    devices = [Device(CPU, "cpu", native.cpu_description(), RAM, {})]
    gpus = native.gpus()
    pools = {RAM: MemoryPool(free_ram(), total_ram())}
    for gpu in gpus:
        # Metal calls itself a dedicated GPU, and reports its working-set limit as its memory.
        unified = gpu.integrated or (gpu.backend == "MTL" and platform.machine() == "arm64")
        devices.append(Device(gpu.name, "gpu", gpu.description, RAM if unified else gpu.name, {}))
        pool = budget_pool(gpu.name) if unified else gpu.name
        pools[pool] = MemoryPool(gpu.free_bytes, gpu.total_bytes)
    return DetectedDevices(tuple(devices), pools)


def check_kernel(device: str) -> float:
    """Multiplies matrices on a device. Gives the worst error relative to numpy, or raises."""
    random = np.random.default_rng(0)
    count, width, worst = 64, 512, 0.0
    for name, ggml_type in _CHECKED_TYPES.items():
        blocks = quantise(random.standard_normal((count, width), np.float32), ggml_type)
        weights = ggml.dequantise_rows(blocks, ggml_type, width)
        for batch in (1, 32):  # A lone token and a prompt run on different kernels.
            rows = random.standard_normal((batch, width), np.float32)
            expected = rows @ weights.T
            product = native.multiply(device, blocks, ggml_type, count, rows)
            error = float(np.linalg.norm(product - expected) / np.linalg.norm(expected))
            if not error <= _KERNEL_TOLERANCE:
                raise UnavailableError(
                    f"{device} multiplies {name} weights wrongly (off by {error:.0%}). Update its "
                    "driver."
                )
            worst = max(worst, error)
    return worst
