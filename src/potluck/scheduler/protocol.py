"""What the scheduler sends round the ring. Every stage sees every batch, in order."""

from msgspec import Struct


class Trim(Struct, frozen=True, tag=True, array_like=True):
    """Drops a slot's cache from position `keep` on."""

    slot: int
    keep: int


class Copy(Struct, frozen=True, tag=True, array_like=True):
    """Lets an empty slot share another's first `length` positions."""

    source: int
    target: int
    length: int


Edit = Trim | Copy


class Batch(Struct, frozen=True, array_like=True):
    """A stage applies the edits, even of a cancelled batch, and then computes the rows."""

    number: int
    edits: list[Edit]
    slots: list[int]
    positions: list[int]
    tokens: list[int]
    outputs: list[int]  # The rows whose logits are wanted.
