"""Promising rings in a cluster too large to search, built greedily as if all pieces were alike.

A sketch starts from a head and keeps inserting the device that adds the least time for each piece
that it takes, at its cheapest place. It is only a proposal: the search finds its real cuts.
"""

from collections.abc import Iterator

import numpy as np

from potluck.planner.problem import Packing, Role
from potluck.planner.timing import Floats

_NO_LINK_S = 1e9  # Finite, so that a ring can pass through a gap and be repaired later.
_HEADS = 3
_TRIES = 8
_SPREADS = (0.7, 0.45, 0.25)  # Lower peaks to try, as parts of the first ring's.

Sketch = tuple[float, list[int], float]  # Estimated time, devices with the head last, peak.


def sketches(packing: Packing, head: Role | None) -> Iterator[list[tuple[float, list[int]]]]:
    """Rounds of rings with their estimated times, best first. Later rounds leave more room.

    Given a head, each round is one quick try with it.
    """
    sizes = np.diff(packing.running_bytes)
    roomiest = float(sizes.max() / sizes.mean())
    for inflation in sorted({1.0, min(roomiest, 1.04), (1 + roomiest) / 2, roomiest}):
        found = _Sketcher(packing, inflation).rings(head)
        if not found:
            break
        yield [(estimate_s, ring) for estimate_s, ring, _ in sorted(found)]
    if head is None and (ring := _tightest(packing)):
        yield [(0.0, ring)]


def _tightest(packing: Packing) -> list[int] | None:
    """For memory that barely suffices: from the head backwards, whatever wastes the least."""
    problem = packing.problem
    roles = [role for roles in problem.roles for role in roles]
    devices = np.array([role.device for role in roles])
    linked = np.isfinite(problem.hops[0])
    room = problem.room.copy()
    ring: list[int] = []
    end = problem.pieces
    while end:
        if len(ring) < 2:
            draws = [packing.draws(role, head=not ring) for role in roles]
            pools = np.array([(own[0].pool, own[-1].pool) for own in draws])
            fixed = np.array([(own[0].fixed_bytes, own[-1].fixed_bytes) for own in draws])
            running = np.array([(own[0].running_bytes, own[-1].running_bytes) for own in draws])
        # By role, pool and start: what a stage from there to `end` would leave.
        left = (room[pools] - fixed)[..., None] - (running[..., end, None] - running[..., :end])
        fits = (left >= 0).all(axis=1)
        if ring:
            fits &= (linked[devices, ring[0]] & ~np.isin(devices, ring))[:, None]
        fits[:, 0] &= linked[ring[-1], devices] if ring else False
        if not fits.any():
            return None
        start = fits.argmax(axis=1)
        after = left[np.arange(len(roles)), :, start]
        waste = np.where(start > 0, after[:, 0] / np.maximum(room[pools[:, 0]], 1), -1)
        role = int(np.where(fits.any(axis=1), waste, np.inf).argmin())
        room[pools[role]] = after[role]
        ring.insert(0, int(devices[role]))
        end = int(start[role])
    return ring


