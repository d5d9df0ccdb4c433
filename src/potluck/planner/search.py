"""The fastest ring among a set of orders: its devices, their roles and its cuts.

Partial rings grow a stage at a time. One is dropped only if its lower bound is no better than a
ring already found, or if another with the same future (state, position, first and last device, room
in shared pools) has no higher sum and no higher peak. So the result is exact, unless a state has
more live partial rings than its width allows, when those with the lowest bounds go on.
"""

import numpy as np

from potluck.planner.bounds import Bounds, Rings
from potluck.planner.orders import HEAD, Orders
from potluck.planner.problem import Layout, Packing, Role
from potluck.planner.timing import Floats

_SCOUT_WIDTH = 6
_FULL_WIDTHS = (200, 5000)
_CEILINGS = 10
_SLACKS = (1.01, 1.05, 1.25, np.inf)  # How far above the lower bound each scouting pass looks.
_TIE = 1 - 1e-10
_EVENNESS = 1e-6  # The weight of uneven stages in a balanced search: enough to break ties.

# A batch of partial rings is a matrix with one row each. Its whole numbers are exact as floats.
_BOUND, _SUM, _PEAK, _POSITION, _FIRST, _LAST, _ROLE, _PARENT, _ROOM = range(9)


def search(
    packing: Packing,
    orders: Orders,
    cutoff_s: float = np.inf,
    *,
    exact: bool = True,
    balanced: bool = False,
) -> Layout | None:
    """The best ring that is faster than the cutoff. Without `exact`, a good one."""
    rings = Rings(packing, orders)
    problem = packing.problem
    roles = [role for device in rings.devices for role in problem.roles[device]]
    if problem.pieces < 2 or not rings.could_fit():
        return None
    weight = max(problem.later_chunks, balanced)
    # The peak is at least an even share among all roles, and at most a stage that fills its device.
    lowest_s = 1 / sum(1 / role.chunk_s[-1] for role in roles)
    highest_s = max((role.chunk_s[rings.reach[role]] - role.chunk_s[:-1]).max() for role in roles)
    count = (_CEILINGS if exact else _CEILINGS // 2) if weight else 0
    ceilings_s = np.geomspace(lowest_s, max(highest_s, 2 * lowest_s), count + 1)[:-1]
    bounds = Bounds(rings, ceilings_s, weight)
    least_s = float(bounds.by_ceiling_s.min())
    if least_s >= cutoff_s:
        return None

    walk = _Walk(rings, roles, weight, balanced)
    best = None
    for slack in _SLACKS:
        best = walk.best(bounds, min(least_s * slack, cutoff_s), _SCOUT_WIDTH, 0.0)
        if best or least_s * slack >= cutoff_s:
            break
    if not exact or (best and packing.any_fit):
        return best
    cutoff_s = best.request_s * _TIE if best else cutoff_s
    live = np.flatnonzero(bounds.by_ceiling_s < cutoff_s)
    if not len(live):
        return best
    floor_s = float(bounds.floors_s[live[0]])
    if weight and best:
        top_s = min(bounds.ceilings_s[live[-1]], max(highest_s, 2 * floor_s))
        bounds = Bounds(rings, np.linspace(floor_s, top_s, 2 * _CEILINGS), weight)
    for width in _FULL_WIDTHS:
        if found := walk.best(bounds, cutoff_s, width, floor_s):
            best, cutoff_s = found, found.request_s * _TIE
        if not walk.overflowed or packing.any_fit:
            break
    return best


class _Walk:
    def __init__(self, rings: Rings, roles: list[Role], weight: int, balanced: bool) -> None:
        self._rings = rings
        self._roles = roles
        self.overflowed = False  # Whether the last walk dropped a partial ring for lack of width.
        self._numbers = {role: number for number, role in enumerate(roles)}
        self._weight = weight
        self._evenness = _EVENNESS if balanced else 0.0
        packing = rings.packing
        self._problem = packing.problem

        most = np.zeros((len(self._problem.devices), len(self._problem.room)))
        for role in roles:
            for draw in packing.draws(role, head=True):
                size = draw.fixed_bytes + draw.running_bytes[-1]
                most[role.device, draw.pool] = max(most[role.device, draw.pool], size)
        contested = ((most > 0).sum(axis=0) > 1) & (most.sum(axis=0) > self._problem.room)
        self._shared = np.flatnonzero(contested)
        self._columns = {int(pool): _ROOM + place for place, pool in enumerate(self._shared)}
        # Room beyond what later stages could take makes no difference to a partial ring's future.
        most = most[:, self._shared]
        self._useful = np.zeros((len(rings.orders), len(self._shared)))
        for state in reversed(range(len(rings.orders) if self._columns else 0)):
            for device, after in rings.orders[state]:
                later = most[device] + (0 if after == HEAD else self._useful[after])
                np.maximum(self._useful[state], later, out=self._useful[state])

    def best(self, bounds: Bounds, cutoff_s: float, width: int, floor_s: float) -> Layout | None:
        """`floor_s` is a peak that every ring faster than the cutoff is known to reach."""
        self.overflowed = False
        start = np.zeros((1, _ROOM + len(self._shared)))
        start[0, _PEAK] = floor_s
        start[0, _ROOM:] = self._problem.room[self._shared]
        arrived: dict[int, list[Floats]] = {0: [start]}
        settled: list[Floats] = []
        count, winner = 0, None
        for state, moves in enumerate(self._rings.orders):
            if state not in arrived:
                continue
            batch = self._prune(np.concatenate(arrived.pop(state)), state, cutoff_s, width)
            if not len(batch):
                continue
            settled.append(batch.copy())
            batch[:, _PARENT] = np.arange(count, count + len(batch))
            count += len(batch)
            for device, after in moves:
                for role in self._problem.roles[device]:
                    grown = self._grow(batch, role, state, after, bounds, cutoff_s)
                    if grown is None:
                        continue
                    if after == HEAD:
                        winner = grown[grown[:, _BOUND].argmin()]
                        cutoff_s = winner[_BOUND] * _TIE
                    else:
                        arrived.setdefault(after, []).append(grown)
        if winner is None:
            return None
        trail, stages, row = np.concatenate(settled), [], winner
        while row[_POSITION]:
            stages.append((self._roles[int(row[_ROLE])], int(row[_POSITION])))
            row = trail[int(row[_PARENT])]
        return Layout(float(winner[_BOUND]), tuple(reversed(stages)))

    def _grow(
        self, batch: Floats, role: Role, state: int, after: int, bounds: Bounds, cutoff_s: float
    ) -> Floats | None:
        """Every way to add this stage that could still beat the cutoff."""
        rings, device, head = self._rings, role.device, after == HEAD
        busy_s = self._problem.hops[1]
        start = batch[:, _POSITION].astype(np.int64)
        if head:
            source = rings.head_fits[role][start].nonzero()[0]
            end = np.full(len(source), self._problem.pieces)
        else:
            lengths = rings.reach[role][start] - start
            source, extra = (np.arange(lengths.max()) < lengths[:, None]).nonzero()
            end = start[source] + extra + 1
        if not len(source):
            return None
        start = start[source]
        sum_s = batch[:, _SUM] + (role.entry_s + rings.toll_s[device])
        peak_s = batch[:, _PEAK]
        if state:
            last = batch[:, _LAST].astype(np.int64)
            sum_s = sum_s + rings.detour_s[last, device]
            peak_s = np.maximum(peak_s, busy_s[last, device])
        if head:
            first = batch[:, _FIRST].astype(np.int64)
            sum_s = sum_s + rings.detour_s[device, first] + role.head_s
            peak_s = np.maximum(peak_s, busy_s[device, first])
        cost_s = role.cost_s[end] - role.cost_s[start]
        sum_s = sum_s[source] + cost_s
        if self._evenness:
            sum_s += self._evenness * cost_s**2 / role.cost_s[-1]
        peak_s = np.maximum(peak_s[source], role.chunk_s[end] - role.chunk_s[start])
        bound_s = sum_s + (self._weight * peak_s if head else bounds.rest_s(after, end, peak_s))
        keep = (bound_s < cutoff_s).nonzero()[0]
        if not len(keep):
            return None

        grown, start, end = batch[source[keep]], start[keep], end[keep]
        grown[:, _BOUND] = bound_s[keep]
        grown[:, _SUM] = sum_s[keep]
        grown[:, _PEAK] = peak_s[keep] if self._weight else 0
        grown[:, _POSITION] = end
        grown[:, _LAST] = device
        grown[:, _ROLE] = self._numbers[role]
        if not state:
            grown[:, _FIRST] = device
        for draw in rings.packing.draws(role, head=head):
            if column := self._columns.get(draw.pool):
                size = draw.fixed_bytes + draw.running_bytes[end] - draw.running_bytes[start]
                grown[:, column] -= size
                fits = grown[:, column] >= 0
                grown, start, end = grown[fits], start[fits], end[fits]
        return grown if len(grown) else None

    def _prune(self, batch: Floats, state: int, cutoff_s: float, width: int) -> Floats:
        batch = batch[batch[:, _BOUND] < cutoff_s]
        if len(batch) < 2:
            return batch
        if len(batch) > 16 * width:
            self.overflowed = True
            batch = batch[batch[:, _BOUND].argsort(kind="stable")[: 16 * width]]
        np.minimum(batch[:, _ROOM:], self._useful[state], out=batch[:, _ROOM:])
        future = np.hstack((batch[:, _POSITION:_ROLE], batch[:, _ROOM:]))
        future = future[:, (future != future[0]).any(axis=0)]
        order = np.lexsort((batch[:, _PEAK], batch[:, _SUM], *future.T))
        batch, future = batch[order], future[order]
        # Within one future sums now ascend, so a ring is needed only if its peak is a new low.
        # Shifting each future below all earlier ones lets one running minimum serve them all.
        group = np.append(0, (future[1:] != future[:-1]).any(axis=1).cumsum())
        rank = np.sort(batch[:, _PEAK]).searchsorted(batch[:, _PEAK]) - group * len(batch)
        batch = batch[np.append(True, rank[1:] < np.minimum.accumulate(rank)[:-1])]
        self.overflowed |= len(batch) > width
        kept: Floats = batch[batch[:, _BOUND].argsort(kind="stable")[:width]]
        return kept
