"""Opening the mesh's port, dialling addresses, and finding out why an address doesn't answer."""

import errno
import os
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from potluck.core.errors import InvalidRequestError
from potluck.mesh.addresses import (
    IP,
    Address,
    AddressBook,
    DialTarget,
    interface_ips,
    listening_ips,
)
from potluck.mesh.diagnosis import DialOutcome
from potluck.mesh.peers import ConnectionState, OnOutcome, PeerTable
from potluck.mesh.protocol import Frame, FrameKind
from potluck.mesh.stream import Connection
from potluck.mesh.transport import Credentials, Dialler, Listener
from potluck.threads import ThreadPool

_CLOSE_TIMEOUT_S = 1.5
_DIAGNOSE_TIMEOUT_S = 2.5  # Windows takes two seconds to report a refusal.
_MAX_CANDIDATES = 4  # A name that a member advertises is tried at this many of its addresses.


def _ignore(*_: object) -> None:
    pass


class Connector:
    """Makes connections, in both directions, and hands them to the peer table.

    Dialling blocks, so each kind of dial has a thread pool of its own. Addresses that time out
    then can't delay a bulk or fallback connection to a peer that is there.
    """

    def __init__(
        self, listener: Listener, peers: PeerTable, book: AddressBook, local_only: bool
    ) -> None:
        self._listener = listener
        self._peers = peers
        self._book = book
        self._local_only = local_only  # Whether only this machine may be dialled.
        self._dial_pool = ThreadPool("dial", threads=12, backlog=4096)
        self._bulk_pool = ThreadPool("dial-bulk", threads=4, backlog=256)
        self._fallback_pool = ThreadPool("dial-fallback", threads=16, backlog=256)
        self._close_pool = ThreadPool("close", threads=8, backlog=4096)
        self._incoming: dict[int, Connection] = {}
        self._lock = threading.Lock()
        self._has_bulk: set[int] = set()  # Connections whose bulk one is being dialled, or is open.
        listener.start(self._on_incoming, self._on_incoming_lost)

    def dial_due(self) -> None:
        for target in self._book.take_due():
            look_up = target.is_given_name and self._may_dial(target.address)
            if not self._dial_pool.post(partial(self._look_up if look_up else self._try, target)):
                self._book.release(target)

    def open_bulk(self, parent: Connection) -> None:
        """Gets a second connection along `parent`'s path, from whichever side can dial it."""
        if not parent.dialled:
            parent.put(Frame(FrameKind.WANT_BULK))
            return
        with self._lock:
            if parent.id in self._has_bulk:
                return
            self._has_bulk.add(parent.id)
        release = partial(self._has_bulk.discard, parent.id)

        def dial() -> None:
            if not self._dial(parent.remote, on_close=release, parent=parent):
                release()

        if not self._bulk_pool.post(dial):
            release()

    def open_fallback(self, address: Address) -> None:
        """Gets a connection to use in place of stalled ones, until one of those answers."""

        def dial() -> None:
            for candidate in self._candidates(address, _ignore):
                self._dial(candidate, is_fallback=True)

        self._fallback_pool.post(dial)

    def close(self) -> None:
        for pool in (self._fallback_pool, self._dial_pool, self._bulk_pool):
            pool.close()
        self._close_pool.post(self._listener.close)
        self._peers.close()
        self._close_pool.drain(_CLOSE_TIMEOUT_S)

    def _on_incoming(self, id: int, frame: Frame) -> None:
        if connection := self._incoming.get(id):
            connection.receive(frame)
            return
        remote, put = Address(self._listener.hosts.get(id, "unknown"), 0), self._listener.put_to(id)
        forget = partial(self._incoming.pop, id, None)
        connection = Connection(id, remote, put, self._peers.on_control, forget, dialled=False)
        if frame.kind != FrameKind.CHALLENGE:
            connection.close()  # This node gave it up earlier, and the other side hasn't noticed.
            return
        self._incoming[id] = connection
        report = partial(self._book.report_incoming, remote.host)
        self._peers.add(ConnectionState(connection, report))
        connection.receive(frame)

    def _on_incoming_lost(self, id: int) -> None:
        if connection := self._incoming.get(id):
            self._peers.lose(connection)

    def _look_up(self, name: DialTarget) -> None:
        try:
            self._book.looked_up(name, name.address.resolve())
        finally:
            self._book.release(name)
            self._peers.events.wake()

    def _try(self, target: DialTarget) -> None:
        report, release = partial(self._book.report, target), partial(self._book.release, target)
        connected = False
        try:
            failures = []
            for address in self._candidates(target.address, report):
                # A diagnosis costs the listener a pause, so a first attempt goes without. Later
                # ones begin with it, as it is far cheaper than a zenoh session that fails.
                failure = self._diagnose(address) if target.failures else None
                if failure is None:
                    if connected := self._dial(address, report, release):
                        return
                    failure = self._diagnose(address) or (DialOutcome.NO_ANSWER, "")
                failures.append(failure)
            if failures:
                report(*failures[0])
        finally:
            if not connected:
                release()

    def _candidates(self, address: Address, report: OnOutcome) -> list[Address]:
        """The IP addresses to try for `address`. If there are none, `report` is told why."""
        if not self._may_dial(address):
            detail = "--bind on loopback with --no-discovery keeps a node local"
            report(DialOutcome.NOT_TRIED, detail)
            return []
        found = address.resolve()[:_MAX_CANDIDATES]
        others = [each for each in found if not self._is_own(each)]
        if not others:
            report(DialOutcome.SELF if found else DialOutcome.UNKNOWN_NAME, "")
        return others

    def _may_dial(self, address: Address) -> bool:
        return not self._local_only or address.is_loopback or address.ip in interface_ips()

    def _is_own(self, address: Address) -> bool:
        """Containers give many machines one address, so a peer may advertise this node's."""
        port, bind = self._peers.greeting.port, self._listener.ip
        return address.port == port and address.ip in listening_ips(bind)

    def _dial(
        self,
        address: Address,
        report: OnOutcome = _ignore,
        on_close: Callable[[], None] = _ignore,
        *,
        parent: Connection | None = None,
        is_fallback: bool = False,
    ) -> bool:
        """True if a connection was made, in which case `on_close` is called when it ends."""
        try:
            dialler = Dialler(self._listener.credentials, address)
        except ConnectionError:
            return False

        def close() -> None:
            self._close_pool.post(dialler.close)
            on_close()

        on_control = self._peers.on_control
        connection = Connection(dialler.id, address, dialler.put, on_control, close, dialled=True)
        dialler.start(connection.receive, partial(self._peers.lose, connection))
        self._peers.add(ConnectionState(connection, report, parent, is_fallback))
        return True

    def _diagnose(self, address: Address) -> tuple[DialOutcome, str] | None:
        """Why dialling can't work, or None if the address shows a certificate of this cluster.

        zenoh gives no reason for a failure, so this connects by itself. It presents nothing.
        """
        try:
            plain = socket.create_connection((address.host, address.port), _DIAGNOSE_TIMEOUT_S)
        except ConnectionRefusedError:
            return DialOutcome.REFUSED, ""
        except TimeoutError:
            return DialOutcome.NO_ANSWER, ""
        except OSError as error:
            return DialOutcome.NO_ROUTE, error.strerror or ""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE  # The certificate is only looked at.
        try:
            with plain, context.wrap_socket(plain) as secured:
                certificate = secured.getpeercert(binary_form=True) or b""
        except TimeoutError:
            detail = "the port is open: a frozen node, or not a Potluck mesh port"
            return DialOutcome.NO_ANSWER, detail
        except OSError:
            return DialOutcome.NOT_POTLUCK, ""
        whose = self._listener.credentials.classify(certificate)
        if whose == "ours":
            return None
        return DialOutcome.NOT_POTLUCK if whose == "foreign" else DialOutcome.OTHER_SECRET, ""


