"""How a tensor's values change or move on their way from transformers' layout to libllama's."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

# An MXFP4 block has this many four-bit values, in this many bytes, and one more byte for a scale.
MXFP4_VALUES = 32
MXFP4_BYTES = 16


class Tiling(Struct, frozen=True):
    """Reorders the value heads of linear attention, of which each key head has several.

    transformers keeps one key head's value heads together. libllama wants the first value head of
    every key head, then the second, and so on. They are the last rows or columns of a tensor.
    """

    key_heads: int
    per_key_head: int
    head_size: int
    columns: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.key_heads, self.per_key_head, self.head_size

    def order(self, length: int) -> NDArray[np.int64]:
        order = np.arange(length)
        first = length - math.prod(self.shape)
        order[first:] = order[first:].reshape(self.shape).swapaxes(0, 1).flatten()
        return order


class Transform(Struct, frozen=True, omit_defaults=True):
    """The steps that make a tensor from its source, in their order. Manifests store it."""

    transposed: bool = False  # Each matrix of the source has its rows and columns swapped.
    run_values: int = 0  # If set, two tensors take turns in the source by so many values.
    half: int = 0  # This tensor is the first of those two (0) or the second (1).
    function: Literal["plus_one", "negative_exp"] | None = None
    tiling: Tiling | None = None

    @property
    def tensors(self) -> int:
        """How many tensors the source holds."""
        return 2 if self.run_values else 1

    def fits(self, dims: tuple[int, ...]) -> bool:
        run, tiling = self.run_values, self.tiling
        if run < 0 or self.half not in (0, 1) or (self.transposed and len(dims) != 3):
            return False
        if run > 1 and (run % dims[0] or math.prod(dims) % run):
            return False
        if tiling is None:
            return True
        is_plain = len(dims) == 2 or (len(dims) == 1 and not tiling.columns)
        length = dims[0] if tiling.columns else dims[-1]
        return is_plain and min(tiling.shape) > 0 and math.prod(tiling.shape) <= length

    def keeps(self, offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each of these places in the source, counted in values, is in this tensor."""
        if not self.run_values:
            return np.ones(len(offsets), np.bool_)
        return np.asarray(offsets // self.run_values % 2 == self.half)

    def apply(
        self, rows: NDArray[np.float32], offset: int, dims: tuple[int, ...]
    ) -> NDArray[np.float32]:
        """Every step but tiling rows, on a block that starts `offset` values into the source."""
        width = rows.shape[1]
        if self.transposed:
            rows = rows.reshape(-1, width, dims[1] * self.tensors).swapaxes(1, 2)
        if self.run_values:
            pieces = rows.reshape(-1, min(self.run_values, width))
            rows = pieces[self.keeps(offset + np.arange(len(pieces)) * pieces.shape[1])]
        rows = rows.reshape(-1, width)
        if self.function == "plus_one":
            rows = rows + np.float32(1)
        elif self.function == "negative_exp":
            # In float32, exp would round differently from one processor to the next.
            with np.errstate(over="ignore"):  # The caller checks that the result is finite.
                rows = -np.exp(rows, dtype=np.float64).astype(np.float32)
        if self.tiling and self.tiling.columns:
            rows = rows[:, self.tiling.order(width)]
        return rows

    def with_rows_tiled(self, blocks: Iterator[bytes], rows: int) -> Iterator[bytes]:
        """The last step. It takes encoded rows, since it has to hold all of them."""
        if self.tiling is None or self.tiling.columns:
            yield from blocks
            return
        encoded = np.frombuffer(b"".join(blocks), np.uint8).reshape(rows, -1)
        for some in np.array_split(self.tiling.order(rows), self.tiling.key_heads):
            yield encoded[some].tobytes()


UNCHANGED = Transform()
PLUS_ONE = Transform(function="plus_one")  # For a norm whose weights are stored less one.


def repack_mxfp4(scales: NDArray[np.uint8], codes: NDArray[np.uint8]) -> bytes:
    """In safetensors a byte has two neighbouring values, and in ggml two that are 16 apart."""
    values = np.stack([codes & 0x0F, codes >> 4], -1).reshape(*codes.shape[:-1], MXFP4_VALUES)
    packed = values[..., :MXFP4_BYTES] | values[..., MXFP4_BYTES:] << 4
    return np.concatenate([scales, packed], -1).tobytes()
