"""Routes packets between the processes of jobs, on this node and on other members."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import msgpack

from potluck.core.errors import UnavailableError
from potluck.jobhost.protocol import PACKET_CHANNEL
from potluck.jobs.channel import Address
from potluck.jobs.protocol import Ack, Ended, Fragment, Packet, Watch
from potluck.mesh.mesh import Mesh

_MAX_ENDED = 1024  # A late packet for one of this many ended processes is told why it ended.
_DECODER: "msgpack.Decoder[Packet]" = msgpack.Decoder(Packet)

Deliver = Callable[[Packet, bytes], None]  # It takes a packet and its encoding, and never blocks.


def new_address(node: str) -> Address:
    return f"{node}/{secrets.token_hex(6)}"


def node_of(address: Address) -> str:
    return address.rpartition("/")[0]


@dataclass
class _Route:
    """From a process here to one other. It lasts as long as the mesh session that it began in."""

    session_id: int | None
    fragments_sent: int = 0
    closed: bool = False


@dataclass
class _Endpoint:
    """A process on this node, and its routes by the other process's address."""

    deliver: Deliver
    routes: dict[Address, _Route] = field(default_factory=dict)
    end_reason: str = ""
    crashed: bool = False


class PacketRouter:
    """Delivers each packet to its process, or tells the sender that the process is gone.

    The first packet between two processes opens a route. No packet on it is lost while the mesh
    session between their nodes lasts. When that session or either process ends, the other is sent
    an `Ended`, and the route stays closed for good. It is thread-safe.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._lock = threading.RLock()
        self._endpoints: dict[Address, _Endpoint] = {}
        self._ended: dict[Address, _Endpoint] = {}
        self._names: dict[str, str] = {}  # Peers' names by id, which stay after they have left.
        mesh.on(PACKET_CHANNEL, self._receive)
        mesh.on_peers(self._check_routes)

    def attach(self, address: Address, deliver: Deliver) -> None:
        with self._lock:
            self._endpoints[address] = _Endpoint(deliver)

    def detach(self, address: Address, reason: str, crashed: bool) -> None:
        with self._lock:
            endpoint = self._endpoints.pop(address, None)
            if endpoint is None:
                return
            self._ended[address] = _Endpoint(lambda *_: None, endpoint.routes, reason, crashed)
            if len(self._ended) > _MAX_ENDED:
                del self._ended[next(iter(self._ended))]
            for other in list(endpoint.routes):
                self._announce_end(address, other)

    def send(self, packet: Packet, encoded: bytes | None = None) -> None:
        """Sends a packet of a process on this node. `encoded` spares encoding it again."""
        with self._lock:
            if route := self._open_route(packet.sender, packet.to):
                if isinstance(packet, Fragment):
                    route.fragments_sent = packet.number + 1
                try:
                    self._forward(packet, encoded or msgpack.encode(packet))
                except UnavailableError:
                    self._close_route(packet.sender, packet.to)

    def _forward(self, packet: Packet, encoded: bytes) -> None:
        if (node := node_of(packet.to)) == self._mesh.id:
            self._deliver(packet, encoded)
        else:
            bulk = isinstance(packet, Fragment) and packet.bulk
            self._mesh.send(node, PACKET_CHANNEL, encoded, bulk=bulk)

    def _receive(self, _sender: str, encoded: bytes) -> None:
        packet = _DECODER.decode(encoded)
        with self._lock:
            self._deliver(packet, encoded)

    def _deliver(self, packet: Packet, encoded: bytes) -> None:
        if self._open_route(packet.to, packet.sender):
            if not isinstance(packet, Watch):
                self._endpoints[packet.to].deliver(packet, encoded)
        elif not isinstance(packet, Ended | Ack):
            self._announce_end(packet.to, packet.sender)

    def _announce_end(self, own: Address, other: Address) -> None:
        ended = Ended(own, other, f"The connection to {self._mesh.name} broke.")
        if endpoint := self._ended.get(own):
            # The other process waits for this many fragments, so they must be sure to arrive.
            route, fragments = endpoint.routes.get(other), 0
            if route and not route.closed and route.session_id == self._session_id(other):
                fragments = route.fragments_sent
            ended = Ended(own, other, endpoint.end_reason, fragments, endpoint.crashed)
        with contextlib.suppress(UnavailableError):  # Its node will find that out for itself.
            self._forward(ended, msgpack.encode(ended))

    def _open_route(self, own: Address, other: Address) -> _Route | None:
        """The route between the two, or None if it is closed or `own` isn't running."""
        if (endpoint := self._endpoints.get(own)) is None:
            return None
        session_id = self._session_id(other)
        route = endpoint.routes.setdefault(other, _Route(session_id))
        if not route.closed and (session_id is None or session_id != route.session_id):
            self._close_route(own, other)
        return None if route.closed else route

    def _close_route(self, own: Address, other: Address) -> None:
        endpoint, name = self._endpoints[own], self._names.get(node_of(other), "Its node")
        endpoint.routes[other].closed = True
        ended = Ended(other, own, f"{name} is out of reach from {self._mesh.name}.")
        endpoint.deliver(ended, msgpack.encode(ended))
        self._announce_end(own, other)

    def _session_id(self, address: Address) -> int | None:
        node = node_of(address)
        return 0 if node == self._mesh.id else self._mesh.session_id(node)

    def _check_routes(self) -> None:
        """Closes the routes whose session has ended."""
        with self._lock:
            self._names |= {id: peer.name for id, peer in self._mesh.peers().items()}
            for own, endpoint in list(self._endpoints.items()):
                for other in list(endpoint.routes):
                    self._open_route(own, other)
