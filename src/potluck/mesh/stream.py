"""Ordered, lossless delivery to one peer, over connections that may be swapped at any moment.

- Frames are numbered, and kept until acknowledged. A new connection is sent all of those again, so
  none ever sees a gap. The receiver takes only the next number, so repeats vanish.
- Everything unacknowledged fits in zenoh's queue, so a write never waits; the rest stays here until
  an acknowledgement makes room. This matters beyond the caller: closing a connection on which a
  write is waiting stalls zenoh's other connections too.
- A message reaches its handler on the network thread that it arrived on, with no queue between.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.hardware import Link
from potluck.mesh.addresses import Address
from potluck.mesh.protocol import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, Frame, FrameKind
from potluck.mesh.transport import BATCH_BYTES, WINDOW_BYTES, Priority, Put

MAX_BACKLOG_BYTES = 8 * MAX_MESSAGE_BYTES
_OVERHEAD_BYTES = 512  # This is more than a frame's header and name take.
_EXPRESS_BELOW_BYTES = WINDOW_BYTES * 2 // 3
_ACK_EVERY_BYTES = WINDOW_BYTES // 3

_ASSUMED_BYTES_PER_S = 12.5e6  # 100 Mbit/s is assumed until the first probe, a moment later.
_TYPICAL_MESSAGE_BYTES = 64 << 10  # It lies between a decode step's activations and a prefill's.
_PROBE_BYTES = (32 << 10, MAX_PAYLOAD_BYTES, *[4 * MAX_PAYLOAD_BYTES] * 3)  # Each fits the window.
_PROBE_ENOUGH_S = 0.05
_PROBE_TIMEOUT_S = 3.0


def check_size(name: str, payload: bytes) -> None:
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InvalidRequestError(
            f"{name} has {len(payload):,} bytes, and the mesh carries at most "
            f"{MAX_MESSAGE_BYTES:,} at once. Send it in pieces."
        )


@dataclass(eq=False)
class Stream:
    """Both directions of one numbered sequence of frames between this node and a peer.

    `on_message(channel, payload)` is given each message, and `on_frame` whatever else arrives.
    Sending and receiving have a lock each, so a handler may send.
    """

    _peer_name: str
    _priority: Priority
    _on_message: Callable[[bytes, bytes], None]
    _on_frame: Callable[["Stream", Frame], None]

    def __post_init__(self) -> None:
        self._closed = False
        self.used_at = float("-inf")

        self._send_lock = threading.Lock()
        self.connection: Connection | None = None
        self.backlog_bytes = 0
        self.overflowed = False  # A message was refused, so the other side must learn of a gap.
        self._next_number = 0
        self._unsent: deque[Frame] = deque()
        self._in_flight: deque[tuple[Frame, int]] = deque()  # With its share of the window.
        self._window_used = 0
        self._sent_since_ack = 0

        self._receive_lock = threading.Lock()
        self.received = 0
        self._parts: list[bytes | memoryview] = []

    def send(self, kind: FrameKind, name: bytes, payload: bytes, tag: int = 0) -> None:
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
                part, rest = view[:MAX_PAYLOAD_BYTES], view[MAX_PAYLOAD_BYTES:]
                self._enqueue(Frame(FrameKind.PART, self._next_number, payload=part))
            self._enqueue(Frame(kind, self._next_number, tag, 0, name, rest))
            self._write()
            self.used_at = time.monotonic()

    def receive(self, connection: "Connection", frame: Frame) -> None:
        with self._receive_lock:
            if self._closed:
                return
            is_next = frame.number == self.received
            size = len(self._parts) * MAX_PAYLOAD_BYTES + len(frame.payload)
            if frame.number > self.received or (is_next and size > MAX_MESSAGE_BYTES):
                connection.dead = True  # It lost a frame, or the message is too long.
                return
            if is_next:
                self.received += 1
                self.used_at = time.monotonic()
                if self._parts and frame.kind != FrameKind.PART:
                    frame = frame._replace(payload=b"".join([*self._parts, frame.payload]))
                    self._parts.clear()
                if frame.kind == FrameKind.MESSAGE:
                    self._on_message(frame.name, bytes(frame.payload))  # This copies nothing.
                elif frame.kind == FrameKind.PART:
                    self._parts.append(frame.payload)
                else:
                    self._on_frame(self, frame)
            if frame.ack:
                connection.put(Frame(FrameKind.ACK, ack=self.received))

    def acknowledge(self, received: int) -> None:
        """Notes that the peer has that many frames, and sends what then fits the window."""
        with self._send_lock:
            while self._in_flight and self._in_flight[0][0].number < received:
                frame, share = self._in_flight.popleft()
                self._window_used -= share
                self.backlog_bytes -= len(frame.payload) + _OVERHEAD_BYTES
            self._write()

    def use(self, connection: "Connection | None") -> None:
        """Moves to another connection, and sends it everything that is unacknowledged."""
        with self._send_lock:
            if connection is not self.connection and not self._closed:
                self.connection = connection
                self._unsent.extendleft(frame for frame, _ in reversed(self._in_flight))
                self._in_flight.clear()
                self._window_used = 0
                self._write()

    def close(self) -> None:
        with self._send_lock:
            self._closed = True
            self._unsent.clear()
            self._in_flight.clear()
            self.backlog_bytes = 0

    def _enqueue(self, frame: Frame) -> None:
        self._next_number += 1
        self.backlog_bytes += len(frame.payload) + _OVERHEAD_BYTES
        self._unsent.append(frame)

    def _write(self) -> None:
        while self._unsent and self.connection:
            size = len(self._unsent[0].payload) + _OVERHEAD_BYTES
            # An express frame takes whole batches. When the window is filling up, small frames
            # share batches instead, which at worst stay half empty.
            express = self._window_used < _EXPRESS_BELOW_BYTES or 2 * size > BATCH_BYTES
            share = -(-size // BATCH_BYTES) * BATCH_BYTES if express else 2 * size
            if self._window_used + share > WINDOW_BYTES:
                return
            frame = self._unsent.popleft()
            self._in_flight.append((frame, share))
            self._window_used += share
            self._sent_since_ack += share
            if self._sent_since_ack >= _ACK_EVERY_BYTES:
                self._sent_since_ack = 0
                frame = frame._replace(ack=1)
            self.connection.put(frame, self._priority, express)


@dataclass(eq=False)
class Connection:
    """One TLS connection to another node, with its measured latency and bandwidth.

    Once the handshake has given it a `stream`, that stream's frames go straight there. All other
    frames go to `on_control`. A dead connection is never revived.
    """

    id: int
    remote: Address  # Where the other node listens.
    _put: Put
    _on_control: Callable[["Connection", Frame], None]
    _on_close: Callable[[], object]
    dialled: bool  # Whether this node dialled it.

    def __post_init__(self) -> None:
        self.dead = False
        self.stream: Stream | None = None
        self.bulk: Connection | None = None  # The bulk connection along the same path.
        self.silent_s = 0.0  # Since the last round trip, counting only time in which this node ran.
        self.unpinged_s = 0.0
        self.probed_at = 0.0
        self.round_trips_s: deque[float] = deque(maxlen=16)
        self.rates: deque[float] = deque(maxlen=3)  # In bytes a second, from the latest probes.
        self._probe_sent_ns = 0
        self._probe_s = 0.0
        self._probe_done = threading.Event()

    def put(
        self, frame: Frame, priority: Priority = Priority.CONTROL, express: bool = True
    ) -> None:
        if not self.dead:
            try:
                self._put(frame, priority, express)
            except ConnectionError:
                self.dead = True

    def receive(self, frame: Frame) -> None:
        if self.dead:
            return
        if self.stream and frame.kind >= FrameKind.PART:
            self.stream.receive(self, frame)
        elif self.stream and frame.kind == FrameKind.ACK:
            self.silent_s = 0.0  # A long transfer may hold pings up.
            self.stream.acknowledge(frame.ack)
        else:
            self._on_control(self, frame)

    def close(self) -> None:
        if not self.dialled:  # zenoh's listener can't close one connection, so the dialler must.
            with suppress(ConnectionError):
                self._put(Frame(FrameKind.BYE), Priority.CONTROL, True)
        self.dead = True
        self._probe_done.set()
        self._on_close()

    @property
    def works(self) -> bool:
        return bool(self.round_trips_s) and not self.dead

    def link(self) -> Link:
        # A busy CPU or a full queue only ever adds time, so the best sample is the path's own.
        bytes_per_s = max(self.rates.copy(), default=_ASSUMED_BYTES_PER_S)
        return Link(min(self.round_trips_s.copy()) / 2 * 1000, bytes_per_s)

    def cost_ms(self) -> float:
        """How long a typical message takes, by which connections are compared."""
        link = self.link()
        return link.latency_ms + _TYPICAL_MESSAGE_BYTES / link.bytes_per_s * 1000

    def ping(self, session_id: int) -> None:
        self.unpinged_s = 0.0
        self.put(Frame(FrameKind.PING, time.perf_counter_ns(), session_id))

    def on_pong(self, sent_ns: int) -> None:
        elapsed_s = (time.perf_counter_ns() - sent_ns) / 1e9
        if elapsed_s <= 0:  # No ping of this node's can have that time.
            return
        self.silent_s = 0.0
        if sent_ns == self._probe_sent_ns:
            self._probe_s = elapsed_s
            self._probe_done.set()
        else:
            self.round_trips_s.append(elapsed_s)

    def probe(self, session_id: int) -> None:
        """Measures bandwidth with ever larger bursts, until one takes long enough. Blocks."""
        best = 0.0
        for size in _PROBE_BYTES:
            round_trip_s = min(self.round_trips_s.copy())
            filler = Frame(FrameKind.FILLER, payload=bytes(min(size, MAX_PAYLOAD_BYTES)))
            self._probe_done.clear()
            self._probe_sent_ns = time.perf_counter_ns()
            for _ in range(size // len(filler.payload)):
                self.put(filler, Priority.BULK)
            self.put(Frame(FrameKind.PING, self._probe_sent_ns, session_id), Priority.BULK)
            if self.dead or not self._probe_done.wait(_PROBE_TIMEOUT_S):
                best = best or size / _PROBE_TIMEOUT_S
                break
            # The floor keeps jitter in the round trip from passing for a very fast link.
            transfer_s = max(self._probe_s - round_trip_s, self._probe_s / 4, 1e-6)
            best = max(best, min(size / transfer_s, WINDOW_BYTES / round_trip_s))
            # TCP's slow start alone costs a few round trips, and one slow burst may be an outlier.
            if transfer_s > _PROBE_ENOUGH_S + 3 * round_trip_s and size > _PROBE_BYTES[0]:
                break
        self.probed_at = time.monotonic()
        self.rates.append(best)
