"""Brings some of a model's tensors into the store: from this disk, from peers, then from the hub.

- Bytes go to disk as they arrive, so memory use doesn't depend on a tensor's size, and a stop at
  any point loses no finished work.
- A tensor's *source* is its extents in the model's own files, joined. For GGUF that is the tensor.
  For safetensors it is spooled beside the tensor, converted, and deleted. Two tensors that are
  stored as one share a source, which is downloaded once.
- Members don't coordinate, so two that need the same new tensor at the same moment each
  download it.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, pairwise

from potluck.core.errors import (
    BadModelError,
    CancelledError,
    DiskError,
    PotluckError,
    UnavailableError,
)
from potluck.core.units import KIB
from potluck.core.views import Phase, Progress, Report
from potluck.models.convert import Quantise, convert
from potluck.models.files import read_range, size_of
from potluck.models.gguf.header import TensorInfo
from potluck.models.hub.client import HubSettings
from potluck.models.hub.repository import HubReader
from potluck.models.manifest import Extent
from potluck.models.store.local_model import LocalModel
from potluck.models.store.peers import PeerClient
from potluck.models.store.protocol import CHUNK_BYTES, Chunk, ChunkRequest, Content
from potluck.models.store.store import Store
from potluck.models.store.tensor_file import DIGEST_BYTES, PartialFile

_MAX_ROUNDS_WITHOUT_PROGRESS = 3
_BACKOFF_S = 0.2  # The wait before a round is this times the number that brought nothing.
_MAX_PADDING_BYTES = 64 * KIB  # Reading through a gap this small is quicker than a new request.


class Transfer:
    """One fetch of a model's tensors. Its caller holds the model's write lock.

    Each place in turn gives what it can of the missing tensors. `report` is called at every step
    and while waiting, and may raise to stop the fetch.
    """

    def __init__(
        self,
        model: LocalModel,
        peers: PeerClient,
        hub: HubSettings | None,
        quantise: Quantise,
        report: Report,
    ) -> None:
        self._model = model
        self._manifest = model.manifest
        self._peers = peers
        self._hub = HubReader(self._manifest, hub, lambda: self._progress("downloading"))
        self._quantise = quantise
        self._report = report
        self._missing: dict[str, TensorInfo] = {}  # They are in the order of the source files.
        self._peers_with_factors: list[str] = []
        self._total_bytes = self._finished_bytes = self._reported_bytes = 0

    def run(
        self, tensors: Sequence[TensorInfo], store: Store, *, prefetch: bool, verify: bool
    ) -> None:
        self._total_bytes = sum(tensor.nbytes for tensor in tensors)
        for tensor in sorted(tensors, key=lambda each: self._manifest.extents[each.name]):
            stored = self._model.stored(tensor)
            is_trusted = not verify and stored.is_present()
            if self._model.is_in_place(tensor) or is_trusted or stored.verify():
                self._finished_bytes += tensor.nbytes
                self._progress("loading")
            else:
                self._missing[tensor.name] = tensor
        if self._missing:
            reservation = store.reserve(self._manifest, self._bytes_needed(), prefetch=prefetch)
            with reservation, closing(self._hub):
                self._fetch_missing()

    def _bytes_needed(self) -> int:
        """The rest of every missing tensor, and the largest source that must be spooled."""
        needed = spool = 0
        for tensor in self._missing.values():
            needed += tensor.nbytes + DIGEST_BYTES - size_of(self._partial(tensor, "tensor").path)
            if self._manifest.conversions and not self._model.has_source(tensor):
                spool = max(spool, self._source_bytes(tensor))
        return needed + spool

    def _fetch_missing(self) -> None:
        no_factors = None
        try:
            for tensor in list(filter(self._model.has_source, self._missing.values())):
                self._convert(tensor, self._model.read(tensor, "source"), "converting")
        except UnavailableError as error:  # A member may still have the merged tensors.
            no_factors = error
        failure = self._from_peers()
        if self._missing and no_factors:
            raise no_factors
        for tensor in self._missing.values():
            if not self._is_on_hub(tensor):
                raise failure or self._model.absent(tensor)
        if self._missing:
            self._from_hub()

    def _from_peers(self) -> PotluckError | None:
        """Takes all that peers have, finished tensors first. Returns the last failure, if any."""
        failure, idle_rounds = None, 0
        while self._missing and idle_rounds < _MAX_ROUNDS_WITHOUT_PROGRESS:
            if idle_rounds:
                time.sleep(idle_rounds * _BACKOFF_S)
                self._progress("copying")  # This lets the caller cancel.
            failure, bytes_before = None, self._reported_bytes
            members = self._peers.availability(self._manifest.key).items()
            copies: list[tuple[str, frozenset[str], Content]]
            copies = [(peer, has.finished, "tensor") for peer, has in members]
            copies += [(peer, has.sources, "source") for peer, has in members]
            for peer, names, content in copies:
                wanted = [tensor for tensor in self._missing.values() if tensor.name in names]
                try:
                    self._copy(peer, wanted, content)
                except (CancelledError, DiskError):
                    raise
                except PotluckError as error:
                    failure = error
            # A member that didn't answer is worth asking again when there is no hub to turn to.
            if failure is None and all(map(self._is_on_hub, self._missing.values())):
                break
            idle_rounds = 0 if self._reported_bytes > bytes_before else idle_rounds + 1
        return failure

    def _copy(self, peer: str, tensors: list[TensorInfo], content: Content) -> None:
        """All the tensors share one stream of requests, so that the link never idles."""
        key, copies = self._manifest.key, []
        for tensor in tensors:
            partial = self._partial(tensor, content)
            size = self._model.content_bytes(tensor, content)
            if partial.length == size and content == "tensor":
                partial.discard()  # Only a chunk brings the digest to check it against.
            copies.append((tensor, partial, range(partial.length, size, CHUNK_BYTES)))
        requests = (ChunkRequest(key, t.name, content, at) for t, _, rest in copies for at in rest)
        chunks = self._peers.chunks(peer, requests)
        for tensor, partial, offsets in copies:
            digests: set[bytes | None] = set()
            data = _data_at(offsets, chunks, digests)
            partial.extend(self._with_progress(data, "copying", tensor, partial, offsets.stop))
            if content == "source":
                self._finish_source(tensor, partial, "copying")
            elif digests == {partial.digest()}:
                self._finish(tensor, partial, "copying")
            else:
                partial.discard()
                self._peers.report_damage(peer, key, tensor.name)
                raise UnavailableError(f"{peer}'s copy of {tensor.name} is damaged. Try again.")

    def _from_hub(self) -> None:
        sharing: dict[tuple[Extent, ...], list[TensorInfo]] = {}
        for tensor in self._missing.values():
            sharing.setdefault(self._manifest.source_of(tensor.name), []).append(tensor)
        done: dict[Extent, int] = {}
        for extents, tensors in sharing.items():
            spooled = self._partial(tensors[-1], "source").length
            for extent in extents:
                done[extent] = min(spooled, extent.length)
                spooled -= done[extent]
        every = {at for name in self._manifest.extents for at in self._manifest.source_of(name)}
        ends = _request_ends(sorted(every), done)
        for extents, (*others, tensor) in sharing.items():
            partial, size = self._partial(tensor, "source"), self._source_bytes(tensor)
            streams = (
                self._hub.stream(at.file, at.start + done[at], at.length - done[at], ends[at])
                for at in extents
            )
            data = chain.from_iterable(streams)
            partial.extend(self._with_progress(data, "downloading", tensor, partial, size))
            for other in others:
                self._convert(other, read_range(partial.path, 0, size), "downloading")
            self._finish_source(tensor, partial, "downloading")

    def _finish_source(self, tensor: TensorInfo, partial: PartialFile, phase: Phase) -> None:
        if self._manifest.conversions:
            partial.mark()
            self._convert(tensor, read_range(partial.path, 0, partial.length), phase)
        else:
            self._finish(tensor, partial, phase)

    def _convert(self, tensor: TensorInfo, source: Iterable[bytes], phase: Phase) -> None:
        partial = self._partial(tensor, "tensor")
        partial.discard()
        conversion = self._manifest.conversions[tensor.name]
        data = convert(tensor, conversion, source, self._quantise, self._factors(tensor))
        partial.extend(self._with_progress(data, phase, tensor, partial, tensor.nbytes))
        if partial.length != tensor.nbytes:
            raise BadModelError(
                f"{tensor.name} of {self._manifest.name} converts to the wrong size. "
                "Remove the model and pull it again."
            )
        self._finish(tensor, partial, phase)

    def _factors(self, tensor: TensorInfo) -> bytes:
        """An adapter's factors for the tensor. They are small, so they are never stored."""
        key, factors = self._manifest.key, self._manifest.factors_of(tensor.name)
        if not factors:
            return b""
        if self._model.has_factors():
            return b"".join(self._model.read(tensor, "factors"))
        failure: PotluckError = self._model.absent(tensor)
        if not self._peers_with_factors:
            members = self._peers.availability(key)
            self._peers_with_factors = [peer for peer, has in members.items() if has.factors]
        offsets = range(0, self._model.content_bytes(tensor, "factors"), CHUNK_BYTES)
        requests = [ChunkRequest(key, tensor.name, "factors", offset) for offset in offsets]
        while self._peers_with_factors:
            self._progress("copying")
            try:
                chunks = self._peers.chunks(self._peers_with_factors[0], requests)
                return b"".join(_data_at(offsets, chunks, set()))
            except PotluckError as error:
                failure = error
                del self._peers_with_factors[0]
        if not self._hub.has(factors[0].file):
            raise failure
        return b"".join(b"".join(self._hub.stream(at.file, at.start, at.length)) for at in factors)

    def _finish(self, tensor: TensorInfo, partial: PartialFile, phase: Phase) -> None:
        partial.finish(self._model.stored(tensor))
        self._partial(tensor, "source").discard()
        del self._missing[tensor.name]
        self._finished_bytes += tensor.nbytes
        self._progress(phase)

    def _partial(self, tensor: TensorInfo, content: Content) -> PartialFile:
        path = self._model.stored(tensor).path
        is_spooled = content == "source" and self._manifest.conversions
        return PartialFile(path.with_suffix(".source") if is_spooled else path)

    def _source_bytes(self, tensor: TensorInfo) -> int:
        return self._model.content_bytes(tensor, "source")

    def _is_on_hub(self, tensor: TensorInfo) -> bool:
        return self._hub.has(self._manifest.extents[tensor.name].file)

    def _with_progress(
        self, data: Iterable[bytes], phase: Phase, tensor: TensorInfo, file: PartialFile, size: int
    ) -> Iterator[bytes]:
        """Passes `data` on to `file`, and reports the file's share of `size` as the tensor's."""
        for chunk in data:
            yield chunk
            self._progress(phase, tensor.nbytes * min(file.length, size) // size)

    def _progress(self, phase: Phase, unfinished_bytes: int = 0) -> None:
        """Progress is counted in the bytes of finished tensors, and never goes back."""
        self._reported_bytes = max(self._reported_bytes, self._finished_bytes + unfinished_bytes)
        self._report(Progress(phase, self._reported_bytes, self._total_bytes))


def _data_at(
    offsets: range, chunks: Iterator[Chunk], digests: set[bytes | None]
) -> Iterator[bytes]:
    """Takes a chunk for each offset, and adds the tensor digest that it states to `digests`."""
    for offset in offsets:
        chunk = next(chunks)
        if len(chunk.data) != min(CHUNK_BYTES, offsets.stop - offset):
            raise UnavailableError("A member sent a chunk of the wrong size. Try again.")
        digests.add(chunk.tensor_digest)
        yield chunk.data


def _request_ends(extents: list[Extent], done: dict[Extent, int]) -> dict[Extent, int]:
    """For each wanted extent, how far its request can run on without a byte that we don't need.

    `extents` are all of the model's, in order; `done` has the bytes we hold of the wanted ones,
    in the order that they will be read.
    """
    read_next = dict(pairwise(done))
    ends: dict[Extent, int] = {}
    following = None
    for extent in reversed(extents):
        if extent in done:
            ends[extent] = extent.end
            if (
                following is not None
                and following == read_next.get(extent)
                and done[following] == 0
                and following.file == extent.file
                and 0 <= following.start - extent.end <= _MAX_PADDING_BYTES
            ):
                ends[extent] = ends[following]
        following = extent
    return ends
