"""The head's ledger of the KV cache that every stage holds.

Invariants:
- The ledger shows the caches as they will be once all edits and rows issued so far have landed.
- A cell holds one token and may be shared by several slots. Used cells never exceed the capacity.
- A busy slot belongs to a request. An idle one is a cached prefix, evicted when room is needed.
- Only a slot's `firm` tokens may be shared: rows after them can still be withdrawn.
- Without `can_trim` (recurrent state), a slot is reused whole or not at all.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from potluck.scheduler.protocol import Copy, Edit, Trim

_WORTH_KEEPING = 8  # A cached tail shorter than this is not worth a slot of its own.


@dataclass
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)
    firm: int = 0
    busy: bool = False
    used_at: int = 0


class KVCacheManager:
    def __init__(self, capacity: int, slots: int, *, can_trim: bool) -> None:
        self.capacity = capacity
        self.can_trim = can_trim
        self.slots = [Slot(index) for index in range(slots)]
        self._holders: Counter[int] = Counter()
        self._busy_holders: Counter[int] = Counter()
        self._serial = itertools.count(1)
        self._edits: list[Edit] = []

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def pinned(self) -> int:
        """Cells that eviction can't free."""
        return len(self._busy_holders)

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits

    def match(self, tokens: Sequence[int]) -> tuple[Slot | None, int]:
        """The slot that holds the longest usable prefix of `tokens`, and that length."""
        best, best_length = None, 0
        for slot in self.slots:
            length = common_length(slot.tokens, tokens, slot.firm)
            usable = self.can_trim or (length == len(slot.tokens) and not slot.busy)
            if usable and length > best_length:
                best, best_length = slot, length
        return best, best_length

    def acquire(self, source: Slot | None, length: int) -> Slot:
        """A busy slot that starts with `length` tokens of `source`. One must be idle."""
        if source is None:
            slot = self._vacate()
        elif not source.busy and (
            len(source.tokens) - length < _WORTH_KEEPING or self._spare(source) is None
        ):
            slot = source
            self.trim(slot, length)
        else:
            slot = self._vacate(besides=source)
            self._share(source, slot, length)
        slot.busy = True
        self._busy_holders.update(slot.cells)
        return slot

    def adopt(self, slot: Slot, source: Slot, length: int) -> None:
        """Let a busy slot share `length` tokens of `source`, in place of what it holds."""
        self.trim(slot, 0)
        self._share(source, slot, length)
        self._busy_holders.update(slot.cells)

    def release(self, slot: Slot, keep: int) -> None:
        self.trim(slot, keep)
        _drop(self._busy_holders, slot.cells)
        slot.busy, slot.firm, slot.used_at = False, keep, next(self._serial)

    def checkpoint(self, slot: Slot) -> None:
        """Keep a busy slot's present state as a cached prefix, if a slot can be spared."""
        if self._spare(slot) is not None:
            self._share(slot, self._vacate(besides=slot), len(slot.tokens))

    def append(self, slot: Slot, tokens: Sequence[int]) -> None:
        assert slot.busy and self.pinned + len(tokens) <= self.capacity
        while (excess := self.used + len(tokens) - self.capacity) > 0:
            victim = min((s for s in self.slots if s.tokens and not s.busy), key=_worth)
            # If another slot shares its last cell, that slot holds all of its prefix too.
            whole = not self.can_trim or self._holders[victim.cells[-1]] > 1
            self.trim(victim, 0 if whole else max(0, len(victim.tokens) - excess))
        cells = [next(self._serial) for _ in tokens]
        slot.tokens += tokens
        slot.cells += cells
        self._holders.update(cells)
        self._busy_holders.update(cells)

    def trim(self, slot: Slot, keep: int) -> None:
        if keep >= len(slot.tokens):
            return
        assert self.can_trim or keep == 0
        _drop(self._holders, slot.cells[keep:])
        if slot.busy:
            _drop(self._busy_holders, slot.cells[keep:])
        del slot.tokens[keep:], slot.cells[keep:]
        slot.firm = min(slot.firm, keep)
        self._edits.append(Trim(slot.index, keep))

    def audit(self) -> None:
        busy = [slot for slot in self.slots if slot.busy]
        for holders, slots in ((self._holders, self.slots), (self._busy_holders, busy)):
            # Counters' own == runs in Python, which would be most of a simulation's time.
            counted = Counter(itertools.chain.from_iterable(slot.cells for slot in slots))
            assert holders.items() == counted.items()
        assert all(s.firm <= len(s.tokens) == len(s.cells) for s in self.slots)
        assert self.used <= self.capacity

    def _spare(self, besides: Slot | None) -> Slot | None:
        idle = (slot for slot in self.slots if not slot.busy and slot is not besides)
        return min(idle, key=_worth, default=None)

    def _vacate(self, besides: Slot | None = None) -> Slot:
        slot = self._spare(besides)
        assert slot is not None
        self.trim(slot, 0)
        return slot

    def _share(self, source: Slot, slot: Slot, length: int) -> None:
        slot.tokens, slot.cells = source.tokens[:length], source.cells[:length]
        slot.firm, slot.used_at = length, next(self._serial)
        self._holders.update(slot.cells)
        self._edits.append(Copy(source.index, slot.index, length))


def common_length(first: Sequence[int], second: Sequence[int], limit: int) -> int:
    limit = min(limit, len(first), len(second))
    if first[:limit] == second[:limit]:
        return limit
    return next(i for i in range(limit) if first[i] != second[i])


def _worth(slot: Slot) -> int:
    """Lowest goes first. The clock counts tokens read, and a prefix outlives twice its length
    of them, so that short side requests don't push out a long conversation."""
    return slot.used_at + 2 * len(slot.tokens) if slot.tokens else 0


def _drop(holders: Counter[int], cells: Sequence[int]) -> None:
    for cell in cells:
        if holders[cell] == 1:
            del holders[cell]
        else:
            holders[cell] -= 1
