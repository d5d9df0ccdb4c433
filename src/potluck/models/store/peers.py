"""Both sides of the store's protocol: asking other members for models, and answering them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from potluck.core.errors import (
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.core.protocol import A, Method, Q
from potluck.models.files import read_range
from potluck.models.gguf.header import Header
from potluck.models.hub.repository import HubCache
from potluck.models.manifest import Manifest, decode_manifest
from potluck.models.store import protocol
from potluck.models.store.local_model import LocalModel
from potluck.models.store.protocol import (
    CHUNK_BYTES,
    ChunkRequest,
    FindRequest,
    FoundModel,
    Network,
)
from potluck.models.store.store import Store

CHUNKS_IN_FLIGHT = 12  # With 6 MiB a round trip, a transfer fills a gigabit link at 40 ms.


class PeerClient:
    """Calls other members' stores, and blocks until they respond.

    Nothing that a member sends is passed on unchecked: a chunk must match its digest, and a
    manifest its key.
    """

    def __init__(self, network: Network) -> None:
        self._network = network

    def find(self, request: FindRequest) -> list[FoundModel]:
        """Best first. If nobody has a path's model, a member's error about its files is raised."""
        responses, errors = self._call_all(protocol.FIND_MODEL, request)
        found = [model for model in responses.values() if model]
        for error in errors:
            if request.on_disk and not found and not isinstance(error, UnavailableError):
                raise error
        return sorted(found, key=lambda model: (model.listed, model.added_at), reverse=True)

    def availability(self, key: str) -> dict[str, protocol.Availability]:
        """What each member that knows the model can send of it."""
        return self._call_all(protocol.GET_AVAILABILITY, key)[0]

    def manifest(self, key: str) -> Manifest:
        failure: PotluckError = ModelNotFoundError(
            f"No member in reach has model {key}. Load it again by its name."
        )
        for peer in self.availability(key):
            try:
                encoded = self._network.call(peer, protocol.GET_MANIFEST, key).result()
                return decode_manifest(encoded, key)
            except PotluckError as error:
                failure = error
        raise failure

    def chunks(self, peer: str, requests: Iterable[ChunkRequest]) -> Iterator[protocol.Chunk]:
        """The responses in order, while later requests are already on their way."""
        calls = ((each, self._network.call(peer, protocol.GET_CHUNK, each)) for each in requests)
        in_flight = deque(islice(calls, CHUNKS_IN_FLIGHT))
        while in_flight:
            request, response = in_flight.popleft()
            chunk = response.result()
            if xxh3_128_digest(chunk.data) != chunk.digest:
                raise UnavailableError(f"{peer} sent damaged data for {request.tensor}. Try again.")
            yield chunk
            in_flight.extend(islice(calls, 1))

    def report_damage(self, peer: str, key: str, tensor: str) -> None:
        request = protocol.VerifyRequest(key, tensor)
        with suppress(PotluckError):
            self._network.call(peer, protocol.VERIFY_TENSOR, request).result()

    def _call_all(
        self, method: Method[Q, A], request: Q
    ) -> tuple[dict[str, A], list[PotluckError]]:
        calls = {peer: self._network.call(peer, method, request) for peer in self._network.peers()}
        responses, errors = {}, []
        for peer, call in calls.items():
            try:
                responses[peer] = call.result()
            except PotluckError as error:
                errors.append(error)
        return responses, errors


class PeerServer:
    """Answers other members from the store and from the source files that this node has read.

    It never converts. For safetensors it sends a tensor's source and the caller converts it, so
    the member that has a model spends neither time nor disk on the others' layers.
    """

    def __init__(self, store: Store, cache: HubCache) -> None:
        self._store = store
        self._cache = cache
        self._light_manifest = lru_cache(maxsize=8)(self._read_light_manifest)

    def serve(self, network: Network, find: Callable[[FindRequest], FoundModel | None]) -> None:
        network.serve_blocking(protocol.FIND_MODEL, find)
        network.serve_blocking(protocol.GET_MANIFEST, lambda k: msgpack.encode(self._manifest(k)))
        network.serve_blocking(protocol.GET_AVAILABILITY, self._availability)
        network.serve_blocking(protocol.GET_CHUNK, self._chunk)
        network.serve_blocking(protocol.VERIFY_TENSOR, self._verify)

    def _availability(self, key: str) -> protocol.Availability:
        model = self._local_model(key)
        tensors = model.manifest.header.tensors
        return protocol.Availability(
            finished=frozenset(t.name for t in tensors if model.stored(t).is_present()),
            sources=frozenset(t.name for t in tensors if model.has_source(t)),
            factors=model.has_factors(),
        )

    def _chunk(self, request: ChunkRequest) -> protocol.Chunk:
        model, offset = self._local_model(request.key), request.offset
        tensor = model.manifest.tensor(request.tensor)
        size = model.content_bytes(tensor, request.content)
        if not 0 <= offset < size:
            raise InvalidRequestError(f"{tensor.name} has no byte {offset}.")
        length, stored, tensor_digest = min(CHUNK_BYTES, size - offset), model.stored(tensor), None
        can_read = model.has_factors() if request.content == "factors" else model.has_source(tensor)
        if request.content == "tensor" and stored.is_present():
            data, tensor_digest = b"".join(read_range(stored.path, offset, length)), stored.digest()
        elif request.content != "tensor" and can_read:
            data = b"".join(model.read(tensor, request.content, offset, length))
        else:
            raise model.absent(tensor)
        return protocol.Chunk(data, xxh3_128_digest(data), tensor_digest)

    def _verify(self, request: protocol.VerifyRequest) -> bool:
        model = self._local_model(request.key)
        return model.stored(model.manifest.tensor(request.tensor)).verify()

    def _local_model(self, key: str) -> LocalModel:
        if (entry := self._store.entry(key)) is None:
            raise _unknown(key)
        return LocalModel(self._light_manifest(key, entry.folder), self._store, self._cache)

    def _read_light_manifest(self, key: str, folder: str | None) -> Manifest:
        """A manifest without its vocabulary, which is light enough to keep between chunks.

        It is cached by `folder` too, so that a peer's manifest is never used on our own files.
        """
        manifest = self._manifest(key)
        return replace(manifest, header=Header({}, manifest.header.tensors))

    def _manifest(self, key: str) -> Manifest:
        if (manifest := self._store.manifest(key)) is None:
            raise _unknown(key)
        return manifest


def _unknown(key: str) -> ModelNotFoundError:
    return ModelNotFoundError(f"This member has no model {key}. Load it again by its name.")
