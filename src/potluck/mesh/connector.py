"""Makes connections, in both directions, and hands them to the roster."""

import errno
import os
import socket
import ssl
import threading
from collections.abc import Callable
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
from potluck.mesh.peers import ConnectionState, PeerTable
from potluck.mesh.protocol import Frame, FrameKind
from potluck.mesh.stream import Connection
from potluck.mesh.transport import Credentials, Dialler, Listener
from potluck.threads import ThreadPool

_CLOSE_TIMEOUT_S = 1.5
_MAX_CANDIDATES = 4  # Of a name that a member advertises.


def listen(credentials: Credentials, bind: IP, port: int) -> tuple[Listener, int]:
    # zenoh doesn't tell which port it got, so we pick, and another program may be quicker.
    for _ in range(5):
        free = _check_port(bind, port)
        try:
            return Listener(credentials, Address(str(bind), free)), free
        except ConnectionError:
            continue
    raise InvalidRequestError(f"Can't listen on {bind}, port {port}. Check --bind and --mesh-port.")


def _check_port(bind: IP, port: int) -> int:
    try:
        with socket.socket(socket.AF_INET if bind.version == 4 else socket.AF_INET6) as trial:
            if os.name == "posix":  # On Windows it would let us take a port that is in use.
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


class Connector:
    def __init__(
        self,
        credentials: Credentials,
        listener: Listener,
        roster: PeerTable,
        directory: AddressBook,
        bind: IP,
        confined: bool,
        wake: Callable[[], None],
    ) -> None:
        self._credentials = credentials
        self._listener = listener
        self._roster = roster
        self._directory = directory
        self._bind = bind
        self._confined = confined  # To this machine.
        self._wake = wake  # Asks for `dial_due` soon.
        self._dialling = ThreadPool("dial", threads=12, backlog=4096)
        self._bulk_dialling = ThreadPool("dial-bulk", threads=4, backlog=256)
        self._rescuing = ThreadPool("rescue", threads=16, backlog=256)
        self._closing = ThreadPool("close", threads=8, backlog=4096)
        self._lock = threading.Lock()
        self._bulk_pending: set[int] = set()
        listener.start(self._on_incoming, self._on_lost)

    def dial_due(self) -> None:
        for target in self._directory.take_due():
            look_up = target.is_given_name and self._may_dial(target.address)
            if not self._dialling.post(partial(self._look_up if look_up else self._try, target)):
                self._directory.release(target)

    def open_bulk(self, parent: Connection) -> None:
        """Gets a second connection along `parent`'s path, from whichever side can dial it."""
        if not parent.dialled:
            parent.put(Frame(FrameKind.WANT_BULK))
            return
        with self._lock:
            if parent.id in self._bulk_pending:
                return
            self._bulk_pending.add(parent.id)

        def dial() -> None:
            over = partial(self._bulk_pending.discard, parent.id)
            if not self._dial(parent.remote, lambda *_: None, over, parent):
                over()

        if not self._bulk_dialling.post(dial):
            self._bulk_pending.discard(parent.id)

    def rescue(self, address: Address) -> None:
        """Gets a connection that stands in for stalled ones, until one of those answers."""

        def dial() -> None:
            for candidate in self._candidates(address, lambda *_: None):
                self._dial(candidate, lambda *_: None, lambda: None, stand_in=True)

        self._rescuing.post(dial)

    def close(self) -> None:
        self._rescuing.close()
        self._dialling.close()
        self._bulk_dialling.close()
        self._closing.post(self._listener.close)
        self._roster.close()
        self._closing.drain(_CLOSE_TIMEOUT_S)

    def _on_incoming(self, wire_id: int, frame: Frame) -> None:
        if wire_id not in self._roster.contacts:
            put = self._listener.put_to(wire_id)
            wire = Connection(
                wire_id, put, lambda: None, Address(self._listener.host(wire_id), 0), False
            )
            if frame.kind != FrameKind.CHALLENGE:
                wire.close()  # We gave this connection up, and the other side hasn't noticed.
                return
            report = partial(self._directory.report_incoming, wire.remote.host)
            self._roster.add(ConnectionState(wire, report))
        self._roster.on_frame(wire_id, frame)

    def _on_lost(self, wire_id: int) -> None:
        contact = self._roster.contacts.get(wire_id)
        if contact and not contact.wire.dialled:
            self._roster.lose(contact.wire)

    def _look_up(self, name: DialTarget) -> None:
        try:
            self._directory.looked_up(name, name.address.resolve())
        finally:
            self._directory.release(name)
            self._wake()

    def _try(self, target: DialTarget) -> None:
        report = partial(self._directory.report, target)
        release = partial(self._directory.release, target)
        connected = False
        try:
            failures = []
            for address in self._candidates(target.address, report):
                # A knock costs the listener a pause, so a first attempt goes without. Later ones
                # knock first, as that is far cheaper than a session that fails.
                failure = diagnose_address(address, self._credentials) if target.failures else None
                if failure is None:
                    if connected := self._dial(address, report, release):
                        return
                    failure = diagnose_address(address, self._credentials) or (
                        DialOutcome.NO_ANSWER,
                        "",
                    )
                failures.append(failure)
            if failures:
                report(*failures[0])
        finally:
            if not connected:
                release()

    def _candidates(
        self, address: Address, report: Callable[[DialOutcome, str], None]
    ) -> list[Address]:
        if not self._may_dial(address):
            report(
                DialOutcome.NOT_TRIED, "--bind on loopback with --no-discovery keeps a node local"
            )
        elif found := address.resolve()[:_MAX_CANDIDATES]:
            own = [each for each in found if self._is_own(each)]
            if own == found:
                report(DialOutcome.SELF, "")
            return [each for each in found if each not in own]
        else:
            report(DialOutcome.UNKNOWN_NAME, "")
        return []

    def _may_dial(self, address: Address) -> bool:
        return not self._confined or address.is_loopback or address.ip in interface_ips()

    def _is_own(self, address: Address) -> bool:
        """Containers give many machines one address, and such a member's is ours as well."""
        return address.port == self._roster.card.port and address.ip in listening_ips(self._bind)

    def _dial(
        self,
        address: Address,
        report: Callable[[DialOutcome, str], None],
        over: Callable[[], None],
        parent: Connection | None = None,
        *,
        stand_in: bool = False,
    ) -> bool:
        """True if a connection was made; `over` is then called when it ends."""
        try:
            session = Dialler(self._credentials, address)
        except ConnectionError:
            return False

        def release() -> None:
            self._closing.post(session.close)
            over()

        wire = Connection(session.id, session.put, release, address, dialled=True)
        session.start(partial(self._roster.on_frame, wire.id), partial(self._roster.lose, wire))
        self._roster.add(
            ConnectionState(wire, report, parent, stand_in_s=0.0 if stand_in else None)
        )
        return True


# JOINED: Finds out, without presenting anything, what listens at an address that zenoh couldn't dial.

_TIMEOUT_S = 2.5  # Windows takes two seconds to report a refusal.


def diagnose_address(address: Address, credentials: Credentials) -> tuple[DialOutcome, str] | None:
    """Why dialling can't work, or None if the address shows one of our cluster's certificates."""
    try:
        connection = socket.create_connection((address.host, address.port), _TIMEOUT_S)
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
        with connection, context.wrap_socket(connection) as secured:
            certificate = secured.getpeercert(binary_form=True) or b""
    except TimeoutError:
        return DialOutcome.NO_ANSWER, "the port is open: a frozen node, or not a Potluck mesh port"
    except OSError:
        return DialOutcome.NOT_POTLUCK, ""
    whose = credentials.classify(certificate)
    if whose == "ours":
        return None
    return DialOutcome.NOT_POTLUCK if whose == "foreign" else DialOutcome.OTHER_SECRET, ""
