"""The mesh as the rest of Potluck sees it. Every method may be called from any thread."""

import asyncio
import atexit
import logging
import platform
import secrets
import threading
import time
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import Struct

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.hardware import Link
from potluck.core.protocol import Method
from potluck.mesh.addresses import DEFAULT_PORT, Address, AddressBook, parse_bind
from potluck.mesh.connector import listen
from potluck.mesh.diagnosis import Diagnosis, Reachability
from potluck.mesh.identity import Identity
from potluck.mesh.peers import PeerSession
from potluck.mesh.protocol import MAX_NAME_BYTES, FrameKind, Greeting
from potluck.mesh.rotation import Rotation
from potluck.mesh.rpc import Rpc
from potluck.mesh.runtime import MeshRuntime
from potluck.mesh.stream import check_size
from potluck.mesh.transport import Credentials
from potluck.threads import ThreadPool

Q = TypeVar("Q")
A = TypeVar("A")
_log = logging.getLogger(__name__)


class MeshSettings(Struct, frozen=True, kw_only=True):
    name: str
    bind: str = "0.0.0.0"
    port: int = DEFAULT_PORT  # 0 picks a free one.
    peers: tuple[str, ...] = ()
    advertise: str | None = None
    discovery: bool
    version: str  # Members whose versions differ aren't peers.


class Peer(Struct, frozen=True):
    id: str
    name: str
    address: str
    incarnation: str  # New each time its process starts.
    link: Link
    session_id: int  # New each time it is listed. If this changed, messages may have been lost.


