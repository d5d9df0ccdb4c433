"""Branch and bound for the fastest ring in a graph of orders: its devices, options and cuts.

Partial rings grow a stage at a time. One is dropped only if its lower bound is no better than a
ring already found, or if it is dominated: another with the same future (state, position, first and
last device, free bytes in shared pools) has no higher sum and no higher bottleneck. So the result
is exact, unless a state has more live partial rings than the beam is wide. Those with the lowest
bounds then go on.
"""

import numpy as np

from potluck.planner.bounds import HEAD, LowerBounds, OrderGraph, SearchSpace
from potluck.planner.cost import Floats
from potluck.planner.problem import SizedProblem, Solution, StageOption

_NARROW_BEAM = 6
_WIDE_BEAMS = (200, 5000)  # The second is tried only if the first overflowed.
_BANDS = 10  # More bands give tighter bounds, which take longer to compute.
_SLACKS = (1.01, 1.05, 1.25, np.inf)  # How far above the lower bound each narrow pass looks.
_STRICTLY_BETTER = 1 - 1e-10  # A ring must beat the best by more than rounding error.
_EVENNESS = 1e-6  # The weight of uneven stages in a balanced search, just enough to break ties.

# A batch of partial rings is a matrix with one row each. Its whole numbers are exact as floats.
_BOUND = 0  # The lower bound on any completion, in seconds.
_SUM = 1  # The cost of the stages and hops so far.
_BOTTLENECK = 2
_POSITION = 3  # Where the last stage ends.
_FIRST_DEVICE = 4
_LAST_DEVICE = 5
_OPTION = 6  # The last stage's option, as an index into the search space's.
_PARENT = 7  # The partial ring that this one grew from, as an index among all that were kept.
_FREE = 8  # From here on, each shared pool has a column of its free bytes.


