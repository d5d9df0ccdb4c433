"""A started mesh: its parts wired together, and the one thread that maintains them."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct, msgpack
from msgspec.structs import replace

from potluck.core.errors import DECODE_ERRORS, UnavailableError
from potluck.mesh.addresses import DEFAULT_PORT, IP, Address, AddressBook, listening_ips, parse_all
from potluck.mesh.connector import Connector
from potluck.mesh.diagnosis import AddressSource
from potluck.mesh.peers import PeerEvents, PeerSession, PeerTable
from potluck.mesh.protocol import Frame, FrameKind, Greeting, PeerAddresses
from potluck.mesh.rpc import Rpc
from potluck.mesh.stream import Connection, Stream
from potluck.mesh.transport import Listener
from potluck.threads import ThreadPool

if TYPE_CHECKING:
    from potluck.mesh.discovery import Discovery

_TICK_S = 0.25
_LONGEST_TICK_S = 0.5  # Time in which this node was frozen or asleep isn't held against a peer.
_INTERFACES_EVERY_S = 1.0  # A new address must be dialled from before peers give this node up.
_RETRY_DISCOVERY_S = 15.0
_ASK_BULK_EVERY_S = 1.0
_FLUSH_S = 0.3  # Closing waits this long for the last messages to be acknowledged.

log = logging.getLogger(__name__)


class MeshSettings(Struct, frozen=True, kw_only=True):
    """What a node is called, where it listens and how it finds others."""

    name: str
    bind: str = "0.0.0.0"
    port: int = DEFAULT_PORT  # 0 picks a free one.
    peers: tuple[str, ...] = ()
    advertise: str | None = None
    discovery: bool
    version: str  # Members whose versions differ refuse each other.


class MeshRuntime:
    """Everything that depends on the cluster's secret, so a rotation replaces it whole.

    Each tick sends heartbeats, expires calls, notices this machine's new addresses, shares peers'
    addresses, and starts the dials and probes that are due. Whatever blocks runs on a pool.
    """

    def __init__(
        self,
        settings: MeshSettings,
        listener: Listener,
        greeting: Greeting,
        book: AddressBook,
        rpc: Rpc,
        on_message: Callable[[str, bytes, bytes], None],
        on_peers: Callable[[], None],
    ) -> None:
        self.book = book
        self._rpc = rpc
        self._on_peers = on_peers
        self._bind = listener.ip
        text = settings.advertise
        self._advertise = Address.parse(text, "--advertise", greeting.port) if text else None
        self._wake = threading.Event()
        self._closed = False
        self._ips: list[IP] = []
        self._interfaces_read_at = self._announced_at = 0.0
        self._sharing_due = False
        self._probing = False
        self._notify_pool = ThreadPool("notify", threads=1, backlog=64)
        self._probe_pool = ThreadPool("probe", threads=1, backlog=1)
        self._save_pool = ThreadPool("save", threads=1, backlog=1)
        self._mdns_pool = ThreadPool("mdns", threads=1, backlog=8)
        self.discovery: Discovery | None = None
        if settings.discovery:
            from potluck.mesh import discovery as mdns  # Importing zeroconf takes megabytes.

            self.discovery = mdns.Discovery(listener.credentials, self._on_discovered)
        events = PeerEvents(
            on_message,
            self._on_frame,
            self._on_joined,
            self._on_left,
            on_want_bulk=lambda parent: self._connector.open_bulk(parent),
            wake=self._wake.set,
        )
        self.peers = PeerTable(listener.credentials, greeting, events)
        self._watch_interfaces()
        local_only = self._bind.is_loopback and not settings.discovery
        self._connector: Connector = Connector(listener, self.peers, book, local_only)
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
        self._notify_pool.close()
        self._probe_pool.close()
        if self.discovery:
            self._mdns_pool.post(self.discovery.close)
        deadline = time.monotonic() + _FLUSH_S
        for session in self.peers.listed.values():
            stream = session.stream
            while stream.backlog_bytes and stream.connection and time.monotonic() < deadline:
                stream.connection.ping(session.id)  # The pong carries an acknowledgement.
                time.sleep(0.005)
        self._connector.close()
        self._save_pool.drain(1.0)
        self._mdns_pool.drain(1.0)

    def need_bulk(self, session: PeerSession) -> None:
        """Has a bulk connection opened, if the session lacks one."""
        parent, now = session.stream.connection, time.monotonic()
        is_due = now - session.bulk_asked_at > _ASK_BULK_EVERY_S
        if parent and not session.bulk.connection and is_due:
            session.bulk_asked_at = now
            self._connector.open_bulk(parent)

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
                log.exception("The mesh's maintenance failed")
            before = now

    def _tick(self, elapsed_s: float) -> None:
        self.peers.tick(elapsed_s)
        self._rpc.expire(time.monotonic())
        if time.monotonic() - self._interfaces_read_at > _INTERFACES_EVERY_S:
            self._watch_interfaces()
        if self._sharing_due:
            self._sharing_due = False
            self._share_addresses()
        self._connector.dial_due()
        sessions = self.peers.listed.values()
        for session in sessions:
            for address in session.due_for_fallback():
                self._connector.open_fallback(address)
            if session.bulk.backlog_bytes:
                self.need_bulk(session)
            # Probes run one at a time, or they would measure each other.
            if not self._probing and (connection := session.due_for_probe(len(sessions))):
                self._probing = True
                self._probe_pool.post(partial(self._probe, connection, session.id))

    def _probe(self, connection: Connection, session_id: int) -> None:
        try:
            connection.probe(session_id)
        finally:
            self._probing = False
            self._wake.set()

    def _watch_interfaces(self) -> None:
        now = self._interfaces_read_at = time.monotonic()
        ips, port = listening_ips(self._bind), self.peers.greeting.port
        changed = ips != self._ips
        if changed:
            self._ips = ips
            own = [self._advertise] if self._advertise else [Address(str(ip), port) for ip in ips]
            self.peers.greeting = replace(self.peers.greeting, addresses=tuple(map(str, own)))
            self._sharing_due = True
            self.book.retry_all()
        if mdns := self.discovery:
            retry = mdns.state == "failed" and now - self._announced_at > _RETRY_DISCOVERY_S
            if changed or retry:
                self._announced_at = now
                addresses = self.peers.greeting.addresses
                self._mdns_pool.post(partial(mdns.announce, ips, port, addresses))

    def _share_addresses(self) -> None:
        """Sends each peer everyone's addresses, so that knowing one member gives a full mesh."""
        listed, own = self.peers.listed, self.peers.greeting
        known = {id: tuple(map(str, _addresses(session))) for id, session in listed.items()}
        payload = msgpack.encode(known | {own.id: own.addresses})
        for session in listed.values():
            with suppress(UnavailableError):
                session.stream.send(FrameKind.ADDRESSES, b"", payload)

    def _learn_addresses(self, sender: PeerSession, frame: Frame) -> None:
        try:
            known: dict[str, tuple[str, ...]] = msgpack.decode(frame.payload, type=PeerAddresses)
        except DECODE_ERRORS:
            return
        for id, texts in known.items():
            if id == sender.greeting.id:
                sender.greeting = replace(sender.greeting, addresses=texts)
                self.book.learn(AddressSource.LEARNT, id, _addresses(sender))
            elif id != self.peers.greeting.id and id not in self.peers.listed:
                self.book.learn(AddressSource.LEARNT, id, _usable(sender, texts))
        self._save_pool.post(self.book.save)
        self._wake.set()

    def _on_frame(self, session: PeerSession, stream: Stream, frame: Frame) -> None:
        if frame.kind == FrameKind.ADDRESSES:
            self._learn_addresses(session, frame)
        else:
            self._rpc.receive(stream, frame)

    def _on_joined(self, session: PeerSession) -> None:
        self.book.learn(AddressSource.LEARNT, session.greeting.id, _addresses(session))
        self._save_pool.post(self.book.save)
        self._sharing_due = True
        self._notify_pool.post(self._on_peers)

    def _on_left(self, session: PeerSession) -> None:
        self._rpc.abandon(session)
        self._notify_pool.post(self._on_peers)

    def _on_discovered(self, record: str, addresses: tuple[Address, ...]) -> None:
        self.book.learn(AddressSource.MDNS, record, addresses)
        self._wake.set()


def _addresses(session: PeerSession) -> tuple[Address, ...]:
    """Where the peer was reached, and where it says it is. A port forward makes those differ."""
    reached = [each.remote for each in session.working() if each.dialled]
    return parse_all(map(str, [*reached, *_usable(session, session.greeting.addresses)]))


def _usable(sender: PeerSession, texts: tuple[str, ...]) -> tuple[Address, ...]:
    """The valid addresses, less the loopback ones if the sender is on another machine."""
    local = any(each.remote.is_loopback for each in sender.connections)
    return tuple(address for address in parse_all(texts) if local or not address.is_loopback)
