"""Taking one sequence's cache out of libllama and putting it back, a tensor at a time.

libllama's own format is one block for the whole model: a description of the cells, mixed with every
layer's data. To part the two without knowing any architecture, the cache's buffers are made to list
the copies that libllama asks of them, and not to make them. What is left of the block is the
description, and Potluck makes the copies for its own layers. So a cache can move between stages
that are cut differently, and is never in memory twice.
"""

import mmap
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p, cast
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from potluck.core.errors import UnavailableError
from potluck.core.units import MIB
from potluck.engine.native import abi
from potluck.engine.native.library import llama
from potluck.engine.native.virtual import HIDDEN
from potluck.engine.native.weights import allow_holes
from potluck.engine.partition import cache_layer

_CHUNK_BYTES = 4 * MIB
_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_InitTensor = CFUNCTYPE(c_int, c_void_p, c_void_p)
_CopyTensor = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_size_t, c_size_t)
_BULK_COPIES = dict.fromkeys(("get_tensor_2d", "set_tensor_2d", "get_tensor_n", "set_tensor_n"))


class Cells(Struct, frozen=True):
    """libllama's block for one sequence, without the tensors' data."""

    sequence: int  # The one that it was taken from, whose number it has for each cell.
    description: bytes
    runs: tuple[tuple[int, int], ...]  # Where each run of that starts and ends in the block.
    size: int

    def has_order_of(self, other: "Cells") -> bool:
        """Whether data that was saved with one can be loaded with the other."""
        if self.runs != other.runs or len(self.description) % 4:
            return self == other
        ours, theirs = (np.frombuffer(each.description, "<i4") for each in (self, other))
        return bool(np.all((ours == theirs) | (ours == self.sequence) & (theirs == other.sequence)))


class _Copy(NamedTuple):
    """A part of a tensor, and its place in the block."""

    at: int
    tensor: int
    offset: int
    size: int


class LayerData:
    """Where one layer's cache of one sequence lies. It is valid until the cache next changes."""

    def __init__(self) -> None:
        self.copies: list[_Copy] = []

    @property
    def nbytes(self) -> int:
        return sum(copy.size for copy in self.copies)

    def read(self) -> Iterator[memoryview]:
        for tensor, offset, size in self._chunks():
            chunk = np.empty(size, np.uint8)
            llama().ggml_backend_tensor_get(tensor, chunk.ctypes.data, offset, size)
            yield chunk.data

    def fill(self, read: Callable[[int], bytes]) -> None:
        """`read` gives exactly as many bytes as it is asked for."""
        for tensor, offset, size in self._chunks():
            llama().ggml_backend_tensor_set(tensor, read(size), offset, size)

    def _chunks(self) -> Iterator[tuple[int, int, int]]:
        for _, tensor, offset, size in self.copies:
            for done in range(0, size, _CHUNK_BYTES):
                yield tensor, offset + done, min(_CHUNK_BYTES, size - done)


