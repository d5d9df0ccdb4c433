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
from contextlib import suppress

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.hardware import Link
from potluck.mesh.addresses import Address
from potluck.mesh.protocol import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, Frame, FrameKind
from potluck.mesh.transport import BATCH_BYTES, WINDOW_BYTES, Priority, Put

# JOINED: One connection to another node, and what has been measured on it.

_ASSUMED_BYTES_PER_S = 12.5e6  # Until the first probe, a moment after connecting.
_TYPICAL_MESSAGE_BYTES = 64 << 10  # Between one token's activations and a prompt chunk's.
_PROBE_BYTES = (32 << 10, MAX_PAYLOAD_BYTES, *[4 * MAX_PAYLOAD_BYTES] * 3)  # Within the window.
_PROBE_ENOUGH_S = 0.05
_PROBE_TIMEOUT_S = 3.0


class Connection:
    def __init__(
        self, wire_id: int, put: Put, release: Callable[[], object], remote: Address, dialled: bool
    ) -> None:
        self.id = wire_id
        self.remote = remote  # Where the other node listens.
        self.dialled = dialled  # By us.
        self.dead = False  # For good: a wire is never revived.
        self.bulk: Connection | None = None  # The connection for transfers along the same path.
        self.silent_s = 0.0  # Since the last round trip, counting only time in which we ran.
        self.unpinged_s = 0.0
        self.probed_at = 0.0
        self.round_trips_s: deque[float] = deque(maxlen=16)
        self.rates: deque[float] = deque(maxlen=3)  # Bytes a second, from the last probes.
        self._put = put
        self._release = release
        self._probe_stamp = 0
        self._probe_s = 0.0
        self._probe_done = threading.Event()

    def put(self, frame: Frame, lane: Priority = Priority.CONTROL, express: bool = True) -> None:
        if not self.dead:
            try:
                self._put(frame, lane, express)
            except ConnectionError:
                self.dead = True

    def close(self) -> None:
        if not self.dialled:  # zenoh can't hang up on one caller, so ask it to.
            with suppress(ConnectionError):
                self._put(Frame(FrameKind.BYE), Priority.CONTROL, True)
        self.dead = True
        self._probe_done.set()
        self._release()

    @property
    def works(self) -> bool:
        return bool(self.round_trips_s) and not self.dead

    def link(self) -> Link:
        # A busy CPU or a full queue only ever adds time, so the best sample is the path's own.
        bytes_per_s = max(self.rates.copy(), default=_ASSUMED_BYTES_PER_S)
        return Link(min(self.round_trips_s.copy()) * 500, bytes_per_s)

    def cost_ms(self) -> float:
        link = self.link()
        return link.latency_ms + _TYPICAL_MESSAGE_BYTES / link.bytes_per_s * 1000

    def ping(self, bond: int) -> None:
        self.unpinged_s = 0.0
        self.put(Frame(FrameKind.PING, time.perf_counter_ns(), bond))

    def on_pong(self, stamp_ns: int) -> None:
        elapsed_s = (time.perf_counter_ns() - stamp_ns) / 1e9
        if elapsed_s <= 0:  # It answers no ping of ours.
            return
        self.silent_s = 0.0
        if stamp_ns == self._probe_stamp:
            self._probe_s = elapsed_s
            self._probe_done.set()
        else:
            self.round_trips_s.append(elapsed_s)

    def probe(self, bond: int) -> None:
        """Times ever larger bursts, at the lowest priority, until one takes long enough. Blocks."""
        best = 0.0
        for size in _PROBE_BYTES:
            round_trip_s = self.link().latency_ms / 500
            filler = Frame(FrameKind.FILLER, payload=bytes(min(size, MAX_PAYLOAD_BYTES)))
            self._probe_done.clear()
            self._probe_stamp = time.perf_counter_ns()
            for _ in range(size // len(filler.payload)):
                self.put(filler, Priority.BULK)
            self.put(Frame(FrameKind.PING, self._probe_stamp, bond), Priority.BULK)
            if self.dead or not self._probe_done.wait(_PROBE_TIMEOUT_S):
                best = best or size / _PROBE_TIMEOUT_S
                break
            # The floor keeps jitter in the round trip from passing for a very fast link.
            transfer_s = max(self._probe_s - round_trip_s, self._probe_s / 4, 1e-6)
            best = max(best, min(size / transfer_s, WINDOW_BYTES / round_trip_s))
            # TCP's slow start alone costs a few round trips, and one slow burst may be bad luck.
            if transfer_s > _PROBE_ENOUGH_S + 3 * round_trip_s and size > _PROBE_BYTES[0]:
                break
        self.probed_at = time.monotonic()
        self.rates.append(best)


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
    def __init__(self, peer_name: str, lane: Priority, deliver: Callable[[Frame], None]) -> None:
        self._peer_name = peer_name
        self._lane = lane
        self._deliver = deliver
        self._closed = False
        self.used_at = float("-inf")

        self._send_lock = threading.Lock()
        self.wire: Connection | None = None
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

    def send(self, kind: FrameKind, name: bytes, payload: bytes, token: int = 0) -> None:
        with self._send_lock:
            if self._closed or self.overflowed:
                raise UnavailableError(f"{self._peer_name} has left the cluster.")
            if self.backlog_bytes + len(payload) > MAX_BACKLOG_BYTES:
                self.overflowed = kind == FrameKind.MESSAGE
                raise UnavailableError(
                    f"{self._peer_name} isn't keeping up: {self.backlog_bytes >> 20} MB are "
                    "waiting for it. Check its link with `potluck doctor`."
                )
            rest: bytes | memoryview = payload
            while len(rest) > MAX_PAYLOAD_BYTES:
                view = memoryview(rest)
                self._push(
                    Frame(FrameKind.PART, self._next_number, payload=view[:MAX_PAYLOAD_BYTES])
                )
                rest = view[MAX_PAYLOAD_BYTES:]
            self._push(Frame(kind, self._next_number, token, 0, name, rest))
            self._write()
            self.used_at = time.monotonic()

    def use(self, wire: Connection | None) -> None:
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

    def receive(self, wire: Connection, frame: Frame) -> None:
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
                wire.put(Frame(FrameKind.ACK, ack=self.received))

    def close(self) -> None:
        with self._send_lock:
            self._closed = True
            self._unsent.clear()
            self._in_flight.clear()
            self.backlog_bytes = 0

    def _assemble(self, frame: Frame) -> None:
        if frame.kind == FrameKind.PART:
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
