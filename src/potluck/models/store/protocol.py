"""What members ask each other about models. Tensors are named by manifest, never by path."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from potluck.core.units import MIB

CHUNK_BYTES = MIB // 2  # Small, so that a transfer never holds a link for long.
MAX_REQUEST_BYTES = 64 * 1024


class Peers(Protocol):
    def ids(self) -> Sequence[str]:
        """The other members that are in reach now."""

    def ask(self, peer: str, request: bytes) -> bytes:
        """That member's `Library.answer(request)`, or UnavailableError. Thread-safe."""


class Find(Struct, frozen=True, tag=True):
    """Which revision do you have under this name? Answered by an Offer, or by None."""

    name: str
    on_disk: bool  # Look at the path that the name is, rather than in the store.


class Offer(Struct, frozen=True):
    key: str
    listed: bool
    added_at: float


class GetManifest(Struct, frozen=True, tag=True):
    key: str


class GetStock(Struct, frozen=True, tag=True):
    key: str


class Stock(Struct, frozen=True):
    finished: frozenset[str]  # Tensors in the store.
    sources: frozenset[str]  # Tensors whose extent in the original file can be read.
    adapter: bool = False  # The model is an adapter, whose own file can be read.


class GetChunk(Struct, frozen=True, tag=True):
    """Up to CHUNK_BYTES from `offset` of a finished tensor, or of its source."""

    key: str
    tensor: str
    source: bool
    offset: int
    patch: bool = False  # Of the source, the adapter's factors in place of the extent.


class Chunk(Struct, frozen=True):
    data: bytes
    digest: bytes  # Of `data`.
    tensor_digest: bytes | None  # Of a finished tensor as a whole, from when it was stored.


class Recheck(Struct, frozen=True, tag=True):
    """Your copy of this tensor failed its digest here."""

    key: str
    tensor: str


Request = Find | GetManifest | GetStock | GetChunk | Recheck
