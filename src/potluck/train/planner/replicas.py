"""A pipeline's cuts and step time, and which devices form which pipeline.

The search is a heuristic. Devices are ranked by speed, by memory and by links, and each prefix of
a ranking that could hold the model is tried in a few orders, at every size of micro-batch. Given
those, the cuts are chosen greedily.
"""

import heapq
import statistics
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, combinations

from potluck.core.hardware import Link, Links
from potluck.core.training import Rank, Replica
from potluck.planner.cost import working_link
from potluck.train.planner.memory import Footprint, RankLoad, TrainingDevice

# However few its tokens, a micro-batch reads every weight and adds to every gradient. That costs
# about as much as so many tokens more: measured on one core, and estimated for GPUs.
_FIXED_TOKENS = {"cpu": 64, "gpu": 256}
# These are the costs of a multiply-add in attention and of a pass over one activation, in units of
# a multiply-add against weights. The LM head has neither. The CPU's figures lie between
# those measured in fp32 and in bf16, since only the worker knows which it will use.
_ATTENTION_COST = {"cpu": 2, "gpu": 1}
_VALUE_COST = {"cpu": 40, "gpu": 0}
_LAYER_CALLS_S = 1e-3  # Python takes this long over a layer's two passes.
_AS_QUICK = 1.04  # A smaller gain isn't worth the memory that larger micro-batches take.
_HOP_S = 1e-3  # Two nodes' pipes add this to the link's own time.
# A synchronous step waits for three commands and their responses, and then for the gradients.
_SYNC_HOPS = 7
_SYNC_VALUE_S = 2e-8  # Copying, sending and adding up one value of a gradient takes about this.
_LOCAL = Link(0.0, 1e9)  # The link between two devices of one machine.

_EVERY_SIZE_UP_TO = 8  # So many of the smallest sizes are all tried, and then every eighth.
_MAX_SYNCHRONOUS = 16  # Each of them sends to every other in every step.
_LEFTOVERS_TRIED = 8  # So many unused devices are offered to the replicas, the fastest first.
# A user who asks for a pipeline gets every machine, unless a step would take this much longer.
_HARM_FACTOR, _HARM_S = 1.5, 1.0

Devices = Sequence[TrainingDevice]


@dataclass(frozen=True)
class Pipeline:
    """A replica with its devices in rank order, and its predicted time for one optimiser step."""

    workers: Devices
    replica: Replica

    @property
    def step_s(self) -> float:
        return self.replica.step_s