class Mesh:
    """Register handlers before `start`: a message on a channel that has none is dropped."""

    def __init__(self, identity: Identity, settings: MeshSettings, home: Path) -> None:
        self.id = identity.node_id
        self.incarnation = secrets.token_hex(8)
        self._identity = identity
        self._settings = settings
        self._home = home
        self._rpc = Rpc()
        self._channels: dict[bytes, Callable[[str, bytes], None]] = {}
        self._loopback = ThreadPool("loopback", threads=1, backlog=65_536)
        self._watchers: list[Callable[[], None]] = []
        self._upkeep: MeshRuntime | None = None
        self.rotations = 0
        self._staying: Collection[str] | None = None  # While the secret is changing.
        self._closed = False
        self._life = threading.Lock()  # Held while an upkeep starts or ends.
        self._rotation = Rotation(self, identity, home)

    def start(self) -> None:
        assert self._upkeep is None and not self._closed, "A mesh starts once"
        settings = self._settings
        if not 0 <= settings.port < 65536:
            raise InvalidRequestError(f"--mesh-port must be 0 to 65535, not {settings.port}.")
        if len(settings.name) > MAX_NAME_BYTES:
            raise InvalidRequestError(f"--name may have at most {MAX_NAME_BYTES} characters.")
        self._open(Credentials(self._identity.secret), settings.port, None)
        atexit.register(self.close)  # zenoh must not call into an interpreter that is ending.

    def rotate(self, keep: Collection[str]) -> dict[str, str]:
        """Changes the secret here and on these peers. Blocks, and says why any didn't follow."""
        return self._rotation.lead(keep)

    def narrow(self, staying: Collection[str]) -> None:
        """Until `reconnect`, no other member is listed or sent anything."""
        self._staying = staying
        self.rotations += 1
        self._notify()

    def reconnect(self, secret: str, staying: Collection[str]) -> None:
        """Drops every peer, and starts anew on the same port. Blocks."""
        credentials, port = Credentials(secret), self.port
        with self._life:
            if self._closed:
                return
            self._running().close()
            self._notify()
            complained = False
            while not self._closed:
                try:
                    self._open(credentials, port, staying)
                    self._staying = None
                    return
                except InvalidRequestError as error:  # A frozen peer can hold the old listener up.
                    if not complained:
                        _log.warning("%s This node keeps trying.", error)
                    complained = True
                    time.sleep(0.2)

    def _open(self, credentials: Credentials, port: int, only: Collection[str] | None) -> None:
        settings = self._settings
        bind = parse_bind(settings.bind)
        given = [Address.parse(text, "--peer") for text in settings.peers]
        listener, port = listen(credentials, bind, port)
        try:
            text = settings.advertise
            advertise = Address.parse(text, "--advertise", port) if text else None
            self._directory = AddressBook(self._home, given, only)
            self._upkeep = MeshRuntime(
                credentials,
                listener,
                Greeting(settings.name, settings.version, self.id, self.incarnation, port, ()),
                self._directory,
                self._rpc,
                self._dispatch,
                self._notify,
                bind=bind,
                advertise=advertise,
                discovery=settings.discovery,
            )
        except BaseException:
            listener.close()
            raise
        self._upkeep.start()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        with self._life:
            if self._upkeep:
                self._upkeep.close()
        self._loopback.close()
        self._rpc.close()

    @property
    def port(self) -> int:
        return self._running().roster.card.port

    def addresses(self) -> list[str]:
        """Where others can reach this node, the likeliest first."""
        return list(self._running().roster.card.addresses)

    def host(self) -> str:
        """Of the likeliest of those."""
        return next((Address.parse(text, "").host for text in self.addresses()), "127.0.0.1")

    def session_id(self, peer: str) -> int | None:
        """As in `peers`, or None for one that isn't listed."""
        member = self._listed().get(peer)
        return member.session_id if member else None

    def peers(self) -> dict[str, Peer]:
        """The other members to which a round trip works, by id."""
        return {
            key: Peer(
                key, m.card.name, str(wire.remote), m.card.incarnation, wire.link(), m.session_id
            )
            for key, m in self._listed().items()
            if (wire := m.stream.wire)
        }

    def on_peers(self, callback: Callable[[], None]) -> None:
        """Calls back, on a thread kept for that, after a peer comes, goes or restarts."""
        self._watchers.append(callback)

    def on(self, channel: str, handler: Callable[[str, bytes], None]) -> None:
        """`handler(sender, payload)` runs on a network thread. It may send, but never block."""
        self._channels[channel.encode()] = handler

    def send(self, peer: str, channel: str, payload: bytes, *, bulk: bool = False) -> None:
        """Never waits for the network. In order and lossless while the peer's bond lasts.

        `bulk` takes the connection for transfers, whose order is its own.
        """
        payload = bytes(payload)  # Free for bytes. A buffer could change while it awaits its ack.
        check_size(channel, payload)
        if member := self._member(peer, bulk=bulk):
            (member.bulk if bulk else member.stream).send(
                FrameKind.MESSAGE, channel.encode(), payload
            )
        elif not self._loopback.post(partial(self._dispatch, peer, channel.encode(), payload)):
            raise UnavailableError("This node isn't keeping up with its own messages.")

    def relay(self, peer: str, channel: str, payload: bytes) -> None:
        """Like `send`, but if the peer is this node, the handler runs at once on this thread.

        That spares a hand-off. The caller must hold no lock that the handler may take.
        """
        if peer == self.id and not self._closed:
            self._dispatch(peer, channel.encode(), payload)
        else:
            self.send(peer, channel, payload)

    def serve(self, method: Method[Q, A], handler: Callable[[Q], Coroutine[Any, Any, A]]) -> None:
        """Call it on the event loop, where `handler` will run. Its PotluckError is raised again
        in the caller."""
        self._rpc.serve(method, handler)

    def serve_blocking(self, method: Method[Q, A], handler: Callable[[Q], A]) -> None:
        """Like `serve`, for a handler that blocks and so runs on a thread pool."""
        self._rpc.serve_blocking(method, handler)

    def call(self, peer: str, method: Method[Q, A], request: Q) -> Future[A]:
        """Calls any member, this one included. Never blocks, and the future always ends."""
        try:
            return self._rpc.call(self._member(peer, bulk=method.bulk), method, request)
        except UnavailableError as error:
            failed: Future[A] = Future()
            failed.set_exception(error)
            return failed

    async def ask(self, peer: str, method: Method[Q, A], request: Q) -> A:
        """`call`, for the event loop."""
        return await asyncio.wrap_future(self.call(peer, method, request))

    def diagnosis(self) -> Diagnosis:
        upkeep = self._running()
        discovery = upkeep.discovery
        return Diagnosis(
            port=self.port,
            addresses=tuple(self.addresses()),
            loopback_only=parse_bind(self._settings.bind).is_loopback,
            system=_system(),
            attempts=self._directory.attempts(),
            peers=tuple(map(_reach, self._listed().values())),
            discovery=discovery is not None,
            multicast=discovery.state if discovery else "off",
            multicast_error=discovery.error if discovery else "",
            other_clusters=tuple(sorted({*discovery.strangers.copy().values()}))
            if discovery
            else (),
        )

    def _running(self) -> MeshRuntime:
        assert self._upkeep, "The mesh hasn't started"
        return self._upkeep

    def _listed(self) -> dict[str, PeerSession]:
        listed, staying = self._upkeep.roster.listed if self._upkeep else {}, self._staying
        return listed if staying is None else {id: m for id, m in listed.items() if id in staying}

    def _member(self, peer: str, *, bulk: bool) -> PeerSession | None:
        """None for this node itself."""
        if self._closed:
            raise UnavailableError("This node is stopping.")
        member = self._listed().get(peer)
        if member is None and peer != self.id:
            raise UnavailableError(f"Node {peer} is out of reach. See `potluck status`.")
        if member and bulk:
            self._running().need_bulk(member)
        return member

    def _dispatch(self, sender: str, channel: bytes, payload: bytes) -> None:
        if handler := self._channels.get(channel):
            try:
                handler(sender, payload)
            except Exception:
                _log.exception("The handler of %r failed", channel)

    def _notify(self) -> None:
        for callback in tuple(self._watchers):
            try:
                callback()
            except Exception:
                _log.exception("A callback for changed peers failed")


def _reach(member: PeerSession) -> Reachability:
    directions = {wire.dialled for wire in member.wires if wire.works}
    return Reachability(member.card.id, member.card.name, True in directions, False in directions)


def _system() -> Literal["linux", "wsl", "macos", "windows"]:
    if platform.system() == "Darwin":
        return "macos"
    if platform.system() == "Windows":
        return "windows"
    return "wsl" if "microsoft" in platform.release().lower() else "linux"
