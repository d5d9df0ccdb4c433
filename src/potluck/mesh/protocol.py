"""What crosses a connection. Each frame is one zenoh sample, with the header as its attachment.

The header, the handshake's kinds and `Introduction` must never change: they are how nodes of
different versions tell each other so.
"""

import struct
from enum import IntEnum
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from potluck.core.protocol import Method

MAX_MESSAGE_BYTES = 32 << 20
MAX_PAYLOAD_BYTES = 143_360  # One frame fills at most three of zenoh's batches.
MAX_NAME_BYTES = 255
MAX_MEMBERS = 256

_HEADER = struct.Struct("<BQQQQ")  # The kind, the connection's id, `number`, `tag` and `ack`.


class FrameKind(IntEnum):
    """What a frame is for, which decides what its fields mean."""

    CHALLENGE = 0  # The payload is the dialler's nonce.
    PROOF = 1  # The payload is the listener's MAC of that nonce.
    GREETING = 2  # The payload is a `Greeting`.
    BYE = 3  # The listener asks the dialler to close the connection.
    PING = 4  # `number` is the sender's clock, and `tag` is its session id.
    PONG = 5  # `number` is the ping's, `tag` is the sender's session id, and `ack` is as in ACK.
    ACK = 6  # `ack` is how many of the stream's frames have arrived.
    FILLER = 7  # The payload is padding for a bandwidth probe.
    WANT_BULK = 8  # The listener asks the dialler to open a bulk connection.
    # The rest belong to a stream. `number` is their place in it, and a set `ack` asks for an ACK.
    PART = 16  # The payload continues in the next frame.
    MESSAGE = 17  # `name` is the channel.
    REQUEST = 18  # `name` is the method, and `tag` numbers the call.
    RESPONSE = 19  # `tag` is the request's.
    FAILURE = 20  # `tag` is the request's, and the payload is a `Failure`.
    ADDRESSES = 21  # The payload is a `PeerAddresses`.


class Frame(NamedTuple):
    """The unit that a connection carries."""

    kind: int
    number: int = 0
    tag: int = 0
    ack: int = 0
    name: bytes = b""
    payload: bytes | memoryview = b""


def pack(connection_id: int, frame: Frame) -> bytes:
    """The frame's header, followed by its name."""
    return _HEADER.pack(frame.kind, connection_id, frame.number, frame.tag, frame.ack) + frame.name


def unpack(header: bytes, payload: bytes) -> tuple[int, Frame] | None:
    """The connection's id and the frame, or None for something that isn't one."""
    if not 0 <= len(header) - _HEADER.size <= MAX_NAME_BYTES or len(payload) > MAX_PAYLOAD_BYTES:
        return None
    kind, connection_id, number, tag, ack = _HEADER.unpack_from(header)
    return connection_id, Frame(kind, number, tag, ack, header[_HEADER.size :], payload)


class Introduction(Struct, frozen=True):
    """The part of a greeting that every version can read."""

    name: Annotated[str, Meta(max_length=255)]
    version: Annotated[str, Meta(max_length=255)]


class Greeting(Introduction, frozen=True):
    """Who a node is. Each side sends it as the last step of the handshake."""

    id: Annotated[str, Meta(max_length=64)]
    incarnation: Annotated[str, Meta(max_length=64)]
    port: Annotated[int, Meta(ge=1, le=65535)]
    addresses: tuple[str, ...]
    bulk_of: int = 0  # On a bulk connection, this is the id of the one that it accompanies.


# The addresses of the sender and of its peers, by their ids.
PeerAddresses = Annotated[dict[str, tuple[str, ...]], Meta(max_length=MAX_MEMBERS + 1)]


class NewSecret(Struct, frozen=True):
    """What the node that rotates the secret sends, encrypted, to each member that stays."""

    secret: str
    staying: frozenset[str]


PUBLIC_KEY = Method[None, bytes]("public-key", None, bytes, timeout_s=10)
NEW_SECRET = Method[bytes, None]("new-secret", bytes, None, timeout_s=10)