class CacheBuffers:
    """The buffers of one context's cache, which libllama's interface doesn't give."""

    def __init__(self) -> None:
        self._buffers: list[int] = []
        self._unseen: dict[int, int | None] = {}  # Each new buffer's own `init_tensor`.
        self._spy = _InitTensor(self._see_first_tensor)

    @contextmanager
    def watching(self, buffer_types: Iterable[int]) -> Iterator[None]:
        """Make the context inside this. A buffer is the cache's if its first tensor is."""
        with ExitStack() as stack:
            for address in set(buffer_types):
                kind = abi.BufferType.from_address(address)
                allocate = _Allocate(partial(self._allocate, kind.alloc_buffer))
                stack.enter_context(_replaced(kind, alloc_buffer=allocate))
            yield

    def save(self, context: int, sequence: int) -> tuple[Cells, dict[int, LayerData]]:
        c = llama()
        size = c.llama_state_seq_get_size_ext(context, sequence, 0)
        with _sparse_block(size) as (block, address), self._listing(address) as copies:
            if not c.llama_state_seq_get_data_ext(context, address, size, sequence, 0):
                raise UnavailableError("libllama can't save this model's cache.")
            copies.sort()
            edges = [0, *(edge for copy in copies for edge in (copy.at, copy.at + copy.size)), size]
            runs = tuple((a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)
            description = b"".join(block[start:end] for start, end in runs)
        return Cells(sequence, description, runs, size), _by_layer(copies)

    def load(self, context: int, sequence: int, cells: Cells) -> dict[int, LayerData]:
        """Gives the sequence its cells. The caller must fill them, or else drop it."""
        with _sparse_block(cells.size) as (block, address), self._listing(address) as copies:
            done = 0
            for start, end in cells.runs:
                block[start:end] = cells.description[done : done + end - start]
                done += end - start
            if not llama().llama_state_seq_set_data_ext(context, address, cells.size, sequence, 0):
                raise UnavailableError("libllama refused a saved cache.")
        return _by_layer(sorted(copies))

    def _allocate(self, original: int, buffer_type: int, size: int) -> int | None:
        buffer: int | None = _Allocate(original)(buffer_type, size)
        if buffer:
            interface = abi.BufferInterface.from_address(buffer)
            self._unseen[buffer] = interface.init_tensor
            interface.init_tensor = cast(self._spy, c_void_p)
        return buffer

    def _see_first_tensor(self, buffer: int, tensor: int) -> int:
        original = abi.BufferInterface.from_address(buffer).init_tensor = self._unseen.pop(buffer)
        if _name(tensor).rpartition("_l")[2].isdigit():  # As in `cache_k_l3`.
            self._buffers.append(buffer)
        return int(_InitTensor(original)(buffer, tensor)) if original else 0

    @contextmanager
    def _listing(self, block: int) -> Iterator[list[_Copy]]:
        copies: list[_Copy] = []
        callback = _CopyTensor(lambda _, t, at, *part: copies.append(_Copy(at - block, t, *part)))
        listing = dict.fromkeys(("get_tensor", "set_tensor"), callback) | _BULK_COPIES
        with ExitStack() as stack:
            for buffer in self._buffers:
                stack.enter_context(_replaced(abi.BufferInterface.from_address(buffer), **listing))
            yield copies


def _by_layer(copies: Iterable[_Copy]) -> dict[int, LayerData]:
    layers: defaultdict[int, LayerData] = defaultdict(LayerData)
    known: dict[int, int | None] = {}
    for copy in copies:
        if copy.tensor not in known:
            known[copy.tensor] = cache_layer(_name(copy.tensor))
        if (layer := known[copy.tensor]) is None:
            raise UnavailableError(f"{_name(copy.tensor)} is the cache of no layer.")
        layers[layer].copies.append(copy)
    return layers


def _name(address: int) -> str:
    name: bytes = abi.Tensor.from_address(abi.Tensor.from_address(address).view_src or address).name
    return name.removeprefix(HIDDEN).decode(errors="replace")


@contextmanager
def _sparse_block(size: int) -> Iterator[tuple[mmap.mmap, int]]:
    """It may be larger than this machine's memory, and only the description is ever touched."""
    with tempfile.TemporaryFile() as file:
        allow_holes(file)
        file.seek(size)
        file.write(b"\0")
        file.flush()
        with mmap.mmap(file.fileno(), size) as block:
            yield block, np.frombuffer(block, np.uint8).ctypes.data


@contextmanager
def _replaced(structure: Any, **functions: Any) -> Iterator[None]:
    """Puts callbacks, or None, in the place of some of a C interface's functions."""
    before = {name: getattr(structure, name) for name in functions}
    try:
        for name, function in functions.items():
            setattr(structure, name, cast(function, c_void_p))
        yield
    finally:
        for name, function in before.items():
            setattr(structure, name, function)
