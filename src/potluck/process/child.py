"""A child's side of the pipes to its node, and how messages are framed on them.

The pipes are the child's standard input and output. The child ends the moment that its input
closes, even in the middle of a batch. The system closes it however the node ends, so no child
outlives its node.

A message's body is never copied in user space. It is written from the parts that its sender has,
and read straight into one `bytes` object.
"""

import contextlib
import io
import os
import queue
import select
import struct
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import IO, Any, NoReturn

import msgspec

from potluck.core.errors import Failure, PotluckError
from potluck.core.units import MIB

HEARTBEAT_S = 0.5

Buffer = bytes | memoryview  # A view must be of single bytes, so that its length is its size.
Stamped = tuple[float, bytes]  # A body, and a `time.perf_counter`, which all processes share.

_PREFIX = struct.Struct("<Id")  # The body's length, and when it was sent.


def framed(parts: Sequence[Buffer]) -> list[Buffer]:
    """What to write for the message whose body is these parts, one after another."""
    return [_PREFIX.pack(sum(map(len, parts)), time.perf_counter()), *parts]


def write_some(pipe: IO[bytes], buffers: list[Buffer]) -> None:
    """Makes one system call, and drops from `buffers` what it wrote."""
    if sys.platform == "win32":  # It has no gathering write.
        written = os.write(pipe.fileno(), buffers[0])
    else:
        written = os.writev(pipe.fileno(), buffers)
    while buffers and written >= len(buffers[0]):
        written -= len(buffers.pop(0))
    if written:
        buffers[0] = memoryview(buffers[0])[written:]


def write_message(pipe: IO[bytes], *parts: Buffer) -> None:
    """Blocks until the pipe has taken all of it."""
    buffers = framed(parts)
    while buffers:
        write_some(pipe, buffers)


def read_message(pipe: IO[bytes]) -> bytes | None:
    """The next body from a buffered pipe, or None once the other end has closed."""
    message = _read_stamped(pipe)
    return message[1] if message else None


def _read_stamped(pipe: IO[bytes]) -> Stamped | None:
    if len(prefix := pipe.read(_PREFIX.size)) < _PREFIX.size:
        return None
    length, sent_s = _PREFIX.unpack(prefix)
    body = pipe.read(length)
    return (sent_s, body) if len(body) == length else None


def _listen(
    pipe: io.FileIO, on_message: Callable[[bytes], None], on_close: Callable[[], object]
) -> None:
    def read() -> None:
        buffered = io.BufferedReader(pipe)
        while (body := read_message(buffered)) is not None:
            on_message(body)
        on_close()

    threading.Thread(target=read, daemon=True).start()


def take_standard_input() -> io.FileIO:
    """For a thread to wait on. On Windows, a read of descriptor 0 can hold up loading a library."""
    private = io.FileIO(os.dup(0))
    empty = os.open(os.devnull, os.O_RDONLY)
    os.dup2(empty, 0)
    os.close(empty)
    return private


class Inbox(ABC):
    """The messages for a child's main thread, from its node and from its other threads."""

    @abstractmethod
    def post(self, body: bytes) -> None:
        """Adds a message from any thread, and wakes the main one."""

    @abstractmethod
    def get(self) -> Stamped:
        """Waits for the next message, and gives it with the time at which it arrived."""

    @abstractmethod
    def empty(self) -> bool:
        """Whether `get` would have to wait."""

    def take(self, *, wait: bool) -> list[Stamped]:
        """Everything that has arrived. With `wait`, that is at least one message."""
        messages = [self.get()] if wait else []
        while not self.empty():
            messages.append(self.get())
        return messages


class ThreadedInbox(Inbox):
    """A thread reads the pipe into a queue, which works on every system."""

    def __init__(self, pipe: io.FileIO, leave: Callable[[], NoReturn]) -> None:
        self._messages: queue.SimpleQueue[Stamped] = queue.SimpleQueue()
        _listen(pipe, lambda body: self._messages.put((time.perf_counter(), body)), leave)

    def post(self, body: bytes) -> None:
        self._messages.put((time.perf_counter(), body))

    def get(self) -> Stamped:
        return self._messages.get()

    def empty(self) -> bool:
        return self._messages.empty()


