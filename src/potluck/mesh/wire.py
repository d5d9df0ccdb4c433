"""One connection to another node, and what has been measured on it."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from potluck.core.hardware import Link
from potluck.mesh.addresses import Address
from potluck.mesh.frames import MAX_PAYLOAD_BYTES, Frame, Kind
from potluck.mesh.sessions import WINDOW_BYTES, Lane, Put

_ASSUMED_BYTES_PER_S = 12.5e6  # Until the first probe, a moment after connecting.
_TYPICAL_MESSAGE_BYTES = 64 << 10  # Between one token's activations and a prompt chunk's.
_PROBE_BYTES = (32 << 10, MAX_PAYLOAD_BYTES, *[4 * MAX_PAYLOAD_BYTES] * 3)  # Within the window.
_PROBE_ENOUGH_S = 0.05
_PROBE_TIMEOUT_S = 3.0


class Wire:
    def __init__(
        self, wire_id: int, put: Put, release: Callable[[], object], remote: Address, dialled: bool
    ) -> None:
        self.id = wire_id
        self.remote = remote  # Where the other node listens.
        self.dialled = dialled  # By us.
        self.dead = False  # For good: a wire is never revived.
        self.bulk: Wire | None = None  # The connection for transfers along the same path.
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

    def put(self, frame: Frame, lane: Lane = Lane.CONTROL, express: bool = True) -> None:
        if not self.dead:
            try:
                self._put(frame, lane, express)
            except ConnectionError:
                self.dead = True

    def close(self) -> None:
        if not self.dialled:  # zenoh can't hang up on one caller, so ask it to.
            with suppress(ConnectionError):
                self._put(Frame(Kind.BYE), Lane.CONTROL, True)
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
        self.put(Frame(Kind.PING, time.perf_counter_ns(), bond))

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
            filler = Frame(Kind.FILLER, payload=bytes(min(size, MAX_PAYLOAD_BYTES)))
            self._probe_done.clear()
            self._probe_stamp = time.perf_counter_ns()
            for _ in range(size // len(filler.payload)):
                self.put(filler, Lane.BULK)
            self.put(Frame(Kind.PING, self._probe_stamp, bond), Lane.BULK)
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
