"""The negative tokens that stand for a picture's rows, so that the prefix cache can match them.

A picture is one or more tiles. Each token has its tile's key, which comes from the picture's
digest, and its row in the tile.
"""

from collections.abc import Sequence

_ROWS = 1 << 16
KEYS = 1 << 46


def tile_tokens(key: int, rows: int) -> list[int]:
    return [~(key * _ROWS + row) for row in range(rows)]


def key_and_row(token: int) -> tuple[int, int]:
    return divmod(~token, _ROWS)


def outside_tiles(tokens: Sequence[int], length: int) -> int:
    """The longest length up to this one that doesn't end inside a tile."""
    is_tile = 0 <= length < len(tokens) and tokens[length] < 0
    return length - key_and_row(tokens[length])[1] if is_tile else length


def end_of_run(tokens: Sequence[int], start: int, end: int) -> int:
    """Where the text or the tile at `start` ends, or else `end`."""
    for at in range(start + 1, end):
        if tokens[at] != tokens[at - 1] - 1 if tokens[start] < 0 else tokens[at] < 0:
            return at
    return end
