"""The tensor types that the installed ggml knows, and rows of numbers to and from them.

This uses libggml-base alone, which has no back end and so can't start a GPU's driver.
"""

import struct
import threading
from ctypes import CFUNCTYPE, Structure, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from potluck.ggml.loader import SharedLibrary

_F32 = 0
_KEPT_TYPES = 256  # Far more than ggml has. The limit is for damaged files, which name any number.
_IGNORE = CFUNCTYPE(None)(lambda: None)
_one_question = threading.Lock()


class TypeTraits(Structure):
    """`ggml_type_traits`."""

    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class GgufParams(Structure):
    """`gguf_init_params`."""

    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "ggml_get_type_traits": (c_void_p, c_int),
    "ggml_log_get": (None, c_void_p, c_void_p),
    "ggml_log_set": (None, c_void_p, c_void_p),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "gguf_free": (None, c_void_p),
    "gguf_init_from_buffer": (c_void_p, c_char_p, c_size_t, GgufParams),
}


class TensorType(NamedTuple):
    """How a tensor's numbers are stored: in blocks, of which each row has a whole number."""

    name: str  # Such as Q4_K.
    block_values: int
    block_bytes: int


@lru_cache(_KEPT_TYPES)
def tensor_type(number: int) -> TensorType | None:
    """None for a type that ggml doesn't have, or no longer has."""
    if not (0 <= number < 1 << 31 and _is_known(number)):
        return None
    traits = _traits(number)
    return TensorType(traits.type_name.decode().upper(), traits.blck_size, traits.type_size)


def readable_row_bytes(ggml_type: int, width: int) -> int | None:
    """A row's size, or None if ggml can't turn such rows into floats."""
    kind = tensor_type(ggml_type)
    if kind is None or width <= 0 or width % kind.block_values:
        return None
    if not (ggml_type == _F32 or _traits(ggml_type).to_float):
        return None
    return width // kind.block_values * kind.block_bytes


def quantise_rows(rows: NDArray[np.float32], ggml_type: int) -> bytes:
    """ggml checks nothing, so the type must be one that it writes, and a row whole blocks."""
    c = _library()
    rows = np.ascontiguousarray(rows, np.float32)
    count, width = rows.shape
    blocks = np.zeros(count * c.ggml_row_size(ggml_type, width), np.uint8)
    c.ggml_quantize_chunk(ggml_type, rows.ctypes.data, blocks.ctypes.data, 0, count, width, None)
    return blocks.tobytes()


def dequantise_rows(blocks: bytes, ggml_type: int, width: int) -> NDArray[np.float32]:
    """Only for a type and a width that `readable_row_bytes` accepts."""
    if ggml_type == _F32:
        return np.frombuffer(blocks, np.float32).reshape(-1, width).copy()
    rows = np.empty((len(blocks) // _library().ggml_row_size(ggml_type, width), width), np.float32)
    _traits(ggml_type).to_float(blocks, rows.ctypes.data, rows.size)
    return rows


def _is_known(number: int) -> bool:
    """ggml doesn't say how many types it has, and looks one up in its table unchecked. Its reader
    of GGUF does check, so it is given a header with one empty tensor of this type."""
    # The version, the counts of tensors and keys, and the name, rank, length, type and offset.
    header = struct.pack("<4sIQQ QcIQIQ", b"GGUF", 3, 1, 0, 1, b"t", 1, 0, number, 0)
    header += bytes(-len(header) % 32)
    c, log, log_data = _library(), c_void_p(), c_void_p()
    with _one_question:  # A refusal would be printed, so the process's log is muted meanwhile.
        c.ggml_log_get(byref(log), byref(log_data))
        c.ggml_log_set(_IGNORE, None)
        accepted = c.gguf_init_from_buffer(header, len(header), GgufParams(True, None))
        c.ggml_log_set(log, log_data)
    c.gguf_free(accepted)
    return bool(accepted)


def _traits(ggml_type: int) -> TypeTraits:
    return TypeTraits.from_address(_library().ggml_get_type_traits(ggml_type))


@cache
def _library() -> SharedLibrary:
    return SharedLibrary(PROTOTYPES, "ggml-base")
