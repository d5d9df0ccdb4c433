"""What travels between the processes of a job. Nodes pass it on by its `to`."""

from msgspec import Struct


class _Between(Struct, frozen=True, tag=True, array_like=True):
    sender: str
    to: str


class Fragment(_Between, frozen=True):
    """A letter, or a piece of one. Parcels take two connections, so they can overtake."""

    number: int  # Counts from 0 for each sender and receiver.
    topic: str | None  # On a letter's last parcel.
    bulk: bool
    payload: memoryview


class Ack(_Between, frozen=True):
    weight: int  # Of all the parcels taken so far.


class Watch(_Between, frozen=True):
    """Asks for an `Ended` in due course, as any parcel does."""


class Ended(_Between, frozen=True):
    """From a node, in the name of a process that is gone."""

    reason: str
    parcels: int = 0  # Those that it sent to `to`, if they are sure to arrive.
    crashed: bool = False


Packet = Fragment | Ack | Watch | Ended