def listen(credentials: Credentials, bind: IP, port: int) -> tuple[Listener, int]:
    """A listener and its port, which is any free one if `port` is 0."""
    # zenoh doesn't tell which port it got, so it is given one. Another program may take that first.
    for _ in range(5):
        free = _free_port(bind, port)
        with suppress(ConnectionError):
            return Listener(credentials, bind, free), free
    raise InvalidRequestError(f"Can't listen on {bind}, port {port}. Check --bind and --mesh-port.")


def _free_port(bind: IP, port: int) -> int:
    try:
        with socket.socket(socket.AF_INET if bind.version == 4 else socket.AF_INET6) as trial:
            if os.name == "posix":  # On Windows this option would allow a port that is in use.
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((str(bind), port))
            return int(trial.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = "is in use, perhaps by another node. Stop that, or choose another --mesh-port"
            raise InvalidRequestError(f"Mesh port {port} {problem}.") from None
        if isinstance(error, PermissionError):
            problem = "is reserved. Choose another --mesh-port, above 1023"
            raise InvalidRequestError(f"Mesh port {port} {problem}.") from None
        raise InvalidRequestError(
            f"Can't listen on --bind {bind}: {error.strerror}. Give one of this machine's "
            "addresses, or 0.0.0.0 for all of them."
        ) from None
