"""Makes one GGUF tensor from its bytes in safetensors files, as they arrive.

- Work is cut into blocks of whole rows by the tensor's shape alone, and every type encodes each row
  by itself, so the result depends on neither the chunks that arrive nor the number of threads.
- Only a few blocks exist at a time, whatever the tensor's size. The exceptions are an MXFP4
  tensor's scales, and a converted tensor whose rows change places.
- A TensorConversion may come from a peer, so it is checked against its tensor before any read.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import chain, repeat

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Type
from msgspec import Struct
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.models.convert.adapter import LoraDelta, LoraFactors
from potluck.models.convert.config import MAX_HEAD_DIM
from potluck.models.convert.safetensors import FETCH_AGAIN, ITEM_BYTES, to_float32
from potluck.models.convert.tensor_types import FLOAT_TYPES, TENSOR_TYPES
from potluck.models.convert.transform import (
    MXFP4_BYTES,
    MXFP4_VALUES,
    UNCHANGED,
    Transform,
    repack_mxfp4,
)
from potluck.models.gguf.header import TensorInfo
from potluck.threads import ThreadPool

Quantise = Callable[[NDArray[np.float32], int], bytes]

_BLOCK_VALUES = 1 << 18  # A usual block is 1 MiB of float32.
_MAX_BLOCK_VALUES = 1 << 24  # A block is at least a row, a head or a transposed matrix.
_MAX_VALUES_IN_FLIGHT = 1 << 22
_MAX_THREADS = 8
_F16_MAX = 65504.0
_F32_MAX = float(np.finfo(np.float32).max)


class TensorConversion(Struct, frozen=True, omit_defaults=True):
    """How one GGUF tensor is made from ranges of safetensors files. Manifests store it."""

    file: str
    start: int
    length: int
    dtype: str  # As safetensors names it, or "MXFP4": all the scales, then all the blocks.
    head_rows: int = 0  # If set, the two halves of each run of so many rows are interleaved.
    values: tuple[float, ...] = ()  # The whole of a computed tensor, which reads no bytes.
    delta: LoraDelta | None = None  # An adapter's change, added before anything is rounded.
    transform: Transform = UNCHANGED
    more: tuple[tuple[str, int, int], ...] = ()  # The ranges that follow the first.

    def ranges(self) -> list[tuple[str, int, int]]:
        """The file, start and length of each range. Joined, they are the tensor's source."""
        return [(self.file, self.start, self.length), *self.more]

    def source_bytes(self) -> int:
        return sum(length for _, _, length in self.ranges())

    def delta_fits(self, tensor: TensorInfo) -> bool:
        if self.delta is None or len(tensor.dims) != 2:
            return self.delta is None
        return self.delta.fits((tensor.dims[1] * self.transform.tensors, tensor.dims[0]))


def convert(
    tensor: TensorInfo,
    conversion: TensorConversion,
    source: Iterable[bytes],
    quantise: Quantise,
    factors: bytes = b"",
) -> Iterator[bytes]:
    """The tensor's GGUF bytes. `source` yields the conversion's ranges, in chunks of any size.

    `factors` has the bytes of the conversion's delta, if it has one.
    """
    if problem := _inconsistency(tensor, conversion):
        raise BadModelError(
            f"The conversion of {tensor.name} is inconsistent: {problem}. "
            "Remove the model with `potluck rm` and pull it again."
        )
    if conversion.values:
        return iter([np.array(conversion.values, "<f4").tobytes()])
    assert len(factors) == (conversion.delta.length if conversion.delta else 0)
    if conversion.dtype == "MXFP4":
        return _stream_mxfp4(tensor, conversion, source)
    lora = LoraFactors(conversion.delta, factors) if conversion.delta else None
    blocks = _stream(tensor, conversion, source, quantise, lora)
    return conversion.transform.with_rows_tiled(blocks, tensor.dims[-1])


def _inconsistency(tensor: TensorInfo, conversion: TensorConversion) -> str | None:
    dims, transform = tensor.dims, conversion.transform
    if len(dims) not in (1, 2, 3, 4) or min(dims) < 1:
        return "the shape is not that of a vector, a matrix or a stack of matrices"
    is_mxfp4 = conversion.dtype == "MXFP4"
    allowed = {Type.F32} if len(dims) == 1 else TENSOR_TYPES
    if tensor.type not in ({Type.MXFP4} if is_mxfp4 else allowed):
        return f"conversion doesn't make type {tensor.type} for it"
    if dims[0] % GGML_QUANT_SIZES[Type(tensor.type)][0]:
        return "its rows don't fit its type"
    if not conversion.delta_fits(tensor):
        return "its adapter's factors don't fit it"
    if not transform.fits(dims) or (is_mxfp4 and transform.run_values == 1):
        return "its transform doesn't fit it"
    if conversion.head_rows and (transform != UNCHANGED or len(dims) > 2):
        return "only a plain matrix or its bias has heads to interleave"
    if conversion.values:
        if conversion.length or conversion.head_rows or dims != (len(conversion.values),):
            return "its computed values don't fit it"
        in_range = all(abs(value) <= _F32_MAX for value in conversion.values)
        return None if in_range else "a computed value is out of range"
    if conversion.dtype not in ITEM_BYTES and not is_mxfp4:
        return f"{conversion.dtype[:20]!r} is not a type that can be read"
    size = tensor.nbytes if is_mxfp4 else math.prod(dims) * ITEM_BYTES[conversion.dtype]
    is_negative = any(min(start, length) < 0 for _, start, length in conversion.ranges())
    if is_negative or conversion.source_bytes() != size * transform.tensors:
        return "its byte range doesn't match its shape"
    head_rows = conversion.head_rows
    if head_rows and (not 0 < head_rows <= MAX_HEAD_DIM or head_rows % 2 or dims[-1] % head_rows):
        return "its rows don't divide into heads"
    if _unit_values(tensor, conversion) > _MAX_BLOCK_VALUES:
        return "its rows are too long"
    return None


