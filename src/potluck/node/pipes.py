"""Messages on the pipes between a node and its children."""

import contextlib
import os
import select
import struct
import sys
import threading
from collections import deque
from typing import IO

_LENGTH = struct.Struct("<I")


def write_message(pipe: IO[bytes], body: bytes) -> None:
    pipe.write(_LENGTH.pack(len(body)) + body)
    pipe.flush()


class Outbox:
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
        rest = memoryview(_LENGTH.pack(len(body)) + body)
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


def read_message(pipe: IO[bytes]) -> bytes | None:
    """None once the other end has closed."""
    prefix = pipe.read(_LENGTH.size)
    if len(prefix) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(prefix)
    body = pipe.read(length)
    return body if len(body) == length else None


def take_standard_input() -> IO[bytes]:
    """For a thread to wait on. On Windows, a read of descriptor 0 can hold up loading a library."""
    private = os.fdopen(os.dup(0), "rb")
    empty = os.open(os.devnull, os.O_RDONLY)
    os.dup2(empty, 0)
    os.close(empty)
    return private
