"""What travels between the processes of a job. Nodes route each packet by its `to`."""

from msgspec import Struct

# The topics of a leader's messages to its workers, and of theirs to it. They are short because
# every message carries one, and most of evolution's messages are only a few dozen bytes.
COMMANDS = "c"
REPORTS = "r"


class WorkerMessage(Struct, frozen=True, tag=True, array_like=True):
    """A command or a report of either kind of job. Its class's name is its tag on the wire."""


class _Packet(Struct, frozen=True, tag=True, array_like=True):
    """Every packet starts with the addresses of two processes."""

    sender: str
    to: str


class Fragment(_Packet, frozen=True):
    """A message, or a part of one. Fragments use two connections, so they can be reordered."""

    number: int  # Counts from 0 for each sender and receiver.
    topic: str | None  # Only the last fragment of a message has it.
    bulk: bool  # It takes the bulk connection.
    payload: memoryview


class Ack(_Packet, frozen=True):
    """Moves the sender's window on."""

    received_bytes: int  # Of all fragments so far, with an allowance for their headers.


class Watch(_Packet, frozen=True):
    """Asks for an `Ended` when the process at `to` is gone, which a fragment does too."""


class Ended(_Packet, frozen=True):
    """Sent by a node in the name of a process that is gone."""

    reason: str
    fragments: int = 0  # How many it sent to `to`, if they are sure to arrive.
    crashed: bool = False


Packet = Fragment | Ack | Watch | Ended
