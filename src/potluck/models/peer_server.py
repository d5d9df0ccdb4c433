"""The answering side of the peer protocol.

It only ever reads. For safetensors it hands over a tensor's source and the asker converts, so
the member that has a model spends neither time nor disk on the others' layers.
"""

from functools import lru_cache

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from potluck.core.errors import InvalidRequestError, ModelNotFoundError
from potluck.models.files import read_range
from potluck.models.gguf.header import Header
from potluck.models.hub.repository import HubCache
from potluck.models.manifest import Manifest
from potluck.models.resolver import Resolver
from potluck.models.store.local_model import LocalModel
from potluck.models.store.protocol import (
    CHUNK_BYTES,
    MAX_REQUEST_BYTES,
    Chunk,
    Find,
    GetChunk,
    GetManifest,
    GetStock,
    Recheck,
    Request,
    Stock,
)
from potluck.models.store.store import Store


class PeerServer:
    def __init__(self, store: Store, cache: HubCache, resolver: Resolver) -> None:
        self._store = store
        self._cache = cache
        self._resolver = resolver
        self._decoder: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
        self._outline = lru_cache(maxsize=8)(self._read_outline)

    def answer(self, data: bytes) -> bytes:
        if len(data) > MAX_REQUEST_BYTES:
            raise InvalidRequestError(f"A model request may have {MAX_REQUEST_BYTES} bytes.")
        try:
            request = self._decoder.decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(
                "That model request can't be read. Run the same version on every member."
            ) from error
        return msgspec.msgpack.encode(self._reply(request))

    def _reply(self, request: Request) -> object:
        match request:
            case Find():
                return self._resolver.offer(request)
            case GetManifest(key):
                return self._manifest(key)
            case GetStock(key):
                return self._stock(key)
            case GetChunk():
                return self._chunk(request)
            case Recheck(key, name):
                holdings = self._holdings(key)
                return holdings.stored(holdings.manifest.tensor(name)).verify()

    def _stock(self, key: str) -> Stock:
        holdings = self._holdings(key)
        tensors = holdings.manifest.header.tensors
        return Stock(
            finished=frozenset(t.name for t in tensors if holdings.stored(t).is_present()),
            sources=frozenset(t.name for t in tensors if holdings.has_source(t)),
            adapter=holdings.has_adapter(),
        )

    def _chunk(self, request: GetChunk) -> Chunk:
        holdings = self._holdings(request.key)
        tensor = holdings.manifest.tensor(request.tensor)
        stored = holdings.stored(tensor)
        size = holdings.manifest.extents[tensor.name].length if request.source else tensor.nbytes
        if request.patch:
            recipe = holdings.manifest.conversions.get(tensor.name)
            size = recipe.delta.length if recipe and recipe.delta else 0
        if not 0 <= request.offset < size:
            raise InvalidRequestError(f"{tensor.name} has no byte {request.offset}.")
        length = min(CHUNK_BYTES, size - request.offset)
        if request.patch:
            if not holdings.has_adapter():
                raise holdings.absent(tensor)
            data = holdings.read_patch(tensor, request.offset, length)
            return Chunk(data, xxh3_128_digest(data), None)
        if request.source and holdings.has_source(tensor):
            data = b"".join(holdings.read_source(tensor, request.offset, length))
            return Chunk(data, xxh3_128_digest(data), None)
        if not request.source and stored.is_present():
            data = b"".join(read_range(stored.path, request.offset, length))
            return Chunk(data, xxh3_128_digest(data), stored.digest())
        raise holdings.absent(tensor)

    def _holdings(self, key: str) -> LocalModel:
        entry = self._store.entry(key)
        if entry is None:
            raise _unknown(key)
        return LocalModel(self._outline(key, entry.folder), self._store, self._cache)

    def _read_outline(self, key: str, folder: str | None) -> Manifest:
        """A manifest without its vocabulary, light enough to keep between chunks.

        It is cached by `folder` too, so that a peer's manifest is never used on our own files.
        """
        manifest = self._manifest(key)
        return replace(manifest, header=Header({}, manifest.header.tensors))

    def _manifest(self, key: str) -> Manifest:
        manifest = self._store.manifest(key)
        if manifest is None:
            raise _unknown(key)
        return manifest


def _unknown(key: str) -> ModelNotFoundError:
    return ModelNotFoundError(f"This member has no model {key}. Load it again by its name.")
