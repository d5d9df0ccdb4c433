"""The head's record of the KV cache that every stage holds.

Invariants:
- It shows the caches as they will be once every edit and row issued so far has been applied.
- A cell holds one token and may be shared by several slots. Used cells never exceed the capacity.
- A busy slot belongs to a request. An idle one is a cached prefix, evicted when room is needed.
- Only a slot's `committed` tokens may be shared, since later rows can still be cancelled.
- With a limit on `rollback`, a slot is trimmed to or shared at no less than its `floor`, unless
  it is emptied. The limit is 0 for recurrent state, and a few tokens for a cache of windows.
- Recurrent state goes back further through *snapshots*. Each takes a slot, but no cells.
- After a Load, some stages may be ahead of a slot's tokens. It then has cells for their rows too.
- A *branch* is another token for a position that can still be trimmed. It takes a slot, which
  shares all that comes before, and lists only its own cell here.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from potluck.scheduler.protocol import (
    Copy,
    Edit,
    Load,
    Release,
    Restore,
    Rewind,
    Snapshot,
    Spill,
    Trim,
)

_MIN_KEPT_TAIL = 8  # A cached tail shorter than this is not worth a slot of its own.
MIN_SAVED_TOKENS = 256  # A shorter sequence is never saved to disk.
_MOST_SPARES = 4  # Snapshots or branches, of all slots together, so that some prefixes stay cached.


@dataclass
class Slot:
    """One sequence in the cache, with the cell that holds each of its tokens."""

    index: int
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)
    committed: int = 0  # How many of the tokens are certain to be computed.
    floor: int = 0
    is_fork: bool = False  # Prompts part where it ends, so it is copied and not continued.
    busy: bool = False
    spilled: bool = False  # The stages have been told that it is being evicted.
    used_at: int = 0  # When it was last released or filled, by the manager's counter.
    snapshots: dict[int, "Slot"] = field(default_factory=dict)  # By length, in ascending order.
    branches: dict[int, "Slot"] = field(default_factory=dict)  # By position.


class KVCacheManager:
    """Allocates slots and cells, and queues the edits that make the stages' caches follow."""

    def __init__(self, capacity: int, slots: int, *, rollback: int | None) -> None:
        self.capacity = capacity
        self.rollback = rollback
        self.can_trim = rollback != 0
        self.slots = [Slot(index) for index in range(slots)]
        self._ref_counts: Counter[int] = Counter()
        self._busy_ref_counts: Counter[int] = Counter()
        self._serial = itertools.count(1)  # It numbers the cells, and so serves as a clock.
        self._edits: list[Edit] = []

    @property
    def used(self) -> int:
        return len(self._ref_counts)

    @property
    def pinned(self) -> int:
        """Cells that eviction can't free."""
        return len(self._busy_ref_counts)

    @property
    def spares(self) -> int:
        return sum(len(slot.snapshots) + len(slot.branches) for slot in self.slots)

    @property
    def has_idle_slot(self) -> bool:
        return self._evictable(None) is not None

    @property
    def has_spare(self) -> bool:
        """For a snapshot or a branch."""
        return self.spares < _MOST_SPARES and self.has_idle_slot

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits

    def match(self, tokens: Sequence[int]) -> tuple[Slot | None, int]:
        """The slot that holds the longest usable prefix of `tokens`, and that length."""
        best, best_length = None, 0
        for slot in self.slots:
            length = common_length(slot.tokens, tokens, slot.committed)
            usable = length >= slot.floor and (self.can_trim or not slot.busy)
            if usable and length > best_length:
                best, best_length = slot, length
        return best, best_length

    def longest_shared(self, tokens: Sequence[int]) -> int:
        """The longest prefix of `tokens` that any slot holds, usable or not."""
        return max(common_length(slot.tokens, tokens, slot.committed) for slot in self.slots)

    def acquire(self, source: Slot | None, length: int) -> Slot:
        """A busy slot that starts with `length` tokens of `source`. One must be idle."""
        if source is None:
            slot = self._evict()
        elif not source.busy and (
            (len(source.tokens) - length < _MIN_KEPT_TAIL and not source.is_fork)
            or self._evictable(source) is None
        ):
            slot = source
            self._cut(slot, length, spills=len(slot.tokens) - length >= MIN_SAVED_TOKENS)
        else:
            slot = self._evict(besides=source)
            self._share(source, slot, length)
            if source.is_fork:
                source.used_at = slot.used_at
        slot.busy, slot.is_fork, slot.spilled = True, False, False
        self._busy_ref_counts.update(slot.cells)
        return slot

    def adopt(self, slot: Slot, source: Slot, length: int) -> None:
        """Lets a busy slot share `length` tokens of `source`, in place of what it holds."""
        self.trim(slot, 0)
        self._share(source, slot, length)
        self._busy_ref_counts.update(slot.cells)

    def release(self, slot: Slot, keep: int) -> None:
        """With snapshots, it may keep fewer."""
        self.trim(slot, min(keep, len(slot.tokens)))
        self.settle(slot, len(slot.tokens))
        _drop(self._busy_ref_counts, slot.cells)
        slot.busy, slot.committed, slot.used_at = False, len(slot.tokens), next(self._serial)
        if len(slot.tokens) >= MIN_SAVED_TOKENS:
            self._edits.append(Release(slot.index))

    def snapshot(self, slot: Slot, length: int) -> None:
        """Call it for the length that the slot has before the batch being made."""
        if length not in slot.snapshots:
            spare = slot.snapshots[length] = self._take_spare()
            self._edits.append(Snapshot(slot.index, spare.index, length))

    def branch(self, slot: Slot, position: int, token: int) -> int:
        """The slot for that token's row. The rows before it must be in earlier batches."""
        assert self.rollback is None and position < len(slot.tokens)
        spare = slot.branches[position] = self._take_spare()
        self._edits.append(Copy(slot.index, spare.index, position))
        self.append(spare, [token])
        return spare.index

    def take_branch(self, slot: Slot, position: int) -> None:
        """The two change places, so no stage has to copy anything."""
        spare = slot.branches.pop(position)
        self.trim(slot, position)
        slot.index, spare.index = spare.index, slot.index
        slot.tokens.append(spare.tokens.pop())
        slot.cells.append(spare.cells.pop())
        self._give_back(spare)

    def settle(self, slot: Slot, length: int) -> None:
        """The slot won't be trimmed to less than this, so the spares that would serve can go."""
        needed = max((at for at in slot.snapshots if at <= length), default=0)
        self._drop_spares(slot.snapshots, 0, needed if length < len(slot.tokens) else length + 1)
        self._drop_spares(slot.branches, 0, length)

    def checkpoint(self, slot: Slot, *, is_fork: bool = False) -> None:
        """Keeps a busy slot's present state as a cached prefix, if a slot can be spared."""
        if self._evictable(slot) is not None:
            copy = self._evict(besides=slot)
            self._share(slot, copy, len(slot.tokens))
            copy.is_fork = is_fork

    def append(self, slot: Slot, tokens: Sequence[int]) -> None:
        slot.tokens += tokens
        self._allocate(slot, len(slot.tokens))
        if self.rollback is not None:
            slot.floor = max(slot.floor, len(slot.tokens) - self.rollback)

    def spill_all(self) -> None:
        """A new ring that hasn't served may not be ready, and would lose the batch."""
        if self.used:
            self._edits.append(Spill(None))

    def load(self, slot: Slot, tokens: Sequence[int], cells: int, *, is_private: bool) -> None:
        """Makes room for so many `cells` if it can. Issue no more rows until the stages answer."""
        self._make_room(min(cells, self.capacity - self.pinned))
        self._edits.append(Load(slot.index, list(tokens), is_private))

    def rewind(self, slot: Slot, tokens: Sequence[int], lengths: Sequence[int], floor: int) -> None:
        """After a Load: each stage is to keep that many of the tokens, in cells of their own."""
        self._edits.append(Rewind(slot.index, tuple(lengths)))
        self._free_cells(slot, 0)
        slot.tokens, slot.committed, slot.floor = list(tokens[: min(lengths)]), min(lengths), floor
        if max(lengths):
            self._allocate(slot, max(lengths))

    def trim(self, slot: Slot, keep: int) -> None:
        """Recurrent state goes back to its last snapshot that has no more than `keep` tokens."""
        if keep >= len(slot.cells):
            return
        edit: Edit = Trim(slot.index, keep)
        if 0 < keep < slot.floor:
            keep = max((at for at in slot.snapshots if at <= keep), default=0)
            spare = slot.snapshots.get(keep)
            edit = Restore(slot.index, spare.index, keep) if spare else Trim(slot.index, 0)
        self._drop_spares(slot.snapshots, keep + 1, len(slot.tokens) + 1)
        self._drop_spares(slot.branches, keep, len(slot.tokens))
        slot.floor = min(slot.floor, keep)
        self._free_cells(slot, keep)
        del slot.tokens[keep:]
        slot.committed = min(slot.committed, keep)
        self._edits.append(edit)

    def audit(self) -> None:
        """Checks the reference counts against the slots, and the cells against the capacity."""
        busy = [slot for slot in self.slots if slot.busy]
        for ref_counts, slots in ((self._ref_counts, self.slots), (self._busy_ref_counts, busy)):
            # Counters' own == runs in Python, which would be most of a simulation's time.
            counted = Counter(itertools.chain.from_iterable(slot.cells for slot in slots))
            assert ref_counts.items() == counted.items()
        assert all(s.committed <= len(s.tokens) <= len(s.cells) for s in self.slots)
        assert all(s.busy or len(s.tokens) == len(s.cells) for s in self.slots)
        assert self.used <= self.capacity
        assert all(s.busy and not s.tokens for slot in self.slots for s in slot.snapshots.values())

    def _allocate(self, slot: Slot, length: int) -> None:
        count = max(0, length - len(slot.cells))
        assert slot.busy and self.pinned + count <= self.capacity
        self._make_room(count)
        cells = [next(self._serial) for _ in range(count)]
        slot.cells += cells
        self._ref_counts.update(cells)
        self._busy_ref_counts.update(cells)

    def _free_cells(self, slot: Slot, keep: int) -> None:
        _drop(self._ref_counts, slot.cells[keep:])
        if slot.busy:
            _drop(self._busy_ref_counts, slot.cells[keep:])
        del slot.cells[keep:]

    def _make_room(self, cells: int) -> None:
        while (excess := self.used + cells - self.capacity) > 0:
            idle = (other for other in self.slots if other.tokens and not other.busy)
            victim = min(idle, key=_eviction_priority)
            # If another slot shares its last cell, that slot holds all of its prefix too.
            whole = (
                len(victim.tokens) - excess < victim.floor or self._ref_counts[victim.cells[-1]] > 1
            )
            self._cut(victim, 0 if whole else max(0, len(victim.tokens) - excess))

    def _cut(self, slot: Slot, keep: int, *, spills: bool = True) -> None:
        """Evicts the end of a cached prefix, or all of it."""
        if spills and not slot.spilled and len(slot.tokens) >= MIN_SAVED_TOKENS:
            self._edits.append(Spill(slot.index))
        slot.spilled = keep > 0
        self.trim(slot, keep)

    def _take_spare(self) -> Slot:
        spare = self._evict()
        spare.busy, spare.is_fork = True, False
        return spare

    def _drop_spares(self, spares: dict[int, Slot], start: int, end: int) -> None:
        for at in [at for at in spares if start <= at < end]:
            self._give_back(spares.pop(at))

    def _give_back(self, spare: Slot) -> None:
        if spare.tokens:
            self.trim(spare, 0)
        else:
            self._edits.append(Trim(spare.index, 0))
        spare.busy = False

    def _evictable(self, besides: Slot | None) -> Slot | None:
        idle = (slot for slot in self.slots if not slot.busy and slot is not besides)
        return min(idle, key=_eviction_priority, default=None)

    def _evict(self, besides: Slot | None = None) -> Slot:
        slot = self._evictable(besides)
        assert slot is not None
        self._cut(slot, 0)
        return slot

    def _share(self, source: Slot, slot: Slot, length: int) -> None:
        assert length >= source.floor
        slot.tokens, slot.cells = source.tokens[:length], source.cells[:length]
        slot.floor = source.floor if self.rollback is None else length
        slot.committed, slot.used_at = length, next(self._serial)
        self._ref_counts.update(slot.cells)
        self._edits.append(Copy(source.index, slot.index, length))


def common_length(first: Sequence[int], second: Sequence[int], limit: int) -> int:
    """Of two lists, or two arrays. It halves, since comparing slices is far quicker than items."""
    same, limit = 0, min(limit, len(first), len(second))
    if first[:limit] == second[:limit]:
        return limit
    while limit - same > 1:
        middle = (same + limit) // 2
        same, limit = (
            (middle, limit) if first[same:middle] == second[same:middle] else (same, middle)
        )
    return same


def _eviction_priority(slot: Slot) -> int:
    """The lowest is evicted first.

    The clock counts tokens computed, and a prefix gets a lead of twice its length, so that short
    side requests don't push out a long conversation. A fork serves several, and counts double.
    """
    return slot.used_at + (4 if slot.is_fork else 2) * len(slot.tokens) if slot.tokens else 0


def _drop(ref_counts: Counter[int], cells: Sequence[int]) -> None:
    for cell in cells:
        if ref_counts[cell] == 1:
            del ref_counts[cell]
        else:
            ref_counts[cell] -= 1
