"""What one stage's cache holds, so that it can outlive the placement that filled it.

Invariants:
- Each of the head's slots that isn't empty is one of libllama's sequences, with a record of its
  tokens. The two numbers differ only once there have been leftovers, and never for a model whose
  batches need consecutive ones.
- A *leftover* is a sequence of an earlier placement. The head doesn't count it, so it gives way
  whenever its number or its cells are needed. A Load is the only way to use it.
"""

import itertools
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from potluck.engine.stage import Stage
from potluck.scheduler import protocol as edits
from potluck.scheduler.catch_up import MIN_LOADED_TOKENS, usable_length
from potluck.scheduler.kv_cache import common_length
from potluck.scheduler.pictures import outside_tiles
from potluck.scheduler.protocol import Batch, Edit, Held
from potluck.stage.kept_outputs import KeptOutputs
from potluck.stage.protocol import Setup, Tensor
from potluck.stage.spill import CachedSequence, Spiller

_SPARE_CELLS = 256  # Making room is slow, so it is made for some more batches at once.
_SAVING_S = 8.0  # How long a stage that is ending goes on starting to save sequences.


@dataclass(eq=False)
class _Sequence(CachedSequence):
    """With what is needed to go back in it, and to count its cells."""

    cells: "array[int]" = field(default_factory=lambda: array("q"))
    snapshot_of: "tuple[_Sequence, int] | None" = None  # With the length that it was taken at.
    is_released: bool = False  # Otherwise its request may have been stopped in mid-answer.
    owes_outputs: bool = False  # The head may yet ask for those that it has kept.


