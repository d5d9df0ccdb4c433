"""The asking side of the peer protocol. Every reply is checked."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import msgspec
from xxhash import xxh3_128_digest

from potluck.core.errors import ModelNotFoundError, PotluckError, UnavailableError
from potluck.models.manifest import Manifest, decode_manifest
from potluck.models.store.protocol import (
    Chunk,
    Find,
    GetChunk,
    GetManifest,
    GetStock,
    Offer,
    Peers,
    Recheck,
    Request,
    Stock,
)

CHUNKS_IN_FLIGHT = 12  # 6 MiB a round trip fills a gigabit link at 40 ms.
MAX_ASKED_AT_ONCE = 16

T = TypeVar("T")


class PeerClient:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def offers(self, find: Find) -> list[Offer]:
        """Best first. A member's complaint about its files is raised if nobody has better."""
        offers, errors = self._ask_all(find, Offer)
        for error in errors:
            if find.on_disk and not offers and not isinstance(error, UnavailableError):
                raise error
        return sorted(offers.values(), key=lambda o: (o.listed, o.added_at), reverse=True)

    def stocks(self, key: str) -> dict[str, Stock]:
        return self._ask_all(GetStock(key), Stock)[0]

    def manifest(self, key: str) -> Manifest:
        failure: PotluckError = ModelNotFoundError(
            f"No member in reach has model {key}. Load it again by its name."
        )
        for peer in self.stocks(key):
            try:
                request = msgspec.msgpack.encode(GetManifest(key))
                return decode_manifest(self._peers.ask(peer, request), key)
            except PotluckError as error:
                failure = error
        raise failure

    def chunks(self, peer: str, requests: Iterable[GetChunk]) -> Generator[Chunk, None, None]:
        """The replies in order, with later requests already on their way."""
        pool = ThreadPoolExecutor(CHUNKS_IN_FLIGHT, thread_name_prefix="tensor-chunks")
        flying: deque[Future[Chunk]] = deque()
        try:
            for request in requests:
                flying.append(pool.submit(self._chunk, peer, request))
                if len(flying) == CHUNKS_IN_FLIGHT:
                    yield flying.popleft().result()
            while flying:
                yield flying.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def complain(self, peer: str, key: str, tensor: str) -> None:
        with suppress(PotluckError):
            self._ask(peer, Recheck(key, tensor), bool)

    def _chunk(self, peer: str, request: GetChunk) -> Chunk:
        chunk = self._ask(peer, request, Chunk)
        if chunk is None or xxh3_128_digest(chunk.data) != chunk.digest:
            raise UnavailableError(f"{peer} sent damaged data for {request.tensor}. Try again.")
        return chunk

    def _ask(self, peer: str, request: Request, kind: type[T]) -> T | None:
        reply = self._peers.ask(peer, msgspec.msgpack.encode(request))
        if reply == msgspec.msgpack.encode(None):
            return None
        try:
            return msgspec.msgpack.decode(reply, type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise UnavailableError(
                f"{peer} sent a reply that can't be read. Run the same version on every member."
            ) from error

    def _ask_all(self, request: Request, kind: type[T]) -> tuple[dict[str, T], list[PotluckError]]:
        with ThreadPoolExecutor(MAX_ASKED_AT_ONCE, thread_name_prefix="model-query") as pool:
            asked = {p: pool.submit(self._ask, p, request, kind) for p in self._peers.ids()}
        replies, errors = {}, []
        for peer, future in asked.items():
            try:
                if (reply := future.result()) is not None:
                    replies[peer] = reply
            except PotluckError as error:
                errors.append(error)
        return replies, errors
