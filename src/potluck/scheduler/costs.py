"""What batches cost on this ring, as predicted at first and then as measured."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from msgspec.structs import replace

from potluck.core.timing import Activity, RingCost, RoundTrip, wasted_share

# The sizes that draft tokens may bring a batch to. Each is timed by itself, since kernels work on
# tiles: on a CPU four rows can cost less than three.
SMALL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)
MAX_DEPTH = 16  # The most decode batches in flight.
# libllama's attention on a CPU works on tiles of this many rows, and far more slowly on fewer.
TILE_ROWS = 64
_CHUNK_STEP = 16  # A prefill chunk has a multiple of this many rows.
_SHARED_CHUNK_S = 0.1  # How long a prefill chunk may hold up decoding requests at one stage.
_SINGLE_RATE = 0.4  # How far each batch moves the estimate of a single row's time.
_DECAY = 0.003  # Earlier timings lose this share of their weight with each batch.
_MIN_WEIGHT = 0.05  # A size with less weight is timed afresh, however slow it once seemed.
_OPTIMISM = 0.3  # The largest discount on a size with few timings, since those may be outliers.
_MAX_BETWEEN_SINGLES = 64
_LEAST_TIMINGS, _KEPT_TIMINGS = 5, 128
_TYPICAL_DEPTH = 1024  # Predictions are for short texts, so longer ones can't correct them.
_MEASURED_TOKENS = 512  # A lone request's speed is that of about so many recent tokens.
_WINDOW_S = 2.0  # Throughput is averaged over this long.


@dataclass
class _SizeTiming:
    """One batch size's time over a single row's, and the weight of the timings behind it."""

    factor: float
    weight: float = 0.0


class BatchSizeCosts:
    """What each size of small batch costs, as a multiple of a single row's time.

    A machine's speed drifts, so each batch is compared with a running estimate of a single row's
    time. Only a batch of one row measures that directly, so `needs_single` asks for one now and
    then. Otherwise a wrong prediction that made rows look free would never be corrected.
    """

    def __init__(self, row_share: float) -> None:
        """A further row is predicted to add at least `row_share` of the first one's time."""
        self._row_share = row_share
        self._timed: dict[int, _SizeTiming] = {}
        self._single_s = 0.0  # The running estimate of a single row's time.
        self._singles = 0
        self._since_single = 0

    @property
    def needs_single(self) -> bool:
        """It is often true at first, and more rarely as single rows have been timed."""
        return self._since_single > min(self._singles**2 // 4, _MAX_BETWEEN_SINGLES)

    def is_timed(self, rows: int) -> bool:
        return rows in self._timed

    def factor(self, rows: int) -> float:
        return self._timed[rows].factor if self.is_timed(rows) else self._predicted_factor(rows)

    def optimistic_factor(self, rows: int) -> float:
        """Lower where timings are few or old, so that a size that may pay is tried again."""
        discount = _OPTIMISM / (1 + self._timed[rows].weight ** 2) if self.is_timed(rows) else 0.0
        return (1 - discount) * self.factor(rows)

    def observe(self, rows: int, compute_s: float) -> None:
        if rows == 1:
            self._singles, self._since_single = self._singles + 1, 0
            self._single_s = self._single_s or compute_s
        else:
            self._since_single += 1
        if not self._single_s:
            return
        if rows > 1:
            timed = self._timed.setdefault(rows, _SizeTiming(compute_s / self._single_s))
            timed.weight += 1
            timed.factor *= self._error_ratio(rows, compute_s) ** (1 / timed.weight)
        self._single_s *= self._error_ratio(rows, compute_s) ** _SINGLE_RATE
        for size, timed in list(self._timed.items()):
            timed.weight *= 1 - _DECAY
            if timed.weight < _MIN_WEIGHT:
                del self._timed[size]

    def _error_ratio(self, rows: int, compute_s: float) -> float:
        """The measured time over the expected one, clipped so that an outlier does little harm."""
        return min(2.0, max(0.5, compute_s / (self._single_s * self.factor(rows))))

    def _predicted_factor(self, rows: int) -> float:
        halves = [timed.factor for size, timed in self._timed.items() if 2 * size <= rows]
        return max([1 + (rows - 1) * self._row_share, *halves])


class Estimate:
    """A running time that falls fast and rises slowly, since a busy core only ever adds time."""

    def __init__(self, value: float) -> None:
        self.value = value
        self._samples = 0

    def observe(self, sample: float) -> None:
        self._samples += 1  # The first few outweigh what was only predicted.
        rate = max(1 / self._samples, 0.3 if sample < self.value else 0.02)
        self.value += rate * (min(sample, 4 * self.value + 1e-3) - self.value)


class CostModel:
    """A ring's times, which start as the planner's predictions and follow each round trip.

    `round_trip_s` is one row's time round the ring. `bottleneck_s` is its time on the busiest
    device, and so the interval between the batches of a full ring. `depth` is their ratio: the
    number of in-flight batches that keeps that device busy.
    """

    def __init__(self, predicted: RingCost) -> None:
        stages = predicted.stages
        self._predicted = predicted
        self.batch_rows = predicted.batch_rows
        # Each stage's times for the latest single rows and prefill rows that nothing disturbed.
        self._singles_s: deque[list[float]] = deque(maxlen=_KEPT_TIMINGS)
        self._prefill_rows_s: deque[list[float]] = deque(maxlen=_KEPT_TIMINGS)
        self._resources = [stage.resource for stage in stages]
        self._decode_s = [Estimate(stage.decode_s) for stage in stages]
        self._prefill_row_s = [Estimate(stage.prefill_row_s) for stage in stages]
        decode_s = max(sum(stage.decode_s for stage in stages), 1e-9)
        self.sizes = BatchSizeCosts(sum(stage.prefill_row_s for stage in stages) / decode_s)
        self._links_s = Estimate(predicted.links_s)
        self._link_row_s = predicted.link_row_s
        self._overlap = len(set(self._resources))  # How many stages can compute at once.
        self.shares_cores = self._overlap < len(stages)
        self._returned_s = -math.inf
        self.wasted_share = wasted_share(shared_cores=self.shares_cores)
        self._derive()

    def observe(self, trip: RoundTrip, *, more_in_flight: bool, depth: int = 0) -> None:
        """`depth` is the batch's furthest position."""
        alone = not more_in_flight and trip.sent_s >= self._returned_s
        self._returned_s = trip.returned_s
        if len(trip.visits) < len(self._decode_s) or not trip.rows:
            return
        disturbed = self.shares_cores and not alone
        is_typical = depth <= _TYPICAL_DEPTH and not disturbed
        if trip.rows in SMALL_BATCHES:
            self._observe_small(trip, disturbed=disturbed)
            if trip.rows == 1 and is_typical:
                self._singles_s.append([timing.compute_s for timing in trip.visits])
        elif trip.rows >= 2 * _CHUNK_STEP:
            rows_s = [
                max(timing.compute_s - stage.copy_s, timing.compute_s / 4) / trip.rows
                for stage, timing in zip(self._predicted.stages, trip.visits, strict=True)
            ]
            for estimate, row_s in zip(self._prefill_row_s, rows_s, strict=True):
                estimate.observe(row_s)
            if trip.rows >= TILE_ROWS and is_typical:
                self._prefill_rows_s.append(rows_s)
        if trip.rows <= 4:
            self._links_s.observe(trip.links_s)
        self._derive()

    def _observe_small(self, trip: RoundTrip, *, disturbed: bool) -> None:
        compute_s = sum(timing.compute_s for timing in trip.visits)
        behind_prefill = sum(timing.queued_s for timing in trip.visits) > compute_s
        # A single row that was held up would make every other size look cheap.
        if not (disturbed and (trip.rows == 1 or behind_prefill)):
            self.sizes.observe(trip.rows, compute_s)
        if trip.rows == 1 or self.sizes.is_timed(trip.rows):
            for decode_s, timing in zip(self._decode_s, trip.visits, strict=True):
                decode_s.observe(timing.compute_s / self.sizes.factor(trip.rows))

    def measured(self) -> RingCost | None:
        """The predicted times, with real ones in their place as far as those are known."""
        if len(self._singles_s) < _LEAST_TIMINGS:
            return None
        stages = []
        for index, stage in enumerate(self._predicted.stages):
            stage = replace(stage, decode_s=_usual([each[index] for each in self._singles_s]))
            if self._prefill_rows_s:
                stage = replace(
                    stage, prefill_row_s=_usual([e[index] for e in self._prefill_rows_s])
                )
            stages.append(stage)
        return replace(self._predicted, stages=tuple(stages))

    def extra_s(self, rows: int, *, optimistic: bool) -> float:
        """How much longer a small batch's round trip takes than a single row's."""
        factor = self.sizes.optimistic_factor(rows) if optimistic else self.sizes.factor(rows)
        computing_s = max(0.0, factor - 1) * self._compute_s
        return computing_s + (rows - 1) * self._link_row_s

    def chunk_rows(self, prefill_rows: int, *, shared: bool) -> int:
        """The rows of one prefill chunk. `shared` says that other requests are decoding."""
        row_s = max(self._slowest(self._prefill_row_s), self._link_row_s, 1e-9)
        overlap = self._overlap + (self._link_row_s > row_s / 4)
        rows = float(self.batch_rows)
        fixed_s = self.bottleneck_s + max(stage.copy_s for stage in self._predicted.stages)
        if overlap > 1:
            # Small chunks each pay for reading the weights; large ones leave stages idle at the
            # start and the end. The sum of the two is least here.
            rows = max(32.0, math.sqrt(prefill_rows * fixed_s / ((overlap - 1) * row_s)))
        if shared:
            rows = min(rows, max(_SHARED_CHUNK_S, 2 * fixed_s) / row_s)
        return min(self.batch_rows, _CHUNK_STEP * max(1, round(rows / _CHUNK_STEP)))

    @property
    def prefill_depth(self) -> int:
        """Prefill chunks in flight that leave no stage waiting for the next."""
        return 1 if len(self._decode_s) == 1 else max(self.depth, self._overlap) + 1

    @property
    def draft_depth(self) -> int:
        """In-flight batches, pipelined drafts included, past which more would only queue."""
        return min(MAX_DEPTH, math.ceil(self.round_trip_s / self.bottleneck_s - 0.1))

    @property
    def slack_s(self) -> float:
        """How long the head can work after sending a batch, without taking time from it."""
        if self._resources.count(self._resources[-1]) > 1:
            return self._links_s.value / len(self._decode_s)
        return self.round_trip_s - self._decode_s[-1].value

    def _derive(self) -> None:
        self._compute_s = max(sum(decode_s.value for decode_s in self._decode_s), 1e-9)
        self.round_trip_s = self._compute_s + self._links_s.value
        self.links_share = self._links_s.value / self.round_trip_s
        self.bottleneck_s = max(self._slowest(self._decode_s), 1e-9)
        self.depth = max(1, min(MAX_DEPTH, round(self.round_trip_s / self.bottleneck_s)))

    def _slowest(self, estimates: Sequence[Estimate]) -> float:
        totals: defaultdict[int, float] = defaultdict(float)
        for resource, estimate in zip(self._resources, estimates, strict=True):
            totals[resource] += estimate.value
        return max(totals.values())


def _usual(times_s: list[float]) -> float:
    """The mean, since that is what an answer takes, with no more weight on a rare long pause."""
    most_s = 3 * median(times_s)
    return fmean(min(time_s, most_s) for time_s in times_s)


class ThroughputMeter:
    """How fast a head has lately been sampling tokens, and where their time has gone.

    A token pays only for recording its round trip. The means are computed when they are read.
    """

    def __init__(self) -> None:
        self._tokens = 0
        self._trips: deque[tuple[RoundTrip, int]] = deque()
        self._since_s = 0.0  # The start of the time that those round trips cover.
        self._alone_s: float | None = None  # When the last token came, if its request was alone.
        self._alone_tokens = self._alone_total_s = 0.0

    def record(self, trip: RoundTrip, tokens: int, *, alone: bool = False) -> None:
        if alone and self._alone_s is not None:
            kept = 1 - tokens / _MEASURED_TOKENS
            self._alone_tokens = kept * self._alone_tokens + tokens
            self._alone_total_s = kept * self._alone_total_s + trip.returned_s - self._alone_s
        self._alone_s = trip.returned_s if alone else None
        if not self._trips:
            self._since_s = trip.sent_s
        self._trips.append((trip, tokens))
        self._tokens += tokens

    def reset(self) -> None:
        """Call it when no request is left, so that idle time doesn't lower the rate."""
        self._trips.clear()
        self._alone_s = None

    def read(self, now_s: float, *, prompt_tokens: int, held_tokens: int, waiting: int) -> Activity:
        is_known = self._alone_tokens >= _LEAST_TIMINGS
        measured = self._alone_tokens / self._alone_total_s if is_known else 0.0
        if not self._trips:
            return Activity(
                prompt_tokens, self._tokens, held_tokens, waiting, measured_tokens_per_s=measured
            )
        while len(self._trips) > 1 and self._trips[0][0].returned_s < now_s - _WINDOW_S:
            self._since_s = self._trips.popleft()[0].returned_s
        trips = [trip for trip, _ in self._trips]
        by_stage = list(zip(*(trip.visits for trip in trips), strict=True))
        return Activity(
            prompt_tokens,
            self._tokens,
            held_tokens,
            waiting,
            sum(tokens for _, tokens in self._trips) / max(now_s - self._since_s, 1e-9),
            tuple(fmean(timing.compute_s for timing in stage) for stage in by_stage),
            fmean(trip.links_s for trip in trips),
            sum(fmean(timing.queued_s for timing in stage) for stage in by_stage),
            measured,
        )
