"""Which peers are connected: the handshake on each connection, heartbeats, and peer sessions.

- TLS proves a dialler to the listener. The listener then proves itself, with a MAC of the dialler's
  nonce; until then the dialler sends nothing else and takes nothing. Only listeners give proofs,
  and only inside mutual TLS, so a stranger has nowhere to fetch one.
- A peer is listed from its first round trip until its last working connection goes.
- Each side pings before it answers a ping, so it has listed the other before any data comes.
- One lock guards the table. A stream's frames never take it, and nothing under it blocks.
"""

import hmac
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from potluck.core.errors import DECODE_ERRORS
from potluck.mesh.addresses import Address
from potluck.mesh.diagnosis import DialOutcome, Reachability
from potluck.mesh.protocol import MAX_MEMBERS, Frame, FrameKind, Greeting, Introduction
from potluck.mesh.stream import Connection, Stream
from potluck.mesh.transport import Credentials, Priority

_PING_ACTIVE_S = 0.7  # The heartbeat of the connection in use.
_PING_IDLE_S = 1.45  # The heartbeat of the others.
_FIRST_PINGS = 5  # These go one after another, to measure a new connection's latency at once.

# How long a connection may be silent before each step is taken.
_STALLED_S = 2.0  # The streams move to a connection that answers.
_FALLBACK_S = 2.8  # The peer is dialled anew. A 2 s stall is over by then, and a handshake fits.
_DEAD_S = 4.6  # The connection is closed.
_KEEP_FALLBACK_S = 10.0  # A fallback is closed once another connection has answered for this long.

# Streams also move to a connection whose cost stays below `current * ratio - margin` for this long.
_SWITCH_AFTER_S = 2.0
_SWITCH_RATIO = 0.7
_SWITCH_MARGIN_MS = 0.3

_PROBE_AFTER_S = (0.0, 10.0, 60.0, 300.0)  # The wait for the next probe, by the number so far.
_PROBED_AT_FULL_RATE = 4  # With more peers each is probed less often, so the traffic doesn't grow.
_QUIET_S = 1.0

OnOutcome = Callable[[DialOutcome, str], None]  # It is told how an attempt ends, with a detail.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeerEvents:
    """What the peer table calls. None of these may block."""

    on_message: Callable[[str, bytes, bytes], None]  # With the sender, channel and payload.
    on_frame: Callable[["PeerSession", Stream, Frame], None]  # For a stream's other frames.
    on_joined: Callable[["PeerSession"], None]
    on_left: Callable[["PeerSession"], None]
    on_want_bulk: Callable[[Connection], None]
    wake: Callable[[], None]  # It asks for a tick soon.


class PeerSession:
    """One unbroken period of contact with a peer: its connections, and the streams over them.

    `stream` takes the best connection. `bulk` takes a second one along the same path, so that
    transfers don't queue ahead of heartbeats or activations.

    Streams count from zero in each session, so both sides must start afresh together. Pings carry
    the session's id, and a new one shows that the peer gave this node up and has started again.
    """

    def __init__(self, greeting: Greeting, events: PeerEvents) -> None:
        self.greeting = greeting
        self.id = secrets.randbits(63) + 1
        self.remote_id = 0  # The peer's id for this session, once a ping has told it.
        self.connections: tuple[Connection, ...] = ()
        handlers = partial(events.on_message, greeting.id), partial(events.on_frame, self)
        self.stream = Stream(greeting.name, Priority.DATA, *handlers)
        self.bulk = Stream(greeting.name, Priority.BULK, *handlers)
        self.bulk_asked_at = float("-inf")
        self._candidate: Connection | None = None  # One that is better than the one in use.
        self._candidate_s = 0.0
        self._all_silent = False

    def working(self) -> list[Connection]:
        return [each for each in self.connections if each.works]

    def responsive(self) -> list[Connection]:
        return [each for each in self.working() if each.silent_s < _STALLED_S]

    def reachability(self) -> Reachability:
        dialled, peer = {each.dialled for each in self.working()}, self.greeting
        return Reachability(peer.id, peer.name, outbound=True in dialled, inbound=False in dialled)

    def choose_connection(self, elapsed_s: float) -> None:
        """Points the streams at the best connection."""
        working, responsive, current = self.working(), self.responsive(), self.stream.connection
        if not working:
            return
        if current is None or current.dead or (responsive and current not in responsive):
            current = min(responsive or working, key=Connection.cost_ms)
        elif current.rates:
            limit_ms = current.cost_ms() * _SWITCH_RATIO - _SWITCH_MARGIN_MS
            better = [each for each in responsive if each.rates and each.cost_ms() < limit_ms]
            if self._candidate not in better:
                self._candidate = min(better, key=Connection.cost_ms, default=None)
                self._candidate_s = 0.0
            self._candidate_s += elapsed_s
            if self._candidate and self._candidate_s >= _SWITCH_AFTER_S:
                current = self._candidate
        self.stream.use(current)
        self.bulk.use(current.bulk if current.bulk and current.bulk.works else None)

    def due_for_fallback(self) -> set[Address]:
        """Where to dial anew, once, when every connection has gone silent.

        TCP doubles its wait after each loss, so a connection stays silent for up to twice as long
        as its network did. A new one starts at once, and from this node's present address.
        """
        working = self.working()
        silent = all(each.silent_s > _FALLBACK_S for each in working)
        due, self._all_silent = silent and not self._all_silent, silent
        # An incoming connection may have come through a router, whose address isn't the peer's.
        return {each.remote for each in working if due and each.dialled}

    def due_for_probe(self, peer_count: int) -> Connection | None:
        """A new connection is probed at once. Later probes wait for a pause in the traffic."""
        now = time.monotonic()
        quiet = now - max(self.stream.used_at, self.bulk.used_at) > _QUIET_S
        slowdown = max(1.0, peer_count / _PROBED_AT_FULL_RATE)
        paths = set()  # Both sides dial, so most paths have two connections.
        for each in sorted(self.working(), key=lambda each: each is not self.stream.connection):
            if each.remote not in paths:
                paths.add(each.remote)
                stale = now - each.probed_at > _PROBE_AFTER_S[len(each.rates)] * slowdown
                if not each.rates or (quiet and stale):
                    return each
        return None


