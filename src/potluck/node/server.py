"""A node's HTTP server: listening, limits on connections, and shutting down in order.

`launch.running_node` runs `serve` on the node's event loop.
"""

import asyncio
import contextlib
import errno
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from potluck.api.app import make_app
from potluck.api.auth import AccessPolicy
from potluck.core.errors import InvalidRequestError
from potluck.node.access import GuardedNode
from potluck.node.home import Home, owner_proof
from potluck.node.settings import Settings
from potluck.threads import in_thread

MAX_CONNECTIONS = 1024
MAX_HEADER_BYTES = 64 << 10
# This applies to a request's headers, again to its body, and to a client that doesn't read.
CLIENT_TIMEOUT_S = 75

_WANTED_DESCRIPTORS = 8 * MAX_CONNECTIONS
_TOO_MANY_RESPONSE = (
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 2\r\nconnection: close\r\n"
    b"content-type: text/plain\r\n\r\nThis node has too many requests open. Try again shortly.\n"
)
_FIRST_CALLER_S = 15.0  # How long a background node waits for the command that started it.
_IDLE_S = 2.0  # After that, it stops once it has been idle for this long.
_OWN_ADDRESSES = {"0.0.0.0": "127.0.0.1", "localhost": "127.0.0.1", "::": "::1"}


class _HttpServer(uvicorn.Server):
    """uvicorn's server, which the node stops and which handles no signals itself."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self.should_exit = True
        self._stopping.set()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, and each time holds up a stage's threads."""
        while not await self.on_tick(0):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._stopping.wait()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The node ends its requests first, or uvicorn would wait for them.


def listen(settings: Settings) -> socket.socket:
    _raise_descriptor_limit()
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            raise InvalidRequestError(
                f"Port {settings.port} is in use or not allowed. If that is another node, "
                "`potluck status` shows it; otherwise choose another --port."
            ) from None
        raise InvalidRequestError(
            f"--host {settings.host} is not an address of this machine. Use 0.0.0.0 for all."
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(settings: Settings, listener: socket.socket) -> str:
    """Where a program on this machine reaches the listener."""
    host = _OWN_ADDRESSES.get(settings.host.lower(), settings.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


async def serve(
    settings: Settings,
    flags: Mapping[str, object],
    home: Home,
    listener: socket.socket,
    started: Future[None],
    leaving: asyncio.Event,
    saving_s: float,
    in_background: bool,
) -> None:
    """Starts a node, resolves `started`, and serves until `leaving` is set or it is cancelled.

    Jobs then have `saving_s` to save. A node `in_background` also stops once it is idle.
    """
    node = await in_thread(lambda: GuardedNode(settings, flags, home))  # It writes to the home.
    owner_token = secrets.token_urlsafe(32)
    await in_thread(lambda: home.owner_token.write(owner_token))
    policy = AccessPolicy(
        settings.api_key,
        owner_token,
        origins=tuple(origin.lower().rstrip("/") for origin in settings.allow_origin),
        hosts=tuple(host.lower().strip("[]") for host in settings.allow_host),
        draining=leaving.is_set,
        owner_proof=owner_proof(owner_token, listener.getsockname()[1]),
        allow_picture_urls=settings.allow_picture_urls,
    )
    config = uvicorn.Config(
        make_app(node, policy),
        http=LimitedConnection,
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=CLIENT_TIMEOUT_S,
        timeout_graceful_shutdown=2,
    )
    http = _HttpServer(config)
    serving = None
    try:
        await node.start()
        if in_background or not settings.no_restore:
            node.resume_jobs()
        serving = asyncio.create_task(http.serve([listener]))
        started.set_result(None)
        await _keep_up_until(leaving, node, saving_s, http if in_background else None)
    except asyncio.CancelledError:
        if started.done() and not leaving.is_set():  # This is Ctrl-C, not a second signal.
            await node.pause_jobs(saving_s)
        raise
    finally:
        node.close()
        http.stop()
        if serving:
            await serving


async def _keep_up_until(
    leaving: asyncio.Event, node: GuardedNode, saving_s: float, idle: _HttpServer | None
) -> None:
    async def drain() -> None:
        await leaving.wait()
        await asyncio.gather(node.pause_jobs(saving_s), node.drain())

    tasks = [asyncio.create_task(node.keep_up()), asyncio.create_task(drain())]
    if idle:
        tasks.append(asyncio.create_task(_until_idle(node, idle)))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _until_idle(node: GuardedNode, http: _HttpServer) -> None:
    """A client keeps its connection between requests, so the node never ends between two."""
    loop = asyncio.get_running_loop()
    until = loop.time() + _FIRST_CALLER_S
    while loop.time() < until:
        await asyncio.sleep(0.5)
        if node.in_use or http.server_state.connections:
            until = loop.time() + _IDLE_S


class LimitedConnection(H11Protocol):
    """An HTTP connection with timeouts, where uvicorn would wait for as long as a client likes.

    One timer runs while a part of a request is awaited, and another while the client isn't
    reading. There are never more than `MAX_CONNECTIONS` connections.
    """

    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _awaited: object = None  # What `_read_timer` waits for.
    _waiting_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        super().connection_made(transport)
        self._await_client()
        if len(self.connections) > MAX_CONNECTIONS:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._read_timer, self._write_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        self._await_client()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(CLIENT_TIMEOUT_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _await_client(self) -> None:
        """The timeout starts anew with each part of a request, and not with each byte."""
        state = self.conn.their_state
        if (state, self.cycle) == self._awaited:
            return
        self._awaited, self._waiting_since = (state, self.cycle), self.loop.time()
        if self._read_timer:
            self._read_timer.cancel()
        if state in (h11.IDLE, h11.SEND_BODY):
            self._read_timer = self.loop.call_later(CLIENT_TIMEOUT_S, self.transport.abort)

    def _make_room(self) -> None:
        """Closes the longest idle connection, so that silent ones can't keep clients out."""
        idle = [
            other
            for other in self.connections
            if isinstance(other, LimitedConnection)
            and (other.cycle is None or other.cycle.response_complete)
        ]
        oldest = min(idle, key=lambda other: other._waiting_since)
        self.connections.discard(oldest)
        if oldest is self:
            self.transport.write(_TOO_MANY_RESPONSE)
        oldest.transport.close()


def _raise_descriptor_limit() -> None:
    """macOS allows 256 at first, and connections could leave none for the mesh and the store."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
        if 0 <= soft < most:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