def _row_values(tensor: TensorInfo) -> int:
    """A bias counts as a column, so that it is reordered as its matrix is."""
    return tensor.dims[0] if len(tensor.dims) > 1 else 1


def _unit_values(tensor: TensorInfo, conversion: TensorConversion) -> int:
    """The fewest of the source's values that can be converted by themselves."""
    transform = conversion.transform
    rows = tensor.dims[1] if transform.transposed else max(conversion.head_rows, 1)
    return _row_values(tensor) * rows * transform.tensors


def _stream(
    tensor: TensorInfo,
    conversion: TensorConversion,
    source: Iterable[bytes],
    quantise: Quantise,
    lora: LoraFactors | None,
) -> Iterator[bytes]:
    unit_values = _unit_values(tensor, conversion)
    block_values = max(_BLOCK_VALUES // unit_values, 1) * unit_values
    threads = min(os.cpu_count() or 1, _MAX_THREADS, max(_MAX_VALUES_IN_FLIGHT // block_values, 1))
    pending: deque[Future[bytes]] = deque()

    def encode(block: bytearray, number: int) -> bytes:
        rows = to_float32(block, conversion.dtype).reshape(-1, _row_values(tensor))
        if lora:
            rows = lora.added_to(rows, number * block_values // rows.shape[1])
        rows = conversion.transform.apply(rows, number * block_values, tensor.dims)
        return _encode(rows, tensor, conversion, quantise) if rows.size else b""

    sizes = repeat(block_values * ITEM_BYTES[conversion.dtype])
    blocks = _blocks(source, sizes, tensor, conversion)
    with closing(ThreadPool("convert", threads, backlog=threads + 1)) as pool:
        for number, block in enumerate(blocks):
            pending.append(pool.submit(partial(encode, block, number)))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _stream_mxfp4(
    tensor: TensorInfo, conversion: TensorConversion, source: Iterable[bytes]
) -> Iterator[bytes]:
    """The weights are already quantised as ggml would keep them, so their bits only move."""
    transform, width = conversion.transform, tensor.dims[0]
    row_blocks = width // MXFP4_VALUES
    block_rows = max(_BLOCK_VALUES // width, 1)
    scale_bytes = conversion.source_bytes() // (1 + MXFP4_BYTES)
    sizes = chain([scale_bytes], repeat(block_rows * row_blocks * MXFP4_BYTES))
    blocks = _blocks(source, sizes, tensor, conversion)
    scales = np.frombuffer(next(blocks), np.uint8).reshape(-1, row_blocks, 1)
    for number, block in enumerate(blocks):
        first = number * block_rows
        codes = np.frombuffer(block, np.uint8).reshape(-1, row_blocks, MXFP4_BYTES)
        kept = transform.keeps((first + np.arange(len(codes))) * width)
        yield repack_mxfp4(scales[first : first + len(codes)][kept], codes[kept])


def _blocks(
    source: Iterable[bytes], sizes: Iterator[int], tensor: TensorInfo, conversion: TensorConversion
) -> Iterator[bytearray]:
    block, block_bytes = bytearray(), next(sizes)
    received, length = 0, conversion.source_bytes()
    for chunk in source:
        received += len(chunk)
        if received > length:
            break
        rest = memoryview(chunk)
        while rest:
            free = block_bytes - len(block)
            block += rest[:free]
            rest = rest[free:]
            if len(block) == block_bytes:
                yield block
                block, block_bytes = bytearray(), next(sizes)
    if received != length:
        raise BadModelError(
            f"{conversion.file} gave {received} bytes for {tensor.name}, not {length}. "
            + FETCH_AGAIN
        )
    if block:
        yield block


def _encode(
    rows: NDArray[np.float32], tensor: TensorInfo, conversion: TensorConversion, quantise: Quantise
) -> bytes:
    width = rows.shape[1]
    if conversion.head_rows:
        rows = rows.reshape(-1, 2, conversion.head_rows // 2, width).swapaxes(1, 2)
    rows = np.ascontiguousarray(rows).reshape(-1, width)
    largest = float(np.maximum(rows.max(), -rows.min()))
    if not math.isfinite(largest):
        place = f"{conversion.file} or its adapter" if conversion.delta else conversion.file
        raise BadModelError(f"{tensor.name} in {place} holds NaN or infinity. {FETCH_AGAIN}")
    if tensor.type == Type.F16 and largest > _F16_MAX:
        raise BadModelError(f"{tensor.name} holds values too large for F16. Use :BF16 instead.")
    if tensor.type in FLOAT_TYPES:
        return quants.quantize(rows, Type(tensor.type)).tobytes()
    return quantise(rows, tensor.type)
