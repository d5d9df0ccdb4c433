"""Frames over mutual TLS, through zenoh: one listening session, and one for each dial.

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
import sys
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

from potluck.mesh.addresses import IP, Address, parse_all
from potluck.mesh.protocol import MAX_PAYLOAD_BYTES, Frame, pack, unpack

_CONNECT_TIMEOUT_MS = 4000
_QUEUE_BATCHES = 16  # Each priority has a queue of this length, the most that zenoh allows.
BATCH_BYTES = 48_000  # A batch holds 48 to 64 KiB, depending on the link.
WINDOW_BYTES = (_QUEUE_BATCHES - 1) * BATCH_BYTES  # A queue takes this much without waiting.
_MAX_THREAD_STATES = 256  # zenoh seldom ends a thread, but a kept state would outlive it.

_FAIL_AT_ONCE = {"exit_on_failure": True, "timeout_ms": 0}
_TO_LISTENER = "up"  # The zenoh key that diallers write to.
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Potluck cluster")])
_NODE = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Potluck node")])

_this_thread = threading.local()
_thread_states = itertools.count()


class Priority(IntEnum):
    """Which of a connection's queues a frame takes. When full, CONTROL drops and the rest wait."""

    CONTROL = 0
    DATA = 1
    BULK = 2


_ZENOH_QUALITY = (
    (zenoh.Priority.REAL_TIME, zenoh.CongestionControl.DROP),
    (zenoh.Priority.INTERACTIVE_HIGH, zenoh.CongestionControl.BLOCK),
    (zenoh.Priority.BACKGROUND, zenoh.CongestionControl.BLOCK),
)

# Writes a frame. If the flag is set it goes at once ("express"), and doesn't wait to share a batch.
# Raises ConnectionError once the session is closed.
Put = Callable[[Frame, Priority, bool], None]


class Credentials:
    """Keys and certificates derived from the cluster's secret. They live in memory only.

    Every member derives the same certificate authority, and signs a key of its own with it. Anyone
    who connects sees a node's certificate, so it names nothing, and the secret is stretched to make
    guessing it from the signature slow. Certificates are valid at every date, so clocks don't
    matter.
    """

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


class Listener:
    """Accepts connections from holders of a certificate that the cluster's authority signed."""

    def __init__(self, credentials: Credentials, ip: IP, port: int) -> None:
        self.credentials, self.ip = credentials, ip
        hosts = [str(ip)]
        if hosts == ["::"] and sys.platform == "win32":  # Elsewhere that covers IPv4 too.
            hosts.append("0.0.0.0")
        listen = {"endpoints": [f"tls/{Address(host, port)}" for host in hosts], **_FAIL_AT_ONCE}
        self._session = _open(credentials, {"mode": "peer", "listen": listen})
        self.hosts: dict[int, str] = {}  # Each dialler's, by its connection's id.

    def start(self, on_frame: Callable[[int, Frame], None], on_lost: Callable[[int], None]) -> None:
        def on_link(event: zenoh.LinkEvent) -> None:
            connection_id = int(str(event.link.zid), 16)
            if event.kind == zenoh.SampleKind.PUT:
                for remote in parse_all([str(event.link.dst).removeprefix("tls/")]):
                    self.hosts[connection_id] = remote.host
            else:
                self.hosts.pop(connection_id, None)
                on_lost(connection_id)

        _subscribe(self._session, _TO_LISTENER, on_frame, on_link)

    def put_to(self, connection_id: int) -> Put:
        return _writer(self._session, _to_dialler(connection_id), connection_id)

    def close(self) -> None:
        _close(self._session)


class Dialler:
    """One outgoing connection. Whoever answered is NOT yet known to be a member.

    zenoh's dialler trusts the public web's roots besides the cluster's authority, so the listener
    still has to prove itself in the handshake of `peers.py`.
    """

    def __init__(self, credentials: Credentials, address: Address) -> None:
        self.id = secrets.randbits(63) | 1 << 63
        # zenoh would take an IPv6 address's brackets for part of the server's name.
        endpoint = f"tls/{address.host}:{address.port}"
        retry = {"period_init_ms": 60_000, "period_max_ms": 60_000}
        connect = {"endpoints": [endpoint], "retry": retry, **_FAIL_AT_ONCE}
        own = {"mode": "client", "id": f"{self.id:x}", "listen": {"endpoints": []}}
        self._session = _open(credentials, own | {"connect": connect})
        self.put = _writer(self._session, _TO_LISTENER, self.id)

    def start(self, receive: Callable[[Frame], None], on_lost: Callable[[], None]) -> None:
        links: set[str] = set()

        def on_link(event: zenoh.LinkEvent) -> None:
            # zenoh dials again by itself, and what answers then has proved nothing.
            links.add(str(event.link.src))
            if event.kind != zenoh.SampleKind.PUT or len(links) > 1:
                on_lost()

        _subscribe(self._session, _to_dialler(self.id), lambda _, frame: receive(frame), on_link)

    def close(self) -> None:
        _close(self._session)


def _to_dialler(connection_id: int) -> str:
    """The zenoh key that the listener writes to."""
    return f"down/{connection_id:x}"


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
        # Writers keep within the window. If one has to wait anyway, zenoh closes the connection
        # after this many microseconds.
        "congestion_control": {"block": {"wait_before_close": 3_000_000}},
    }
    transport = {
        "shared_memory": {"enabled": False},
        "unicast": {"open_timeout": _CONNECT_TIMEOUT_MS},
        "link": {
            "protocols": ["tls"],
            "tls": tls,
            "tx": {"lease": 15_000, "queue": queue},
            "rx": {"max_message_size": 2 * MAX_PAYLOAD_BYTES},
        },
    }
    scouting = {"delay": 0, "multicast": {"enabled": False}, "gossip": {"enabled": False}}
    config = json.dumps(role | {"scouting": scouting, "transport": transport})
    try:
        return zenoh.open(zenoh.Config.from_json5(config))
    except zenoh.ZError:
        # The error's text may quote the endpoint's settings, keys included.
        raise ConnectionError("zenoh could not open the session") from None


def _subscribe(
    session: zenoh.Session,
    key: str,
    on_frame: Callable[[int, Frame], None],
    on_link: Callable[[zenoh.LinkEvent], None],
) -> None:
    def on_sample(sample: zenoh.Sample) -> None:
        # Python would build and free this thread's state for every callback, mapping and unmapping
        # memory each time. It keeps the state while a `PyGILState_Ensure` is left unreleased.
        if not hasattr(_this_thread, "state") and next(_thread_states) < _MAX_THREAD_STATES:
            _this_thread.state = ctypes.pythonapi.PyGILState_Ensure()
        header = sample.attachment
        if header and (found := unpack(header.to_bytes(), sample.payload.to_bytes())):
            on_frame(*found)

    session.info.declare_link_events_listener(Callback(on_link, indirect=False), history=True)
    session.declare_subscriber(key, Callback(on_sample, indirect=False))


def _writer(session: zenoh.Session, key: str, connection_id: int) -> Put:
    # A declared publisher won't do: it discards samples until it has learnt of the subscriber.
    key_expr = zenoh.KeyExpr(key)

    def put(frame: Frame, priority: Priority, express: bool) -> None:
        zenoh_priority, congestion_control = _ZENOH_QUALITY[priority]
        try:
            session.put(
                key_expr,
                bytes(frame.payload),
                attachment=pack(connection_id, frame),
                priority=zenoh_priority,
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
