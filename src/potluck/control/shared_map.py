"""A small map that every member has, in which the last write to a key wins."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Generic, TypeVar

import msgspec

from potluck.control.protocol import MapEntry
from potluck.core.errors import DiskError, UnavailableError
from potluck.disk import Record
from potluck.mesh.mesh import Mesh
from potluck.threads import in_thread, on_loop

_MAX_TOMBSTONES = 1024  # A member that has missed more removals than this brings the oldest back.

T = TypeVar("T")

log = logging.getLogger(__name__)


class SharedMap(Generic[T]):
    """Members that have received the same entries agree, whatever the order of arrival.

    A member sends all of its entries over each new session, and passes on any that was new to it.
    A removal stays as a tombstone, to outrank the copy of a member that was away. It lives on the
    event loop, and is made before the mesh starts.
    """

    def __init__(
        self,
        mesh: Mesh,
        channel: str,
        kind: type[dict[str, MapEntry[T]]],
        file: Record[dict[str, MapEntry[T]]] | None = None,
    ) -> None:
        self._entries: dict[str, MapEntry[T]] = {}
        self._mesh = mesh
        self._channel = channel
        self._file = file
        self._sessions: set[tuple[str, int]] = set()
        self._writing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        loop, decode = asyncio.get_running_loop(), msgspec.msgpack.Decoder(kind).decode
        mesh.on(channel, lambda _, body: on_loop(loop, partial(self._receive, decode(body))))
        mesh.on_peers(lambda: on_loop(loop, self._send_to_new_peers))

    async def restore(self) -> None:
        if self._file:
            stored = await in_thread(partial(self._file.read, keep_damaged=True))
            self._merge(stored or {})

    def get(self, key: str) -> T | None:
        return entry.value if (entry := self._entries.get(key)) else None

    def items(self) -> list[tuple[str, T]]:
        return [(key, e.value) for key, e in sorted(self._entries.items()) if e.value is not None]

    def set(self, key: str, value: T | None) -> None:
        """None removes the key. A write outranks what it replaces even if this clock is behind."""
        old = self._entries.get(key)
        at_ms = max(int(time.time() * 1000), old.version[0] + 1 if old else 0)
        self._merge({key: MapEntry((at_ms, self._mesh.id), value)})

    async def save(self) -> None:
        async with self._writing:
            if self._file:
                await in_thread(partial(self._file.write, dict(self._entries)))

    def _merge(self, entries: Mapping[str, MapEntry[T]]) -> bool:
        own = self._entries
        new = {k: e for k, e in entries.items() if k not in own or e.version > own[k].version}
        own.update(new)
        tombstones = sorted((e.version, key) for key, e in own.items() if e.value is None)
        for _, key in tombstones[:-_MAX_TOMBSTONES]:
            del own[key]
            new.pop(key, None)
        self._send(new, (peer for peer, _ in self._sessions))
        return bool(new)

    def _receive(self, entries: Mapping[str, MapEntry[T]]) -> None:
        if self._merge(entries) and self._file:
            self._tasks.add(task := asyncio.create_task(self._save_or_warn()))
            task.add_done_callback(self._tasks.discard)

    async def _save_or_warn(self) -> None:
        try:
            await self.save()
        except DiskError as error:
            log.warning("%s", error)

    def _send_to_new_peers(self) -> None:
        before = self._sessions
        self._sessions = {(id, peer.session_id) for id, peer in self._mesh.peers().items()}
        self._send(self._entries, (peer for peer, _ in self._sessions - before))

    def _send(self, entries: Mapping[str, MapEntry[T]], peers: Iterable[str]) -> None:
        if entries:
            body = msgspec.msgpack.encode(entries)
            for peer in peers:
                with contextlib.suppress(UnavailableError):  # Its next session gets everything.
                    self._mesh.send(peer, self._channel, body)
