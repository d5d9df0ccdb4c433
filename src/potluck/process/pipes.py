"""Messages on the pipes between a node and its children."""

import contextlib
import os
import select
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO

Stamped = tuple[float, bytes]  # With when it was sent: all processes share `time.perf_counter`.

_PREFIX = struct.Struct("<Id")
_MOST_READ_BYTES = 1 << 20  # A read allocates all that it asks for, however little it gets.


def write_message(pipe: IO[bytes], body: bytes) -> None:
    pipe.write(_framed(body))
    pipe.flush()


class PipeWriter:
    """Writes messages in order, and never blocks the caller, whatever the reader does.

    Waking a thread for each would add to every hop, so a message goes straight into a pipe that
    has room. Windows can't tell whether one has, and there the thread writes them all.
    """

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._backlog: deque[memoryview] = deque()
        self._closed = False
        self._change = threading.Condition()
        if sys.platform != "win32":
            os.set_blocking(pipe.fileno(), False)
        threading.Thread(target=self._work_off, daemon=True).start()

    def send(self, body: bytes) -> None:
        rest = memoryview(_framed(body))
        with self._change:
            if self._closed:
                return
            if not self._backlog and sys.platform != "win32":
                with contextlib.suppress(OSError):  # Full, or broken as the thread will find.
                    rest = rest[os.write(self._pipe.fileno(), rest) :]
            if rest:
                self._backlog.append(rest)
                self._change.notify()

    def close(self) -> None:
        with self._change:
            self._closed = True
            self._change.notify()

    def _work_off(self) -> None:
        with contextlib.suppress(OSError):
            while rest := self._next():
                while rest:
                    rest = rest[self._write(rest) :]
                with self._change:
                    self._backlog.popleft()
        self.close()
        with contextlib.suppress(OSError):
            self._pipe.close()

    def _next(self) -> memoryview | None:
        with self._change:
            self._change.wait_for(lambda: self._backlog or self._closed)
            return None if self._closed else self._backlog[0]

    def _write(self, data: memoryview) -> int:
        if sys.platform != "win32":
            poll = select.poll()
            poll.register(self._pipe, select.POLLOUT)
            poll.poll()
        try:
            return os.write(self._pipe.fileno(), data)
        except BlockingIOError:
            return 0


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


def _framed(body: bytes) -> bytes:
    return _PREFIX.pack(len(body), time.perf_counter()) + body


def _read(pipe: IO[bytes], length: int) -> bytes | None:
    parts = []
    while length:
        if not (part := pipe.read(min(length, _MOST_READ_BYTES))):
            return None
        parts.append(part)
        length -= len(part)
    return b"".join(parts)
