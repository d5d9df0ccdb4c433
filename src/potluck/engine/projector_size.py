"""The memory and the work that a projector takes on its head's device."""

import math

from potluck.core.units import MIB
from potluck.models.gguf.header import Header

_PATCHES = 4096  # Of one tile. Gemma 3 has as many, and Qwen for a megapixel.
_PIXELS_BYTES = 64 * MIB  # One picture, divided into tiles of floats.


def projector_size(header: Header) -> int:
    """Its weights, and an estimate of its buffers, since libmtmd has no dry run in its C API."""
    width, inner = (
        header.get_int(f"clip.vision.{key}", 0)
        for key in ("embedding_length", "feed_forward_length")
    )
    weights = sum(tensor.nbytes for tensor in header.tensors)
    return weights + _PATCHES * 4 * (6 * width + 2 * inner) + _PIXELS_BYTES


def picture_params(header: Header) -> int:
    return _PATCHES * sum(math.prod(tensor.dims) for tensor in header.tensors)
