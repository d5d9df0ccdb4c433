"""An adapter's factors for one tensor: from this disk, from a member, or else from the hub."""

from collections.abc import Callable
from contextlib import closing

from potluck.core.errors import PotluckError, UnavailableError
from potluck.models.gguf.header import TensorInfo
from potluck.models.holdings import Holdings
from potluck.models.hub.reader import HubReader
from potluck.models.peer_client import PeerClient
from potluck.models.peer_protocol import CHUNK_BYTES, GetChunk


class Patches:
    """They are small, so they are held in memory and not kept."""

    def __init__(
        self, holdings: Holdings, peers: PeerClient, hub: HubReader, pulse: Callable[[], None]
    ) -> None:
        self._holdings = holdings
        self._manifest = holdings.manifest
        self._peers = peers
        self._hub = hub
        self._pulse = pulse
        self._holders: list[str] = []

    def read(self, tensor: TensorInfo) -> bytes:
        delta = self._manifest.recipes[tensor.name].delta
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
