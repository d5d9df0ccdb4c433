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
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from potluck.mesh.credentials import Credentials
from potluck.mesh.diagnosis import Outcome
from potluck.mesh.frames import MAX_MEMBERS, Card, Frame, Introduction, Kind
from potluck.mesh.member import STALLED_S, Member
from potluck.mesh.stream import Stream
from potluck.mesh.wire import Wire

DEAD_S = 4.6
_PING_ACTIVE_S = 0.7
_PING_SPARE_S = 1.45
_FIRST_PINGS = 5
_STAND_IN_S = 10.0
_log = logging.getLogger(__name__)


@dataclass
class Contact:
    """A connection, and how far its handshake has come."""

    wire: Wire
    report: Callable[[Outcome, str], None]  # Hears how the handshake ends.
    parent: Wire | None = None  # Set on a bulk connection.
    nonce: bytes | None = None  # Set while the listener has yet to prove itself.
    member: Member | None = None
    stream: Stream | None = None
    refused: bool = False
    stand_in_s: float | None = None  # For how long a stand-in for stalled ones has been needless.


@dataclass(frozen=True)
class Events:
    deliver: Callable[[Member, bool, Frame], None]
    came: Callable[[Member], None]
    went: Callable[[Member], None]
    want_bulk: Callable[[Wire], None]
    wake: Callable[[], None]  # Asks for a tick soon.


class Roster:
    def __init__(self, credentials: Credentials, card: Card, events: Events) -> None:
        self.card = card
        self.contacts: dict[int, Contact] = {}
        self.listed: dict[str, Member] = {}  # Replaced, never changed, so readers need no lock.
        self._credentials = credentials
        self._events = events
        self._members: dict[str, Member] = {}
        self._lock = threading.Lock()
        self._closed = False

    def add(self, contact: Contact) -> None:
        with self._lock:
            if self._closed:
                contact.wire.close()
                return
            self.contacts[contact.wire.id] = contact
            if contact.wire.dialled:
                contact.nonce = secrets.token_bytes(32)
                contact.wire.put(Frame(Kind.CHALLENGE, payload=contact.nonce))

    def lose(self, wire: Wire) -> None:
        wire.dead = True
        self._events.wake()

    def on_frame(self, wire_id: int, frame: Frame) -> None:
        contact = self.contacts.get(wire_id)
        if contact is None or contact.wire.dead:
            return
        if contact.stream and frame.kind >= Kind.PART:
            contact.stream.receive(contact.wire, frame)
        elif contact.stream and frame.kind == Kind.ACK:
            contact.wire.silent_s = 0.0  # A long transfer may hold pings up.
            contact.stream.acknowledge(frame.ack)
        elif frame.kind == Kind.BYE:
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
                        wire.ping(member.bond)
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

    def _has_stood_in(self, contact: Contact, member: Member, elapsed_s: float) -> bool:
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

    def _handshake(self, contact: Contact, frame: Frame) -> None:
        wire, payload = contact.wire, bytes(frame.payload)
        if contact.nonce is not None:
            proof = self._credentials.mac("listener", contact.nonce)
            if frame.kind == Kind.PROOF and hmac.compare_digest(payload, proof):
                contact.nonce = None
                self._send_card(contact)
            else:
                contact.report(Outcome.NOT_POTLUCK, "")
                self.lose(wire)
        elif frame.kind == Kind.CHALLENGE and not wire.dialled:
            wire.put(Frame(Kind.PROOF, payload=self._credentials.mac("listener", payload)))
            self._send_card(contact)
        elif frame.kind == Kind.CARD:
            try:
                refusal = self._admit(contact, payload)
            except (msgspec.DecodeError, ValueError, RecursionError):
                refusal = Outcome.OTHER_VERSION, "its greeting can't be read"
            if refusal:
                # Left open until it falls silent, so that our own card gets there.
                contact.refused = True
                wire.silent_s = DEAD_S - 1
                contact.report(*refusal)

    def _send_card(self, contact: Contact) -> None:
        card = msgspec.structs.replace(
            self.card, bulk_of=contact.parent.id if contact.parent else 0
        )
        contact.wire.put(Frame(Kind.CARD, payload=msgspec.msgpack.encode(card)))

    def _admit(self, contact: Contact, payload: bytes) -> tuple[Outcome, str] | None:
        """Joins the connection to its member, or says why not."""
        wire = contact.wire
        them = msgspec.msgpack.decode(payload, type=Introduction)
        if them.version != self.card.version:
            detail = f"{them.name} runs {them.version}, and this node {self.card.version}"
            return Outcome.OTHER_VERSION, detail
        card = msgspec.msgpack.decode(payload, type=Card)
        if card.id == self.card.id:
            same = card.incarnation == self.card.incarnation
            return (Outcome.SELF, "") if same else (Outcome.DUPLICATE, card.name)
        member = self._members.get(card.id)
        if member and member.card.incarnation != card.incarnation:
            if any(old.works and old.silent_s < STALLED_S for old in member.wires):
                return Outcome.DUPLICATE, card.name
            self._drop(member)
            member = None
        if not wire.dialled:
            wire.remote = msgspec.structs.replace(wire.remote, port=card.port)
        if parent_id := contact.parent.id if contact.parent else card.bulk_of:
            contact.parent = (
                next((w for w in member.wires if w.id == parent_id), None) if member else None
            )
            if member is None or contact.parent is None:
                return Outcome.NO_ANSWER, ""
            if contact.parent.bulk:
                self.lose(contact.parent.bulk)
            contact.parent.bulk, contact.stream = wire, member.bulk
        else:
            if member is None and len(self._members) >= MAX_MEMBERS:
                return Outcome.NOT_TRIED, f"a cluster has at most {MAX_MEMBERS} members"
            member = self._members[card.id] = member or Member(card, self._events.deliver)
            member.wires += (wire,)
            contact.stream = member.stream
        contact.member = member
        wire.silent_s = 0.0
        wire.ping(member.bond)
        return None

    def _control(self, contact: Contact, member: Member, stream: Stream, frame: Frame) -> None:
        wire = contact.wire
        if frame.kind == Kind.WANT_BULK and wire.dialled:
            self._events.want_bulk(wire)
        if frame.kind not in (Kind.PING, Kind.PONG):
            return
        member.their_bond = member.their_bond or frame.token
        if frame.token != member.their_bond:
            self._drop(member)
        elif frame.kind == Kind.PING:
            wire.put(Frame(Kind.PONG, frame.number, member.bond, stream.received))
        else:
            first = not wire.round_trips_s
            wire.on_pong(frame.number)
            stream.acknowledge(frame.ack)
            if len(wire.round_trips_s) < _FIRST_PINGS:
                wire.ping(member.bond)
            if first and wire.works:
                member.choose(0.0)
                self._list(member)
                contact.report(Outcome.CONNECTED, member.card.name)
                self._events.wake()

    def _list(self, member: Member) -> None:
        if member.card.id not in self.listed:
            self.listed = self.listed | {member.card.id: member}
            _log.info("%s joined", member.card.name)
            self._events.came(member)

    def _remove(self, contact: Contact) -> None:
        del self.contacts[contact.wire.id]
        contact.wire.close()
        if member := contact.member:
            member.wires = tuple(wire for wire in member.wires if wire is not contact.wire)

    def _drop(self, member: Member) -> None:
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
