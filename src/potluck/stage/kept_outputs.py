"""What a stage has sent to the next one, kept to be sent again if that one is lost.

The rows lie in one array of a planned size. Sequences that share cells share these rows too.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod

import numpy as np
from numpy.typing import NDArray

from potluck.stage.protocol import Tensor

Rows = NDArray[np.float32]
RowShapes = tuple[tuple[int, ...], ...]  # Of each tensor that a stage sends, for one token.


@dataclass
class KeptRows:
    """One sequence's: the place in the array of each row from `first` on."""

    first: int = 0
    places: "array[int]" = field(default_factory=lambda: array("i"))

    @property
    def end(self) -> int:
        return self.first + len(self.places)


class KeptOutputs:
    """Keeps nothing of a stage that sends anything but a row of float32 for each token."""

    def __init__(self, nbytes: int) -> None:
        self.shapes: RowShapes = ()
        self.width = 0  # Of those side by side.
        self._nbytes = nbytes
        self._rows: Rows = np.empty((0, 0), np.float32)
        self._users = np.zeros(0, np.int32)
        self._free: list[int] = []

    @property
    def free(self) -> int:
        return len(self._free)

    def takes(self, shapes: RowShapes) -> bool:
        """The first call settles what a row is. Pages cost nothing until they are used."""
        if shapes and not self.shapes:
            self.shapes, self.width = shapes, sum(map(prod, shapes))
            count = self._nbytes // (4 * self.width)
            self._rows = np.empty((count, self.width), np.float32)
            self._users, self._free = np.zeros(count, np.int32), list(reversed(range(count)))
        return shapes == self.shapes and len(self._rows) > 0

    def joined(self, output: Sequence[Tensor], count: int, groups: list[list[int]]) -> Rows | None:
        """A batch's output, with a row for each of the batch's own."""
        each, parts = len(output) // max(1, len(groups)), []
        for index, rows in enumerate(map(len, groups) if groups else [count]):
            tensors = output[index * each : (index + 1) * each]
            # Only a batch whose size is no other dimension shows which one is the rows.
            if rows > 1 and all(t.shape[0] == rows not in t.shape[1:-1] for t in tensors):
                self.takes(tuple(tensor.shape[1:] for tensor in tensors))
            expected = [(self._rows.dtype, _as_sent(rows, shape)) for shape in self.shapes]
            if not len(self._rows) or [(t.dtype, t.shape) for t in tensors] != expected:
                return None
            parts.append(np.hstack([tensor.reshape(rows, -1) for tensor in tensors]))
        return np.concatenate(parts)[np.argsort(np.concatenate(groups))] if groups else parts[0]

    def append(self, kept: KeptRows, position: int, rows: Rows) -> None:
        """As many as there is room for, if they follow on from those that it has."""
        if not kept.places:
            kept.first = position
        if kept.end == position and (count := min(len(rows), len(self._free))):
            places = self._free[: -count - 1 : -1]
            del self._free[-count:]
            self._rows[places], self._users[places] = rows[:count], 1
            kept.places.extend(places)

    def share(self, kept: KeptRows, length: int) -> KeptRows:
        places = kept.places[: max(0, length - kept.first)]
        self._users[np.array(places, np.intp)] += 1
        return KeptRows(kept.first, places)

    def trim(self, kept: KeptRows, length: int) -> None:
        if dropped := kept.places[(count := max(0, length - kept.first)) :]:
            places = np.array(dropped, np.intp)[::-1]
            self._users[places] -= 1
            self._free += places[self._users[places] == 0].tolist()
            del kept.places[count:]

    def rows(self, kept: KeptRows, start: int, end: int) -> Rows:
        assert kept.first <= start <= end <= kept.end
        return self._rows[np.array(kept.places[start - kept.first : end - kept.first], np.intp)]

    def tensors(self, kept: KeptRows, start: int, end: int) -> list[Tensor]:
        """As the stage computed them."""
        edges = list(accumulate(map(prod, self.shapes[:-1])))
        parts = zip(np.split(self.rows(kept, start, end), edges, axis=1), self.shapes, strict=True)
        return [part.reshape(_as_sent(end - start, shape)) for part, shape in parts]


def _as_sent(rows: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The engine leaves out leading dimensions of 1, down to two."""
    whole = (rows, *shape)
    while len(whole) > 2 and whole[0] == 1:
        whole = whole[1:]
    return whole
