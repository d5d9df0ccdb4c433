"""What members ask each other about models.

A tensor is named by its model's key and its own name, never by a path. Every field of a request
is bounded and no other field is accepted, so a request is a few kilobytes at most.
"""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from potluck.core.protocol import A, Method, Q
from potluck.core.units import MIB
from potluck.models.gguf.format import MAX_NAME_BYTES
from potluck.models.names import MAX_NAME_CHARS

CHUNK_BYTES = MIB // 2  # A chunk is small, so that a transfer never holds a link for long.

_TIMEOUT_S = 120  # A member may have to read a model's headers, or hash a tensor, on a slow disk.

_Key = Annotated[str, Meta(max_length=16)]
_TensorName = Annotated[str, Meta(max_length=MAX_NAME_BYTES)]

# The finished tensor, its extent in the source file, or an adapter's two factors for it.
Content = Literal["tensor", "source", "factors"]


class Network(Protocol):
    """What the store needs of the mesh. Every method is thread-safe."""

    def peers(self) -> Collection[str]:
        """The other members that are in reach now."""

    def call(self, peer: str, method: Method[Q, A], request: Q) -> Future[A]:
        """Never blocks. The future ends with the response or with a PotluckError."""

    def serve_blocking(self, method: Method[Q, A], handler: Callable[[Q], A]) -> None:
        """Answers other members' calls with `handler`, on a thread pool."""


class FindRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """Asks which revision a member has under a name."""

    name: Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
    on_disk: bool  # The name is a path, and the member should look there, not in its store.


class FoundModel(Struct, frozen=True):
    """The revision that a member has under a name, with the fields that rank it among others."""

    key: _Key
    listed: bool
    added_at: float
    found: bool = False  # It is in a folder that the member scans.


class Availability(Struct, frozen=True):
    """What a member can send of one model."""

    finished: frozenset[str]  # These tensors are in its store.
    sources: frozenset[str]  # It can read these tensors' extents in the source files.
    factors: bool  # The model is an adapter, and it can read the adapter's own file.


class ChunkRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """Asks for up to CHUNK_BYTES of a tensor's content, from `offset` on."""

    key: _Key
    tensor: _TensorName
    content: Content
    offset: int


class Chunk(Struct, frozen=True):
    """The bytes that a ChunkRequest asked for, and the digests that check them."""

    data: bytes
    digest: bytes
    tensor_digest: bytes | None  # The digest of a whole finished tensor, from when it was stored.


class VerifyRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """Asks a member to check its copy of a tensor, and to delete it if it is damaged."""

    key: _Key
    tensor: _TensorName


FIND_MODEL = Method[FindRequest, FoundModel | None](
    "find_model", FindRequest, FoundModel | None, _TIMEOUT_S, bulk=True
)
# A manifest travels encoded: it may be many megabytes, and a network thread decodes responses.
GET_MANIFEST = Method[str, bytes]("get_manifest", _Key, bytes, _TIMEOUT_S, bulk=True)
GET_AVAILABILITY = Method[str, Availability](
    "get_availability", _Key, Availability, _TIMEOUT_S, bulk=True
)
GET_CHUNK = Method[ChunkRequest, Chunk]("get_chunk", ChunkRequest, Chunk, _TIMEOUT_S, bulk=True)
VERIFY_TENSOR = Method[VerifyRequest, bool](
    "verify_tensor", VerifyRequest, bool, _TIMEOUT_S, bulk=True
)
