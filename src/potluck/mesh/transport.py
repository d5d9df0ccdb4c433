"""Everything that touches zenoh: one listening session, and one for each connection we dial.

A connection carries frames both ways, whichever side dialled. Its id is the zenoh id of the
dialling session. Callbacks run on zenoh's network threads, which all connections share, so they
must never block.
"""

import base64
import ctypes
import hmac
import itertools
import json
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, Literal

import zenoh
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from zenoh.handlers import Callback

from potluck.mesh import protocol
from potluck.mesh.addresses import Address, parse_all
from potluck.mesh.protocol import Frame

# JOINED: Keys and certificates derived from the cluster secret. They live in memory only.
# JOINED: Anyone who connects sees a node's certificate, so it names nothing, and the secret is stretched to
# JOINED: make guessing it from the signature slow. Certificates are valid at every date, so clocks don't
# JOINED: matter.

_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Potluck cluster")])
_NODE = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Potluck node")])


class Credentials:
    def __init__(self, secret: str) -> None:
        stretch = Scrypt(salt=b"potluck cluster secret 1", length=32, n=1 << 15, r=8, p=1)
        self._root = stretch.derive(secret.encode())
        self._authority = Ed25519PrivateKey.from_private_bytes(self.mac("authority", b""))
        key = Ed25519PrivateKey.generate()
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        self.authority_pem = self._sign(_AUTHORITY, self._authority, x509.BasicConstraints(True, 0))
        self.certificate_pem = self._sign(_NODE, key, x509.ExtendedKeyUsage(uses))
        self.key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    def mac(self, purpose: Literal["authority", "listener", "mdns"], message: bytes) -> bytes:
        return hmac.digest(self._root, purpose.encode() + b"\0" + message, "sha256")

    def classify(self, certificate_der: bytes) -> Literal["ours", "another cluster's", "foreign"]:
        try:
            certificate = x509.load_der_x509_certificate(certificate_der)
            if certificate.issuer != _AUTHORITY:
                return "foreign"
            public = self._authority.public_key()
            public.verify(certificate.signature, certificate.tbs_certificate_bytes)
        except InvalidSignature:
            return "another cluster's"
        except (ValueError, x509.InvalidVersion):
            return "foreign"
        return "ours"

    def _sign(self, name: x509.Name, key: Ed25519PrivateKey, role: x509.ExtensionType) -> bytes:
        return (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(_AUTHORITY)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
            .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
            .add_extension(role, critical=True)
            .sign(self._authority, None)
            .public_bytes(Encoding.PEM)
        )


# JOINED: Python's state for the threads that zenoh calls back on.

_MOST_KEPT = 256  # zenoh seldom ends a thread, but a kept state would outlive it.

_kept = threading.local()
_count = itertools.count()


def keep_thread_state() -> None:
    """Call from a callback. Python would otherwise build and free the thread's state for each.

    That maps and unmaps memory every time. It keeps the state until each `PyGILState_Ensure` has
    been matched by a release, and this one never is.
    """
    if not hasattr(_kept, "state") and next(_count) < _MOST_KEPT:
        _kept.state = ctypes.pythonapi.PyGILState_Ensure()


CONNECT_TIMEOUT_S = 4.0
_QUEUE_BATCHES = 16  # For each lane. zenoh allows no more.
BATCH_BYTES = 48_000  # A batch holds 48 to 64 KiB, depending on the link.
WINDOW_BYTES = (_QUEUE_BATCHES - 1) * BATCH_BYTES  # A lane takes this much without waiting.

_UP = "up"


class Priority(IntEnum):
    """Each has its own queue. CONTROL drops a frame rather than wait; the others wait."""

    CONTROL = 0
    DATA = 1
    BULK = 2


# The flag sends at once rather than in a batch. Raises ConnectionError once the session is closed.
Put = Callable[[Frame, Priority, bool], None]

_QUALITY = (
    (zenoh.Priority.REAL_TIME, zenoh.CongestionControl.DROP),
    (zenoh.Priority.INTERACTIVE_HIGH, zenoh.CongestionControl.BLOCK),
    (zenoh.Priority.BACKGROUND, zenoh.CongestionControl.BLOCK),
)


class Listener:
    """Accepts connections from holders of a certificate that the cluster's authority signed."""

    def __init__(self, credentials: Credentials, address: Address) -> None:
        listen = {"endpoints": [f"tls/{address}"], "exit_on_failure": True, "timeout_ms": 0}
        self._session = _open(credentials, {"mode": "peer", "listen": listen})
        self._hosts: dict[int, str] = {}

    def start(self, on_frame: Callable[[int, Frame], None], on_lost: Callable[[int], None]) -> None:
        def on_link(event: zenoh.LinkEvent) -> None:
            wire_id = int(str(event.link.zid), 16)
            if event.kind == zenoh.SampleKind.PUT:
                for remote in parse_all([str(event.link.dst).removeprefix("tls/")]):
                    self._hosts[wire_id] = remote.host
            else:
                self._hosts.pop(wire_id, None)
                on_lost(wire_id)

        _attach(self._session, _UP, on_frame, on_link)

    def host(self, wire_id: int) -> str:
        return self._hosts.get(wire_id, "unknown")

    def put_to(self, wire_id: int) -> Put:
        return _putter(self._session, _down(wire_id), wire_id)

    def close(self) -> None:
        _close(self._session)


