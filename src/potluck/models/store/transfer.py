"""An adapter's factors for one tensor: from this disk, from a member, or else from the hub."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from potluck.core.errors import (
    BadModelError,
    CancelledError,
    DiskError,
    PotluckError,
    UnavailableError,
)
from potluck.core.units import KIB
from potluck.core.views import Phase, Progress, Report
from potluck.models.convert import convert
from potluck.models.files import read_range, size_of
from potluck.models.gguf.header import TensorInfo
from potluck.models.hub.client import HubSettings
from potluck.models.hub.repository import HubReader
from potluck.models.manifest import Extent
from potluck.models.peer_client import PeerClient
from potluck.models.store.local_model import LocalModel
from potluck.models.store.protocol import CHUNK_BYTES, Chunk, GetChunk
from potluck.models.store.store import Store
from potluck.models.store.tensor_file import DIGEST_BYTES, PartialFile

# JOINED: Bring some of a model's tensors into the store: from this disk, from peers, then from the hub.
# JOINED: - Bytes go to disk as they arrive, so memory use doesn't depend on a tensor's size, and a stop at
# JOINED:   any point loses no finished work.
# JOINED: - A tensor's *source* is its extent in the original file. For GGUF that is the tensor. For
# JOINED:   safetensors it is spooled beside the tensor, converted, and deleted.

Quantise = Callable[[np.ndarray, int], bytes]

FRUITLESS_ROUNDS = 3
PAUSE_S = 0.2
MAX_PADDING_BYTES = 64 * KIB


class Transfer:
    """One fetch. Only one runs for a model at a time."""

    def __init__(
        self,
        holdings: LocalModel,
        peers: PeerClient,
        hub: HubSettings | None,
        quantise: Quantise,
        report: Report,
    ) -> None:
        self._holdings = holdings
        self._manifest = holdings.manifest
        self._peers = peers
        self._hub = HubReader(self._manifest, hub, lambda: self._show("downloading"))
        self._patches = Patches(holdings, peers, self._hub, lambda: self._show("copying"))
        self._quantise = quantise
        self._report = report
        self._missing: dict[str, TensorInfo] = {}  # In the order of the original files.
        self._total_bytes = self._finished_bytes = self._shown_bytes = 0

    def run(
        self, tensors: Sequence[TensorInfo], store: Store, *, spare: bool, verify: bool
    ) -> None:
        self._total_bytes = sum(tensor.nbytes for tensor in tensors)
        for tensor in sorted(tensors, key=self._extent):
            stored = self._holdings.stored(tensor)
            if self._holdings.is_in_place(tensor) or (
                stored.verify() if verify else stored.is_present()
            ):
                self._finished_bytes += tensor.nbytes
                self._show("loading")
            else:
                self._missing[tensor.name] = tensor
        if self._missing:
            room = store.room_for(self._manifest, self._room_needed(), spare=spare)
            with room, closing(self._hub):
                self._bring()

    def _bring(self) -> None:
        no_adapter = None
        try:
            for tensor in list(filter(self._holdings.has_source, self._missing.values())):
                source = self._holdings.read_source(tensor, 0, self._extent(tensor).length)
                self._convert(tensor, source, "converting")
        except UnavailableError as error:  # A member may still have the merged tensors.
            no_adapter = error
        failure = self._from_peers()
        if self._missing and no_adapter:
            raise no_adapter
        for tensor in self._missing.values():
            if not self._hub.has(self._extent(tensor).file):
                raise failure or self._holdings.absent(tensor)
        if self._missing:
            self._from_hub()

    def _room_needed(self) -> int:
        needed = spool = 0
        for tensor in self._missing.values():
            done = size_of(self._partial(tensor, source=False).path)
            needed += tensor.nbytes + DIGEST_BYTES - done
            if self._manifest.conversions and not self._holdings.has_source(tensor):
                spool = max(spool, self._extent(tensor).length)
        return needed + spool

    def _from_peers(self) -> PotluckError | None:
        """Take all that peers have. Returns the last failure, if any."""
        failure, fruitless = None, 0
        while self._missing and fruitless < FRUITLESS_ROUNDS:
            time.sleep(fruitless * PAUSE_S)
            if fruitless:
                self._show("copying")  # So that the caller can stop us.
            failure, before = None, self._shown_bytes
            stocks = self._peers.stocks(self._manifest.key)
            for source in (False, True):
                for peer, stock in stocks.items():
                    names = stock.sources if source else stock.finished
                    try:
                        self._copy(
                            peer, [t for n, t in self._missing.items() if n in names], source
                        )
                    except (CancelledError, DiskError):
                        raise
                    except PotluckError as error:
                        failure = error
            # A member that didn't answer is worth asking again when there is no hub to turn to.
            files = {self._extent(tensor).file for tensor in self._missing.values()}
            if failure is None and all(map(self._hub.has, files)):
                break
            fruitless = 0 if self._shown_bytes > before else fruitless + 1
        return failure

    def _copy(self, peer: str, tensors: list[TensorInfo], source: bool) -> None:
        key = self._manifest.key
        jobs = []
        for tensor in tensors:
            partial = self._partial(tensor, source)
            size = self._extent(tensor).length if source else tensor.nbytes
            if partial.length == size and not source:
                partial.discard()  # Only a chunk brings the digest to check it against.
            jobs.append((tensor, partial, range(partial.length, size, CHUNK_BYTES)))
        requests = (GetChunk(key, t.name, source, at) for t, _, offsets in jobs for at in offsets)
        with closing(self._peers.chunks(peer, requests)) as chunks:
            for tensor, partial, offsets in jobs:
                digests: set[bytes | None] = set()
                pieces = _pieces(chunks, offsets, digests)
                partial.extend(self._shown(tensor, pieces, offsets.start, offsets.stop, "copying"))
                if source:
                    self._finish_source(tensor, partial, "copying")
                elif digests == {partial.digest()}:
                    self._finish(tensor, partial, "copying")
                else:
                    partial.discard()
                    self._peers.complain(peer, key, tensor.name)
                    raise UnavailableError(f"{peer}'s copy of {tensor.name} is damaged. Try again.")

    def _from_hub(self) -> None:
        jobs = [(t, self._partial(t, source=True)) for t in self._missing.values()]
        ends = _request_ends(
            sorted(set(self._manifest.extents.values())),
            {self._extent(tensor): partial.length for tensor, partial in jobs},
        )
        for tensor, partial in jobs:
            extent, done = self._extent(tensor), partial.length
            pieces = self._hub.stream(
                extent.file, extent.start + done, extent.length - done, ends[extent]
            )
            partial.extend(self._shown(tensor, pieces, done, extent.length, "downloading"))
            self._finish_source(tensor, partial, "downloading")

    def _finish_source(self, tensor: TensorInfo, partial: PartialFile, phase: Phase) -> None:
        if self._manifest.conversions:
            partial.mark()
            self._convert(tensor, read_range(partial.path, 0, partial.length), phase)
        else:
            self._finish(tensor, partial, phase)

    def _convert(self, tensor: TensorInfo, source: Iterable[bytes], phase: Phase) -> None:
        partial = self._partial(tensor, source=False)
        partial.discard()
        recipe, patch = self._manifest.conversions[tensor.name], self._patches.read(tensor)
        pieces = convert(tensor, recipe, source, self._quantise, patch)
        partial.extend(self._shown(tensor, pieces, 0, tensor.nbytes, phase))
        if partial.length != tensor.nbytes:
            raise BadModelError(
                f"{tensor.name} of {self._manifest.name} converts to the wrong size. "
                "Remove the model and pull it again."
            )
        self._finish(tensor, partial, phase)

    def _finish(self, tensor: TensorInfo, partial: PartialFile, phase: Phase) -> None:
        partial.finish(self._holdings.stored(tensor))
        self._partial(tensor, source=True).discard()
        del self._missing[tensor.name]
        self._finished_bytes += tensor.nbytes
        self._show(phase)

    def _partial(self, tensor: TensorInfo, source: bool) -> PartialFile:
        path = self._holdings.stored(tensor).path
        return PartialFile(
            path.with_suffix(".source") if source and self._manifest.conversions else path
        )

    def _extent(self, tensor: TensorInfo) -> Extent:
        return self._manifest.extents[tensor.name]

    def _shown(
        self, tensor: TensorInfo, pieces: Iterable[bytes], done: int, size: int, phase: Phase
    ) -> Iterator[bytes]:
        for piece in pieces:
            yield piece
            done += len(piece)
            self._show(phase, tensor.nbytes * min(done, size) // size)

    def _show(self, phase: Phase, current_bytes: int = 0) -> None:
        """Progress counts finished tensors' bytes, and never goes back."""
        self._shown_bytes = max(self._shown_bytes, self._finished_bytes + current_bytes)
        self._report(Progress(phase, self._shown_bytes, self._total_bytes))


