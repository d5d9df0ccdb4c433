"""Seeds and noise that are the same, bit for bit, on every machine.

Libraries' normal generators call `log` and `cos`, whose last bits depend on the CPU, and their
streams change between releases. These come from a standard hash and integer sums alone. Checkpoints
and lineages depend on them, so they must never change.
"""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]

_TABLE = 1 << 20
_BLOCK = 1 << 14  # Each block of a seed's noise is a run of the table at its own offset.


def derive(seed: int, purpose: str, *numbers: int) -> int:
    """Makes a seed of 31 bits, which every library accepts."""
    text = ",".join(map(str, (seed, purpose, *numbers)))
    return int.from_bytes(hashlib.shake_128(text.encode()).digest(4), "little") >> 1


def mixed(seeds: Sequence[int], factors: Sequence[float], size: int) -> Vector:
    """The sum of each seed's standard normal noise times its factor, added in the given order."""
    table, total = _table(), np.zeros(size, np.float32)
    scratch = np.empty(min(size, _BLOCK), np.float32)
    for seed, factor in zip(seeds, factors, strict=True):
        offsets = hashlib.shake_128(b"noise %d" % seed).digest(4 * -(-size // _BLOCK))
        for block, offset in enumerate((np.frombuffer(offsets, "<u4") % _TABLE).tolist()):
            part = total[block * _BLOCK : (block + 1) * _BLOCK]
            # These are two calls, since a fused multiply-add rounds differently on some CPUs.
            term = scratch[: len(part)]
            np.multiply(table[offset : offset + len(part)], np.float32(factor), out=term)
            part += term
    return total


def perturbed(weights: Vector, seed: int, sigma: float) -> Vector:
    moved = mixed([seed], [sigma], len(weights))
    moved += weights
    return moved


@functools.cache
def _table() -> Vector:
    """The sum of twelve uniform bytes is nearly normal, with mean 1,530 and deviation 256."""
    raw = hashlib.shake_128(b"potluck noise").digest(12 * (_TABLE + _BLOCK))
    sums = np.frombuffer(raw, np.uint8).reshape(12, -1).sum(axis=0, dtype=np.int16)
    table: Vector = (sums - 1530).astype(np.float32) / np.float32(256)
    return table
