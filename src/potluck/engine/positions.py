"""From the scheduler's positions, which count rows, to libllama's.

They differ only with M-RoPE, where a picture's tile takes fewer positions than it has rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from potluck.scheduler.protocol import PictureRows


class TileSpan(NamedTuple):
    """Where one lies in a sequence."""

    start: int
    end: int
    position: int  # Of its start, in libllama.
    span: int


class Positions:
    """Remembers the tiles in each sequence, through the same edits as the cache."""

    def __init__(self) -> None:
        self._tiles: dict[int, list[TileSpan]] = {}

    def of(self, sequence: int, row: int) -> int:
        """A row inside a tile counts as its start, since a tile is only ever reused whole."""
        for tile in reversed(self._tiles.get(sequence, ())):
            if row >= tile.start:
                return tile.position + (tile.span + row - tile.end if row >= tile.end else 0)
        return row

    def of_text(self, sequences: Sequence[int], rows: Sequence[int]) -> Sequence[int]:
        return list(map(self.of, sequences, rows)) if self._tiles else rows

    def of_picture(self, sequence: int, rows: Sequence[int], picture: PictureRows) -> list[int]:
        """Each of M-RoPE's four positions in turn, for all of the rows."""
        if not picture.positions:
            return list(rows)
        start = rows[0] - picture.first_row
        position = self.of(sequence, start)
        if not picture.first_row:
            tile = TileSpan(start, start + picture.tile_rows, position, picture.span)
            self._tiles.setdefault(sequence, []).append(tile)
        at_0, at_1 = np.frombuffer(picture.positions, "<i4").reshape(2, len(rows), 4)
        found: list[int] = (at_0 + (at_1 - at_0) * position).T.ravel().tolist()
        return found

    def copy(self, source: int, target: int, length: int) -> None:
        """With one sequence as both, this is a trim."""
        if kept := [tile for tile in self._tiles.get(source, ()) if tile.start < length]:
            self._tiles[target] = kept
        else:
            self._tiles.pop(target, None)

    def tiles(self, sequence: int) -> list[TileSpan]:
        return self._tiles.get(sequence, [])

    def set_tiles(self, sequence: int, tiles: Sequence[TileSpan]) -> None:
        """For an empty sequence."""
        if tiles:
            self._tiles[sequence] = list(tiles)

    def clear(self) -> None:
        self._tiles.clear()