class Dialler:
    """One outgoing connection. Whoever answered is NOT yet known to be a member.

    zenoh's dialler trusts the public web roots besides our authority.
    """

    def __init__(self, credentials: Credentials, address: Address) -> None:
        self.id = secrets.randbits(63) | 1 << 63
        connect = {
            # No brackets: zenoh would take them for part of the server's name, and refuse it.
            "endpoints": [f"tls/{address.host}:{address.port}"],
            "exit_on_failure": True,
            "timeout_ms": 0,
            "retry": {"period_init_ms": 60_000, "period_max_ms": 60_000},
        }
        own = {"mode": "client", "id": f"{self.id:x}", "listen": {"endpoints": []}}
        self._session = _open(credentials, own | {"connect": connect})
        self.put = _putter(self._session, _UP, self.id)

    def start(self, on_frame: Callable[[Frame], None], on_lost: Callable[[], None]) -> None:
        links: set[str] = set()

        def on_link(event: zenoh.LinkEvent) -> None:
            # zenoh dials again by itself, and what answers then has proved nothing.
            links.add(str(event.link.src))
            if event.kind != zenoh.SampleKind.PUT or len(links) > 1:
                on_lost()

        _attach(self._session, _down(self.id), lambda _, frame: on_frame(frame), on_link)

    def close(self) -> None:
        _close(self._session)


def _down(wire_id: int) -> str:
    return f"down/{wire_id:x}"


def _open(credentials: Credentials, role: dict[str, Any]) -> zenoh.Session:
    tls: dict[str, Any] = {"enable_mtls": True, "verify_name_on_connect": False}
    for name, pem in (
        ("root_ca_certificate", credentials.authority_pem),
        ("listen_certificate", credentials.certificate_pem),
        ("connect_certificate", credentials.certificate_pem),
        ("listen_private_key", credentials.key_pem),
        ("connect_private_key", credentials.key_pem),
    ):
        tls[f"{name}_base64"] = base64.b64encode(pem).decode()
    queue = {
        "size": dict.fromkeys(("real_time", "interactive_high", "background"), _QUEUE_BATCHES),
        # Writers keep within the window. Should one wait anyway, the connection goes first.
        "congestion_control": {"block": {"wait_before_close": 3_000_000}},
    }
    transport = {
        "shared_memory": {"enabled": False},
        "unicast": {"open_timeout": int(CONNECT_TIMEOUT_S * 1000)},
        "link": {
            "protocols": ["tls"],
            "tls": tls,
            "tx": {"lease": 15_000, "queue": queue},
            "rx": {"max_message_size": 2 * protocol.MAX_PAYLOAD_BYTES},
        },
    }
    scouting = {"delay": 0, "multicast": {"enabled": False}, "gossip": {"enabled": False}}
    config = json.dumps(role | {"scouting": scouting, "transport": transport})
    try:
        return zenoh.open(zenoh.Config.from_json5(config))
    except zenoh.ZError:
        # Its text may quote the endpoint's settings, keys included.
        raise ConnectionError("zenoh could not open the session") from None


def _attach(
    session: zenoh.Session,
    key: str,
    on_frame: Callable[[int, Frame], None],
    on_link: Callable[[zenoh.LinkEvent], None],
) -> None:
    def on_sample(sample: zenoh.Sample) -> None:
        keep_thread_state()
        header = sample.attachment
        if header and (found := protocol.unpack(header.to_bytes(), sample.payload.to_bytes())):
            on_frame(*found)

    session.info.declare_link_events_listener(Callback(on_link, indirect=False), history=True)
    session.declare_subscriber(key, Callback(on_sample, indirect=False))


def _putter(session: zenoh.Session, key: str, wire_id: int) -> Put:
    # Not a declared publisher: that discards samples until it has heard of the subscriber.
    key_expr = zenoh.KeyExpr(key)

    def put(frame: Frame, lane: Priority, express: bool) -> None:
        priority, congestion_control = _QUALITY[lane]
        try:
            session.put(
                key_expr,
                bytes(frame.payload),
                attachment=protocol.pack(wire_id, frame),
                priority=priority,
                congestion_control=congestion_control,
                express=express,
            )
        except zenoh.ZError:
            raise ConnectionError("the session is closed") from None

    return put


def _close(session: zenoh.Session) -> None:
    close: Callable[[], None] = session.close
    with suppress(zenoh.ZError):  # It times out on a peer that has stopped reading.
        close()