@dataclass
class ConnectionState:
    """What the peer table knows of a connection: why it was made, and how its handshake stands."""

    connection: Connection
    report: OnOutcome
    parent: Connection | None = None  # A bulk connection accompanies this one.
    is_fallback: bool = False  # It was dialled because the peer's other connections had stalled.
    unneeded_s: float = 0.0  # For how long another connection has made a fallback needless.
    nonce: bytes | None = None  # It is set while the listener has yet to prove itself.
    refused: bool = False
    session: PeerSession | None = None  # It is set once the handshake has succeeded.


class PeerTable:
    """Takes each new connection through the handshake, and groups connections into sessions.

    `tick` sends heartbeats, closes silent connections and ends the sessions that have none left.
    """

    def __init__(self, credentials: Credentials, greeting: Greeting, events: PeerEvents) -> None:
        self.greeting = greeting  # This node's own.
        # The sessions that work, by peer id. It is replaced whole, so readers need no lock.
        self.listed: dict[str, PeerSession] = {}
        self._credentials = credentials
        self.events = events
        self._sessions: dict[str, PeerSession] = {}
        self._states: dict[Connection, ConnectionState] = {}
        self._lock = threading.Lock()
        self._closed = False

    def add(self, state: ConnectionState) -> None:
        with self._lock:
            if self._closed:
                state.connection.close()
                return
            self._states[state.connection] = state
            if state.connection.dialled:
                state.nonce = secrets.token_bytes(32)
                state.connection.put(Frame(FrameKind.CHALLENGE, payload=state.nonce))

    def lose(self, connection: Connection) -> None:
        """Has the next tick remove the connection. It takes no lock."""
        connection.dead = True
        self.events.wake()

    def on_control(self, connection: Connection, frame: Frame) -> None:
        """Handles a frame that belongs to no stream."""
        if frame.kind == FrameKind.BYE:
            self.lose(connection)
            return
        with self._lock:
            state = self._states.get(connection)
            if state is None or state.refused or connection.dead:
                return
            if state.session is None:
                self._handshake(state, frame)
            elif frame.kind in (FrameKind.PING, FrameKind.PONG):
                self._on_heartbeat(state, state.session, frame)
            elif frame.kind == FrameKind.WANT_BULK and connection.dialled:
                self.events.on_want_bulk(connection)

    def tick(self, elapsed_s: float) -> None:
        with self._lock:
            for connection, state in list(self._states.items()):
                connection.silent_s += elapsed_s
                connection.unpinged_s += elapsed_s
                orphaned = state.parent and state.parent.dead
                lost = connection.dead or connection.silent_s > _DEAD_S or orphaned
                if lost or self._fallback_expired(state, elapsed_s):
                    self._remove(state)
                elif session := state.session:
                    active = connection is session.stream.connection
                    if connection.unpinged_s > (_PING_ACTIVE_S if active else _PING_IDLE_S):
                        connection.ping(session.id)
            for peer_id, session in list(self._sessions.items()):
                # A session that isn't listed yet is still waiting for its first round trip.
                alive = session.working() if peer_id in self.listed else session.connections
                if session.stream.overflowed or not alive:
                    self._end(session)
                else:
                    session.choose_connection(elapsed_s)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for session in list(self._sessions.values()):
                self._end(session)
            for state in list(self._states.values()):
                self._remove(state)

    def _handshake(self, state: ConnectionState, frame: Frame) -> None:
        connection, payload = state.connection, bytes(frame.payload)
        if state.nonce is not None:
            proof = self._credentials.mac("listener", state.nonce)
            if frame.kind == FrameKind.PROOF and hmac.compare_digest(payload, proof):
                state.nonce = None
                self._greet(state)
            else:
                state.report(DialOutcome.NOT_POTLUCK, "")
                self.lose(connection)
        elif frame.kind == FrameKind.CHALLENGE and not connection.dialled:
            proof = self._credentials.mac("listener", payload)
            connection.put(Frame(FrameKind.PROOF, payload=proof))
            self._greet(state)
        elif frame.kind == FrameKind.GREETING:
            try:
                refusal = self._admit(state, payload)
            except DECODE_ERRORS:
                refusal = DialOutcome.OTHER_VERSION, "its greeting can't be read"
            if refusal:
                # It stays open for one more second, so that this node's greeting gets there.
                state.refused = True
                connection.silent_s = _DEAD_S - 1
                state.report(*refusal)

    def _greet(self, state: ConnectionState) -> None:
        greeting = replace(self.greeting, bulk_of=state.parent.id if state.parent else 0)
        state.connection.put(Frame(FrameKind.GREETING, payload=msgpack.encode(greeting)))

    def _admit(self, state: ConnectionState, payload: bytes) -> tuple[DialOutcome, str] | None:
        """Adds the connection to the session of the peer that greeted, or says why not."""
        connection, own = state.connection, self.greeting
        other = msgpack.decode(payload, type=Introduction)
        if other.version != own.version:
            older = other.name if _numbers(other.version) < _numbers(own.version) else "this node"
            detail = f"{other.name} runs {other.version}, and this node {own.version}"
            detail += f", so upgrade {older}"
            return DialOutcome.OTHER_VERSION, detail
        greeting = msgpack.decode(payload, type=Greeting)
        if greeting.id == own.id:
            same = greeting.incarnation == own.incarnation
            return (DialOutcome.SELF, "") if same else (DialOutcome.DUPLICATE, greeting.name)
        session = self._sessions.get(greeting.id)
        if session and session.greeting.incarnation != greeting.incarnation:
            if session.responsive():
                return DialOutcome.DUPLICATE, greeting.name
            self._end(session)  # The peer has restarted.
            session = None
        if not connection.dialled:
            connection.remote = replace(connection.remote, port=greeting.port)
        if parent_id := state.parent.id if state.parent else greeting.bulk_of:
            others = session.connections if session else ()
            state.parent = next((each for each in others if each.id == parent_id), None)
            if session is None or state.parent is None:
                return DialOutcome.NO_ANSWER, ""
            if state.parent.bulk:
                self.lose(state.parent.bulk)
            state.parent.bulk, connection.stream = connection, session.bulk
        else:
            if session is None and len(self._sessions) >= MAX_MEMBERS:
                return DialOutcome.NOT_TRIED, f"a cluster has at most {MAX_MEMBERS} members"
            session = self._sessions[greeting.id] = session or PeerSession(greeting, self.events)
            session.connections += (connection,)
            connection.stream = session.stream
        state.session = session
        connection.silent_s = 0.0
        connection.ping(session.id)
        return None

    def _on_heartbeat(self, state: ConnectionState, session: PeerSession, frame: Frame) -> None:
        connection, stream = state.connection, state.connection.stream
        assert stream is not None
        session.remote_id = session.remote_id or frame.tag
        if frame.tag != session.remote_id:
            self._end(session)
        elif frame.kind == FrameKind.PING:
            connection.put(Frame(FrameKind.PONG, frame.number, session.id, stream.received))
        else:
            first = not connection.round_trips_s
            connection.on_pong(frame.number)
            stream.acknowledge(frame.ack)
            if len(connection.round_trips_s) < _FIRST_PINGS:
                connection.ping(session.id)
            if first and connection.works:
                session.choose_connection(0.0)
                if session.greeting.id not in self.listed:
                    self.listed = self.listed | {session.greeting.id: session}
                    log.info("%s joined", session.greeting.name)
                    self.events.on_joined(session)
                state.report(DialOutcome.CONNECTED, session.greeting.name)
                self.events.wake()

    def _fallback_expired(self, state: ConnectionState, elapsed_s: float) -> bool:
        if not (state.is_fallback and state.session):
            return False
        # Only a connection that this node dialled counts, or both sides could close theirs at
        # once. Of two fallbacks, the one with the higher id stays.
        unneeded = any(
            not self._states[other].is_fallback or other.id > state.connection.id
            for other in state.session.responsive()
            if other.dialled
        )
        state.unneeded_s = state.unneeded_s + elapsed_s if unneeded else 0.0
        return state.unneeded_s > _KEEP_FALLBACK_S

    def _remove(self, state: ConnectionState) -> None:
        del self._states[state.connection]
        state.connection.close()
        if session := state.session:
            session.connections = tuple(c for c in session.connections if c is not state.connection)

    def _end(self, session: PeerSession) -> None:
        del self._sessions[session.greeting.id]
        was_listed = session.greeting.id in self.listed
        self.listed = {id: other for id, other in self.listed.items() if other is not session}
        session.stream.close()
        session.bulk.close()
        for state in [each for each in self._states.values() if each.session is session]:
            self._remove(state)
        if was_listed:
            log.info("%s left", session.greeting.name)
            self.events.on_left(session)


def _numbers(version: str) -> list[int]:
    """A version has the protocol's number first, and then the engine's."""
    return [int(digits) for digits in re.findall(r"\d+", version)]
