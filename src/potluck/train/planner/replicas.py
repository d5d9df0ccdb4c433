"""Which places form which groups."""

import heapq
import statistics
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from potluck.core.hardware import Link, Links
from potluck.core.training import Rank, Replica
from potluck.planner.cost import working_link
from potluck.train.planner.memory import Footprint, Load, TrainingDevice


# However few its tokens, a micro-batch reads every weight and adds to every gradient. That costs
# about as much as so many tokens more: measured on one core, and estimated for GPUs.
_FIXED_TOKENS = {"cpu": 64, "gpu": 256}
# In multiply-adds against weights: one in attention, and a pass over one activation. The head has
# neither, so it is quicker than its weights suggest. The CPU's are measured.
_ATTENTION_COST = {"cpu": 4, "gpu": 1}
_VALUE_COST = {"cpu": 80, "gpu": 0}
_LAYER_CALLS_S = 1e-3  # Python's part in a layer's two passes.
_AS_QUICK = 1.04  # Gaining less isn't worth larger micro-batches' activations.
_HOP_S = 1e-3  # Through two nodes' pipes, beside the link's own time.
_LOCAL = Link(0.0, 1e9)


@dataclass(frozen=True)
class Pipeline:
    places: tuple[TrainingDevice, ...]
    group: Replica
    step_s: float