class Sequences:
    """Applies the head's edits and batches to a stage, and answers its Loads."""

    def __init__(self, stage: Stage, setup: Setup, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called now and then during a long save or load."""
        self._stage = stage
        self._is_head = setup.options.head
        self._keeps_numbers = setup.options.batching == "consecutive"
        self._capacity = setup.options.context
        self._outputs = KeptOutputs(setup.kept_bytes if stage.is_independent else 0)
        saving = setup.saving if stage.is_independent else None
        self._spiller = saving and Spiller(stage, self._outputs, saving, on_progress)
        self._slots: dict[int, _Sequence] = {}
        self._leftovers: list[_Sequence] = []  # The longest unused first.
        self._free = set(range(setup.options.slots))
        self._serial = itertools.count()
        self._most_cells = 0  # No more than this are in use.

    def unbind(self) -> None:
        """The head's slots become leftovers, less any draft tokens that can't be trimmed off."""
        spares = [spare for spare in self._slots.values() if spare.snapshot_of]
        for spare in sorted(spares, key=lambda spare: spare.used_at, reverse=True):
            assert spare.snapshot_of
            self._restore(spare.snapshot_of[0], spare, spare.snapshot_of[1])
        for sequence in self._slots.values():
            if self._stage.is_independent and len(sequence.tokens) >= MIN_LOADED_TOKENS:
                sequence.owes_outputs = False
                self._leftovers.append(sequence)
            else:
                self._trim(sequence, 0)
        self._slots.clear()
        self._leftovers.sort(key=lambda sequence: sequence.used_at)
        if not self._leftovers:
            self._stage.clear()

    def save_leftovers(self) -> None:
        deadline = time.monotonic() + _SAVING_S
        for sequence in self._leftovers if self._stage.saves_all else ():
            if not sequence.is_released:
                # Stages stop a few rows apart, and only equal sequences' layers can be joined.
                length = len(sequence.tokens) // MIN_LOADED_TOKENS * MIN_LOADED_TOKENS
                self._trim(sequence, outside_tiles(sequence.tokens, length) or length)
        for sequence in reversed(self._leftovers):
            if self._spiller and time.monotonic() < deadline:
                self._spiller.save(sequence, self._leftovers, is_last_chance=True)

    def set_cap(self, cap_bytes: int) -> None:
        if self._spiller:
            self._spiller.set_cap(cap_bytes)

    def find_saved(self, tokens: Sequence[int], cached: int) -> int:
        found = self._spiller and self._spiller.find(array("q", tokens), cached, self._is_head)
        return len(found.tokens) if found else 0

    def apply(self, edit: Edit, position: int) -> Held | None:
        """`position` is the stage's in the ring."""
        match edit:
            case edits.Trim(slot, keep):
                self._trim_slot(slot, keep)
            case edits.Rewind(slot, lengths):
                self._trim_slot(slot, lengths[position])
                if slot in self._slots:
                    self._slots[slot].owes_outputs = True
            case edits.Copy(source, target, length) if source in self._slots:
                self._copy(self._slots[source], self._in_slot(target), length)
            case edits.Snapshot(slot, spare, length):
                sequence, copy = self._in_slot(slot), self._in_slot(spare)
                # After a cancelled batch, that is less than `length`.
                self._stage.snapshot(sequence.id, copy.id, len(sequence.tokens))
                copy.snapshot_of = sequence, len(sequence.tokens)
                copy.used_at = length  # The oldest is the shortest, and a clock may be too coarse.
            case edits.Restore(slot, spare, length):
                self._restore(self._slots[slot], self._slots[spare], length)
            case edits.Release(slot) if slot in self._slots:
                self._slots[slot].is_released = True
            case edits.Spill(slot):
                for sequence in [s for index, s in self._slots.items() if slot in (None, index)]:
                    self._spill(sequence)
            case edits.Load(slot, tokens, is_private):
                return self._load(slot, array("q", tokens), is_private)
        return None

    def forward(self, batch: Batch, received: Sequence[Tensor]) -> list[Tensor]:
        count = len(batch.tokens)
        self._make_room(count)
        ids = [self._in_slot(slot).id for slot in batch.slots]
        if picture := batch.picture:
            output = self._stage.forward_picture(ids[0], batch.positions, picture, received)
        else:
            output = self._stage.forward(
                ids, batch.positions, batch.tokens, batch.outputs, received
            )
        rows = None if self._is_head else self._outputs.joined(output, count, self._stage.groups)
        start, rollback = 0, self._stage.rollback
        for slot, run in itertools.groupby(batch.slots):
            sequence, end = self._slots[slot], start + len(list(run))
            if rows is not None:
                self._make_room_for_outputs(end - start, sequence)
                self._outputs.append(sequence.kept, len(sequence.tokens), rows[start:end])
            sequence.tokens.extend(batch.tokens[start:end])
            sequence.cells.extend(itertools.islice(self._serial, end - start))
            sequence.used_at, start = time.time(), end
            sequence.is_released = sequence.owes_outputs = False
            sequence.is_private |= slot in batch.private
            if rollback is not None:
                sequence.floor = max(sequence.floor, len(sequence.tokens) - rollback)
        return output

    def replay(self, batch: Batch) -> list[Tensor]:
        """What it once sent on for rows that it holds."""
        kept = self._slots[batch.slots[0]].kept
        return self._outputs.tensors(kept, batch.positions[0], batch.positions[-1] + 1)

    def _load(self, slot: int, tokens: "array[int]", is_private: bool) -> Held:
        current = self._slots.get(slot)
        length, loaded = len(current.tokens) if current else 0, False

        def usable(sequence: _Sequence) -> int:
            common = common_length(sequence.tokens, tokens, len(tokens))
            has_last = sequence.kept.first < len(tokens) <= sequence.kept.end
            return usable_length(tokens, common, sequence.floor, has_last_output=has_last)

        allowed = (each for each in reversed(self._leftovers) if each.is_private == is_private)
        best = max(allowed, key=usable, default=None)
        if best and (most := usable(best)) >= length + MIN_LOADED_TOKENS:
            self._trim_slot(slot, 0)
            self._claim(slot, best, most)
            length, loaded = most, True
        if self._spiller and not is_private:
            loaded |= self._load_saved(self._spiller, slot, tokens, length)
        now = self._slots.get(slot) or _Sequence(-1)
        kept = now.kept.first, now.kept.end
        return Held(len(now.tokens), now.floor, *kept, loaded, bool(self._leftovers))

    def _load_saved(self, spiller: Spiller, slot: int, tokens: "array[int]", cached: int) -> bool:
        """Whether it has changed the slot."""
        found = spiller.find(tokens, cached, self._is_head)
        if not (found and self._has_room(slot, count := len(found.tokens))):
            return False
        before = self._slots.get(slot)

        def emptied() -> _Sequence:
            self._trim_slot(slot, 0)
            self._make_room(count)
            sequence = self._in_slot(slot)
            sequence.cells.extend(itertools.islice(self._serial, count))
            self._make_room_for_outputs(count, sequence)
            return sequence

        is_whole = spiller.load(found, emptied)
        if has_changed := self._slots.get(slot) is not before:
            self._trim_slot(slot, found.length if is_whole else 0)
        return has_changed

    def _claim(self, slot: int, leftover: _Sequence, length: int) -> None:
        """One that shares only a system prompt is copied, since its own request may yet come."""
        has_more = self._free and len(leftover.tokens) - length >= MIN_LOADED_TOKENS
        if leftover.id != slot if self._keeps_numbers else has_more:
            self._copy(leftover, self._in_slot(slot), length)
        else:
            self._leftovers.remove(leftover)
            self._slots[slot] = leftover
            self._trim(leftover, length)

    def _in_slot(self, slot: int) -> _Sequence:
        if (sequence := self._slots.get(slot)) is None:
            in_the_way = (
                each for each in self._leftovers if each.id == slot or not self._keeps_numbers
            )
            if (self._keeps_numbers or not self._free) and (leftover := next(in_the_way, None)):
                self._drop_leftover(leftover)
            id = slot if slot in self._free else min(self._free, default=-1)
            self._free.discard(id)
            sequence = self._slots[slot] = _Sequence(id)
        return sequence

    def _copy(self, source: _Sequence, target: _Sequence, length: int) -> None:
        self._stage.copy(source.id, target.id, length)
        target.tokens, target.cells = source.tokens[:length], source.cells[:length]
        target.is_private = source.is_private
        target.floor = source.floor if self._stage.rollback is None else length
        target.kept, target.used_at = self._outputs.share(source.kept, length), time.time()

    def _restore(self, sequence: _Sequence, spare: _Sequence, length: int) -> None:
        self._stage.restore(sequence.id, spare.id, length)
        self._forget(sequence, length)

    def _trim_slot(self, slot: int, keep: int) -> None:
        if sequence := self._slots.get(slot) if keep else self._slots.pop(slot, None):
            self._trim(sequence, keep)

    def _trim(self, sequence: _Sequence, keep: int) -> None:
        if keep < len(sequence.tokens) or not keep:
            self._stage.trim(sequence.id, keep)
            self._forget(sequence, keep)
        if not keep:
            self._free.add(sequence.id)

    def _forget(self, sequence: _Sequence, keep: int) -> None:
        del sequence.tokens[keep:], sequence.cells[keep:]
        sequence.floor = min(sequence.floor, keep)
        self._outputs.trim(sequence.kept, keep)

    def _spill(self, sequence: _Sequence) -> None:
        if self._spiller:
            self._spiller.save(sequence, [*self._leftovers, *self._slots.values()])

    def _drop_leftover(self, leftover: _Sequence) -> None:
        self._spill(leftover)
        self._leftovers.remove(leftover)
        self._trim(leftover, 0)

    def _has_room(self, slot: int, cells: int) -> bool:
        others = [sequence for index, sequence in self._slots.items() if index != slot]
        return _count_cells(others) + cells <= self._capacity

    def _make_room(self, cells: int) -> None:
        self._most_cells += cells
        limit = self._capacity
        while self._leftovers and self._most_cells > limit:
            self._most_cells = _count_cells([*self._leftovers, *self._slots.values()]) + cells
            if self._most_cells > (limit := self._capacity - _SPARE_CELLS):
                self._drop_leftover(self._leftovers[0])

    def _make_room_for_outputs(self, rows: int, sequence: _Sequence) -> None:
        """The last ones of the sequence that has been unused for longest go first."""
        if self._outputs.free >= rows:
            return
        for other in sorted([*self._leftovers, *self._slots.values()], key=lambda s: s.used_at):
            may_go = other is not sequence and not other.owes_outputs
            while may_go and other.kept.places and (lacking := rows - self._outputs.free) > 0:
                self._outputs.trim(other.kept, other.kept.end - max(lacking, _SPARE_CELLS))


def _count_cells(sequences: Sequence[_Sequence]) -> int:
    return len(np.unique(np.concatenate([[], *(sequence.cells for sequence in sequences)])))
