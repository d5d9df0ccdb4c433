"""A child's line to its node, over standard input and output.

The child ends the moment that its input closes, even in the middle of a batch. The system closes
it however the node ends, so no child outlives its node.
"""

import contextlib
import os
import queue
import select
import struct
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import IO, NoReturn

import msgspec

from potluck.core.units import MIB

# JOINED: Messages on the pipes between a node and its children.

Stamped = tuple[float, bytes]  # With when it was sent: all processes share `time.perf_counter`.

_PREFIX = struct.Struct("<Id")
_MOST_READ_BYTES = 1 << 20  # A read allocates all that it asks for, however little it gets.


def write_message(pipe: IO[bytes], body: bytes) -> None:
    pipe.write(framed(body))
    pipe.flush()


def read_stamped(pipe: IO[bytes]) -> Stamped | None:
    """None once the other end has closed."""
    if (prefix := _read(pipe, _PREFIX.size)) is None:
        return None
    length, sent_s = _PREFIX.unpack(prefix)
    body = _read(pipe, length)
    return None if body is None else (sent_s, body)


def read_message(pipe: IO[bytes]) -> bytes | None:
    message = read_stamped(pipe)
    return message[1] if message else None


def listen(pipe: IO[bytes], hear: Callable[[bytes], None], closed: Callable[[], object]) -> None:
    """Calls back from a thread of its own."""

    def read() -> None:
        while (body := read_message(pipe)) is not None:
            hear(body)
        closed()

    threading.Thread(target=read, daemon=True).start()


def take_standard_input() -> IO[bytes]:
    """For a thread to wait on. On Windows, a read of descriptor 0 can hold up loading a library."""
    private = os.fdopen(os.dup(0), "rb", buffering=0)
    empty = os.open(os.devnull, os.O_RDONLY)
    os.dup2(empty, 0)
    os.close(empty)
    return private


def framed(body: bytes) -> bytes:
    return _PREFIX.pack(len(body), time.perf_counter()) + body


def _read(pipe: IO[bytes], length: int) -> bytes | None:
    parts = []
    while length:
        if not (part := pipe.read(min(length, _MOST_READ_BYTES))):
            return None
        parts.append(part)
        length -= len(part)
    return b"".join(parts)


HEARTBEAT_S = 0.5


class Inbox(ABC):
    @abstractmethod
    def post(self, body: bytes) -> None:
        """From any thread."""

    @abstractmethod
    def get(self) -> Stamped: ...

    @abstractmethod
    def empty(self) -> bool: ...

    def take(self, *, wait: bool) -> list[Stamped]:
        """Everything that has arrived."""
        messages = [self.get()] if wait else []
        while not self.empty():
            messages.append(self.get())
        return messages


class ThreadedInbox(Inbox):
    def __init__(self, pipe: IO[bytes], leave: Callable[[], NoReturn]) -> None:
        self._messages: queue.SimpleQueue[Stamped] = queue.SimpleQueue()
        listen(pipe, lambda body: self._messages.put((time.perf_counter(), body)), leave)

    def post(self, body: bytes) -> None:
        self._messages.put((0.0, body))

    def get(self) -> Stamped:
        return self._messages.get()

    def empty(self) -> bool:
        return self._messages.empty()


if sys.platform == "linux":
    import fcntl

    class DirectInbox(Inbox):
        """The main thread reads the unbuffered pipe itself, which spares every hop a wake-up."""

        def __init__(self, pipe: IO[bytes], leave: Callable[[], NoReturn]) -> None:
            self._pipe = pipe
            self._leave = leave
            self._posted: deque[bytes] = deque()
            self._bell = os.eventfd(0)
            self._news = select.poll()
            self._news.register(pipe, select.POLLIN)
            self._news.register(self._bell, select.POLLIN)
            # A withdrawal is seen in time only if the batches before it fit in the pipe.
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, MIB)
            threading.Thread(target=self._leave_on_hang_up, daemon=True).start()

        def post(self, body: bytes) -> None:
            self._posted.append(body)
            os.eventfd_write(self._bell, 1)

        def get(self) -> Stamped:
            asked_s = time.perf_counter()
            while not self._posted:
                with _waking_politely():
                    has_news = self._pipe_has_news(None)
                if has_news:
                    sent_s, body = read_stamped(self._pipe) or self._leave()
                    # One that was waited for has been travelling until now, and never queued.
                    return sent_s if sent_s < asked_s else time.perf_counter(), body
            return 0.0, self._posted.popleft()

        def empty(self) -> bool:
            return not (self._pipe_has_news(0) or self._posted)

        def _pipe_has_news(self, timeout_ms: int | None) -> bool:
            ready = dict(self._news.poll(timeout_ms))
            if ready.pop(self._bell, None):
                os.eventfd_read(self._bell)
            return bool(ready)

        def _leave_on_hang_up(self) -> None:
            hang_up = select.poll()
            hang_up.register(self._pipe, 0)  # Messages don't wake it.
            hang_up.poll()
            self._leave()

    @contextlib.contextmanager
    def _waking_politely() -> Iterator[None]:
        """A thread that wakes in here waits for a core, instead of seizing it.

        A stage would otherwise stop its node in the middle of handing a batch over, with the
        node's interpreter locked. Its kernels keep the usual policy, to wake at once at barriers.
        """
        changed = _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)
        try:
            yield
        finally:
            if changed:
                _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)

    def _change_policy(old: int, new: int) -> bool:
        with contextlib.suppress(OSError):  # musl has neither call.
            if os.sched_getscheduler(0) == old:
                os.sched_setscheduler(0, new, os.sched_param(0))
                return True
        return False

    open_inbox = DirectInbox
else:
    open_inbox = ThreadedInbox


class Parent:
    """A child uses either `inbox` or `listen`, and does so at once."""

    def __init__(self) -> None:
        # Native code prints to standard output, which must not reach the pipe.
        self._output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._input = take_standard_input()
        self._writing = threading.Lock()

    @cached_property
    def inbox(self) -> Inbox:
        return open_inbox(self._input, self.leave)

    def listen(self, hear: Callable[[bytes], None]) -> None:
        listen(self._input, hear, self.leave)

    def send(self, message: object) -> None:
        self.send_bytes(msgspec.msgpack.encode(message))

    def send_bytes(self, body: bytes) -> None:
        try:
            with self._writing:
                write_message(self._output, body)
        except OSError:
            self.leave()

    def start_heartbeat(self) -> None:
        def beat() -> None:
            while True:
                self.send_bytes(b"")
                time.sleep(HEARTBEAT_S)

        threading.Thread(target=beat, daemon=True).start()

    @staticmethod
    def leave() -> NoReturn:
        os._exit(0)
