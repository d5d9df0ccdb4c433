"""One group: in what order its places stand, which layers each has, and how long a step takes."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from potluck.core.hardware import Link, Links
from potluck.core.training import Rank, Replica
from potluck.planner.timing import working_link
from potluck.planner.training_memory import Footprint, Load
from potluck.planner.training_places import Place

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
    places: tuple[Place, ...]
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

    def best(self, places: Sequence[Place]) -> Pipeline | None:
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

    def could_hold(self, place: Place) -> int:
        """The most layers that it could have in any pipeline."""
        return self._most_layers(place, 1, 1, False)[1]

    def link(self, one: Place, other: Place) -> Link | None:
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

    def _orders(self, places: Sequence[Place]) -> Iterator[tuple[Place, ...]]:
        """Early seats keep the most micro-batches, so the roomiest go first. The last has the
        head, which takes both memory and time."""
        # A machine's devices stand together.
        room = {place.machine.id: place.room for place in sorted(places, key=lambda p: p.room)}
        ranked = sorted(places, key=lambda p: (-room[p.machine.id], p.machine.id, -p.room))
        roomiest = max(places, key=lambda place: place.room)
        fastest = max(places, key=lambda place: place.params_per_s)
        for last in dict.fromkeys((ranked[-1], roomiest, fastest)):
            ring, rest = [last], [place for place in ranked if place is not last]
            while near := next((place for place in rest if self.link(ring[-1], place)), None):
                ring.append(near)
                rest.remove(near)
            if not rest and self.link(ring[-1], last):
                yield (*ring[1:], last)

    def _cut(self, order: tuple[Place, ...], micro_rows: int) -> Pipeline | None:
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
                    checkpointing=again,
                )
            )
        times_s = [seat_s(rank, layers) for rank, layers in enumerate(counts)]
        group = Replica(ranks=tuple(seats), micro_rows=micro_rows)
        return Pipeline(order, group, self._step_s(order, times_s, micro_rows))

    def _count_most_layers(
        self, place: Place, micro_rows: int, in_flight: int, last: bool
    ) -> tuple[int, int]:
        """If it keeps its activations, and if it may recompute them."""

        def most(checkpointing: bool) -> int:
            def too_many(layers: int) -> bool:
                load = Load(layers, micro_rows, in_flight, last, checkpointing, self.averaging)
                return not place.holds(self.model.memory(place.device, load))

            return bisect_left(range(1, self.model.layers + 1), True, key=too_many)

        return most(False), most(True)

    def _seat_s(self, place: Place, layers: int, micro_rows: int, last: bool, again: bool) -> float:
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

    def _step_s(self, order: tuple[Place, ...], seats_s: list[float], micro_rows: int) -> float:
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
