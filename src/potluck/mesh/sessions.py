"""Everything that touches zenoh: one listening session, and one for each connection we dial.

A connection carries frames both ways, whichever side dialled. Its id is the zenoh id of the
dialling session. Callbacks run on zenoh's network threads, which all connections share, so they
must never block.
"""

import base64
import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any

import zenoh
from zenoh.handlers import Callback

from potluck.mesh import frames
from potluck.mesh.addresses import Address, parse_all
from potluck.mesh.credentials import Credentials
from potluck.mesh.frames import Frame
from potluck.mesh.thread_state import keep_thread_state

CONNECT_TIMEOUT_S = 4.0
_QUEUE_BATCHES = 16  # For each lane. zenoh allows no more.
BATCH_BYTES = 48_000  # A batch holds 48 to 64 KiB, depending on the link.
WINDOW_BYTES = (_QUEUE_BATCHES - 1) * BATCH_BYTES  # A lane takes this much without waiting.

_UP = "up"


class Lane(IntEnum):
    """Each has its own queue. CONTROL drops a frame rather than wait; the others wait."""

    CONTROL = 0
    DATA = 1
    BULK = 2


# The flag sends at once rather than in a batch. Raises ConnectionError once the session is closed.
Put = Callable[[Frame, Lane, bool], None]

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


class Dialled:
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
            "rx": {"max_message_size": 2 * frames.MAX_PAYLOAD_BYTES},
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
        if header and (found := frames.unpack(header.to_bytes(), sample.payload.to_bytes())):
            on_frame(*found)

    session.info.declare_link_events_listener(Callback(on_link, indirect=False), history=True)
    session.declare_subscriber(key, Callback(on_sample, indirect=False))


def _putter(session: zenoh.Session, key: str, wire_id: int) -> Put:
    # Not a declared publisher: that discards samples until it has heard of the subscriber.
    key_expr = zenoh.KeyExpr(key)

    def put(frame: Frame, lane: Lane, express: bool) -> None:
        priority, congestion_control = _QUALITY[lane]
        try:
            session.put(
                key_expr,
                bytes(frame.payload),
                attachment=frames.pack(wire_id, frame),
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
