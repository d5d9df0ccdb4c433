"""Ordered, lossless delivery to one peer over connections that may be swapped at any moment.

- Frames are numbered, and kept until acknowledged. A new connection is sent all of those again, so
  none ever sees a gap. The receiver takes only the next number, so repeats vanish.
- `send` never waits for the network. It writes directly only while everything unacknowledged fits
  in zenoh's queue; beyond that a thread writes, one for each connection that needs it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from potluck.core.errors import UnavailableError
from potluck.mesh.frames import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, Frame, Kind
from potluck.mesh.sessions import BATCH_BYTES, QUEUE_BATCHES, Lane
from potluck.mesh.wire import Wire

MAX_BACKLOG_BYTES = 8 * MAX_MESSAGE_BYTES
_FRAME_OVERHEAD_BYTES = 512  # So that empty messages are bounded too.
_DIRECT_BATCHES = QUEUE_BATCHES - 2
_ACK_BATCHES = _DIRECT_BATCHES // 2
_WRITER_IDLE_S = 2.0


class Stream:
    def __init__(self, peer_name: str, lane: Lane, deliver: Callable[[Frame], None]) -> None:
        self._peer_name = peer_name
        self._lane = lane
        self._deliver = deliver
        self._closed = False
        self.used_at = float("-inf")

        self._send_lock = threading.Lock()
        self._queued = threading.Condition(self._send_lock)
        self.wire: Wire | None = None
        self._writer: threading.Thread | None = None
        self._writing = False
        self._next_number = 0
        self._unsent: deque[Frame] = deque()
        self._unacknowledged: deque[Frame] = deque()
        self._unacknowledged_batches = 0
        self.backlog_bytes = 0

        self._receive_lock = threading.Lock()
        self.received = 0
        self._batches_since_ack = 0
        self._parts: list[bytes | memoryview] = []

    def send(self, kind: Kind, name: bytes, payload: bytes, token: int = 0) -> None:
        with self._send_lock:
            if self._closed:
                raise UnavailableError(f"{self._peer_name} has left the cluster.")
            if self.backlog_bytes + len(payload) > MAX_BACKLOG_BYTES:
                raise UnavailableError(
                    f"{self._peer_name} isn't keeping up: {self.backlog_bytes >> 20} MB are "
                    "waiting for it. Check its link with `potluck doctor`."
                )
            rest: bytes | memoryview = payload
            while len(rest) > MAX_PAYLOAD_BYTES:
                view = memoryview(rest)
                self._push(Frame(Kind.PART, self._next_number, payload=view[:MAX_PAYLOAD_BYTES]))
                rest = view[MAX_PAYLOAD_BYTES:]
            self._push(Frame(kind, self._next_number, token, 0, name, rest))
            self.used_at = time.monotonic()

    def use(self, wire: Wire | None) -> None:
        with self._send_lock:
            if wire is self.wire or self._closed:
                return
            self.wire = wire
            self._unsent.extendleft(reversed(self._unacknowledged))
            self._unacknowledged.clear()
            self._unacknowledged_batches = 0
            self._dismiss_writer()  # It may be stuck on the old connection.
            if self._unsent:
                self._wake_writer()

    def acknowledge(self, received: int) -> None:
        with self._send_lock:
            while self._unacknowledged and self._unacknowledged[0].number < received:
                frame = self._unacknowledged.popleft()
                self._unacknowledged_batches -= _batches(frame)
                self.backlog_bytes -= len(frame.payload) + _FRAME_OVERHEAD_BYTES

    def receive(self, wire: Wire, frame: Frame) -> None:
        with self._receive_lock:
            if self._closed:
                return
            if frame.number > self.received or (
                len(self._parts) * MAX_PAYLOAD_BYTES >= MAX_MESSAGE_BYTES
                and frame.number == self.received
            ):
                wire.dead = True  # It lost a frame, or the message is too long.
                return
            if frame.number == self.received:
                self.received += 1
                self.used_at = time.monotonic()
                self._assemble(frame)
            self._batches_since_ack += _batches(frame)
            if self._batches_since_ack >= _ACK_BATCHES:
                self._batches_since_ack = 0
                wire.put(Frame(Kind.ACK, received=self.received))

    def close(self) -> None:
        with self._send_lock:
            self._closed = True
            self._unsent.clear()
            self._unacknowledged.clear()
            self.backlog_bytes = 0
            self._dismiss_writer()

    @property
    def flushed(self) -> bool:
        return not (self._unsent or self._writing)

    def _assemble(self, frame: Frame) -> None:
        if frame.kind == Kind.PART:
            self._parts.append(frame.payload)
            return
        if self._parts:
            frame = frame._replace(payload=b"".join([*self._parts, frame.payload]))
            self._parts.clear()
        self._deliver(frame)

    def _push(self, frame: Frame) -> None:
        self._next_number += 1
        self.backlog_bytes += len(frame.payload) + _FRAME_OVERHEAD_BYTES
        fits = self._unacknowledged_batches + _batches(frame) <= _DIRECT_BATCHES
        if self.wire and fits and self.flushed:
            self._track(frame)
            self.wire.put(frame, self._lane)
        else:
            self._unsent.append(frame)
            self._wake_writer()

    def _track(self, frame: Frame) -> None:
        self._unacknowledged.append(frame)
        self._unacknowledged_batches += _batches(frame)

    def _wake_writer(self) -> None:
        if self._writer:
            self._queued.notify_all()
        elif self.wire:
            self._writer = threading.Thread(
                target=self._write, args=(self.wire,), name="mesh-writer", daemon=True
            )
            self._writer.start()

    def _dismiss_writer(self) -> None:
        self._writer, self._writing = None, False
        self._queued.notify_all()

    def _write(self, wire: Wire) -> None:
        me = threading.current_thread()
        while True:
            with self._send_lock:
                if self._writer is me:
                    self._writing = False
                self._queued.wait_for(
                    lambda: self._unsent or self._writer is not me, _WRITER_IDLE_S
                )
                if self._writer is not me:
                    return
                if not self._unsent:
                    self._writer = None
                    return
                frame = self._unsent.popleft()
                self._track(frame)
                self._writing = True
            wire.put(frame, self._lane)


def _batches(frame: Frame) -> int:
    return 1 + len(frame.payload) // BATCH_BYTES
