"""Remote procedure calls between members, on top of the mesh's streams."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import msgspec

from potluck.core.errors import (
    DECODE_ERRORS,
    BusyError,
    Failure,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.core.protocol import A, Method, Q
from potluck.mesh.peers import PeerSession
from potluck.mesh.protocol import Frame, FrameKind
from potluck.mesh.stream import Stream, check_size
from potluck.threads import ThreadPool

_MAX_SERVED_ON_LOOP = 1024  # Further calls are refused, so that a flood can't exhaust memory.

_Respond = Callable[[FrameKind, bytes], None]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Call:
    """A call that awaits its response. A `session` of None stands for this node itself."""

    session: PeerSession | None
    method: Method[Any, Any]
    deadline: float
    future: Future[Any]


class Rpc:
    """Serves this node's methods, and matches responses to its calls.

    No thread waits on either side. A call is a future, which ends with the response, with the
    handler's PotluckError, or with UnavailableError once the member leaves or the time is up.
    """

    def __init__(self) -> None:
        self._handlers: dict[bytes, Callable[[bytes], Future[bytes]]] = {}
        self._pool = ThreadPool("rpc", threads=32, backlog=256)
        self._bulk_pool = ThreadPool("rpc-bulk", threads=4, backlog=256)
        self._loop_slots = threading.BoundedSemaphore(_MAX_SERVED_ON_LOOP)
        self._numbers = itertools.count(1)
        self._calls: dict[int, _Call] = {}

    def serve(self, method: Method[Q, A], handler: Callable[[Q], Coroutine[Any, Any, A]]) -> None:
        """`handler` will run on the caller's event loop."""
        loop = asyncio.get_running_loop()

        async def run(payload: bytes) -> bytes:
            try:
                return _encode(method, await handler(_request(method, payload)))
            finally:
                self._loop_slots.release()

        def start(payload: bytes) -> Future[bytes]:
            if not self._loop_slots.acquire(blocking=False):
                raise BusyError("The node is too busy. Try again shortly.")
            return asyncio.run_coroutine_threadsafe(run(payload), loop)

        self._handlers[method.name.encode()] = start

    def serve_blocking(self, method: Method[Q, A], handler: Callable[[Q], A]) -> None:
        """`handler` will run on a thread pool, for work such as reading the disk."""
        pool = self._bulk_pool if method.bulk else self._pool
        self._handlers[method.name.encode()] = lambda payload: pool.submit(
            lambda: _encode(method, handler(_request(method, payload)))
        )

    def call(self, session: PeerSession | None, method: Method[Q, A], request: Q) -> Future[A]:
        name, payload = method.name.encode(), _encode(method, request)
        number, future = next(self._numbers), Future[A]()
        self._calls[number] = _Call(session, method, time.monotonic() + method.timeout_s, future)
        try:
            if session is None:
                self._handle(name, payload, partial(self._complete, number))
            else:
                stream = session.bulk if method.bulk else session.stream
                stream.send(FrameKind.REQUEST, name, payload, number)
        except UnavailableError as error:
            self._fail(number, error)
        return future

    def receive(self, stream: Stream, frame: Frame) -> None:
        def respond(kind: FrameKind, payload: bytes) -> None:
            with contextlib.suppress(UnavailableError):  # The caller has gone.
                stream.send(kind, b"", payload, frame.tag)

        if frame.kind == FrameKind.REQUEST:
            self._handle(frame.name, bytes(frame.payload), respond)
        elif frame.kind in (FrameKind.RESPONSE, FrameKind.FAILURE):
            self._complete(frame.tag, frame.kind, bytes(frame.payload))

    def expire(self, now: float) -> None:
        """Fails the calls whose time is up. The mesh calls this several times a second."""
        for number, call in self._calls.copy().items():
            if now > call.deadline:
                who = call.session.greeting.name if call.session else "This node"
                message = f"{who} didn't answer {call.method.name} in {call.method.timeout_s:g} s."
                self._fail(number, UnavailableError(message))

    def abandon(self, session: PeerSession) -> None:
        """Fails the calls to a peer that has left."""
        for number, call in self._calls.copy().items():
            if call.session is session:
                name = session.greeting.name
                self._fail(number, UnavailableError(f"{name} has left the cluster."))

    def close(self) -> None:
        for number in self._calls.copy():
            self._fail(number, UnavailableError("This node is stopping."))
        self._pool.close()
        self._bulk_pool.close()

    def _handle(self, name: bytes, payload: bytes, respond: _Respond) -> None:
        method = name.decode(errors="replace")

        def fail(error: BaseException) -> None:
            if not isinstance(error, PotluckError):
                log.error("The handler of %s failed", method, exc_info=error)
                kind = type(error).__name__
                error = PotluckError(f"{method} failed with {kind}. See the serving node's log.")
            respond(FrameKind.FAILURE, msgspec.msgpack.encode(error.failure()))

        def finish(future: Future[bytes]) -> None:
            if future.cancelled():
                fail(UnavailableError("That node is stopping."))
            elif error := future.exception():
                fail(error)
            else:
                respond(FrameKind.RESPONSE, future.result())

        try:
            if name not in self._handlers:
                raise UnavailableError(f"That node doesn't serve {method}; it may be starting.")
            self._handlers[name](payload).add_done_callback(finish)
        except Exception as error:
            fail(error)

    def _complete(self, number: int, kind: int, payload: bytes) -> None:
        if (call := self._calls.get(number)) is None:
            return
        try:
            expected = call.method.response if kind == FrameKind.RESPONSE else Failure
            response = msgspec.msgpack.decode(payload, type=expected)
        except DECODE_ERRORS:
            message = "A member's response can't be read. Run one version on all of them."
            self._fail(number, UnavailableError(message))
            return
        if kind != FrameKind.RESPONSE:
            self._fail(number, response.error())
        elif self._calls.pop(number, None):
            with contextlib.suppress(InvalidStateError):  # Its caller has cancelled it.
                call.future.set_result(response)

    def _fail(self, number: int, error: PotluckError) -> None:
        if call := self._calls.pop(number, None):
            with contextlib.suppress(InvalidStateError):  # Its caller has cancelled it.
                call.future.set_exception(error)


def _encode(method: Method[Any, Any], value: object) -> bytes:
    payload = msgspec.msgpack.encode(value)
    check_size(method.name, payload)
    return payload


def _request(method: Method[Q, Any], payload: bytes) -> Q:
    try:
        return cast(Q, msgspec.msgpack.decode(payload, type=method.request))
    except DECODE_ERRORS:
        raise InvalidRequestError(
            f"That {method.name} request can't be read. Run the same version on every member."
        ) from None
