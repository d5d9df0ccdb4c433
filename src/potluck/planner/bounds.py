"""The least that the rest of a ring can cost, from each state and position.

A request costs a sum over stages and hops, plus a multiple of the peak: the longest that any of
them spends on a chunk. For each of a few ceilings on the peak, a backward pass finds the least sum
of the remaining stages. It lets each stage have its pools to itself and charges each device its
cheapest hops, so it never overestimates, which is all that the search needs to be exact.
"""

from functools import cached_property

import numpy as np

from potluck.planner.orders import HEAD, Orders
from potluck.planner.problem import Packing, Role
from potluck.planner.timing import Floats, Ints


class Rings:
    """What a set of orders allows each device, whatever the peak."""

    def __init__(self, packing: Packing, orders: Orders) -> None:
        self.packing = packing
        self.orders = orders
        problem = packing.problem
        self.devices = sorted({device for moves in orders for device, _ in moves})
        positions = np.arange(problem.pieces)
        # From each position: the farthest end of a middle stage, and whether a head fits.
        self.reach: dict[Role, Ints] = {}
        self.head_fits: dict[Role, Ints] = {}
        for device in self.devices:
            for role in problem.roles[device]:
                middle = np.minimum(self._reach(role, head=False), problem.pieces - 1)
                self.reach[role] = np.maximum(middle, positions)
                self.head_fits[role] = self._reach(role, head=True) == problem.pieces

    def could_fit(self) -> bool:
        """False if even stages that each go as far as they can never get to a head."""
        farthest = {0: 0}
        for state, moves in enumerate(self.orders):
            for device, after in moves if state in farthest else ():
                for role in self.packing.problem.roles[device]:
                    if after != HEAD:
                        end = int(self.reach[role][farthest[state]])
                        farthest[after] = max(farthest.get(after, 0), end)
                    elif self.head_fits[role][farthest[state]]:
                        return True
        return False

    @property
    def toll_s(self) -> Floats:
        return self._hops[0]

    @property
    def detour_s(self) -> Floats:
        return self._hops[1]

    def _reach(self, role: Role, *, head: bool) -> Ints:
        room = self.packing.problem.room
        ends = [
            draw.running_bytes.searchsorted(
                draw.running_bytes[:-1] + (room[draw.pool] - draw.fixed_bytes), side="right"
            )
            for draw in self.packing.draws(role, head=head)
        ]
        reach: Ints = np.minimum.reduce(ends) - 1
        return reach

    @cached_property
    def _hops(self) -> tuple[Floats, Floats]:
        """Each hop as tolls, which a device pays in any ring, and a detour of zero or more."""
        cost_s = self.packing.problem.hops[0]
        before: list[set[int]] = [set() for _ in self.orders]
        for moves in self.orders:
            for device, after in moves:
                before[0 if after == HEAD else after].add(device)
        pairs = {
            (sender, device)
            for senders, moves in zip(before, self.orders, strict=True)
            for sender in senders
            for device, _ in moves
        }
        possible = tuple(np.array(list(pairs), dtype=np.int64).reshape(-1, 2).T)
        hop_s = np.full_like(cost_s, np.inf)
        hop_s[possible] = cost_s[possible]
        cut_off = np.isinf(hop_s.min(axis=0)) | np.isinf(hop_s.min(axis=1))
        in_s = np.nan_to_num(hop_s.min(axis=0) / 2, posinf=0)
        out_s = np.nan_to_num((hop_s - in_s).min(axis=1), posinf=0)
        in_s = np.nan_to_num((hop_s - out_s[:, None]).min(axis=0), posinf=0)
        return np.where(cut_off, np.inf, in_s + out_s), hop_s - in_s - out_s[:, None]


