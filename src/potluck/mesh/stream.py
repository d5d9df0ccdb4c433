"""Ordered, lossless delivery to one peer over connections that may be swapped at any moment.

- Frames are numbered, and kept until acknowledged. A new connection is sent all of those again, so
  none ever sees a gap. The receiver takes only the next number, so repeats vanish.
- Everything unacknowledged fits in zenoh's queue, so a write never waits; the rest stays here until
  an acknowledgement makes room. This matters beyond the caller: closing a connection on which a
  write is waiting stalls zenoh's other connections too.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.mesh.frames import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, Frame, Kind
from potluck.mesh.sessions import BATCH_BYTES, WINDOW_BYTES, Lane
from potluck.mesh.wire import Wire

MAX_BACKLOG_BYTES = 8 * MAX_MESSAGE_BYTES
_OVERHEAD_BYTES = 512  # More than a frame's header and name.
_EXPRESS_BELOW_BYTES = WINDOW_BYTES * 2 // 3
_ACK_EVERY_BYTES = WINDOW_BYTES // 3


def check_size(name: str, payload: bytes) -> None:
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InvalidRequestError(
            f"{name} has {len(payload):,} bytes, and the mesh carries at most "
            f"{MAX_MESSAGE_BYTES:,} at once. Send it in pieces."
        )


class Stream:
    def __init__(self, peer_name: str, lane: Lane, deliver: Callable[[Frame], None]) -> None:
        self._peer_name = peer_name
        self._lane = lane
        self._deliver = deliver
        self._closed = False
        self.used_at = float("-inf")

        self._send_lock = threading.Lock()
        self.wire: Wire | None = None
        self.backlog_bytes = 0
        self.overflowed = False  # A message was refused, so the other side must learn of a gap.
        self._next_number = 0
        self._unsent: deque[Frame] = deque()
        self._in_flight: deque[tuple[Frame, int]] = deque()  # With the room each takes in zenoh.
        self._room_taken = 0
        self._room_since_ack = 0

        self._receive_lock = threading.Lock()
        self.received = 0
        self._parts: list[bytes | memoryview] = []

    def send(self, kind: Kind, name: bytes, payload: bytes, token: int = 0) -> None:
        with self._send_lock:
            if self._closed or self.overflowed:
                raise UnavailableError(f"{self._peer_name} has left the cluster.")
            if self.backlog_bytes + len(payload) > MAX_BACKLOG_BYTES:
                self.overflowed = kind == Kind.MESSAGE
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
            self._write()
            self.used_at = time.monotonic()

    def use(self, wire: Wire | None) -> None:
        with self._send_lock:
            if wire is not self.wire and not self._closed:
                self.wire = wire
                self._unsent.extendleft(frame for frame, _ in reversed(self._in_flight))
                self._in_flight.clear()
                self._room_taken = 0
                self._write()

    def acknowledge(self, received: int) -> None:
        with self._send_lock:
            while self._in_flight and self._in_flight[0][0].number < received:
                frame, room = self._in_flight.popleft()
                self._room_taken -= room
                self.backlog_bytes -= len(frame.payload) + _OVERHEAD_BYTES
            self._write()

    def receive(self, wire: Wire, frame: Frame) -> None:
        with self._receive_lock:
            if self._closed:
                return
            is_next = frame.number == self.received
            size = len(self._parts) * MAX_PAYLOAD_BYTES + len(frame.payload)
            if frame.number > self.received or (is_next and size > MAX_MESSAGE_BYTES):
                wire.dead = True  # It lost a frame, or the message is too long.
                return
            if is_next:
                self.received += 1
                self.used_at = time.monotonic()
                self._assemble(frame)
            if frame.ack:
                wire.put(Frame(Kind.ACK, ack=self.received))

    def close(self) -> None:
        with self._send_lock:
            self._closed = True
            self._unsent.clear()
            self._in_flight.clear()
            self.backlog_bytes = 0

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
        self.backlog_bytes += len(frame.payload) + _OVERHEAD_BYTES
        self._unsent.append(frame)

    def _write(self) -> None:
        while self._unsent and self.wire:
            size = len(self._unsent[0].payload) + _OVERHEAD_BYTES
            # An express frame has its batches to itself. In a rush, small frames share batches,
            # which at worst stay half empty.
            express = self._room_taken < _EXPRESS_BELOW_BYTES or 2 * size > BATCH_BYTES
            room = -(-size // BATCH_BYTES) * BATCH_BYTES if express else 2 * size
            if self._room_taken + room > WINDOW_BYTES:
                return
            frame = self._unsent.popleft()
            self._in_flight.append((frame, room))
            self._room_taken += room
            self._room_since_ack += room
            if self._room_since_ack >= _ACK_EVERY_BYTES:
                self._room_since_ack = 0
                frame = frame._replace(ack=1)
            self.wire.put(frame, self._lane, express)
