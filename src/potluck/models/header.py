"""A GGUF model without its weights: metadata and the list of tensors."""

import math

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from msgspec import Struct

Scalar = bool | int | float | str


class Single(Struct, frozen=True, tag=True):
    type: int  # A gguf.GGUFValueType.
    value: Scalar


class Array(Struct, frozen=True, tag=True):
    """Kept as GGUF encodes its items, so that a vocabulary is one object, not 300,000."""

    item_type: int
    count: int
    data: bytes


Value = Single | Array


class TensorInfo(Struct, frozen=True):
    name: str
    dims: tuple[int, ...]  # ggml's order: the row length first.
    type: int  # A gguf.GGMLQuantizationType.

    @property
    def nbytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(self.type)]
        return math.prod(self.dims) // block * block_bytes


class Header(Struct, frozen=True):
    metadata: dict[str, Value]
    tensors: tuple[TensorInfo, ...]
