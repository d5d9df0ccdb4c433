"""Candidate rings for a cluster too large to search, built greedily as if all blocks were alike.

A candidate only says which devices take part, and in what order. The search finds its real cuts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from potluck.planner.cost import Floats
from potluck.planner.problem import SizedProblem, StageOption

_NO_LINK_S = 1e9  # It is finite, so that a ring can cross a missing link and be reordered later.
_POOLS = 3  # The most that a stage uses.
_HEADS = 3  # Rings are built from different heads until this many succeed,
_TRIES = 8  # or until this many heads have been tried.
_SPREADS = (0.7, 0.45, 0.25)  # Lower bottlenecks to try, as parts of the best ring's.


class GreedyRing(NamedTuple):
    """A ring of devices, with the head last, and its estimated times."""

    request_s: float
    devices: list[int]
    bottleneck_s: float


def greedy_rings(sized: SizedProblem, head: StageOption | None) -> Iterator[list[GreedyRing]]:
    """Rounds of rings, each sorted with the best first. Given a head, a round is one try with it.

    The first round takes every block to be of the mean size. Later rounds inflate that up to the
    largest block's, in case the real blocks don't fit the earlier rings.
    """
    sizes = np.diff(sized.layer_bytes)
    largest = float(sizes.max() / sizes.mean())
    for inflation in sorted({1.0, min(largest, 1.04), (1 + largest) / 2, largest}):
        found = _RingBuilder(sized, inflation).rings(head)
        if not found:
            break
        yield sorted(found)
    if head is None and (ring := _best_fit(sized)):
        yield [GreedyRing(0.0, ring, 0.0)]  # With no estimated time, it is always tried.


def _best_fit(sized: SizedProblem) -> list[int] | None:
    """For memory that barely suffices: from the head backwards, the device that wastes least."""
    problem = sized.problem
    options = problem.all_options
    devices = np.array([option.device for option in options])
    linked = np.isfinite(problem.hop_cost_s)
    free = problem.free_bytes.copy()
    ring: list[int] = []
    end = problem.blocks
    while end:
        if len(ring) < 2:  # These are made for the head, and once more for all other stages.
            uses = [(sized.uses(option, head=not ring) * _POOLS)[:_POOLS] for option in options]
            pools = np.array([[use.pool for use in own] for own in uses])
            fixed = np.array([[use.fixed_bytes for use in own] for own in uses])
            sums = np.array([[use.cumulative_bytes for use in own] for own in uses])
        # [option, its pool, start] is what a stage up to `end` would leave free.
        left = (free[pools] - fixed)[..., None] - (sums[..., end, None] - sums[..., :end])
        fits = (left >= 0).all(axis=1)
        if ring:
            fits &= (linked[devices, ring[0]] & ~np.isin(devices, ring))[:, None]
        fits[:, 0] &= linked[ring[-1], devices] if ring else False  # The ring must close.
        if not fits.any():
            return None
        start = fits.argmax(axis=1)
        after = left[np.arange(len(options)), :, start]
        waste = np.where(start > 0, after[:, 0] / np.maximum(free[pools[:, 0]], 1), -1)
        chosen = int(np.where(fits.any(axis=1), waste, np.inf).argmin())
        free[pools[chosen]] = after[chosen]
        ring.insert(0, int(devices[chosen]))
        end = int(start[chosen])
    return ring


class _RingBuilder:
    """Builds rings by cheapest insertion, as for a travelling salesman.

    A ring starts from a head. It then takes the device that adds the least time for each block
    that it can hold, where its hops cost least, until every block has a device. Options are
    numbered as in the problem's `all_options`, and arrays are by option unless they say otherwise.
    """

    def __init__(self, sized: SizedProblem, inflation: float) -> None:
        self._problem = problem = sized.problem
        options = problem.all_options
        self._device = np.array([option.device for option in options])
        self._block_s = np.array([option.cost_s[-1] for option in options]) / problem.blocks
        self._chunk_s = np.array([option.chunk_s[-1] for option in options]) / problem.blocks
        self._fixed_s = np.array([option.fixed_s for option in options])
        self._head_s = np.array([option.head_s for option in options])
        self._hop_s = np.minimum(problem.hop_cost_s, _NO_LINK_S)  # [sender, receiver]
        np.fill_diagonal(self._hop_s, 0)
        # The four arrays below are by [option, its pool]. An option with fewer pools names its
        # last again, and takes nothing those times.
        table = np.zeros((len(options), _POOLS, 4))
        for number, option in enumerate(options):
            uses = zip(sized.uses(option, head=False), sized.uses(option, head=True), strict=True)
            for index, (use, as_head) in enumerate(uses):
                size = use.cumulative_bytes[-1] * inflation / problem.blocks
                table[number, index:, 0] = use.pool
                table[number, index, 1:] = use.fixed_bytes, as_head.fixed_bytes, size
        self._pool = table[..., 0].astype(np.int64)
        self._fixed_bytes, self._head_bytes, self._block_bytes = np.moveaxis(table[..., 1:], 2, 0)

    def rings(self, given_head: StageOption | None) -> list[GreedyRing]:
        capacity = self._capacity(self._problem.free_bytes.astype(np.float64), self._head_bytes)
        nearest_s = np.partition(self._hop_s, 1, axis=1)[self._device, 1]
        per_block_s = self._block_s + (self._head_s + nearest_s) / np.maximum(capacity, 1)
        heads = [int(head) for head in per_block_s.argsort(kind="stable") if capacity[head] >= 1]
        if given_head is not None:
            head = self._problem.all_options.index(given_head)
            ring = self._build(head, np.inf) if head in heads else None
            return [ring] if ring else []
        found: list[tuple[GreedyRing, int]] = []
        tries = 0
        seen: set[int] = set()
        for head in heads:
            # A head inside a known ring would mostly build that ring again.
            if self._device[head] in seen:
                continue
            if ring := self._build(head, np.inf):
                found.append((ring, head))
                seen.update(ring.devices)
            tries += 1
            if len(found) == _HEADS or tries == _TRIES:
                break
        if not found:
            return []
        best, head = min(found)
        rings = [ring for ring, _ in found]
        # A prefill of several chunks may gain from spreading the blocks over more devices.
        for spread in _SPREADS if self._problem.later_chunks else ():
            ring = self._build(head, best.bottleneck_s * spread)
            if ring is None or ring.request_s > best.request_s * 1.05:
                break
            rings.append(ring)
        return rings

    def _capacity(self, free: Floats, fixed: Floats) -> Floats:
        """How many blocks each option can hold, leaving at least one for another stage."""
        blocks = (free[self._pool] - fixed + 0.5) / np.maximum(self._block_bytes, 1e-9)
        capacity: Floats = np.floor(blocks.min(axis=1))
        return np.minimum(capacity, self._problem.blocks - 1)

    def _build(self, head: int, ceiling_s: float) -> GreedyRing | None:
        """No stage takes more blocks than it can prefill a chunk of within the ceiling."""
        free = self._problem.free_bytes.astype(np.float64)
        allowed = np.maximum(np.floor(ceiling_s / self._chunk_s), 1)
        left = float(self._problem.blocks)
        ring: list[int] = []
        option, index, fixed = head, 0, self._head_bytes
        blocks = np.minimum(self._capacity(free, fixed), allowed)
        total_s, bottleneck_s = self._head_s[head], 0.0
        while True:
            ring.insert(index, int(self._device[option]))
            taken = blocks[option]
            size = fixed[option] + taken * self._block_bytes[option]
            np.subtract.at(free, self._pool[option], size)
            allowed[self._device == self._device[option]] = 0
            total_s += self._fixed_s[option] + taken * self._block_s[option]
            bottleneck_s = max(bottleneck_s, taken * self._chunk_s[option])
            left -= taken
            if not left:
                break
            fixed = self._fixed_bytes
            blocks = np.minimum(np.minimum(self._capacity(free, fixed), allowed), left)
            added_s = self._insertions_s(ring)
            overhead_s = added_s.min(axis=0)[self._device] + self._fixed_s
            per_block_s = self._block_s + overhead_s / np.maximum(blocks, 1)
            option = int(np.where(blocks >= 1, per_block_s, np.inf).argmin())
            if blocks[option] < 1:
                return None
            index = int(added_s[:, self._device[option]].argmin())
        self._reorder(ring)
        hops_s = self._hop_s[np.roll(ring, 1), ring].sum()
        total_s += hops_s + self._problem.later_chunks * bottleneck_s
        if total_s >= _NO_LINK_S:
            return None
        return GreedyRing(float(total_s), ring, float(bottleneck_s))

    def _insertions_s(self, ring: list[int]) -> Floats:
        """[index, device] is what hops would cost more with that device inserted at that index."""
        before, after = np.array(ring[-1:] + ring[:-1]), np.array(ring)
        hop_s = self._hop_s
        added_s: Floats = hop_s[before] + hop_s.T[after] - hop_s[before, after][:, None]
        return added_s

    def _reorder(self, ring: list[int]) -> None:
        """Moves one device at a time while that saves time on hops. The head stays last."""
        head, size, hop_s = ring[-1], len(ring), self._hop_s
        own = np.arange(size)
        for _ in range(size if size > 2 else 0):
            before, after = ring[-1:] + ring[:-1], ring[1:] + ring[:1]
            saved_s = hop_s[before, ring] + hop_s[ring, after] - hop_s[before, after]
            gain_s = saved_s - self._insertions_s(ring)[:, ring]  # [new index, old index]
            gain_s[own, own] = gain_s[(own + 1) % size, own] = 0
            new, old = divmod(int(gain_s.argmax()), size)
            if gain_s[new, old] < 1e-6:
                break
            ring.insert(new - (old < new), ring.pop(old))
        turn = ring.index(head) + 1
        ring[:] = ring[turn:] + ring[:turn]