class Bounds:
    def __init__(self, rings: Rings, ceilings_s: Floats, peak_weight: float) -> None:
        self._rings = rings
        self._peak_weight = peak_weight
        self.ceilings_s = np.append(ceilings_s, np.inf)
        self.floors_s = np.append(0.0, ceilings_s)
        problem = rings.packing.problem
        self._windows: dict[Role, tuple[int, Ints, Ints]] = {}
        self._heads: dict[int, Floats] = {}
        size = (len(rings.orders), len(self.ceilings_s), problem.pieces)
        self._rest_s = np.full(size, np.inf)
        for state in reversed(range(len(rings.orders))):
            best_s = self._rest_s[state]
            for device, after in rings.orders[state]:
                if after == HEAD:
                    np.minimum(best_s, self._head_s(device), out=best_s)
                elif self._rest_s[after, -1].min() < np.inf:
                    for role in problem.roles[device]:
                        np.minimum(best_s, self._middle_s(role, after), out=best_s)
        # The same for the best of all higher ceilings, each paying for the peak at its floor.
        paid_s = self._rest_s + peak_weight * self.floors_s[:, None]
        self.by_ceiling_s: Floats = paid_s[0, :, 0]
        self._higher_s = np.full(size, np.inf)
        self._higher_s[:, :-1] = np.minimum.accumulate(paid_s[:, :0:-1], axis=1)[:, ::-1]

    def rest_s(self, state: int, position: Ints, peak_s: Floats) -> Floats:
        """The remaining stages and the final peak together, given the peak so far."""
        cell = self.ceilings_s.searchsorted(peak_s)
        within_s = self._rest_s[state][cell, position] + self._peak_weight * peak_s
        rest_s: Floats = np.minimum(within_s, self._higher_s[state][cell, position])
        return rest_s

    def _head_s(self, device: int) -> Floats:
        if device not in self._heads:
            options = []
            for role in self._rings.packing.problem.roles[device]:
                cost_s = role.cost_s[-1] - role.cost_s[:-1] + role.entry_s + role.head_s
                low = role.chunk_s[-1] - role.chunk_s[:-1] <= self.ceilings_s[:, None]
                options.append(np.where(low & self._rings.head_fits[role], cost_s, np.inf))
            self._heads[device] = np.minimum.reduce(options) + self._rings.toll_s[device]
        return self._heads[device]

    def _middle_s(self, role: Role, after: int) -> Floats:
        """A minimum over each window of possible ends, from minima over runs of 1, 2, 4... ends."""
        levels, left, right = self._window(role)
        rest_s = self._rest_s[after]
        runs = np.empty(levels * rest_s.size + 1)
        runs[-1] = np.inf  # What an empty window reads.
        runs[: rest_s.size] = (rest_s + role.cost_s[:-1]).ravel()
        for level in range(1, levels):
            below = runs[(level - 1) * rest_s.size : level * rest_s.size]
            step = 1 << level - 1
            start = level * rest_s.size
            runs[start + rest_s.size - step : start + rest_s.size] = np.inf
            np.minimum(below[:-step], below[step:], out=runs[start : start + rest_s.size - step])
        fixed_s = role.entry_s + self._rings.toll_s[role.device]
        cost_s: Floats = np.minimum(runs[left], runs[right]) + (fixed_s - role.cost_s[:-1])
        return cost_s

    def _window(self, role: Role) -> tuple[int, Ints, Ints]:
        if role not in self._windows:
            limit_s = role.chunk_s[:-1] + self.ceilings_s[:, None] * (1 + 1e-12)
            ends = role.chunk_s.searchsorted(limit_s, side="right") - 1
            starts = np.arange(ends.shape[1])
            length = np.minimum(ends, self._rings.reach[role]) - starts
            level = np.frexp(np.maximum(length, 1))[1].astype(np.int64) - 1
            left = level * ends.size + np.arange(ends.size).reshape(ends.shape) + 1
            right = left + length - (1 << level)
            empty = length < 1
            left[empty] = right[empty] = -1
            self._windows[role] = int(level.max()) + 1, left, right
        return self._windows[role]
