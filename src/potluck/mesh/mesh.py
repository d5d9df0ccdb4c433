"""The mesh as the rest of Potluck sees it. Every method may be called from any thread."""

import asyncio
import atexit
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.hardware import Link
from potluck.core.protocol import A, Method, Q
from potluck.mesh.addresses import Address, AddressBook, parse_bind
from potluck.mesh.connector import listen
from potluck.mesh.diagnosis import Diagnosis
from potluck.mesh.identity import Identity
from potluck.mesh.peers import PeerSession
from potluck.mesh.protocol import MAX_NAME_BYTES, FrameKind, Greeting
from potluck.mesh.rotation import Rotation
from potluck.mesh.rpc import Rpc
from potluck.mesh.runtime import MeshRuntime, MeshSettings
from potluck.mesh.stream import check_size
from potluck.mesh.transport import Credentials
from potluck.threads import ThreadPool

log = logging.getLogger(__name__)


class Peer(Struct, frozen=True):
    """Another member to which a round trip works."""

    id: str
    name: str
    address: str
    incarnation: str  # It is new each time the peer's process starts.
    link: Link
    session_id: int  # It is new each time contact is made. If it changed, messages may be lost.


class Mesh:
    """Messages and remote calls between this node and every other member, itself included.

    Messages to one peer arrive in order and without loss for as long as its `session_id` stays the
    same, even if connections break and are replaced meanwhile. Register handlers before `start`:
    a message on a channel that has none is dropped.
    """

    def __init__(self, identity: Identity, settings: MeshSettings, home: Path) -> None:
        self.id = identity.node_id
        self.incarnation = secrets.token_hex(8)
        self.rotations = 0  # How often the secret has changed since this node started.
        self._identity = identity
        self._settings = settings
        self._home = home
        self._rpc = Rpc()
        self.serve, self.serve_blocking = self._rpc.serve, self._rpc.serve_blocking
        self._channels: dict[bytes, Callable[[str, bytes], None]] = {}
        self._loopback = ThreadPool("loopback", threads=1, backlog=65_536)
        self._watchers: list[Callable[[], None]] = []
        self._runtime: MeshRuntime | None = None
        self._runtime_lock = threading.Lock()  # It is held while a runtime is replaced or closed.
        self._staying: Collection[str] | None = None  # It is set while the secret is changing.
        self._closed = False
        self._rotation = Rotation(self, identity, home)

    # Messages and calls.

    def on(self, channel: str, handler: Callable[[str, bytes], None]) -> None:
        """`handler(sender, payload)` runs on a network thread. It may send, but never block."""
        self._channels[channel.encode()] = handler

    def send(self, peer: str, channel: str, payload: bytes, *, bulk: bool = False) -> None:
        """Never waits for the network. Raises UnavailableError if the peer is out of reach.

        With `bulk` it takes the connection for transfers, whose messages have their own order.
        """
        payload = bytes(payload)  # This copies only a buffer, which could change before its ack.
        check_size(channel, payload)
        if session := self._session(peer, bulk=bulk):
            stream = session.bulk if bulk else session.stream
            stream.send(FrameKind.MESSAGE, channel.encode(), payload)
        elif not self._loopback.post(partial(self._dispatch, peer, channel.encode(), payload)):
            raise UnavailableError("This node isn't keeping up with its own messages.")

    def relay(self, peer: str, channel: str, payload: bytes) -> None:
        """Like `send`, but if the peer is this node, the handler runs at once on this thread.

        That spares a thread's wake-up. The caller must hold no lock that the handler may take.
        """
        if peer == self.id and not self._closed:
            self._dispatch(peer, channel.encode(), payload)
        else:
            self.send(peer, channel, payload)

    def call(self, peer: str, method: Method[Q, A], request: Q) -> Future[A]:
        """Calls any member, this one included. Never blocks, and the future always ends."""
        try:
            return self._rpc.call(self._session(peer, bulk=method.bulk), method, request)
        except UnavailableError as error:
            failed: Future[A] = Future()
            failed.set_exception(error)
            return failed

    async def ask(self, peer: str, method: Method[Q, A], request: Q) -> A:
        """Like `call`, for the event loop."""
        return await asyncio.wrap_future(self.call(peer, method, request))

    def _dispatch(self, sender: str, channel: bytes, payload: bytes) -> None:
        if handler := self._channels.get(channel):
            try:
                handler(sender, payload)
            except Exception:
                log.exception("The handler of %r failed", channel)

    def _session(self, peer: str, *, bulk: bool) -> PeerSession | None:
        """The session to send through, or None if the peer is this node."""
        if self._closed:
            raise UnavailableError("This node is stopping.")
        session = self._sessions().get(peer)
        if session is None and peer != self.id:
            raise UnavailableError(f"Node {peer} is out of reach. See `potluck status`.")
        if session and bulk:
            self._running().need_bulk(session)
        return session

    # Peers and addresses.

    def peers(self) -> dict[str, Peer]:
        """The other members to which a round trip works, by id."""
        peers = {}
        for id, session in self._sessions().items():
            if connection := session.stream.connection:
                name, incarnation = session.greeting.name, session.greeting.incarnation
                address, link = str(connection.remote), connection.link()
                peers[id] = Peer(id, name, address, incarnation, link, session.id)
        return peers

    def rename(self, names: Mapping[str, str]) -> None:
        """Takes members' present names, by id, in place of those that they greeted with."""
        if self._runtime and names.get(self.id, self.name) != self.name:
            self._settings = replace(self._settings, name=names[self.id])
            peers = self._runtime.peers
            peers.greeting = replace(peers.greeting, name=names[self.id])
        for id, session in self._sessions().items():
            if names.get(id, session.greeting.name) != session.greeting.name:
                session.greeting = replace(session.greeting, name=names[id])

    def session_id(self, peer: str) -> int | None:
        """The peer's `session_id`, or None if it is out of reach. Cheaper than `peers`."""
        session = self._sessions().get(peer)
        return session.id if session else None

    def on_peers(self, callback: Callable[[], None]) -> None:
        """Calls back, on a thread kept for that, after a peer comes, goes or restarts."""
        self._watchers.append(callback)

    @property
    def name(self) -> str:
        """This node's, which `rename` may change."""
        return self._settings.name

    @property
    def port(self) -> int:
        return self._running().peers.greeting.port

    @property
    def bind(self) -> str:
        """The address that it listens on, which may stand for all of this machine's."""
        return str(parse_bind(self._settings.bind))

    def addresses(self) -> list[str]:
        """Where others can reach this node, the likeliest first."""
        return list(self._running().peers.greeting.addresses)

    def host(self) -> str:
        """The host at which others most likely reach this node."""
        return next((Address.parse(text, "").host for text in self.addresses()), "127.0.0.1")

    def diagnosis(self) -> Diagnosis:
        discovery = self._running().discovery
        other_clusters = discovery.other_clusters.copy() if discovery else {}
        return Diagnosis(
            port=self.port,
            addresses=tuple(self.addresses()),
            loopback_only=parse_bind(self._settings.bind).is_loopback,
            attempts=self._running().book.attempts(),
            peers=tuple(session.reachability() for session in self._sessions().values()),
            multicast=discovery.state if discovery else "off",
            multicast_error=discovery.error if discovery else "",
            other_clusters=tuple(sorted(set(other_clusters.values()))),
        )

    def _sessions(self) -> dict[str, PeerSession]:
        listed, staying = self._runtime.peers.listed if self._runtime else {}, self._staying
        return listed if staying is None else {id: s for id, s in listed.items() if id in staying}

    def _notify(self) -> None:
        for callback in tuple(self._watchers):
            try:
                callback()
            except Exception:
                log.exception("A callback for changed peers failed")

    # Starting, stopping and changing the secret.

    def start(self) -> None:
        assert self._runtime is None and not self._closed, "A mesh starts once"
        settings = self._settings
        if not 0 <= settings.port < 65536:
            raise InvalidRequestError(f"--mesh-port must be 0 to 65535, not {settings.port}.")
        if len(settings.name) > MAX_NAME_BYTES:
            raise InvalidRequestError(f"--name may have at most {MAX_NAME_BYTES} characters.")
        self._open(Credentials(self._identity.secret), settings.port, None)
        atexit.register(self.close)  # zenoh must not call into an interpreter that is ending.

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        with self._runtime_lock:
            if self._runtime:
                self._runtime.close()
        self._loopback.close()
        self._rpc.close()

    def rotate(self, keep: Collection[str]) -> dict[str, str]:
        """Changes the secret here and on these peers. Blocks, and says why any didn't follow."""
        return self._rotation.lead(keep)

    def restrict_to(self, staying: Collection[str]) -> None:
        """A rotation's first step: until `reconnect`, no other peer is listed or sent anything."""
        self._staying = staying
        self.rotations += 1
        self._notify()

    def reconnect(self, secret: str, staying: Collection[str]) -> None:
        """A rotation's last step: drops every peer, and starts anew on the same port. Blocks."""
        credentials, port = Credentials(secret), self.port
        with self._runtime_lock:
            if self._closed:
                return
            self._running().close()
            self._notify()
            warned = False
            while not self._closed:
                try:
                    self._open(credentials, port, staying)
                    self._staying = None
                    return
                except InvalidRequestError as error:  # A frozen peer can hold the old listener up.
                    if not warned:
                        log.warning("%s This node keeps trying.", error)
                    warned = True
                    time.sleep(0.2)

    def _open(self, credentials: Credentials, port: int, only: Collection[str] | None) -> None:
        settings = self._settings
        given = [Address.parse(text, "--peer") for text in settings.peers]
        listener, port = listen(credentials, parse_bind(settings.bind), port)
        try:
            own = Greeting(settings.name, settings.version, self.id, self.incarnation, port, ())
            book = AddressBook(self._home, given, only)
            self._runtime = MeshRuntime(
                settings, listener, own, book, self._rpc, self._dispatch, self._notify
            )
        except BaseException:
            listener.close()
            raise
        self._runtime.start()

    def _running(self) -> MeshRuntime:
        assert self._runtime, "The mesh hasn't started"
        return self._runtime