if sys.platform == "linux":
    import fcntl

    class DirectInbox(Inbox):
        """The main thread reads the pipe itself, which spares every hop a thread's wake-up."""

        def __init__(self, pipe: io.FileIO, leave: Callable[[], NoReturn]) -> None:
            # With a buffer of one byte, a read fills its result and never reads ahead. So the
            # next message is still in the pipe, where `poll` sees it.
            self._pipe = io.BufferedReader(pipe, buffer_size=1)
            self._leave = leave
            self._posted: deque[Stamped] = deque()
            self._post_event = os.eventfd(0)
            self._poller = select.poll()
            self._poller.register(pipe, select.POLLIN)
            self._poller.register(self._post_event, select.POLLIN)
            # A cancellation is seen in time only if the batches before it fit in the pipe.
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, MIB)
            threading.Thread(target=self._leave_on_hang_up, daemon=True).start()

        def post(self, body: bytes) -> None:
            self._posted.append((time.perf_counter(), body))
            os.eventfd_write(self._post_event, 1)

        def get(self) -> Stamped:
            asked_s = time.perf_counter()
            while not self._posted:
                is_readable = self._poll(0)
                if not (is_readable or self._posted):
                    is_readable = self._wait()
                if is_readable:
                    sent_s, body = _read_stamped(self._pipe) or self._leave()
                    # One that was waited for has been travelling until now, and never queued.
                    return sent_s if sent_s < asked_s else time.perf_counter(), body
            return self._posted.popleft()

        def empty(self) -> bool:
            return not (self._poll(0) or self._posted)

        def _wait(self) -> bool:
            """Under SCHED_BATCH, a thread that wakes waits for a core and doesn't preempt another.

            A stage would otherwise stop its node in the middle of handing a batch over, with the
            node's interpreter locked. Kernels keep the usual policy, to wake at once at barriers.
            """
            changed = _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)
            try:
                return self._poll(None)
            finally:
                if changed:
                    _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)

        def _poll(self, timeout_ms: int | None) -> bool:
            """Whether the pipe is readable. It clears the event, so check `_posted` afterwards."""
            ready = dict(self._poller.poll(timeout_ms))
            if ready.pop(self._post_event, None):
                os.eventfd_read(self._post_event)
            return bool(ready)

        def _leave_on_hang_up(self) -> None:
            hang_up = select.poll()
            hang_up.register(self._pipe, 0)  # Messages don't wake it.
            hang_up.poll()
            self._leave()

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
    """The node, as its child sees it. Any thread may send.

    A child uses either `inbox` or `listen`, and does so at once, since they are what notices that
    the node has gone.
    """

    def __init__(self) -> None:
        # Native code prints to standard output, which must not reach the pipe.
        self._output = io.FileIO(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._input = take_standard_input()
        self._writing = threading.Lock()

    @cached_property
    def inbox(self) -> Inbox:
        return open_inbox(self._input, self.leave)

    def listen(self, on_message: Callable[[bytes], None]) -> None:
        """Calls back from a thread of its own."""
        _listen(self._input, on_message, self.leave)

    def send(self, message: object) -> None:
        self.send_bytes(msgspec.msgpack.encode(message))

    def send_bytes(self, *parts: Buffer) -> None:
        """Sends the parts as one message. A message without any is a heartbeat."""
        try:
            with self._writing:
                write_message(self._output, *parts)
        except OSError:
            self.leave()

    def start_heartbeat(self, on_beat: Callable[[], None] = lambda: None) -> None:
        def beat() -> None:
            while True:
                self.send_bytes()
                time.sleep(HEARTBEAT_S)
                on_beat()

        threading.Thread(target=beat, daemon=True).start()

    @staticmethod
    def leave() -> NoReturn:
        os._exit(0)


class Reply(msgspec.Struct, frozen=True):
    """The only message of a child that answers one request: its result, or why it has none."""

    value: object = None
    failure: Failure | None = None


def answer_once(request_type: Any, handler: Callable[[Any], object]) -> NoReturn:
    """The whole life of a child that `supervisor.ask_once` starts."""
    parent = Parent()
    request = msgspec.msgpack.decode(parent.inbox.get()[1], type=request_type)
    try:
        parent.send(Reply(handler(request)))
    except PotluckError as error:
        parent.send(Reply(failure=error.failure()))
    parent.leave()
