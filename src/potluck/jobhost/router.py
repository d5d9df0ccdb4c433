"""Carries mail between the processes of jobs, here and on other members. For any thread.

Once two processes have had to do with each other, they are in contact. Mail between them is never
lost while the bond between their nodes lasts. When it breaks, or either process ends, the other is
sent an `Ended`, and the two are parted for good.
"""

import contextlib
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from potluck.core.errors import UnavailableError
from potluck.jobs.channel import Address
from potluck.jobs.protocol import Ack, Ended, Fragment, Packet, Watch
from potluck.mesh.mesh import Mesh
from potluck.stage import protocol

_REMEMBERED = 1024
_DECODER: "msgspec.msgpack.Decoder[Packet]" = msgspec.msgpack.Decoder(Packet)

Deliver = Callable[[Packet, bytes], None]  # It never blocks.


def new_address(node: str) -> Address:
    return f"{node}/{secrets.token_hex(6)}"


def node_of(address: Address) -> str:
    return address.rpartition("/")[0]


@dataclass
class _Contact:
    session_id: int | None
    parcels: int = 0  # Sent to it.
    parted: bool = False


@dataclass
class _Line:
    deliver: Deliver
    contacts: dict[Address, _Contact] = field(default_factory=dict)
    reason: str = ""  # Why its process is gone.
    crashed: bool = False


class PacketRouter:
    def __init__(self, mesh: Mesh, name: str) -> None:
        self._mesh = mesh
        self._name = name
        self._lock = threading.RLock()
        self._lines: dict[Address, _Line] = {}
        self._ended: dict[Address, _Line] = {}
        self._names: dict[str, str] = {}  # Of peers, those that have left included.
        mesh.on("mail", self._receive)
        mesh.on_peers(self._review)

    def attach(self, address: Address, deliver: Deliver) -> None:
        with self._lock:
            self._lines[address] = _Line(deliver)

    def detach(self, address: Address, reason: str, crashed: bool) -> None:
        with self._lock:
            line = self._lines.pop(address, None)
            if line is None:
                return
            self._ended[address] = _Line(lambda *_: None, line.contacts, reason, crashed)
            if len(self._ended) > _REMEMBERED:
                del self._ended[next(iter(self._ended))]
            for other in list(line.contacts):
                self._announce_end(address, other)

    def post(self, mail: Packet, body: bytes | None = None) -> None:
        """From a process here. `body` is the same, if it is at hand encoded."""
        with self._lock:
            line = self._lines.get(mail.sender)
            if line and (contact := self._contact(mail.sender, line, mail.to)):
                if isinstance(mail, Fragment):
                    contact.parcels = mail.number + 1
                try:
                    self._forward(mail, body)
                except UnavailableError:
                    self._part(mail.sender, line, mail.to)

    def _forward(self, mail: Packet, body: bytes | None = None) -> None:
        body = body or protocol.encode(mail)
        if (node := node_of(mail.to)) == self._mesh.id:
            self._arrive(mail, body)
        else:
            self._mesh.send(node, "mail", body, bulk=isinstance(mail, Fragment) and mail.bulk)

    def _receive(self, _sender: str, payload: bytes) -> None:
        mail = _DECODER.decode(payload)
        with self._lock:
            self._arrive(mail, payload)

    def _arrive(self, mail: Packet, body: bytes) -> None:
        line = self._lines.get(mail.to)
        if line and self._contact(mail.to, line, mail.sender):
            if not isinstance(mail, Watch):
                line.deliver(mail, body)
        elif not isinstance(mail, Ended | Ack):
            self._announce_end(mail.to, mail.sender)

    def _announce_end(self, own: Address, other: Address) -> None:
        ended = Ended(own, other, f"The connection to {self._name} broke.")
        if line := self._ended.get(own):
            contact = line.contacts.get(other)
            sure = contact and not contact.parted and contact.session_id == self._bond(other)
            parcels = contact.parcels if contact and sure else 0
            ended = Ended(own, other, line.reason, parcels, line.crashed)
        with contextlib.suppress(UnavailableError):  # Its node will find that out for itself.
            self._forward(ended)

    def _contact(self, own: Address, line: _Line, other: Address) -> _Contact | None:
        """None once the two are parted."""
        bond = self._bond(other)
        contact = line.contacts.setdefault(other, _Contact(bond))
        if not contact.parted and (bond is None or bond != contact.session_id):
            self._part(own, line, other)
        return None if contact.parted else contact

    def _part(self, own: Address, line: _Line, other: Address) -> None:
        line.contacts[other].parted = True
        name = self._names.get(node_of(other), "Its node")
        ended = Ended(other, own, f"{name} is out of reach from {self._name}.")
        line.deliver(ended, protocol.encode(ended))
        self._announce_end(own, other)

    def _bond(self, address: Address) -> int | None:
        node = node_of(address)
        return 0 if node == self._mesh.id else self._mesh.session_id(node)

    def _review(self) -> None:
        with self._lock:
            self._names |= {id: peer.name for id, peer in self._mesh.peers().items()}
            for own, line in list(self._lines.items()):
                for other in list(line.contacts):
                    self._contact(own, line, other)
