"""Rings with holes in them, and a good way to fill the holes.

A patch never exceeds a pool or uses a missing link, and its stages never overlap. Its cost is the
typical request's time as far as its stages go, plus the wait for those that have to be loaded.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from potluck.planner.loading import PROCESS_S, Loading
from potluck.planner.problem import Layout, Packing, Role
from potluck.planner.timing import ANSWER_TOKENS, LOCAL_HOP_S, resource

PAUSE_WEIGHT = 5  # A second without any answer counts as this many of a slower one.
STAGES_ON_A_DEVICE = 2  # At most, so that repeated losses can't crumble a ring.

_WIDTH = 3  # Patches that go on from each position.
_LANDMARKS = 4


class Part(NamedTuple):
    """A stage, between two positions."""

    role: Role
    first: int
    end: int


class Patch(NamedTuple):
    parts: tuple[Part, ...]
    room: list[int]  # By pool.
    busy_s: dict[object, float]  # A chunk's time on each resource and link.
    loading_s: dict[str, float]  # By machine.
    sum_s: float
    cost_s: float

    @property
    def layout(self) -> Layout:
        parts = sorted(self.parts, key=lambda part: part.first)
        return Layout(self.cost_s, tuple((part.role, part.end) for part in parts))


class Patcher:
    def __init__(self, packing: Packing, loading: Loading) -> None:
        self._packing = packing
        self._problem = problem = packing.problem
        self._roles = [role for roles in problem.roles for role in roles]
        self._load_s = {m.id: loading.running_s(m.id)[problem.edges] for m in problem.machines}
        changes = np.zeros(len(problem.job.shape.layers) + 1, dtype=bool)
        for stored in loading.stored.values():
            changes[1:] |= stored[1:] != stored[:-1]
        self._landmarks = np.flatnonzero(changes[problem.edges]).tolist()
        # The least that each piece can add to a patch's cost.
        self._least_s = np.min(
            [np.diff(role.cost_s + self._load_s[self.node(role)]) for role in self._roles], axis=0
        )
        self.tries = 0

    def node(self, role: Role) -> str:
        return self._problem.devices[role.device][0].id

    def empty(self) -> Patch:
        return Patch((), self._problem.room.tolist(), {}, {}, 0.0, 0.0)

    def add(self, patch: Patch, part: Part, *, hot: bool) -> Patch | None:
        self.tries += 1
        problem, (role, first, end) = self._problem, part
        head, room = end == problem.pieces, patch.room.copy()
        for draw in self._packing.draws(role, head=head, whole=head and first == 0):
            running = draw.running_bytes
            room[draw.pool] -= draw.fixed_bytes + int(running[end] - running[first])
            if room[draw.pool] < 0:
                return None
        sum_s = patch.sum_s + role.entry_s + head * role.head_s
        sum_s += float(role.cost_s[end] - role.cost_s[first])
        busy_s, beside = patch.busy_s.copy(), 1
        for other in patch.parts:
            beside += other.role.device == role.device
            if beside > STAGES_ON_A_DEVICE or (other.first < end and first < other.end):
                return None
            for sender, receiver in ((other, part), (part, other)):
                if sender.end % problem.pieces == receiver.first:
                    pair = sender.role.device, receiver.role.device
                    local = pair[0] == pair[1]
                    sum_s += (ANSWER_TOKENS + 1) * LOCAL_HOP_S if local else problem.hops[0][pair]
                    busy_s[sender.end] = problem.hops[1][pair]
        if sum_s == np.inf:
            return None
        shared = resource(*problem.devices[role.device])
        busy_s[shared] = busy_s.get(shared, 0.0) + float(role.chunk_s[end] - role.chunk_s[first])
        loading_s = patch.loading_s
        if not hot:
            node = self.node(role)
            load_s = float(self._load_s[node][end] - self._load_s[node][first])
            loading_s = loading_s | {node: loading_s.get(node, PROCESS_S) + load_s}
            sum_s += PROCESS_S + load_s  # Loading isn't free even where nobody waits for it.
        cost_s = sum_s + problem.later_chunks * max(busy_s.values())
        cost_s += PAUSE_WEIGHT * max(loading_s.values(), default=0.0)
        return Patch((*patch.parts, part), room, busy_s, loading_s, sum_s, cost_s)

    def fill(self, start: Patch, cutoff_s: float) -> Patch | None:
        """A whole ring that costs less than the cutoff. It works backwards, the head first."""
        pieces = self._problem.pieces
        open_ = np.ones(pieces, dtype=bool)
        for part in start.parts:
            open_[part.first : part.end] = False
        if np.diff(self._packing.running_bytes)[open_].sum() > sum(max(n, 0) for n in start.room):
            return None
        rest_s = np.append(0.0, np.cumsum(self._least_s * open_)).tolist()
        # For each position: where the hole that ends there starts, and the next hole's end.
        hole_starts, hole_ends = [0], [0]
        for piece in range(pieces):
            hole_starts.append(hole_starts[-1] if open_[piece] else piece + 1)
            hole_ends.append(piece + 1 if open_[piece] else hole_ends[-1])

        waiting = {hole_ends[pieces]: [start]}
        for end in range(pieces, 0, -1):
            for patch in sorted(waiting.pop(end, ()), key=lambda patch: patch.cost_s)[:_WIDTH]:
                if patch.cost_s + rest_s[end] + PROCESS_S >= cutoff_s:
                    break
                for grown in self._grown(patch, hole_starts[end], end):
                    position = hole_ends[grown.parts[-1].first]
                    waiting.setdefault(position, []).append(grown)
                    if position == 0:
                        cutoff_s = min(cutoff_s, grown.cost_s)
        whole = (patch for patch in waiting.get(0, ()) if patch.cost_s <= cutoff_s)
        return min(whole, key=lambda patch: patch.cost_s, default=None)

    def _grown(self, patch: Patch, start: int, end: int) -> Iterator[Patch]:
        for role in self._roles:
            for first in self._firsts(patch, role, start, end):
                if grown := self.add(patch, Part(role, first, end), hot=False):
                    yield grown

    def _firsts(self, patch: Patch, role: Role, start: int, end: int) -> Iterable[int]:
        """All that fits, a half or a third of the hole, or up to where some disk's layers begin."""
        lowest = start
        for draw in self._packing.draws(role, head=end == self._problem.pieces):
            room = patch.room[draw.pool] - draw.fixed_bytes
            running = draw.running_bytes
            lowest = max(lowest, int(running.searchsorted(running[end] - room)))
        if lowest >= end:
            return ()
        landmarks = [position for position in self._landmarks if lowest < position < end]
        shares = (end - (end - start + parts - 1) // parts for parts in (2, 3))
        firsts = {lowest, *landmarks[-_LANDMARKS:], *(max(first, lowest) for first in shares)}
        return sorted(firsts)
