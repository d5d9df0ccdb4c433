"""A started mesh: its parts wired together, and the one thread that keeps them going."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from potluck.core.errors import UnavailableError
from potluck.mesh.addresses import IP, Address, AddressBook, listening_ips, parse_all
from potluck.mesh.connector import Connector
from potluck.mesh.peers import PeerEvents, PeerSession, PeerTable
from potluck.mesh.protocol import Frame, FrameKind, Greeting, PeerAddresses
from potluck.mesh.rpc import Rpc
from potluck.mesh.stream import Connection
from potluck.mesh.transport import Credentials, Listener
from potluck.threads import ThreadPool

if TYPE_CHECKING:
    from potluck.mesh.discovery import Discovery

_TICK_S = 0.25
_LONGEST_TICK_S = 0.5  # Time in which we were frozen or asleep isn't held against a peer.
_INTERFACES_EVERY_S = 1.0  # A new address must be dialled from before peers give this node up.
_RETRY_DISCOVERY_S = 15.0
_ASK_BULK_EVERY_S = 1.0
_FLUSH_S = 0.3
_log = logging.getLogger(__name__)


class MeshRuntime:
    def __init__(
        self,
        credentials: Credentials,
        listener: Listener,
        card: Greeting,
        directory: AddressBook,
        rpc: Rpc,
        on_message: Callable[[str, bytes, bytes], None],
        on_peers: Callable[[], None],
        *,
        bind: IP,
        advertise: Address | None,
        discovery: bool,
    ) -> None:
        self._directory = directory
        self._rpc = rpc
        self._on_message = on_message
        self._on_peers = on_peers
        self._bind = bind
        self._advertise = advertise
        self._wake = threading.Event()
        self._closed = False
        self._ips: list[IP] = []
        self._looked_at = self._announced_at = 0.0
        self._gossip_due = False
        self._notices = ThreadPool("notice", threads=1, backlog=64)
        self._probes = ThreadPool("probe", threads=1, backlog=1)
        self._probing = False
        self._saving = ThreadPool("save", threads=1, backlog=1)
        self._announcing = ThreadPool("mdns", threads=1, backlog=8)
        self.discovery: Discovery | None = None
        if discovery:
            from potluck.mesh import discovery as mdns  # zeroconf takes megabytes: only if wanted.

            self.discovery = mdns.Discovery(credentials, self._discovered)
        events = PeerEvents(self._deliver, self._came, self._went, self._want_bulk, self._wake.set)
        self.roster = PeerTable(credentials, card, events)
        self._watch_interfaces()
        confined = bind.is_loopback and not discovery
        self._connector = Connector(
            credentials, listener, self.roster, directory, bind, confined, self._wake.set
        )
        self._thread = threading.Thread(target=self._run, name="mesh", daemon=True)

    def start(self) -> None:
        self._wake.set()
        self._thread.start()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._wake.set()
        self._thread.join(1.0)
        self._notices.close()
        self._probes.close()
        if self.discovery:
            self._announcing.post(self.discovery.close)
        deadline = time.monotonic() + _FLUSH_S  # Last words, such as a goodbye, get a chance.
        for member in self.roster.listed.values():
            if member.stream.backlog_bytes and member.stream.wire:
                while member.stream.backlog_bytes and time.monotonic() < deadline:
                    member.stream.wire.ping(member.session_id)  # The answer acknowledges.
                    time.sleep(0.005)
        self._connector.close()
        self._saving.drain(1.0)
        self._announcing.drain(1.0)

    def need_bulk(self, member: PeerSession) -> None:
        wire, now = member.stream.wire, time.monotonic()
        if wire and not member.bulk.wire and now - member.bulk_asked_at > _ASK_BULK_EVERY_S:
            member.bulk_asked_at = now
            self._connector.open_bulk(wire)

    def _run(self) -> None:
        before = time.monotonic()
        while True:
            self._wake.wait(_TICK_S)
            self._wake.clear()
            if self._closed:
                return
            now = time.monotonic()
            try:
                self._tick(min(now - before, _LONGEST_TICK_S))
            except Exception:
                _log.exception("The mesh's upkeep failed")
            before = now

    def _tick(self, elapsed_s: float) -> None:
        self.roster.tick(elapsed_s)
        self._rpc.expire(time.monotonic())
        if time.monotonic() - self._looked_at > _INTERFACES_EVERY_S:
            self._watch_interfaces()
        if self._gossip_due:
            self._gossip_due = False
            self._gossip()
        self._connector.dial_due()
        for member in self.roster.listed.values():
            for address in member.due_for_rescue():
                self._connector.rescue(address)
            if member.bulk.backlog_bytes:
                self.need_bulk(member)
            # One probe at a time, or they would measure each other.
            if not self._probing and (wire := member.due_for_probe(len(self.roster.listed))):
                self._probing = True
                self._probes.post(partial(self._probe, wire, member.session_id))

    def _probe(self, wire: Connection, bond: int) -> None:
        try:
            wire.probe(bond)
        finally:
            self._probing = False
            self._wake.set()

    def _watch_interfaces(self) -> None:
        now = self._looked_at = time.monotonic()
        ips, card = listening_ips(self._bind), self.roster.card
        changed = ips != self._ips
        if changed:
            self._ips = ips
            own = (
                [self._advertise] if self._advertise else [Address(str(i), card.port) for i in ips]
            )
            card = self.roster.card = msgspec.structs.replace(card, addresses=tuple(map(str, own)))
            self._gossip_due = True
            self._directory.hurry()
        if self.discovery:
            retry = (
                self.discovery.state == "failed" and now - self._announced_at > _RETRY_DISCOVERY_S
            )
            if changed or retry:
                self._announced_at = now
                self._announcing.post(
                    partial(self.discovery.announce, ips, card.port, card.addresses)
                )

    def _gossip(self) -> None:
        listed, card = self.roster.listed, self.roster.card
        known = {key: tuple(map(str, _addresses(member))) for key, member in listed.items()}
        payload = msgspec.msgpack.encode(known | {card.id: card.addresses})
        for member in listed.values():
            with suppress(UnavailableError):
                member.stream.send(FrameKind.GOSSIP, b"", payload)

    def _deliver(self, member: PeerSession, bulk: bool, frame: Frame) -> None:
        if frame.kind == FrameKind.MESSAGE:
            self._on_message(member.card.id, frame.name, bytes(frame.payload))
        elif frame.kind == FrameKind.GOSSIP:
            self._learn(member, frame)
        else:
            self._rpc.receive(member, bulk, frame)

    def _learn(self, member: PeerSession, frame: Frame) -> None:
        try:
            gossip: dict[str, tuple[str, ...]] = msgspec.msgpack.decode(
                frame.payload, type=PeerAddresses
            )
        except (msgspec.DecodeError, ValueError):
            return
        for member_id, texts in gossip.items():
            if member_id == member.card.id:
                member.card = msgspec.structs.replace(member.card, addresses=texts)
                self._directory.learn(member_id, _addresses(member))
            elif member_id != self.roster.card.id and member_id not in self.roster.listed:
                self._directory.learn(member_id, _usable(member, parse_all(texts)))
        self._saving.post(self._directory.save)
        self._wake.set()

    def _came(self, member: PeerSession) -> None:
        self._directory.learn(member.card.id, _addresses(member))
        self._saving.post(self._directory.save)
        self._gossip_due = True
        self._notices.post(self._on_peers)

    def _went(self, member: PeerSession) -> None:
        self._rpc.abandon(member)
        self._notices.post(self._on_peers)

    def _want_bulk(self, wire: Connection) -> None:
        self._connector.open_bulk(wire)

    def _discovered(self, record: str, addresses: tuple[Address, ...]) -> None:
        self._directory.discover(record, addresses)
        self._wake.set()


def _addresses(member: PeerSession) -> tuple[Address, ...]:
    """Those it gave, and those at which we reached it, which a port forward may make different."""
    reached = [wire.remote for wire in member.wires if wire.dialled and wire.works]
    return parse_all(map(str, [*reached, *_usable(member, parse_all(member.card.addresses))]))


def _usable(teller: PeerSession, addresses: tuple[Address, ...]) -> tuple[Address, ...]:
    """Another machine's loopback isn't ours."""
    local = any(wire.remote.is_loopback for wire in teller.wires)
    return tuple(address for address in addresses if local or not address.is_loopback)