class PipelineBuilder:
    """Finds the best pipeline on given devices. With `averaging`, ranks keep room to average."""

    def __init__(self, model: Footprint, links: Links, *, averaging: bool) -> None:
        self.model = model
        self.averaging = averaging
        self._links = links
        rows = model.workload.batch_rows
        self._micro_sizes = [size for size in range(1, rows + 1) if rows % size == 0]
        self._most_layers = cache(self._count_most_layers)

    def best(self, workers: Devices) -> Pipeline | None:
        """The quickest pipeline that uses all of these, or one about as quick in less memory."""
        found = []
        if 0 < len(workers) <= self.model.layers:
            for order in self._orders(workers):
                for micro_rows in self._micro_sizes:
                    if not (pipeline := self._cut(order, micro_rows)):
                        break  # Larger micro-batches need no less.
                    found.append(pipeline)
        least_s = min((pipeline.step_s for pipeline in found), default=0.0)
        found = [pipeline for pipeline in found if pipeline.step_s <= _AS_QUICK * least_s]
        return min(found, key=lambda one: (one.replica.micro_rows, one.step_s), default=None)

    def could_hold(self, worker: TrainingDevice) -> int:
        """The most layers that it could have in any pipeline."""
        return self._most_layers(worker, 1, 1, False)[1]

    def link(self, one: TrainingDevice, other: TrainingDevice) -> Link | None:
        """The worse of both directions, since gradients go back the way that activations came."""
        a, b = one.machine.id, other.machine.id
        if a == b:
            return _LOCAL
        there, back = working_link(self._links, a, b), working_link(self._links, b, a)
        if there is None or back is None:
            return None
        latency_ms = max(there.latency_ms, back.latency_ms)
        return Link(latency_ms, min(there.bytes_per_s, back.bytes_per_s))

    def synchronous_step_s(self, group: Sequence[Pipeline]) -> float | None:
        """The time of a step that these single ranks divide. None if two of them have no link."""
        model, count = self.model, len(group)
        links = [self.link(a.workers[0], b.workers[0]) for a, b in combinations(group, 2)]
        if not all(links):
            return None

        def rows_s(one: Pipeline, rows: int) -> float:
            size, recompute = one.replica.micro_rows, one.replica.ranks[0].recompute
            batches = -(-rows // size)
            each_s = self._rank_s(one.workers[0], model.layers, rows / batches, True, recompute)
            return batches * each_s

        values = model.trained_params(model.layers, last=True) * 2 * (count - 1) / count
        exchanges_s = (
            _SYNC_HOPS * (link.latency_ms / 1e3 + _HOP_S)
            + values * (4 / link.bytes_per_s + _SYNC_VALUE_S)
            for link in filter(None, links)
        )
        rows = divide_rows(model.workload.batch_rows, [one.replica for one in group])
        return max(map(rows_s, group, rows)) + max(exchanges_s, default=0.0)

    def _orders(self, workers: Devices) -> Iterator[Devices]:
        """Rings with working links, and a few choices of the last rank, which has the LM head.

        Early ranks keep the most micro-batches in flight, so those with the most memory go first.
        """
        # A machine's devices stay next to each other, ranked by the largest of them.
        room = {w.machine.id: w.free_bytes for w in sorted(workers, key=lambda w: w.free_bytes)}
        ranked = sorted(workers, key=lambda w: (-room[w.machine.id], w.machine.id, -w.free_bytes))
        roomiest = max(workers, key=lambda worker: worker.free_bytes)
        fastest = max(workers, key=lambda worker: worker.params_per_s)
        for last in dict.fromkeys((ranked[-1], roomiest, fastest)):
            ring, rest = [last], [worker for worker in ranked if worker is not last]
            while near := next((worker for worker in rest if self.link(ring[-1], worker)), None):
                ring.append(near)
                rest.remove(near)
            if not rest and self.link(ring[-1], last):
                yield (*ring[1:], last)

    def _cut(self, order: Devices, micro_rows: int) -> Pipeline | None:
        """Gives each layer to the rank that would then be quickest, to minimise the slowest.

        A rank recomputes its activations only if it has more layers than it could keep them for.
        """
        count, batches = len(order), self.model.workload.batch_rows // micro_rows
        in_flight = [min(count - rank, batches) for rank in range(count)]
        limits = [
            self._most_layers(worker, micro_rows, in_flight[rank], rank == count - 1)
            for rank, worker in enumerate(order)
        ]
        most = [limit for _, limit in limits]
        if min(most) < 1 or sum(most) < self.model.layers:
            return None

        def rank_s(rank: int, layers: int) -> float:
            recompute = layers > limits[rank][0]
            return self._rank_s(order[rank], layers, micro_rows, rank == count - 1, recompute)

        counts = [1] * count
        next_layer = [(rank_s(rank, 2), rank) for rank in range(count) if most[rank] > 1]
        heapq.heapify(next_layer)
        for _ in range(self.model.layers - count):
            _, rank = heapq.heappop(next_layer)
            counts[rank] += 1
            if counts[rank] < most[rank]:
                heapq.heappush(next_layer, (rank_s(rank, counts[rank] + 1), rank))

        ranks, first = [], 0
        for rank, (worker, layers) in enumerate(zip(order, counts, strict=True)):
            last, recompute = rank == count - 1, layers > limits[rank][0]
            load = RankLoad(layers, micro_rows, in_flight[rank], last, recompute, self.averaging)
            ranks.append(
                Rank(
                    machine=worker.machine.id,
                    device=worker.device.name,
                    layers=(first, first := first + layers),
                    memory=self.model.memory(worker.device, load),
                    threads=worker.threads,
                    recompute=recompute,
                )
            )
        times_s = [rank_s(rank, layers) for rank, layers in enumerate(counts)]
        step_s = self._step_s(order, times_s, micro_rows)
        return Pipeline(order, Replica(ranks=tuple(ranks), micro_rows=micro_rows, step_s=step_s))

    def _count_most_layers(
        self, worker: TrainingDevice, micro_rows: int, in_flight: int, last: bool
    ) -> tuple[int, int]:
        """The most layers that fit if it keeps their activations, and if it recomputes them."""

        def most(recompute: bool) -> int:
            def too_many(layers: int) -> bool:
                load = RankLoad(layers, micro_rows, in_flight, last, recompute, self.averaging)
                return not worker.holds(self.model.memory(worker.device, load))

            return bisect_left(range(1, self.model.layers + 1), True, key=too_many)

        return most(False), most(True)

    def _rank_s(
        self, worker: TrainingDevice, layers: int, micro_rows: float, last: bool, recompute: bool
    ) -> float:
        """The time of one micro-batch, forward and backward, from its multiply-adds."""
        model, workload = self.model, self.model.workload
        passes = 2 if workload.lora else 3  # Frozen weights need no gradient.
        kind = worker.device.kind
        rest = _ATTENTION_COST[kind] * 2 * workload.length * model.query_width
        rest += _VALUE_COST[kind] * model.activation_values
        layer = (passes + recompute) * model.layer_params + (3 + recompute) * rest
        work = layers * layer + last * passes * model.head_params
        tokens = micro_rows * workload.length + _FIXED_TOKENS[kind]
        return tokens * work / worker.params_per_s + layers * _LAYER_CALLS_S

    def _step_s(self, order: Devices, ranks_s: list[float], micro_rows: int) -> float:
        """step_s = round trip + (micro-batches - 1) * max(bottleneck, round trip / ranks)

        The bottleneck is the slowest rank or link. The last term is there because 1F1B has at
        most one micro-batch in flight for each rank.
        """
        workload = self.model.workload
        size = 4 * micro_rows * workload.length * self.model.width
        trip_s, bottleneck_s = sum(ranks_s), max(ranks_s)
        for rank in range(len(order) if len(order) > 1 else 0):
            link = self.link(order[rank - 1], order[rank])
            assert link is not None
            trip_s += 2 * (link.latency_ms / 1e3 + _HOP_S + size / link.bytes_per_s)
            bottleneck_s = max(bottleneck_s, 2 * size / link.bytes_per_s)
        later_batches = workload.batch_rows // micro_rows - 1
        return trip_s + later_batches * max(bottleneck_s, trip_s / len(order))


def quickest_pipeline(builder: PipelineBuilder, workers: Devices) -> Pipeline | None:
    return min(_pipelines(builder, workers), key=lambda one: one.step_s, default=None)


def widest_pipeline(builder: PipelineBuilder, workers: Devices) -> Pipeline | None:
    """The pipeline on the most machines that isn't much slower than the quickest."""
    found = list(_pipelines(builder, workers))
    if not found:
        return None
    limit_s = _HARM_FACTOR * min(one.step_s for one in found) + _HARM_S
    return min(
        (one for one in found if one.step_s <= limit_s),
        key=lambda one: (-len({worker.machine.id for worker in one.workers}), one.step_s),
    )


def single_rank_replicas(builder: PipelineBuilder, workers: Devices) -> list[Pipeline]:
    """A replica on each device that holds the model, except a slow CPU beside a GPU that does."""
    pipelines = [pipeline for worker in workers if (pipeline := builder.best([worker]))]
    busy = {one.workers[0].machine.id for one in pipelines if not one.workers[0].memory_only}
    spare = {worker for worker in workers if worker.memory_only and worker.machine.id in busy}
    return [one for one in pipelines if one.workers[0] not in spare]


def synchronous_groups(
    builder: PipelineBuilder, workers: Devices
) -> Iterator[tuple[list[Pipeline], float]]:
    """Groups of single ranks that could divide each batch, with the time of their step."""
    whole = {one.workers[0]: one for one in single_rank_replicas(builder, workers)}
    for ranked in _rankings(builder, list(whole)):
        group: list[Pipeline] = []
        for worker in ranked[: min(builder.model.workload.batch_rows, _MAX_SYNCHRONOUS)]:
            if step_s := builder.synchronous_step_s(larger := [*group, whole[worker]]):
                yield (group := larger), step_s


def divide_rows(rows: int, replicas: Sequence[Replica]) -> list[int]:
    """Each one's rows of a batch: at least one, and so many that they finish together."""
    speed = sum(1 / replica.step_s for replica in replicas)
    counts = [max(1, int((rows - len(replicas)) / each.step_s / speed)) for each in replicas]
    for _ in range(rows - sum(counts)):
        ends = [(count + 1) * each.step_s for count, each in zip(counts, replicas, strict=True)]
        counts[ends.index(min(ends))] += 1
    return counts


def most_replicas(builder: PipelineBuilder, workers: Devices) -> list[Pipeline]:
    """Many replicas of few ranks each, since every further rank adds to a pipeline's idle time.

    Devices that are left over then join the replica that they speed up most, if any.
    """
    pipelines = single_rank_replicas(builder, workers)
    left = _without(workers, pipelines)
    while pipeline := _smallest(builder, left):
        pipelines.append(pipeline)
        left = _without(left, [pipeline])
    for worker in sorted(left, key=lambda worker: -worker.params_per_s)[:_LEFTOVERS_TRIED]:
        grown = [
            (1 / wider.step_s - 1 / pipeline.step_s, index, wider)
            for index, pipeline in enumerate(pipelines)
            if (wider := builder.best([*pipeline.workers, worker]))
        ]
        if grown and (best := max(grown))[0] > 0:
            pipelines[best[1]] = best[2]
    return pipelines


def _without(workers: Devices, pipelines: Sequence[Pipeline]) -> list[TrainingDevice]:
    used = {worker for pipeline in pipelines for worker in pipeline.workers}
    busy = {worker.machine.id for worker in used}
    return [w for w in workers if w not in used and not (w.memory_only and w.machine.id in busy)]


def _smallest(builder: PipelineBuilder, workers: Devices) -> Pipeline | None:
    """Takes each ranking's shortest prefix that fits, and of those the most efficient."""
    firsts = [
        pipeline
        for ranked in _rankings(builder, workers)
        if (pipeline := next(filter(None, map(builder.best, _prefixes(builder, ranked))), None))
    ]
    return min(firsts, key=lambda one: one.step_s * len(one.workers), default=None)


def _pipelines(builder: PipelineBuilder, workers: Devices) -> Iterator[Pipeline]:
    choices: dict[frozenset[TrainingDevice], Devices] = {frozenset([one]): [one] for one in workers}
    for ranked in _rankings(builder, workers):
        choices |= {frozenset(prefix): prefix for prefix in _prefixes(builder, ranked)}
    return filter(None, map(builder.best, choices.values()))


def _prefixes(builder: PipelineBuilder, ranked: Devices) -> Iterator[Devices]:
    layers = builder.model.layers
    ranked = ranked[:layers]
    held = accumulate(map(builder.could_hold, ranked))
    sizes = [size for size, total in enumerate(held, 1) if total >= layers]
    for index, size in enumerate(sizes):
        if index < _EVERY_SIZE_UP_TO or (len(ranked) - size) % _EVERY_SIZE_UP_TO == 0:
            yield ranked[:size]


def _rankings(builder: PipelineBuilder, workers: Devices) -> Iterator[list[TrainingDevice]]:
    """Sorts the devices by speed, by memory, and by how well each is connected."""
    useful = [worker for worker in workers if builder.could_hold(worker)]
    yield sorted(useful, key=lambda worker: (-worker.params_per_s, -worker.free_bytes))
    yield sorted(useful, key=lambda worker: (-worker.free_bytes, -worker.params_per_s))

    def connection(worker: TrainingDevice) -> tuple[int, float]:
        links = [link for other in useful if (link := builder.link(worker, other))]
        return len(links), statistics.median_high(link.bytes_per_s for link in links)

    yield sorted(useful, key=connection, reverse=True)
