"""Rows of numbers to and from ggml's block formats, with libggml-base alone.

ggml checks nothing: callers that convert pass a type that it knows and a width of whole blocks.
"""

import numpy as np
from numpy.typing import NDArray

from potluck.engine.native.abi import TypeTraits
from potluck.engine.native.library import ggml_base

_F32 = 0
_TYPE_COUNT = 44


def quantise_rows(rows: NDArray[np.float32], ggml_type: int) -> bytes:
    c = ggml_base()
    rows = np.ascontiguousarray(rows, np.float32)
    count, width = rows.shape
    blocks = np.zeros(count * c.ggml_row_size(ggml_type, width), np.uint8)
    c.ggml_quantize_chunk(ggml_type, rows.ctypes.data, blocks.ctypes.data, 0, count, width, None)
    return blocks.tobytes()


def readable_row_bytes(ggml_type: int, width: int) -> int | None:
    """A row's size, or None if ggml can't turn such rows into floats."""
    if not 0 <= ggml_type < _TYPE_COUNT or width <= 0:
        return None
    traits = _traits(ggml_type)
    if not (traits.to_float or ggml_type == _F32) or width % traits.blck_size:
        return None
    return int(width // traits.blck_size * traits.type_size)


def dequantise_rows(blocks: bytes, ggml_type: int, width: int) -> NDArray[np.float32]:
    if ggml_type == _F32:
        return np.frombuffer(blocks, np.float32).reshape(-1, width).copy()
    rows = np.empty((len(blocks) // ggml_base().ggml_row_size(ggml_type, width), width), np.float32)
    _traits(ggml_type).to_float(blocks, rows.ctypes.data, rows.size)
    return rows


def _traits(ggml_type: int) -> TypeTraits:
    return TypeTraits.from_address(ggml_base().ggml_get_type_traits(ggml_type))
