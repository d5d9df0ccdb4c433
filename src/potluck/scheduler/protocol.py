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


Edit = Trim | Copy | Snapshot | Restore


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
