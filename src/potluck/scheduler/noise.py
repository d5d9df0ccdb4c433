"""Gumbel noise as a hash of a seed, a position and a token, by SplitMix64's output function."""

from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

BLOCK = 512  # Tokens that share one bound on their noise.
_CHUNK = 64 * BLOCK  # Tokens that are hashed at once. Three arrays of them fit a core's own cache.
_ALIGNMENT = 64  # NumPy aligns to 16 bytes only, which slows these loops by a quarter.
_MASK = (1 << 64) - 1
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# A ufunc takes an array without dimensions more quickly than a scalar.
_STEP_64, _FIRST_64, _SECOND_64, _12, _27, _30, _31 = (
    np.array(value, np.uint64) for value in (_STEP, _FIRST, _SECOND, 12, 27, 30, 31)
)

Words = NDArray[np.uint64]


def key_of(seed: int, position: int) -> int:
    """What all tokens' noise at one position of an output is made from."""
    for added in (position, 0):
        seed = (seed + _STEP) & _MASK
        seed = (seed ^ seed >> 30) * _FIRST & _MASK
        seed = (seed ^ seed >> 27) * _SECOND & _MASK
        seed = (seed ^ seed >> 31) + added
    return seed


def noise_of(key: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    bits = ids.astype(np.uint64) * _STEP_64 + np.uint64((key + _STEP) & _MASK)
    _scramble(bits, np.empty_like(bits))
    bits ^= bits >> _31
    uniform = ((bits >> _12).astype(np.float64) + 0.5) / (1 << 52)
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


@lru_cache(maxsize=64)  # A draft model has often asked before.
def block_maxima(key: int, blocks: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """In each of the first `blocks`, the token with the most noise, and that noise.

    The hash's last step leaves its upper 31 bits alone, so it is not needed to find that token.
    """
    ids = np.empty(blocks, np.intp)
    steps, bits, spare = _buffers()
    for start in range(0, blocks * BLOCK, _CHUNK):
        if (left := blocks * BLOCK - start) < _CHUNK:
            steps, bits, spare = steps[:left], bits[:left], spare[:left]
        np.add(steps, np.uint64((key + start * _STEP) & _MASK), bits)
        _scramble(bits, spare)
        bits.reshape(-1, BLOCK).argmax(1, ids[start // BLOCK : (start + _CHUNK) // BLOCK])
    ids += np.arange(0, blocks * BLOCK, BLOCK)
    return ids, noise_of(key, ids)


def _scramble(bits: Words, spare: Words) -> None:
    for shift, factor in ((_30, _FIRST_64), (_27, _SECOND_64)):
        np.right_shift(bits, shift, spare)
        np.bitwise_xor(bits, spare, bits)
        np.multiply(bits, factor, bits)


@cache
def _buffers() -> tuple[Words, Words, Words]:
    """Only a head's main thread samples, so one set is enough."""
    memory = np.empty(3 * _CHUNK + _ALIGNMENT, np.uint64)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT // memory.itemsize :]
    steps, bits, spare = aligned[: 3 * _CHUNK].reshape(3, _CHUNK)
    steps[:] = np.arange(1, _CHUNK + 1, dtype=np.uint64) * _STEP_64
    return steps, bits, spare