def search(
    sized: SizedProblem,
    graph: OrderGraph,
    cutoff_s: float = np.inf,
    *,
    exact: bool = True,
    balanced: bool = False,
) -> Solution | None:
    """The best ring that is faster than the cutoff, or without `exact` a good one.

    `balanced` prefers even stages, even where a prompt of one chunk makes them no faster.
    """
    space = SearchSpace(sized, graph)
    if sized.problem.blocks < 2 or not space.could_fit():
        return None
    weight = max(sized.problem.later_chunks, balanced)
    # The bottleneck is at least an even share for all, and at most a stage that fills its device.
    lowest_s = 1 / sum(1 / option.chunk_s[-1] for option in space.options)
    highest_s = max((o.chunk_s[space.reach[o]] - o.chunk_s[:-1]).max() for o in space.options)
    bands = (_BANDS if exact else _BANDS // 2) if weight else 0
    ceilings_s = np.geomspace(lowest_s, max(highest_s, 2 * lowest_s), bands + 1)[:-1]
    bounds = LowerBounds(space, ceilings_s, weight)
    least_s = float(bounds.by_band_s.min())
    if least_s >= cutoff_s:
        return None

    # A narrow beam finds a good ring quickly, whose time then prunes the wide one.
    beam = _BeamSearch(space, weight, balanced)
    best = None
    for slack in _SLACKS:
        best = beam.run(bounds, min(least_s * slack, cutoff_s), _NARROW_BEAM, 0.0)
        if best or least_s * slack >= cutoff_s:
            break
    if not exact or (best and sized.any_fit):
        return best

    cutoff_s = best.request_s * _STRICTLY_BETTER if best else cutoff_s
    live_bands = np.flatnonzero(bounds.by_band_s < cutoff_s)
    if not len(live_bands):
        return best
    floor_s = float(bounds.floors_s[live_bands[0]])
    if weight and best:  # Finer bands, over only the range where a better ring can still lie.
        top_s = min(bounds.ceilings_s[live_bands[-1]], max(highest_s, 2 * floor_s))
        bounds = LowerBounds(space, np.linspace(floor_s, top_s, 2 * _BANDS), weight)
    for width in _WIDE_BEAMS:
        if found := beam.run(bounds, cutoff_s, width, floor_s):
            best, cutoff_s = found, found.request_s * _STRICTLY_BETTER
        if not beam.overflowed or sized.any_fit:
            break
    return best


class _BeamSearch:
    """Walks the graph's states in order, and keeps a limited number of partial rings at each.

    A pool that only one device uses is already enforced by the search space's reach. A partial
    ring has to carry free bytes only for pools that several devices could exhaust together.
    """

    def __init__(self, space: SearchSpace, weight: int, balanced: bool) -> None:
        self._space = space
        self._problem = problem = space.problem
        self._numbers = {option: number for number, option in enumerate(space.options)}
        self._weight = weight
        self._evenness = _EVENNESS if balanced else 0.0
        self.overflowed = False  # Whether the last run dropped a partial ring for lack of width.

        most = np.zeros((len(problem.devices), len(problem.free_bytes)))  # [device, pool] in bytes.
        for option in space.options:
            for use in space.sized.uses(option, head=True):
                size = use.fixed_bytes + use.cumulative_bytes[-1]
                most[option.device, use.pool] = max(most[option.device, use.pool], size)
        contested = ((most > 0).sum(axis=0) > 1) & (most.sum(axis=0) > problem.free_bytes)
        self._shared = np.flatnonzero(contested)
        self._columns = {int(pool): _FREE + index for index, pool in enumerate(self._shared)}
        # [state, shared pool] is the most that later stages could take. Free bytes beyond that make
        # no difference to a partial ring's future.
        most = most[:, self._shared]
        self._useful = np.zeros((len(space.graph), len(self._shared)))
        for state in reversed(range(len(space.graph) if self._columns else 0)):
            for device, after in space.graph[state]:
                later = most[device] + (0 if after == HEAD else self._useful[after])
                np.maximum(self._useful[state], later, out=self._useful[state])

    def run(
        self, bounds: LowerBounds, cutoff_s: float, width: int, floor_s: float
    ) -> Solution | None:
        """`floor_s` is a bottleneck that every ring faster than the cutoff is known to reach."""
        self.overflowed = False
        start = np.zeros((1, _FREE + len(self._shared)))
        start[0, _BOTTLENECK] = floor_s
        start[0, _FREE:] = self._problem.free_bytes[self._shared]
        arrived: dict[int, list[Floats]] = {0: [start]}
        kept: list[Floats] = []
        count, winner = 0, None
        for state, moves in enumerate(self._space.graph):
            if state not in arrived:
                continue
            batch = self._prune(np.concatenate(arrived.pop(state)), state, cutoff_s, width)
            if not len(batch):
                continue
            kept.append(batch.copy())
            batch[:, _PARENT] = np.arange(count, count + len(batch))
            count += len(batch)
            for device, after in moves:
                for option in self._problem.options[device]:
                    grown = self._grow(batch, option, state, after, bounds, cutoff_s)
                    if grown is None:
                        continue
                    if after == HEAD:
                        winner = grown[grown[:, _BOUND].argmin()]
                        cutoff_s = winner[_BOUND] * _STRICTLY_BETTER
                    else:
                        arrived.setdefault(after, []).append(grown)
        if winner is None:
            return None
        parents, stages, row = np.concatenate(kept), [], winner
        while row[_POSITION]:
            stages.append((self._space.options[int(row[_OPTION])], int(row[_POSITION])))
            row = parents[int(row[_PARENT])]
        return Solution(float(winner[_BOUND]), stages[::-1])

    def _grow(
        self,
        batch: Floats,
        option: StageOption,
        state: int,
        after: int,
        bounds: LowerBounds,
        cutoff_s: float,
    ) -> Floats | None:
        """Every way to add this stage to these partial rings that could still beat the cutoff."""
        space, device, head = self._space, option.device, after == HEAD
        busy_s = self._problem.hop_busy_s
        # Each candidate has a `source` row of the batch, and a stage from `start` to `end`.
        start = batch[:, _POSITION].astype(np.int64)
        if head:
            source = space.head_fits[option][start].nonzero()[0]
            end = np.full(len(source), self._problem.blocks)
        else:
            lengths = space.reach[option][start] - start
            source, extra = (np.arange(lengths.max()) < lengths[:, None]).nonzero()
            end = start[source] + extra + 1
        if not len(source):
            return None
        start = start[source]

        sum_s = batch[:, _SUM] + (option.fixed_s + space.least_hops_s[device])
        bottleneck_s = batch[:, _BOTTLENECK]
        if state:
            last = batch[:, _LAST_DEVICE].astype(np.int64)
            sum_s = sum_s + space.extra_hop_s[last, device]
            bottleneck_s = np.maximum(bottleneck_s, busy_s[last, device])
        if head:  # The hop back to the first stage closes the ring.
            first = batch[:, _FIRST_DEVICE].astype(np.int64)
            sum_s = sum_s + space.extra_hop_s[device, first] + option.head_s
            bottleneck_s = np.maximum(bottleneck_s, busy_s[device, first])
        cost_s = option.cost_s[end] - option.cost_s[start]
        sum_s = sum_s[source] + cost_s
        if self._evenness:
            sum_s += self._evenness * cost_s**2 / option.cost_s[-1]
        bottleneck_s = np.maximum(bottleneck_s[source], option.chunk_s[end] - option.chunk_s[start])
        rest_s = self._weight * bottleneck_s if head else bounds.rest_s(after, end, bottleneck_s)
        bound_s = sum_s + rest_s
        keep = (bound_s < cutoff_s).nonzero()[0]
        if not len(keep):
            return None

        grown, start, end = batch[source[keep]], start[keep], end[keep]
        grown[:, _BOUND] = bound_s[keep]
        grown[:, _SUM] = sum_s[keep]
        grown[:, _BOTTLENECK] = bottleneck_s[keep] if self._weight else 0
        grown[:, _POSITION] = end
        grown[:, _LAST_DEVICE] = device
        grown[:, _OPTION] = self._numbers[option]
        if not state:
            grown[:, _FIRST_DEVICE] = device
        for use in space.sized.uses(option, head=head):
            if column := self._columns.get(use.pool):
                size = use.fixed_bytes + use.cumulative_bytes[end] - use.cumulative_bytes[start]
                grown[:, column] -= size
                fits = grown[:, column] >= 0
                grown, start, end = grown[fits], start[fits], end[fits]
        return grown if len(grown) else None

    def _prune(self, batch: Floats, state: int, cutoff_s: float, width: int) -> Floats:
        """The `width` best of the partial rings that beat the cutoff and aren't dominated."""
        batch = batch[batch[:, _BOUND] < cutoff_s]
        if len(batch) < 2:
            return batch
        if len(batch) > 16 * width:  # This bounds the time of the sort below.
            self.overflowed = True
            batch = batch[batch[:, _BOUND].argsort(kind="stable")[: 16 * width]]
        np.minimum(batch[:, _FREE:], self._useful[state], out=batch[:, _FREE:])
        future = np.hstack((batch[:, _POSITION:_OPTION], batch[:, _FREE:]))
        future = future[:, (future != future[0]).any(axis=0)]
        order = np.lexsort((batch[:, _BOTTLENECK], batch[:, _SUM], *future.T))
        batch, future = batch[order], future[order]
        # Within one future sums now ascend, so a ring is needed only if its bottleneck is a new
        # low. Shifting each future below all earlier ones lets one running minimum serve them all.
        group = np.append(0, (future[1:] != future[:-1]).any(axis=1).cumsum())
        bottleneck_s = batch[:, _BOTTLENECK]
        rank = np.sort(bottleneck_s).searchsorted(bottleneck_s) - group * len(batch)
        batch = batch[np.append(True, rank[1:] < np.minimum.accumulate(rank)[:-1])]
        self.overflowed |= len(batch) > width
        kept: Floats = batch[batch[:, _BOUND].argsort(kind="stable")[:width]]
        return kept
