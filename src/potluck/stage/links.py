"""A stage's two hops, each through the mesh or on a direct connection that spares both nodes.

Where a whole round trip takes a few milliseconds, the nodes' part in it is large. So a stage that
receives a batch through the mesh offers the stage before it a connection.

Invariants:
- The mesh is the way that always works. A sender keeps what it has sent directly until the batch
  has left the ring. If a connection breaks, or the head sees the ring stall, that is sent again
  through the mesh.
- So a batch may arrive twice, or before an earlier one. Each is passed on once, and in order.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from potluck.core.errors import BusyError
from potluck.core.timing import StageTiming
from potluck.process.child import Buffer, Inbox
from potluck.scheduler.protocol import Batch, Held
from potluck.stage import protocol
from potluck.stage.connection import Connection, listen, new_key

STALL_S = 1.5  # With batches in flight and none back for this long, a connection may be dead.
_LOST_AFTER_S = 6 * STALL_S
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 2.0, 300.0  # Between offers, which a firewall may make futile.

Arrival = tuple[float, protocol.Forward, bytes]  # With when it came, and its envelope.


class Links:
    """One stage's in one placement. Its own threads only connect, read, and watch for a stall."""

    def __init__(
        self, position: int, route: protocol.Route | None, inbox: Inbox, outbox: protocol.Outbox
    ) -> None:
        """Without a `route`, everything takes the mesh."""
        self._position, self._route = position, route
        self._inbox, self._outbox, self._placement = inbox, outbox, outbox.placement
        self._lock = threading.RLock()
        self._closed = False
        self._incoming: Connection | None = None
        self._outgoing: Connection | None = None
        self._kept: deque[tuple[int, list[Buffer]]] = deque()
        self._early: dict[int, Arrival] = {}
        self._next_number = 0
        self._offer_at, self._backoff_s = 0.0, _FIRST_BACKOFF_S
        self._stalls_at = self._gap_since = math.inf
        if route and position == route.stages - 1:
            _start(self._watch)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kept.clear()
            self.fall_back()

    def in_order(self, arrival: Arrival) -> list[Arrival]:
        """The batches that can be queued now that this one has come."""
        _, forward, envelope = arrival
        if protocol.read_destination(envelope).placement != self._placement:
            return []  # It was on its way when the stage was bound to another.
        if self._route is None:
            return [arrival]
        ready = []
        if forward.batch.number >= self._next_number:
            self._early[forward.batch.number] = arrival
        while self._next_number in self._early:
            ready.append(self._early.pop(self._next_number))
            self._next_number += 1
        if ready or self._gap_since == math.inf:
            self._gap_since = time.monotonic() if self._early else math.inf
        if time.monotonic() >= self._offer_at:
            self._offer_at = math.inf
            _start(self._receive)
        return ready

    def forward(
        self,
        to: int,
        batch: Batch,
        timings: tuple[StageTiming, ...],
        tensors: Sequence[protocol.Tensor],
        oldest: int,
        states: Mapping[int, protocol.Tensor] = {},
        held: tuple[Held, ...] = (),
    ) -> None:
        """The batches before `oldest` have left the ring."""
        parts = protocol.pack_forward(
            self._placement, to, batch, timings, tensors, oldest, states, held
        )
        with self._lock:
            while self._kept and self._kept[0][0] < oldest:
                self._kept.popleft()
            if self._outgoing is None:
                self._outbox.write(*parts)
                return
            self._kept.append((batch.number, parts))
            try:
                self._outgoing.send(parts)
            except (OSError, BusyError):
                self._resend()

    def note_progress(self, *, more_in_flight: bool) -> None:
        """The head calls it when a batch returns, and when one enters an empty ring."""
        self._stalls_at = time.monotonic() + STALL_S if more_in_flight else math.inf

    def dial(self, offer: protocol.Offer) -> None:
        def connect() -> None:
            assert self._route
            with contextlib.suppress(OSError):
                connection = Connection.dial(self._route.next_host, offer.port, offer.key)
                with self._lock:
                    self._resend()
                    self._outgoing = connection
                    if self._closed:
                        self.close()

        if self._route:
            with self._lock:
                self._resend()  # An offer shows that the receiver has given the last one up.
            _start(connect)

    def overdue(self) -> list[Arrival]:
        """Those that wait for a batch that the mesh has lost. Ask once the inbox has been read."""
        is_lost = self._early and time.monotonic() - self._gap_since > _LOST_AFTER_S
        return list(self._early.values()) if is_lost else []

    def fall_back(self) -> None:
        with self._lock:
            if self._incoming:
                self._incoming.close()
            self._resend()

    def _resend(self) -> None:
        if self._outgoing:
            self._outgoing.close()
            self._outgoing = None
        while self._kept:
            self._outbox.write(*self._kept.popleft()[1])

    def _receive(self) -> None:
        assert self._route
        key, before = new_key(), (self._position - 1) % self._route.stages
        with contextlib.suppress(OSError):
            with listen(self._route.bind) as listener:
                self._tell(before, protocol.Offer(listener.getsockname()[1], key))
                connection = self._incoming = Connection.accept(listener, key)
            with contextlib.closing(connection):
                self._backoff_s = _FIRST_BACKOFF_S
                for envelope in () if self._closed else connection.envelopes():
                    self._inbox.post(envelope)
        self._offer_at = time.monotonic() + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)

    def _watch(self) -> None:
        while not self._closed:
            time.sleep(STALL_S / 3)
            if time.monotonic() >= self._stalls_at:
                self._stalls_at += STALL_S
                self._inbox.post(protocol.to_stage(self._placement, 0, protocol.FallBack()))
                for position in range(self._position):
                    self._tell(position, protocol.FallBack())

    def _tell(self, position: int, message: protocol.StageInput) -> None:
        to = protocol.Destination(protocol.TO_STAGE, self._placement, position)
        self._outbox.write(*protocol.pack(to, message))


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()
