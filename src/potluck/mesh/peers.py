"""Who is here: the handshake on each connection, heartbeats, and members coming and going.

- TLS proves a dialler to the listener. The listener then proves itself, with a MAC of the dialler's
  nonce; until then the dialler sends nothing else and takes nothing. Only listeners give proofs,
  and only inside mutual TLS, so a stranger has nowhere to fetch one.
- A member is listed from its first round trip until its last working connection goes.
- Each side pings before it answers a ping, so it has listed the other before any data comes.
- The lock guards membership. Stream frames never take it, and nothing under it blocks.
"""

import hmac
import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from potluck.mesh.addresses import Address
from potluck.mesh.diagnosis import DialOutcome
from potluck.mesh.protocol import MAX_MEMBERS, Frame, FrameKind, Greeting, Introduction
from potluck.mesh.stream import Connection, Stream
from potluck.mesh.transport import Credentials, Priority

# JOINED: Another node while we are in touch with it: its connections, the best of them, its streams.

STALLED_S = 2.0  # A connection this silent is left for one that answers.
_RESCUE_S = 2.8  # By then a stall of 2 s is over, and there is still time for a handshake.
_BETTER_SHARE = 0.7  # Another takes over when it costs less than this share,
_BETTER_MS = 0.3  # less this much,
_BETTER_FOR_S = 2.0  # for this long.
_PROBE_AFTER_S = (0.0, 10.0, 60.0, 300.0)  # By the number of probes so far.
_PROBED_AT_FULL_RATE = 4  # With more peers, each is probed less often, and the traffic stays.
_QUIET_S = 1.0


class PeerSession:
    def __init__(
        self, card: Greeting, deliver: Callable[["PeerSession", bool, Frame], None]
    ) -> None:
        self.card = card
        # Streams count from zero for each Member, so both sides must start afresh together. Pings
        # carry the bond; a new one shows that the other side gave us up and has started again.
        self.session_id = secrets.randbits(63) + 1
        self.their_bond = 0
        self.wires: tuple[Connection, ...] = ()
        self.stream = Stream(card.name, Priority.DATA, partial(deliver, self, False))
        self.bulk = Stream(card.name, Priority.BULK, partial(deliver, self, True))
        self.bulk_asked_at = float("-inf")
        self._rival: Connection | None = None
        self._rival_s = 0.0
        self._rescuing = False

    def choose(self, elapsed_s: float) -> None:
        """Points the streams at the best connection."""
        working = [wire for wire in self.wires if wire.works]
        if not working:
            return
        current = self.stream.wire
        answering = [wire for wire in working if wire.silent_s < STALLED_S]
        if current is None or current.dead or (answering and current not in answering):
            current = min(answering or working, key=Connection.cost_ms)
        elif current.rates:
            bar_ms = current.cost_ms() * _BETTER_SHARE - _BETTER_MS
            better = [w for w in answering if w.rates and w.cost_ms() < bar_ms]
            if self._rival not in better:
                self._rival, self._rival_s = min(better, key=Connection.cost_ms, default=None), 0.0
            self._rival_s += elapsed_s
            if self._rival and self._rival_s >= _BETTER_FOR_S:
                current = self._rival
        self.stream.use(current)
        self.bulk.use(current.bulk if current.bulk and current.bulk.works else None)

    def due_for_rescue(self) -> set[Address]:
        """Where to dial anew, once, when every connection has gone silent.

        TCP doubles its wait after each loss, so a connection stays silent for up to twice as long
        as its network did. A new one starts at once, and from the address that we have now.
        """
        working = [wire for wire in self.wires if wire.works]
        silent = all(wire.silent_s > _RESCUE_S for wire in working)
        due, self._rescuing = silent and not self._rescuing, silent
        # Where an incoming connection came from may be a router, and no address of the member's.
        return {wire.remote for wire in working if due and wire.dialled}

    def due_for_probe(self, peers: int) -> Connection | None:
        """A new connection is probed at once. Later probes wait for a pause in the traffic."""
        now = time.monotonic()
        quiet = now - max(self.stream.used_at, self.bulk.used_at) > _QUIET_S
        rarity = max(1.0, peers / _PROBED_AT_FULL_RATE)
        paths = set()  # Both sides dial, so most paths have two connections.
        for wire in sorted(self.wires, key=lambda wire: wire is not self.stream.wire):
            if wire.works and wire.remote not in paths:
                paths.add(wire.remote)
                stale = now - wire.probed_at > _PROBE_AFTER_S[len(wire.rates)] * rarity
                if not wire.rates or (quiet and stale):
                    return wire
        return None


