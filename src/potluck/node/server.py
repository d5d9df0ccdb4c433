"""A node's life: claim its home and port, serve, and shut down in order."""

import asyncio
import contextlib
import errno
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Literal

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from potluck.api.app import make_app
from potluck.api.auth import AccessPolicy
from potluck.core.errors import InvalidRequestError
from potluck.node.access import GuardedNode
from potluck.node.home import Home, owner_proof
from potluck.node.settings import Settings, with_secret

_FIRST_CALLER_S = 15.0
_IDLE_S = 2.0
_SAVING_S = 25.0  # For jobs, on a node that waits for nothing else.
_OWN_ADDRESSES = {"0.0.0.0": "127.0.0.1", "localhost": "127.0.0.1", "::": "::1"}

# One for jobs resumes them whatever its settings, and ends by itself once it is idle.
Purpose = Literal["up", "command", "jobs"]


class _Http(uvicorn.Server):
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
        yield  # The node ends its answers first, or uvicorn would wait for them.


@contextlib.contextmanager
def running_node(
    settings: Settings, home: Home, *, purpose: Purpose = "up"
) -> Iterator[tuple[str, Future[None]]]:
    """Runs a node on a thread of its own. Gives its URL, and a future that ends with it.

    The calling thread stays free to take Ctrl-C, which works alike on every system. If it
    leaves by SystemExit, as on SIGTERM, answers may finish first; a second signal ends that wait.
    """
    raise_descriptor_limit()
    with home.claim(), _listen(settings) as listener:
        host = _OWN_ADDRESSES.get(settings.host.lower(), settings.host)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        started: Future[None] = Future()
        ended: Future[None] = Future()
        loop = asyncio.new_event_loop()
        leaving = asyncio.Event()
        task = loop.create_task(_serve(settings, home, listener, started, leaving, purpose))

        def run() -> None:
            try:
                loop.run_until_complete(task)
                ended.set_result(None)
            except asyncio.CancelledError:
                ended.set_result(None)
            except BaseException as error:
                (ended if started.done() else started).set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            wait_for(started)
            home.url.write(url)
            try:
                yield url, ended
            except SystemExit:
                loop.call_soon_threadsafe(leaving.set)
                wait_for(ended)
                raise
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()


def wait_for(future: Future[None]) -> None:
    """In short waits, since Windows delivers Ctrl-C only between them."""
    while not future.done():
        wait([future], timeout=0.25 if sys.platform == "win32" else 1)
    future.result()


async def _serve(
    settings: Settings,
    home: Home,
    listener: socket.socket,
    started: Future[None],
    leaving: asyncio.Event,
    purpose: Purpose,
) -> None:
    settings, secret = with_secret(settings)
    node = GuardedNode(settings, home, secret)
    owner_token = secrets.token_urlsafe(32)
    home.owner_token.write(owner_token)
    policy = AccessPolicy(
        settings.api_key,
        owner_token,
        origins=tuple(origin.lower().rstrip("/") for origin in settings.allow_origin),
        hosts=tuple(host.lower().strip("[]") for host in settings.allow_host),
        draining=leaving.is_set,
        owner_proof=owner_proof(owner_token, listener.getsockname()[1]),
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
    http = _Http(config)
    saving_s = settings.drain if purpose == "up" else _SAVING_S
    serving = None
    try:
        await node.start()
        if purpose == "jobs" or not settings.no_restore:
            node.resume_jobs()
        serving = asyncio.create_task(http.serve([listener]))
        started.set_result(None)
        await _keep_up_until(leaving, node, saving_s, http if purpose == "jobs" else None)
    except asyncio.CancelledError:
        if started.done() and not leaving.is_set():  # Ctrl-C, and not a second signal.
            await node.pause_jobs(saving_s)
        raise
    finally:
        node.close()
        http.stop()
        if serving:
            await serving


async def _keep_up_until(
    leaving: asyncio.Event, node: GuardedNode, saving_s: float, idle: _Http | None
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


async def _until_idle(node: GuardedNode, http: _Http) -> None:
    """A client keeps its connection between requests, so the node never ends between two."""
    loop = asyncio.get_running_loop()
    until = loop.time() + _FIRST_CALLER_S
    while loop.time() < until:
        await asyncio.sleep(0.5)
        if node.in_use or http.server_state.connections:
            until = loop.time() + _IDLE_S


def _listen(settings: Settings) -> socket.socket:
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


# JOINED: Limits on HTTP connections, which uvicorn would hold for as long as a client likes.

MAX_CONNECTIONS = 1024
MAX_HEADER_BYTES = 64 << 10
CLIENT_TIMEOUT_S = (
    75  # For a request's headers, again for its body, and for a client that won't read.
)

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
        self._writing = self.loop.call_later(CLIENT_TIMEOUT_S, self.transport.abort)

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
            self._reading = self.loop.call_later(CLIENT_TIMEOUT_S, self.transport.abort)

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
