"""Limits on HTTP connections, which uvicorn would hold for as long as a client likes."""

import asyncio
import sys
from contextlib import suppress

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 1024
MAX_HEADER_BYTES = 64 << 10
PATIENCE_S = 75  # For a request's headers, again for its body, and for a client that won't read.

_WANTED_DESCRIPTORS = 8 * MAX_CONNECTIONS
_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 2\r\nconnection: close\r\n"
    b"content-type: text/plain\r\n\r\nThis node has too many requests open. Try again shortly.\n"
)


class LimitedConnection(H11Protocol):
    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None
    _awaited: object = None  # What `_reading` waits for.
    _waiting_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        super().connection_made(transport)
        self._await_client()
        if len(self.connections) > MAX_CONNECTIONS:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._reading, self._writing)):
            timer.cancel()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        self._await_client()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(PATIENCE_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    def _await_client(self) -> None:
        """The clock starts anew with each part of a request, and not with each byte."""
        state = self.conn.their_state
        if (state, self.cycle) == self._awaited:
            return
        self._awaited, self._waiting_since = (state, self.cycle), self.loop.time()
        if self._reading:
            self._reading.cancel()
        if state in (h11.IDLE, h11.SEND_BODY):
            self._reading = self.loop.call_later(PATIENCE_S, self.transport.abort)

    def _make_room(self) -> None:
        """The longest idle goes, so that silent connections can't keep real clients out."""
        idle = [
            other
            for other in self.connections
            if isinstance(other, LimitedConnection)
            and (other.cycle is None or other.cycle.response_complete)
        ]
        leaving = min(idle, key=lambda other: other._waiting_since)
        self.connections.discard(leaving)
        if leaving is self:
            self.transport.write(_FULL)
        leaving.transport.close()


def raise_descriptor_limit() -> None:
    """macOS starts a program with 256, which connections could take from the mesh and the store."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
        if 0 <= soft < most:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