DEAD_S = 4.6
_PING_ACTIVE_S = 0.7
_PING_SPARE_S = 1.45
_FIRST_PINGS = 5
_STAND_IN_S = 10.0
_log = logging.getLogger(__name__)


@dataclass
class ConnectionState:
    """A connection, and how far its handshake has come."""

    wire: Connection
    report: Callable[[DialOutcome, str], None]  # Hears how the handshake ends.
    parent: Connection | None = None  # Set on a bulk connection.
    nonce: bytes | None = None  # Set while the listener has yet to prove itself.
    member: PeerSession | None = None
    stream: Stream | None = None
    refused: bool = False
    stand_in_s: float | None = None  # For how long a stand-in for stalled ones has been needless.


@dataclass(frozen=True)
class PeerEvents:
    deliver: Callable[[PeerSession, bool, Frame], None]
    came: Callable[[PeerSession], None]
    went: Callable[[PeerSession], None]
    want_bulk: Callable[[Connection], None]
    wake: Callable[[], None]  # Asks for a tick soon.


class PeerTable:
    def __init__(self, credentials: Credentials, card: Greeting, events: PeerEvents) -> None:
        self.card = card
        self.contacts: dict[int, ConnectionState] = {}
        self.listed: dict[
            str, PeerSession
        ] = {}  # Replaced, never changed, so readers need no lock.
        self._credentials = credentials
        self._events = events
        self._members: dict[str, PeerSession] = {}
        self._lock = threading.Lock()
        self._closed = False

    def add(self, contact: ConnectionState) -> None:
        with self._lock:
            if self._closed:
                contact.wire.close()
                return
            self.contacts[contact.wire.id] = contact
            if contact.wire.dialled:
                contact.nonce = secrets.token_bytes(32)
                contact.wire.put(Frame(FrameKind.CHALLENGE, payload=contact.nonce))

    def lose(self, wire: Connection) -> None:
        wire.dead = True
        self._events.wake()

    def on_frame(self, wire_id: int, frame: Frame) -> None:
        contact = self.contacts.get(wire_id)
        if contact is None or contact.wire.dead:
            return
        if contact.stream and frame.kind >= FrameKind.PART:
            contact.stream.receive(contact.wire, frame)
        elif contact.stream and frame.kind == FrameKind.ACK:
            contact.wire.silent_s = 0.0  # A long transfer may hold pings up.
            contact.stream.acknowledge(frame.ack)
        elif frame.kind == FrameKind.BYE:
            self.lose(contact.wire)
        else:
            with self._lock:
                if contact.wire.dead or contact.refused:
                    return
                if contact.member and contact.stream:
                    self._control(contact, contact.member, contact.stream, frame)
                else:
                    self._handshake(contact, frame)

    def tick(self, elapsed_s: float) -> None:
        with self._lock:
            for contact in list(self.contacts.values()):
                wire, member = contact.wire, contact.member
                wire.silent_s += elapsed_s
                wire.unpinged_s += elapsed_s
                orphaned = contact.parent and contact.parent.dead
                lost = wire.dead or wire.silent_s > DEAD_S or orphaned
                if lost or (member and self._has_stood_in(contact, member, elapsed_s)):
                    self._remove(contact)
                elif member:
                    active = wire is member.stream.wire
                    if wire.unpinged_s > (_PING_ACTIVE_S if active else _PING_SPARE_S):
                        wire.ping(member.session_id)
            for member in list(self._members.values()):
                listed = member.card.id in self.listed
                reachable = any(wire.works or not listed for wire in member.wires)
                if member.stream.overflowed or not reachable:
                    self._drop(member)
                else:
                    member.choose(elapsed_s)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for member in list(self._members.values()):
                self._drop(member)
            for contact in list(self.contacts.values()):
                self._remove(contact)

    def _has_stood_in(
        self, contact: ConnectionState, member: PeerSession, elapsed_s: float
    ) -> bool:
        if contact.stand_in_s is None:
            return False
        # Only a connection that we dialled counts, or both sides could close theirs at once.
        relieved = any(
            self.contacts[wire.id].stand_in_s is None or wire.id > contact.wire.id
            for wire in member.wires
            if wire.dialled and wire.works and wire.silent_s < STALLED_S
        )
        contact.stand_in_s = contact.stand_in_s + elapsed_s if relieved else 0.0
        return contact.stand_in_s > _STAND_IN_S

    def _handshake(self, contact: ConnectionState, frame: Frame) -> None:
        wire, payload = contact.wire, bytes(frame.payload)
        if contact.nonce is not None:
            proof = self._credentials.mac("listener", contact.nonce)
            if frame.kind == FrameKind.PROOF and hmac.compare_digest(payload, proof):
                contact.nonce = None
                self._send_card(contact)
            else:
                contact.report(DialOutcome.NOT_POTLUCK, "")
                self.lose(wire)
        elif frame.kind == FrameKind.CHALLENGE and not wire.dialled:
            wire.put(Frame(FrameKind.PROOF, payload=self._credentials.mac("listener", payload)))
            self._send_card(contact)
        elif frame.kind == FrameKind.GREETING:
            try:
                refusal = self._admit(contact, payload)
            except (msgspec.DecodeError, ValueError, RecursionError):
                refusal = DialOutcome.OTHER_VERSION, "its greeting can't be read"
            if refusal:
                # Left open until it falls silent, so that our own card gets there.
                contact.refused = True
                wire.silent_s = DEAD_S - 1
                contact.report(*refusal)

    def _send_card(self, contact: ConnectionState) -> None:
        card = msgspec.structs.replace(
            self.card, bulk_of=contact.parent.id if contact.parent else 0
        )
        contact.wire.put(Frame(FrameKind.GREETING, payload=msgspec.msgpack.encode(card)))

    def _admit(self, contact: ConnectionState, payload: bytes) -> tuple[DialOutcome, str] | None:
        """Joins the connection to its member, or says why not."""
        wire = contact.wire
        them = msgspec.msgpack.decode(payload, type=Introduction)
        if them.version != self.card.version:
            detail = f"{them.name} runs {them.version}, and this node {self.card.version}"
            return DialOutcome.OTHER_VERSION, detail
        card = msgspec.msgpack.decode(payload, type=Greeting)
        if card.id == self.card.id:
            same = card.incarnation == self.card.incarnation
            return (DialOutcome.SELF, "") if same else (DialOutcome.DUPLICATE, card.name)
        member = self._members.get(card.id)
        if member and member.card.incarnation != card.incarnation:
            if any(old.works and old.silent_s < STALLED_S for old in member.wires):
                return DialOutcome.DUPLICATE, card.name
            self._drop(member)
            member = None
        if not wire.dialled:
            wire.remote = msgspec.structs.replace(wire.remote, port=card.port)
        if parent_id := contact.parent.id if contact.parent else card.bulk_of:
            contact.parent = (
                next((w for w in member.wires if w.id == parent_id), None) if member else None
            )
            if member is None or contact.parent is None:
                return DialOutcome.NO_ANSWER, ""
            if contact.parent.bulk:
                self.lose(contact.parent.bulk)
            contact.parent.bulk, contact.stream = wire, member.bulk
        else:
            if member is None and len(self._members) >= MAX_MEMBERS:
                return DialOutcome.NOT_TRIED, f"a cluster has at most {MAX_MEMBERS} members"
            member = self._members[card.id] = member or PeerSession(card, self._events.deliver)
            member.wires += (wire,)
            contact.stream = member.stream
        contact.member = member
        wire.silent_s = 0.0
        wire.ping(member.session_id)
        return None

    def _control(
        self, contact: ConnectionState, member: PeerSession, stream: Stream, frame: Frame
    ) -> None:
        wire = contact.wire
        if frame.kind == FrameKind.WANT_BULK and wire.dialled:
            self._events.want_bulk(wire)
        if frame.kind not in (FrameKind.PING, FrameKind.PONG):
            return
        member.their_bond = member.their_bond or frame.token
        if frame.token != member.their_bond:
            self._drop(member)
        elif frame.kind == FrameKind.PING:
            wire.put(Frame(FrameKind.PONG, frame.number, member.session_id, stream.received))
        else:
            first = not wire.round_trips_s
            wire.on_pong(frame.number)
            stream.acknowledge(frame.ack)
            if len(wire.round_trips_s) < _FIRST_PINGS:
                wire.ping(member.session_id)
            if first and wire.works:
                member.choose(0.0)
                self._list(member)
                contact.report(DialOutcome.CONNECTED, member.card.name)
                self._events.wake()

    def _list(self, member: PeerSession) -> None:
        if member.card.id not in self.listed:
            self.listed = self.listed | {member.card.id: member}
            _log.info("%s joined", member.card.name)
            self._events.came(member)

    def _remove(self, contact: ConnectionState) -> None:
        del self.contacts[contact.wire.id]
        contact.wire.close()
        if member := contact.member:
            member.wires = tuple(wire for wire in member.wires if wire is not contact.wire)

    def _drop(self, member: PeerSession) -> None:
        del self._members[member.card.id]
        listed = member.card.id in self.listed
        self.listed = {key: other for key, other in self.listed.items() if other is not member}
        member.stream.close()
        member.bulk.close()
        for contact in [c for c in self.contacts.values() if c.member is member]:
            self._remove(contact)
        if listed:
            _log.info("%s left", member.card.name)
            self._events.went(member)
