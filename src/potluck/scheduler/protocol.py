"""What the scheduler sends round the ring. Every stage sees every batch, in order."""

from msgspec import Struct


class Trim(Struct, frozen=True, tag=True, array_like=True):
    """Forget a sequence from position `keep` on."""

    slot: int
    keep: int


class Copy(Struct, frozen=True, tag=True, array_like=True):
    """Let an empty sequence share another's first `length` positions."""

    source: int
    target: int
    length: int


Edit = Trim | Copy


class Batch(Struct, frozen=True, array_like=True):
    """A stage applies the edits, even of a withdrawn batch, and then computes the rows."""

    number: int
    edits: list[Edit]
    slots: list[int]
    positions: list[int]
    tokens: list[int]
    outputs: list[int]  # The rows whose logits are wanted.