class Builder:
    def __init__(self, model: Footprint, links: Links, *, averaging: bool) -> None:
        self.model = model
        self.averaging = averaging
        self._links = links
        rows = model.workload.batch_rows
        self._micro_sizes = [size for size in range(1, rows + 1) if rows % size == 0]
        self._most_layers = cache(self._count_most_layers)

    def best(self, places: Sequence[TrainingDevice]) -> Pipeline | None:
        """The quickest that uses every one of these, or one about as quick in less memory."""
        found = []
        if 0 < len(places) <= self.model.layers:
            for order in self._orders(places):
                for micro_rows in self._micro_sizes:
                    if not (pipeline := self._cut(order, micro_rows)):
                        break  # Larger micro-batches need no less.
                    found.append(pipeline)
        least_s = min((pipeline.step_s for pipeline in found), default=0.0)
        found = [pipeline for pipeline in found if pipeline.step_s <= _AS_QUICK * least_s]
        return min(found, key=lambda one: (one.group.micro_rows, one.step_s), default=None)

    def could_hold(self, place: TrainingDevice) -> int:
        """The most layers that it could have in any pipeline."""
        return self._most_layers(place, 1, 1, False)[1]

    def link(self, one: TrainingDevice, other: TrainingDevice) -> Link | None:
        """The worse of both directions, since gradients go back the way that activations came."""
        a, b = one.machine.id, other.machine.id
        if a == b:
            return _LOCAL
        there, back = working_link(self._links, a, b), working_link(self._links, b, a)
        if there is None or back is None:
            return None
        return Link(
            max(there.latency_ms, back.latency_ms), min(there.bytes_per_s, back.bytes_per_s)
        )

    def _orders(self, places: Sequence[TrainingDevice]) -> Iterator[tuple[TrainingDevice, ...]]:
        """Early seats keep the most micro-batches, so the roomiest go first. The last has the
        head, which takes both memory and time."""
        # A machine's devices stand together.
        room = {
            place.machine.id: place.free_bytes
            for place in sorted(places, key=lambda p: p.free_bytes)
        }
        ranked = sorted(places, key=lambda p: (-room[p.machine.id], p.machine.id, -p.free_bytes))
        roomiest = max(places, key=lambda place: place.free_bytes)
        fastest = max(places, key=lambda place: place.params_per_s)
        for last in dict.fromkeys((ranked[-1], roomiest, fastest)):
            ring, rest = [last], [place for place in ranked if place is not last]
            while near := next((place for place in rest if self.link(ring[-1], place)), None):
                ring.append(near)
                rest.remove(near)
            if not rest and self.link(ring[-1], last):
                yield (*ring[1:], last)

    def _cut(self, order: tuple[TrainingDevice, ...], micro_rows: int) -> Pipeline | None:
        """Each layer goes to the seat that would then be quickest, which leaves the slowest seat
        as quick as it can be."""
        count, batches = len(order), self.model.workload.batch_rows // micro_rows
        flights = [min(count - rank, batches) for rank in range(count)]
        limits = [
            self._most_layers(place, micro_rows, flights[rank], rank == count - 1)
            for rank, place in enumerate(order)
        ]
        most = [limit for _, limit in limits]
        if min(most) < 1 or sum(most) < self.model.layers:
            return None

        def seat_s(rank: int, layers: int) -> float:
            again = layers > limits[rank][0]
            return self._seat_s(order[rank], layers, micro_rows, rank == count - 1, again)

        counts = [1] * count
        offers = [(seat_s(rank, 2), rank) for rank in range(count) if most[rank] > 1]
        heapq.heapify(offers)
        for _ in range(self.model.layers - count):
            _, rank = heapq.heappop(offers)
            counts[rank] += 1
            if counts[rank] < most[rank]:
                heapq.heappush(offers, (seat_s(rank, counts[rank] + 1), rank))

        seats, first = [], 0
        for rank, (place, layers) in enumerate(zip(order, counts, strict=True)):
            again = layers > limits[rank][0]
            load = Load(layers, micro_rows, flights[rank], rank == count - 1, again, self.averaging)
            seats.append(
                Rank(
                    machine=place.machine.id,
                    device=place.device.name,
                    layers=(first, first := first + layers),
                    memory=self.model.memory(place.device, load),
                    threads=place.threads,
                    recompute=again,
                )
            )
        times_s = [seat_s(rank, layers) for rank, layers in enumerate(counts)]
        group = Replica(ranks=tuple(seats), micro_rows=micro_rows)
        return Pipeline(order, group, self._step_s(order, times_s, micro_rows))

    def _count_most_layers(
        self, place: TrainingDevice, micro_rows: int, in_flight: int, last: bool
    ) -> tuple[int, int]:
        """If it keeps its activations, and if it may recompute them."""

        def most(recompute: bool) -> int:
            def too_many(layers: int) -> bool:
                load = Load(layers, micro_rows, in_flight, last, recompute, self.averaging)
                return not place.holds(self.model.memory(place.device, load))

            return bisect_left(range(1, self.model.layers + 1), True, key=too_many)

        return most(False), most(True)

    def _seat_s(
        self, place: TrainingDevice, layers: int, micro_rows: int, last: bool, again: bool
    ) -> float:
        """One micro-batch, forward and back."""
        model, workload = self.model, self.model.workload
        passes = 2 if workload.lora else 3  # Frozen weights need no gradient.
        kind = place.device.kind
        rest = _ATTENTION_COST[kind] * 2 * workload.length * model.queries
        rest += _VALUE_COST[kind] * model.kept
        layer = (passes + again) * model.layer_params + (3 + again) * rest
        work = layers * layer + last * passes * model.head_params
        tokens = micro_rows * workload.length + _FIXED_TOKENS[kind]
        return tokens * work / place.params_per_s + layers * _LAYER_CALLS_S

    def _step_s(
        self, order: tuple[TrainingDevice, ...], seats_s: list[float], micro_rows: int
    ) -> float:
        """The first micro-batch goes there and back, and the others follow at the pace of the
        slowest seat or link. No more than one for each seat is ever on its way."""
        workload = self.model.workload
        size = 4 * micro_rows * workload.length * self.model.width
        trip_s, pace_s = sum(seats_s), max(seats_s)
        for rank in range(len(order) if len(order) > 1 else 0):
            link = self.link(order[rank - 1], order[rank])
            assert link is not None
            trip_s += 2 * (link.latency_ms / 1e3 + _HOP_S + size / link.bytes_per_s)
            pace_s = max(pace_s, 2 * size / link.bytes_per_s)
        return trip_s + (workload.batch_rows // micro_rows - 1) * max(pace_s, trip_s / len(order))


_EVERY_SIZE_UP_TO = 8  # Seats more than the fewest. Past that, sizes are tried in strides.
_LEFTOVERS_TRIED = 8
# A user who asks for a pipeline gets every machine, unless a step would take this much longer.
_HARM_FACTOR, _HARM_S = 1.5, 1.0


def quickest(builder: Builder, places: Sequence[TrainingDevice]) -> Pipeline | None:
    return min(_pipelines(builder, places), key=lambda one: one.step_s, default=None)


def widest(builder: Builder, places: Sequence[TrainingDevice]) -> Pipeline | None:
    """On as many machines as do no harm."""
    found = list(_pipelines(builder, places))
    if not found:
        return None
    limit_s = _HARM_FACTOR * min(one.step_s for one in found) + _HARM_S
    return min(
        (one for one in found if one.step_s <= limit_s),
        key=lambda one: (-len({place.machine.id for place in one.places}), one.step_s),
    )


def alone(builder: Builder, places: Sequence[TrainingDevice]) -> list[Pipeline]:
    """A group for each place that holds the model, but for a CPU whose GPU has one."""
    groups = [group for place in places if (group := builder.best([place]))]
    busy = {group.places[0].machine.id for group in groups if not group.places[0].memory_only}
    return [g for g in groups if not (g.places[0].memory_only and g.places[0].machine.id in busy)]


def many(builder: Builder, places: Sequence[TrainingDevice]) -> list[Pipeline]:
    """Groups of few seats each, since every further seat adds to the time spent waiting."""
    groups = alone(builder, places)
    left = _without(places, groups)
    while group := _smallest(builder, left):
        groups.append(group)
        left = _without(left, [group])
    for place in sorted(left, key=lambda place: -place.params_per_s)[:_LEFTOVERS_TRIED]:
        grown = [
            (1 / wider.step_s - 1 / group.step_s, index, wider)
            for index, group in enumerate(groups)
            if (wider := builder.best([*group.places, place]))
        ]
        if grown and (best := max(grown))[0] > 0:
            groups[best[1]] = best[2]
    return groups


def _without(places: Sequence[TrainingDevice], groups: Sequence[Pipeline]) -> list[TrainingDevice]:
    used = {place for group in groups for place in group.places}
    busy = {place.machine.id for place in used}
    return [p for p in places if p not in used and not (p.memory_only and p.machine.id in busy)]


def _smallest(builder: Builder, places: Sequence[TrainingDevice]) -> Pipeline | None:
    """Each ranking's first few that fit. Of those, the one that gets the most from its seats."""
    firsts = [
        group
        for ranked in _rankings(builder, places)
        if (group := next(filter(None, map(builder.best, _prefixes(builder, ranked))), None))
    ]
    return min(firsts, key=lambda one: one.step_s * len(one.places), default=None)


def _pipelines(builder: Builder, places: Sequence[TrainingDevice]) -> Iterator[Pipeline]:
    choices: dict[frozenset[TrainingDevice], Sequence[TrainingDevice]] = {
        frozenset([p]): [p] for p in places
    }
    for ranked in _rankings(builder, places):
        choices |= {frozenset(prefix): prefix for prefix in _prefixes(builder, ranked)}
    return filter(None, map(builder.best, choices.values()))


def _prefixes(
    builder: Builder, ranked: Sequence[TrainingDevice]
) -> Iterator[Sequence[TrainingDevice]]:
    layers = builder.model.layers
    ranked = ranked[:layers]
    held = accumulate(map(builder.could_hold, ranked))
    sizes = [size for size, total in enumerate(held, 1) if total >= layers]
    for index, size in enumerate(sizes):
        if index < _EVERY_SIZE_UP_TO or (len(ranked) - size) % _EVERY_SIZE_UP_TO == 0:
            yield ranked[:size]


def _rankings(builder: Builder, places: Sequence[TrainingDevice]) -> Iterator[list[TrainingDevice]]:
    """By speed, by memory, and by how well each is connected."""
    useful = [place for place in places if builder.could_hold(place)]
    yield sorted(useful, key=lambda place: (-place.params_per_s, -place.free_bytes))
    yield sorted(useful, key=lambda place: (-place.free_bytes, -place.params_per_s))

    def connection(place: TrainingDevice) -> tuple[int, float]:
        links = [link for other in useful if (link := builder.link(place, other))]
        return len(links), statistics.median_high(link.bytes_per_s for link in links)

    yield sorted(useful, key=connection, reverse=True)
