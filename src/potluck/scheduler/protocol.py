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


class Snapshot(Struct, frozen=True, tag=True, array_like=True):
    """Keeps a slot's recurrent state, as it is after `length` positions, in an empty slot."""

    slot: int
    spare: int
    length: int


class Restore(Struct, frozen=True, tag=True, array_like=True):
    """Takes a slot back to its snapshot, which stays in `spare` until that is trimmed."""

    slot: int
    spare: int
    length: int


class Release(Struct, frozen=True, tag=True, array_like=True):
    """Says that a slot's request has ended, and so that every stage holds equally much of it."""

    slot: int


class Spill(Struct, frozen=True, tag=True, array_like=True):
    """Lets each stage save a slot to its disk, if that is worth it. None stands for all of them."""

    slot: int | None


class Load(Struct, frozen=True, tag=True, array_like=True):
    """Has each stage fill a slot with the most of these tokens that it can, and say what it holds.

    It takes them from an earlier placement's cache or from its disk. The head's stage takes fewer
    than all, since the last token's logits are wanted.
    """

    slot: int
    tokens: list[int]
    is_private: bool  # Such a request gets only what a private one has left, and others never do.


class Held(Struct, frozen=True, array_like=True):
    """One stage's answer to a Load."""

    length: int
    floor: int = 0  # The least that it can be trimmed to, other than 0.
    kept_from: int = 0  # It has kept its outputs for the rows from here up to `kept_to`.
    kept_to: int = 0
    loaded: bool = False  # Otherwise the slot is as it was.
    has_leftovers: bool = False  # It still holds other sequences of an earlier placement.


class Rewind(Struct, frozen=True, tag=True, array_like=True):
    """Follows a Load, and trims the slot to another length on each stage."""

    slot: int
    lengths: tuple[int, ...]


Edit = Trim | Copy | Snapshot | Restore | Release | Spill | Load | Rewind


class PictureRows(Struct, frozen=True, array_like=True):
    """Some rows of one tile. Every stage gets them, since some models add them to later layers."""

    embeddings: bytes  # In float32.
    positions: bytes  # M-RoPE's, as in `Tile`, in int32. Other models have none.
    first_row: int
    tile_rows: int
    span: int
    causal: bool


class Batch(Struct, frozen=True, array_like=True):
    """A stage applies the edits, even of a cancelled batch, and then computes the rows."""

    number: int
    edits: list[Edit]
    slots: list[int]
    positions: list[int]
    tokens: list[int]
    outputs: list[int]  # The rows whose logits are wanted.
    picture: PictureRows | None = None  # Then these are all of its rows.
    # For each stage, whether it holds these rows already. If given, they are all of one slot.
    skips: list[bool] = []
    private: list[int] = []  # The slots whose requests asked not to be cached.
