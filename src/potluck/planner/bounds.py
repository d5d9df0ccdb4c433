"""The rings that a search may build, and the least that the rest of a ring can cost.

The allowed orders of devices are the paths of a graph. `graph[state]` lists the moves from a state:
the device that takes the next stage, and the state that follows, or HEAD if that stage is the last.
State 0 is the start, moves lead to higher states, no path repeats a device, and every path has at
least two stages.

The bounds let each stage have its memory pools to itself, and charge each device its cheapest
hops. So they never overestimate, which is all that the search needs to be exact.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from potluck.planner.cost import Floats, Ints
from potluck.planner.problem import SizedProblem, StageOption

HEAD = -1

OrderGraph = list[list[tuple[int, int]]]


def any_order(devices: Sequence[int], including: int | None = None) -> OrderGraph:
    """Every ring of these devices. A state is the bit set of those already used."""
    graph: OrderGraph = []
    everyone = (1 << len(devices)) - 1
    needed = 0 if including is None else 1 << devices.index(including)
    for used in range(everyone):
        moves = []
        for bit, device in enumerate(devices):
            after = used | 1 << bit
            if after not in (used, everyone):
                moves.append((device, after))
            if used and after != used and after & needed == needed:
                moves.append((device, HEAD))
        graph.append(moves)
    return graph


def one_of_each(groups: Sequence[Sequence[int]]) -> OrderGraph:
    """One device from each group, in order. A state is the number of stages so far."""
    return [
        [(device, count if count < len(groups) else HEAD) for device in group]
        for count, group in enumerate(groups, 1)
    ]


def some_of_each(groups: Sequence[Sequence[int]]) -> OrderGraph:
    """At least one device from each group, in order. A state is the last device used."""
    row = [(number, device) for number, group in enumerate(groups) for device in group]
    graph: OrderGraph = []
    for state in range(len(row) + 1):
        current = row[state - 1][0] if state else -1
        moves = []
        for after, (number, device) in enumerate(row[state:], state + 1):
            if number <= current + 1:
                moves.append((device, after))
                if state and number == len(groups) - 1:
                    moves.append((device, HEAD))
        graph.append(moves)
    return graph


class SearchSpace:
    """A graph of orders, with how many blocks each of its devices can hold and what hops cost."""

    def __init__(self, sized: SizedProblem, graph: OrderGraph) -> None:
        self.sized = sized
        self.problem = problem = sized.problem
        self.graph = graph
        devices = sorted({device for moves in graph for device, _ in moves})
        self.options = [option for device in devices for option in problem.options[device]]
        # [position] is the farthest end of a stage that starts there and is not the head.
        self.reach: dict[StageOption, Ints] = {}
        # [position] is whether a head that starts there fits.
        self.head_fits: dict[StageOption, Ints] = {}
        positions = np.arange(problem.blocks)
        for option in self.options:
            middle = np.minimum(self._reach(option, head=False), problem.blocks - 1)
            self.reach[option] = np.maximum(middle, positions)
            self.head_fits[option] = self._reach(option, head=True) == problem.blocks

    def could_fit(self) -> bool:
        """False if even stages that each go as far as they can never get to a head."""
        farthest = {0: 0}
        for state, moves in enumerate(self.graph):
            for device, after in moves if state in farthest else ():
                for option in self.problem.options[device]:
                    if after != HEAD:
                        end = int(self.reach[option][farthest[state]])
                        farthest[after] = max(farthest.get(after, 0), end)
                    elif self.head_fits[option][farthest[state]]:
                        return True
        return False

    @property
    def least_hops_s(self) -> Floats:
        """[device] is what its hops in and out add to any ring that has it."""
        return self._reduced_hops[0]

    @property
    def extra_hop_s(self) -> Floats:
        """[sender, receiver] is what that hop costs beyond `least_hops_s`: zero or more."""
        return self._reduced_hops[1]

    def _reach(self, option: StageOption, *, head: bool) -> Ints:
        free_bytes = self.problem.free_bytes
        ends = [
            use.cumulative_bytes.searchsorted(
                use.cumulative_bytes[:-1] + (free_bytes[use.pool] - use.fixed_bytes), side="right"
            )
            for use in self.sized.uses(option, head=head)
        ]
        reach: Ints = np.minimum.reduce(ends) - 1
        return reach

    @cached_property
    def _reduced_hops(self) -> tuple[Floats, Floats]:
        """Splits each hop as out_s[sender] + in_s[receiver] + extra, by row and column minima.

        A device in a ring sends once and receives once, so it pays its in_s + out_s in any order.
        """
        cost_s = self.problem.hop_cost_s
        before: list[set[int]] = [set() for _ in self.graph]  # The senders into each state.
        for moves in self.graph:
            for device, after in moves:
                before[0 if after == HEAD else after].add(device)
        pairs = {
            (sender, device)
            for senders, moves in zip(before, self.graph, strict=True)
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


class LowerBounds:
    """Lower bounds on the cost of finishing a ring from each state and position.

    The objective is a sum plus `weight * bottleneck`, and a maximum doesn't split into a part for
    each stage. So the bottleneck's range is cut into bands, where band b runs from `floors_s[b]`
    to `ceilings_s[b]`. For each band, a backward pass finds the least sum of the remaining stages
    when none of them may spend more than the ceiling on a chunk:

        rest[state, b, first] = min over moves, options and ends of
                                cost(option, first, end) + rest[next state, b, end]
    """

    def __init__(self, space: SearchSpace, ceilings_s: Floats, weight: float) -> None:
        self._space = space
        self._weight = weight
        self.ceilings_s = np.append(ceilings_s, np.inf)
        self.floors_s = np.append(0.0, ceilings_s)
        self._windows: dict[StageOption, tuple[int, Ints, Ints]] = {}
        self._heads: dict[int, Floats] = {}
        size = (len(space.graph), len(self.ceilings_s), space.problem.blocks)
        self._rest_s = np.full(size, np.inf)  # [state, band, position]
        for state in reversed(range(len(space.graph))):
            best_s = self._rest_s[state]
            for device, after in space.graph[state]:
                if after == HEAD:
                    np.minimum(best_s, self._head_s(device), out=best_s)
                elif self._rest_s[after, -1].min() < np.inf:
                    for option in space.problem.options[device]:
                        np.minimum(best_s, self._middle_s(option, after), out=best_s)
        # A ring whose bottleneck lies in a band pays for at least that band's floor.
        total_s = self._rest_s + weight * self.floors_s[:, None]
        self.by_band_s: Floats = total_s[0, :, 0]  # [band] bounds a whole ring.
        self._higher_s = np.full(size, np.inf)  # The least `total_s` in any higher band.
        self._higher_s[:, :-1] = np.minimum.accumulate(total_s[:, :0:-1], axis=1)[:, ::-1]

    def rest_s(self, state: int, position: Ints, bottleneck_s: Floats) -> Floats:
        """Bounds the remaining stages and the final bottleneck, given the bottleneck so far."""
        band = self.ceilings_s.searchsorted(bottleneck_s)
        within_s = self._rest_s[state][band, position] + self._weight * bottleneck_s
        rest_s: Floats = np.minimum(within_s, self._higher_s[state][band, position])
        return rest_s

    def _head_s(self, device: int) -> Floats:
        """[band, position] is the least cost of a head on this device that starts there."""
        if device not in self._heads:
            costs_s = []
            for option in self._space.problem.options[device]:
                cost_s = option.cost_s[-1] - option.cost_s[:-1] + option.fixed_s + option.head_s
                in_band = option.chunk_s[-1] - option.chunk_s[:-1] <= self.ceilings_s[:, None]
                costs_s.append(np.where(in_band & self._space.head_fits[option], cost_s, np.inf))
            self._heads[device] = np.minimum.reduce(costs_s) + self._space.least_hops_s[device]
        return self._heads[device]

    def _middle_s(self, option: StageOption, after: int) -> Floats:
        """[band, position] is the least cost of this stage from there, and of all that follow.

        That is a minimum over a window of possible ends, which a sparse table answers: level k
        holds the minima of runs of 2 ** k ends, and two such runs cover any window.
        """
        levels, left, right = self._window(option)
        rest_s = self._rest_s[after]
        table = np.empty(levels * rest_s.size + 1)  # [level, band, end], flattened.
        table[-1] = np.inf  # An empty window reads this entry.
        table[: rest_s.size] = (rest_s + option.cost_s[:-1]).ravel()
        for level in range(1, levels):
            below = table[(level - 1) * rest_s.size : level * rest_s.size]
            step = 1 << level - 1
            start = level * rest_s.size
            table[start + rest_s.size - step : start + rest_s.size] = np.inf
            np.minimum(below[:-step], below[step:], out=table[start : start + rest_s.size - step])
        fixed_s = option.fixed_s + self._space.least_hops_s[option.device]
        cost_s: Floats = np.minimum(table[left], table[right]) + (fixed_s - option.cost_s[:-1])
        return cost_s

    def _window(self, option: StageOption) -> tuple[int, Ints, Ints]:
        """The sparse table's height, and by [band, position] the two entries that cover the ends
        that both memory and the band's ceiling allow."""
        if option not in self._windows:
            limit_s = option.chunk_s[:-1] + self.ceilings_s[:, None] * (1 + 1e-12)
            ends = option.chunk_s.searchsorted(limit_s, side="right") - 1
            starts = np.arange(ends.shape[1])
            length = np.minimum(ends, self._space.reach[option]) - starts
            level = np.frexp(np.maximum(length, 1))[1].astype(np.int64) - 1  # floor(log2(length))
            left = level * ends.size + np.arange(ends.size).reshape(ends.shape) + 1
            right = left + length - (1 << level)
            empty = length < 1
            left[empty] = right[empty] = -1
            self._windows[option] = int(level.max()) + 1, left, right
        return self._windows[option]