def _pieces(chunks: Iterator[Chunk], offsets: range, digests: set[bytes | None]) -> Iterator[bytes]:
    for offset in offsets:
        chunk = next(chunks)
        if len(chunk.data) != min(CHUNK_BYTES, offsets.stop - offset):
            raise UnavailableError("A member sent a chunk of the wrong size. Try again.")
        digests.add(chunk.tensor_digest)
        yield chunk.data


def _request_ends(extents: list[Extent], done: dict[Extent, int]) -> dict[Extent, int]:
    """For each wanted extent, how far its request can run on without a byte that we don't need.

    `extents` are all of the model's, in order; `done` has the bytes we hold of the wanted ones.
    """
    ends: dict[Extent, int] = {}
    following = None
    for extent in reversed(extents):
        if extent in done:
            ends[extent] = extent.end
            if (
                following is not None
                and done.get(following) == 0
                and following.file == extent.file
                and 0 <= following.start - extent.end <= MAX_PADDING_BYTES
            ):
                ends[extent] = ends[following]
        following = extent
    return ends


class Patches:
    """They are small, so they are held in memory and not kept."""

    def __init__(
        self, holdings: LocalModel, peers: PeerClient, hub: HubReader, pulse: Callable[[], None]
    ) -> None:
        self._holdings = holdings
        self._manifest = holdings.manifest
        self._peers = peers
        self._hub = hub
        self._pulse = pulse
        self._holders: list[str] = []

    def read(self, tensor: TensorInfo) -> bytes:
        delta = self._manifest.conversions[tensor.name].delta
        if delta is None:
            return b""
        if self._holdings.has_adapter():
            return self._holdings.read_patch(tensor, 0, delta.length)
        failure: PotluckError = self._holdings.absent(tensor)
        if not self._holders:
            stocks = self._peers.stocks(self._manifest.key)
            self._holders = [peer for peer, stock in stocks.items() if stock.adapter]
        while self._holders:
            self._pulse()
            try:
                return self._from_peer(self._holders[0], tensor, delta.length)
            except PotluckError as error:
                failure = error
                del self._holders[0]
        if not self._hub.has(delta.a.file):
            raise failure
        parts = (self._hub.stream(at.file, at.start, at.length) for at in (delta.a, delta.b))
        return b"".join(piece for part in parts for piece in part)

    def _from_peer(self, peer: str, tensor: TensorInfo, length: int) -> bytes:
        key, offsets = self._manifest.key, range(0, length, CHUNK_BYTES)
        requests = (GetChunk(key, tensor.name, True, offset, patch=True) for offset in offsets)
        with closing(self._peers.chunks(peer, requests)) as chunks:
            patch = b"".join(chunk.data for chunk in chunks)
        if len(patch) != length:
            raise UnavailableError("A member sent a chunk of the wrong size. Try again.")
        return patch
