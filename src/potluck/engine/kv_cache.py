"""Trimming and copying sequences in libllama's caches, of whatever kind, without a wrong result.

- Recurrent state can't go back, so it is kept, copied or dropped whole. A copy shares its source's
  state until either computes, which makes a *snapshot* to go back to nearly free.
- libllama reuses any cell that has slid out of its window, even in a full-size cache. It spares
  cells that two sequences share, so each sequence has a *shadow* that shares those it must keep:
  all of them in a full-size cache, and the window and the rollback in a cache of windows.
- A cache of windows has room for one window for each slot. A copy that shared its source's cells
  would keep the old ones from being reused, so it gets a window of its own.
- Where each sequence has private cells, libllama puts a copy off until its next batch. Dropping
  either sequence before then would corrupt the copy.
"""

from collections.abc import Sequence

from potluck.core.errors import InvalidRequestError
from potluck.core.memory import window_rollback
from potluck.engine import native


class KVCache:
    """One stage's cache. It refuses an edit that needs positions which may be gone."""

    def __init__(
        self,
        context: native.Context,
        *,
        slots: int,
        window: int,
        recurrent: bool,
        windowed: bool,
        private_cells: bool,
    ) -> None:
        self._context = context
        self._slots = slots
        self._window = window
        self._recurrent = recurrent
        self._windowed = windowed
        self._private_cells = private_cells
        self._shadowed = window > 0 and not recurrent
        self.rollback = 0 if recurrent else window_rollback(window) if windowed else None
        self.saves_all = not (window or recurrent)  # So a saved sequence can be trimmed.
        # Otherwise a snapshot shares every cell too, which takes 0.2 ms for each thousand.
        self._state_alone = not (window or private_cells or context.has_indexer)
        self._floors = [0] * slots  # The shortest that each can be made without being emptied.
        self.being_copied: set[int] = set()

    def note_computed(self, sequences: Sequence[int], positions: Sequence[int]) -> None:
        """Call after each batch."""
        self.being_copied.clear()
        if self._shadowed or self.rollback is not None:
            for sequence, last in dict(zip(sequences, positions, strict=True)).items():
                self._keep(sequence, positions[sequences.index(sequence)], last + 1)

    def trim(self, sequence: int, keep: int) -> None:
        if keep == 0 and sequence in self.being_copied:
            self._context.finish_copies(sequence)
            self.being_copied.clear()
        if 0 < keep < self._floors[sequence] or not self._context.remove(sequence, keep):
            raise _too_far_back(keep)
        if self._shadowed:
            self._context.remove(self._slots + sequence, keep)
        if keep == 0:
            self._floors[sequence] = 0

    def copy(self, source: int, target: int, length: int) -> None:
        if length < self._floors[source]:
            raise _too_far_back(length)
        self._context.share(source, target, 0, -1 if self._recurrent else length)
        if self._private_cells:
            self.being_copied |= {source, target}
        elif self._windowed:
            self._context.unshare_window(target)
        self._keep(target, 0, length)
        self._floors[target] = self._floors[source] if self.rollback is None else length

    def note_loaded(self, sequence: int, length: int) -> None:
        self._keep(sequence, 0, length)
        self._floors[sequence] = 0 if self.saves_all else length

    def snapshot(self, sequence: int, spare: int, length: int) -> None:
        if self._state_alone:
            self._context.share(sequence, spare, 0, 0)
        else:
            self.copy(sequence, spare, length)

    def restore(self, sequence: int, spare: int, length: int) -> None:
        if self._state_alone:
            self._context.share(spare, sequence, 0, 0)
            self._floors[sequence] = length
            self.trim(sequence, length)
        else:
            self.trim(sequence, 0)
            self.copy(spare, sequence, length)

    def clear(self) -> None:
        if self._private_cells:  # Their state is zeroed only when their own sequence is dropped.
            for sequence in range(self._slots):
                self.trim(sequence, 0)
        self._context.clear()
        self._floors = [0] * self._slots

    def _keep(self, sequence: int, start: int, end: int) -> None:
        """The sequence has just gained these positions."""
        if self._shadowed:
            self._context.share(sequence, self._slots + sequence, start, end)
        if self.rollback is not None:
            floor = self._floors[sequence] = max(self._floors[sequence], end - self.rollback)
            if self._shadowed and floor > self._window:
                self._context.remove(self._slots + sequence, 0, floor - self._window)


def _too_far_back(position: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"This model's cache can't go back to position {position}. Replay from the start."
    )
