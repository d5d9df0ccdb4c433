"""What crosses a connection: one zenoh sample a frame, with the header as its attachment.

The header, the handshake's kinds and `Introduction` must never change: they are how nodes of
different versions tell each other so.
"""

import struct
from enum import IntEnum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

MAX_MESSAGE_BYTES = 32 << 20
MAX_PAYLOAD_BYTES = 143_360  # Of one frame: three of zenoh's batches. Longer messages go in parts.
MAX_NAME_BYTES = 255
MAX_MEMBERS = 256

_HEADER = struct.Struct("<BQQQQ")


class FrameKind(IntEnum):
    CHALLENGE = 0  # A nonce from the dialler.
    PROOF = 1  # The listener's MAC of it.
    GREETING = 2  # The payload is a `Greeting`.
    BYE = 3
    PING = 4  # number: the sender's clock; token: its bond.
    PONG = 5  # number: the ping's; token: the sender's bond; ack: as in ACK.
    ACK = 6  # ack: how many of the stream's frames have arrived.
    FILLER = 7  # Bytes for a bandwidth probe.
    WANT_BULK = 8  # Asks the dialler to open a second connection.
    # The rest belong to a stream, and `number` is their place in it. `ack` asks for an ACK.
    PART = 16  # More follows.
    MESSAGE = 17  # name: the channel.
    REQUEST = 18  # name: the method; token: the call.
    REPLY = 19
    FAILURE = 20
    GOSSIP = 21


class Frame(NamedTuple):
    kind: int
    number: int = 0
    token: int = 0
    ack: int = 0
    name: bytes = b""
    payload: bytes | memoryview = b""


class Introduction(Struct, frozen=True):
    name: Annotated[str, Meta(max_length=255)]
    version: Annotated[str, Meta(max_length=255)]


class Greeting(Introduction, frozen=True):
    id: Annotated[str, Meta(max_length=64)]
    incarnation: Annotated[str, Meta(max_length=64)]
    port: Annotated[int, Meta(ge=1, le=65535)]
    addresses: tuple[str, ...]
    bulk_of: int = 0  # On a bulk connection, the id of the one that it accompanies.


# Members' addresses by their ids, the sender's own included.
PeerAddresses = Annotated[dict[str, tuple[str, ...]], Meta(max_length=MAX_MEMBERS + 1)]


def pack(wire_id: int, frame: Frame) -> bytes:
    return _HEADER.pack(frame.kind, wire_id, frame.number, frame.token, frame.ack) + frame.name


def unpack(header: bytes, payload: bytes) -> tuple[int, Frame] | None:
    """The connection's id and the frame, or None for something that isn't one."""
    if not 0 <= len(header) - _HEADER.size <= MAX_NAME_BYTES or len(payload) > MAX_PAYLOAD_BYTES:
        return None
    kind, wire_id, number, token, ack = _HEADER.unpack_from(header)
    return wire_id, Frame(kind, number, token, ack, header[_HEADER.size :], payload)