class _Sketcher:
    def __init__(self, packing: Packing, inflation: float) -> None:
        self._problem = problem = packing.problem
        self._roles = roles = [role for roles in problem.roles for role in roles]
        self._device = np.array([role.device for role in roles])
        self._piece_s = np.array([role.cost_s[-1] for role in roles]) / problem.pieces
        self._chunk_s = np.array([role.chunk_s[-1] for role in roles]) / problem.pieces
        self._entry_s = np.array([role.entry_s for role in roles])
        self._head_s = np.array([role.head_s for role in roles])
        self._hop_s = np.minimum(problem.hops[0], _NO_LINK_S)
        np.fill_diagonal(self._hop_s, 0)
        # A role draws on at most two pools. An unused second draw takes nothing from the first.
        table = np.zeros((len(roles), 2, 4))
        for number, role in enumerate(roles):
            draws = zip(
                packing.draws(role, head=False), packing.draws(role, head=True), strict=True
            )
            for place, (draw, head) in enumerate(draws):
                size = draw.running_bytes[-1] * inflation / problem.pieces
                table[number, place:, 0] = draw.pool
                table[number, place, 1:] = draw.fixed_bytes, head.fixed_bytes, size
        self._pool = table[..., 0].astype(np.int64)
        self._fixed, self._head_fixed, self._piece_bytes = np.moveaxis(table[..., 1:], 2, 0)

    def rings(self, given: Role | None) -> list[Sketch]:
        room = self._problem.room.astype(np.float64)
        capacity = self._capacity(room, self._head_fixed)
        near_s = np.partition(self._hop_s, 1, axis=1)[self._device, 1]
        rate_s = self._piece_s + (self._head_s + near_s) / np.maximum(capacity, 1)
        heads = [int(role) for role in rate_s.argsort(kind="stable") if capacity[role] >= 1]
        if given is not None:
            head = self._roles.index(given)
            sketch = self._build(head, np.inf) if head in heads else None
            return [sketch] if sketch else []
        found: list[tuple[Sketch, int]] = []
        tries = 0
        seen: set[int] = set()
        for head in heads:
            # A head inside a known ring would mostly build that ring again.
            if self._device[head] in seen:
                continue
            if sketch := self._build(head, np.inf):
                found.append((sketch, head))
                seen.update(sketch[1])
            tries += 1
            if len(found) == _HEADS or tries == _TRIES:
                break
        if not found:
            return []
        (best_s, _, peak_s), head = min(found)
        rings = [sketch for sketch, _ in found]
        for spread in _SPREADS if self._problem.later_chunks else ():
            sketch = self._build(head, peak_s * spread)
            if sketch is None or sketch[0] > best_s * 1.05:
                break
            rings.append(sketch)
        return rings

    def _capacity(self, room: Floats, fixed: Floats) -> Floats:
        pieces = (room[self._pool] - fixed + 0.5) / np.maximum(self._piece_bytes, 1e-9)
        capacity: Floats = np.floor(np.minimum(pieces[:, 0], pieces[:, 1]))
        return np.minimum(capacity, self._problem.pieces - 1)

    def _build(self, head: int, ceiling_s: float) -> Sketch | None:
        hop_s, room = self._hop_s, self._problem.room.astype(np.float64)
        allowed = np.maximum(np.floor(ceiling_s / self._chunk_s), 1)
        left = float(self._problem.pieces)
        ring: list[int] = []
        role, place, fixed = head, 0, self._head_fixed
        take = np.minimum(self._capacity(room, fixed), allowed)
        total_s, peak_s = self._head_s[head], 0.0
        while True:
            ring.insert(place, int(self._device[role]))
            np.subtract.at(
                room, self._pool[role], fixed[role] + take[role] * self._piece_bytes[role]
            )
            allowed[self._device == self._device[role]] = 0
            total_s += self._entry_s[role] + take[role] * self._piece_s[role]
            peak_s = max(peak_s, take[role] * self._chunk_s[role])
            left -= take[role]
            if not left:
                break
            fixed = self._fixed
            take = np.minimum(np.minimum(self._capacity(room, fixed), allowed), left)
            added_s = self._insertions_s(ring)
            rate_s = added_s.min(axis=0)[self._device] + self._entry_s
            rate_s = np.where(take >= 1, self._piece_s + rate_s / np.maximum(take, 1), np.inf)
            role = int(rate_s.argmin())
            if take[role] < 1:
                return None
            place = int(added_s[:, self._device[role]].argmin())
        self._shorten(ring)
        total_s += hop_s[np.roll(ring, 1), ring].sum() + self._problem.later_chunks * peak_s
        return (float(total_s), ring, float(peak_s)) if total_s < _NO_LINK_S else None

    def _insertions_s(self, ring: list[int]) -> Floats:
        """By place and device: the hops added by inserting the device before that place."""
        before, after = np.array(ring[-1:] + ring[:-1]), np.array(ring)
        hop_s = self._hop_s
        added_s: Floats = hop_s[before] + hop_s.T[after] - hop_s[before, after][:, None]
        return added_s

    def _shorten(self, ring: list[int]) -> None:
        """Moves one device at a time to a better place, while that saves time on hops."""
        head, size = ring[-1], len(ring)
        own = np.arange(size)
        for _ in range(size if size > 2 else 0):
            before, after = ring[-1:] + ring[:-1], ring[1:] + ring[:1]
            hop_s = self._hop_s
            saved_s = hop_s[before, ring] + hop_s[ring, after] - hop_s[before, after]
            gain_s = saved_s - self._insertions_s(ring)[:, ring]
            gain_s[own, own] = gain_s[(own + 1) % size, own] = 0
            place, mover = divmod(int(gain_s.argmax()), size)
            if gain_s[place, mover] < 1e-6:
                break
            ring.insert(place - (mover < place), ring.pop(mover))
        turn = ring.index(head) + 1
        ring[:] = ring[turn:] + ring[:turn]
