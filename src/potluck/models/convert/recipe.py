"""One tensor's bytes, from safetensors to GGUF.

- Work is cut into blocks of whole rows by the tensor's shape alone, and every type encodes each row
  by itself, so the result depends on neither the pieces that arrive nor the number of threads.
- Only a few blocks exist at a time, whatever the tensor's size.
- A recipe may come from a peer, so it is checked against its tensor before anything is read.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Type
from msgspec import Struct
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.models.convert.checkpoint import ITEM_BYTES, to_float32
from potluck.models.convert.config import MAX_HEAD_DIM
from potluck.models.convert.documents import FETCH_AGAIN
from potluck.models.convert.lora import Change, Delta
from potluck.models.convert.mix import FLOAT_TYPES, TENSOR_TYPES
from potluck.models.gguf.header import TensorInfo

Quantise = Callable[[NDArray[np.float32], int], bytes]

_BLOCK_VALUES = 1 << 18
_MAX_BLOCK_VALUES = 1 << 23  # A block is at least one row, or one head.
_MAX_VALUES_IN_FLIGHT = 1 << 22
_MAX_THREADS = 8
_F16_MAX = 65504.0
_F32_MAX = float(np.finfo(np.float32).max)


class Recipe(Struct, frozen=True, omit_defaults=True):
    file: str
    start: int
    length: int
    dtype: str  # As safetensors names it.
    head_rows: int = 0  # Unless 0: the two halves of each run of so many rows are interleaved.
    values: tuple[float, ...] = ()  # The whole of a computed tensor, which reads no bytes.
    delta: Delta | None = None  # An adapter's change, added before anything is rounded.


def convert(
    tensor: TensorInfo,
    recipe: Recipe,
    source: Iterable[bytes],
    quantise: Quantise,
    patch: bytes = b"",
) -> Iterator[bytes]:
    """The tensor's GGUF bytes. `source` yields the recipe's range, in pieces of any size.

    `patch` has the bytes of the recipe's delta.
    """
    if flaw := _flaw(tensor, recipe):
        raise BadModelError(
            f"The recipe for {tensor.name} is inconsistent: {flaw}. "
            "Remove the model with `potluck rm` and pull it again."
        )
    if recipe.values:
        return iter([np.array(recipe.values, "<f4").tobytes()])
    assert len(patch) == (recipe.delta.length if recipe.delta else 0)
    change = Change(recipe.delta, patch) if recipe.delta else None
    return _stream(tensor, recipe, source, quantise, change)


def _flaw(tensor: TensorInfo, recipe: Recipe) -> str | None:
    dims = tensor.dims
    if len(dims) not in (1, 2) or min(dims) < 1:
        return "the shape is not a vector's or a matrix's"
    if tensor.type not in TENSOR_TYPES or (len(dims) == 1 and tensor.type != Type.F32):
        return f"conversion doesn't make type {tensor.type} for it"
    if dims[0] % GGML_QUANT_SIZES[Type(tensor.type)][0]:
        return "its rows don't fit its type"
    if recipe.delta and not recipe.delta.fits(dims[::-1]):
        return "its adapter's factors don't fit it"
    if recipe.values:
        if recipe.length or recipe.head_rows or dims != (len(recipe.values),):
            return "its computed values don't fit it"
        in_range = all(abs(value) <= _F32_MAX for value in recipe.values)
        return None if in_range else "a computed value is out of range"
    if recipe.dtype not in ITEM_BYTES:
        return f"{recipe.dtype[:20]!r} is not a type that can be read"
    if recipe.start < 0 or recipe.length != math.prod(dims) * ITEM_BYTES[recipe.dtype]:
        return "its byte range doesn't match its shape"
    head_rows = recipe.head_rows
    if head_rows and (not 0 < head_rows <= MAX_HEAD_DIM or head_rows % 2 or dims[-1] % head_rows):
        return "its rows don't divide into heads"
    if _row_values(tensor) * max(head_rows, 1) > _MAX_BLOCK_VALUES:
        return "its rows are too long"
    return None


def _row_values(tensor: TensorInfo) -> int:
    """A bias counts as a column, so that it is reordered as its matrix is."""
    return tensor.dims[0] if len(tensor.dims) == 2 else 1


def _stream(
    tensor: TensorInfo,
    recipe: Recipe,
    source: Iterable[bytes],
    quantise: Quantise,
    change: Change | None,
) -> Iterator[bytes]:
    unit_values = _row_values(tensor) * max(recipe.head_rows, 1)
    block_values = max(_BLOCK_VALUES // unit_values, 1) * unit_values
    threads = min(os.cpu_count() or 1, _MAX_THREADS, max(_MAX_VALUES_IN_FLIGHT // block_values, 1))
    pending: deque[Future[bytes]] = deque()

    def encode(block: bytearray, number: int) -> bytes:
        rows = to_float32(block, recipe.dtype).reshape(-1, _row_values(tensor))
        if change:
            rows = change.added_to(rows, number * block_values // rows.shape[1])
        return _encode(rows, tensor, recipe, quantise)

    blocks = _blocks(source, block_values * ITEM_BYTES[recipe.dtype], tensor, recipe)
    with ThreadPoolExecutor(threads, thread_name_prefix="convert") as pool:
        for number, block in enumerate(blocks):
            pending.append(pool.submit(encode, block, number))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _blocks(
    source: Iterable[bytes], block_bytes: int, tensor: TensorInfo, recipe: Recipe
) -> Iterator[bytearray]:
    block = bytearray()
    received = 0
    for piece in source:
        received += len(piece)
        if received > recipe.length:
            break
        rest = memoryview(piece)
        while rest:
            room = block_bytes - len(block)
            block += rest[:room]
            rest = rest[room:]
            if len(block) == block_bytes:
                yield block
                block = bytearray()
    if received != recipe.length:
        raise BadModelError(
            f"{recipe.file} gave {received} bytes for {tensor.name}, not {recipe.length}. "
            + FETCH_AGAIN
        )
    if block:
        yield block


def _encode(
    rows: NDArray[np.float32], tensor: TensorInfo, recipe: Recipe, quantise: Quantise
) -> bytes:
    width = rows.shape[1]
    if recipe.head_rows:
        rows = rows.reshape(-1, 2, recipe.head_rows // 2, width).swapaxes(1, 2)
    rows = np.ascontiguousarray(rows).reshape(-1, width)
    largest = float(np.maximum(rows.max(), -rows.min()))
    if not math.isfinite(largest):
        place = f"{recipe.file} or its adapter" if recipe.delta else recipe.file
        raise BadModelError(f"{tensor.name} in {place} holds NaN or infinity. {FETCH_AGAIN}")
    if tensor.type == Type.F16 and largest > _F16_MAX:
        raise BadModelError(f"{tensor.name} holds values too large for F16. Use :BF16 instead.")
    if tensor.type in FLOAT_TYPES:
        return quants.quantize(rows, Type(tensor.type)).tobytes()
    return quantise(rows, tensor.type)
