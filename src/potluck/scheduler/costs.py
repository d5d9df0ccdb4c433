"""What batches cost on this ring, as predicted at first and then as measured."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from potluck.core.memory import BATCH_ROWS
from potluck.core.timing import Activity, RingCost, RoundTrip, wasted_share

# JOINED: What each size of small batch costs, as a multiple of a single row's time.
# JOINED: A machine's speed drifts, so each batch is compared with the pace of those just before it. Only a
# JOINED: single row ties that pace to the truth, so one is called for now and then. Without it, a wrong
# JOINED: prediction that made rows look free would never be put right.

# The sizes that guesses may bring a batch to. Each is timed by itself, since kernels work on tiles:
# on a CPU four rows can cost less than three.
SMALL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)
_PACE_RATE = 0.4
_FADING = 0.003  # Of the weight of earlier timings, with each batch.
_FORGOTTEN = 0.05  # A size with less weight is judged afresh, however dear it once seemed.
_DOUBT = 0.3  # One unlucky timing isn't the last word.
_MOST_BETWEEN_SINGLES = 64


@dataclass
class _Timed:
    factor: float
    weight: float = 0.0


class BatchSizeCosts:
    def __init__(self, row_share: float) -> None:
        """A further row is predicted to add at least `row_share` of the first one's time."""
        self._row_share = row_share
        self._timed: dict[int, _Timed] = {}
        self._pace_s = 0.0  # A single row's time of late.
        self._singles = 0
        self._since_single = 0

    @property
    def needs_single(self) -> bool:
        return self._since_single > min(self._singles**2 // 4, _MOST_BETWEEN_SINGLES)

    def is_timed(self, rows: int) -> bool:
        return rows in self._timed

    def factor(self, rows: int) -> float:
        return self._timed[rows].factor if self.is_timed(rows) else self._least(rows)

    def hoped(self, rows: int) -> float:
        """Lower where timings are few or old, so that a size that may pay is tried again."""
        doubt = _DOUBT / (1 + self._timed[rows].weight ** 2) if self.is_timed(rows) else 0.0
        return (1 - doubt) * self.factor(rows)

    def observe(self, rows: int, compute_s: float) -> None:
        if rows == 1:
            self._singles, self._since_single = self._singles + 1, 0
            self._pace_s = self._pace_s or compute_s
        else:
            self._since_single += 1
        if not self._pace_s:
            return
        if rows > 1:
            timed = self._timed.setdefault(rows, _Timed(compute_s / self._pace_s))
            timed.weight += 1
            timed.factor *= self._surprise(rows, compute_s) ** (1 / timed.weight)
        self._pace_s *= self._surprise(rows, compute_s) ** _PACE_RATE
        for size, timed in list(self._timed.items()):
            timed.weight *= 1 - _FADING
            if timed.weight < _FORGOTTEN:
                del self._timed[size]

    def _surprise(self, rows: int, compute_s: float) -> float:
        return min(2.0, max(0.5, compute_s / (self._pace_s * self.factor(rows))))

    def _least(self, rows: int) -> float:
        halves = [timed.factor for size, timed in self._timed.items() if 2 * size <= rows]
        return max([1 + (rows - 1) * self._row_share, *halves])


MAX_DEPTH = 16
_CHUNK_STEP = 16
# libllama's attention on a CPU works on tiles of this many rows, and far more slowly on fewer.
TILE_ROWS = 64
_SHARED_CHUNK_S = 0.1  # How long a prompt chunk may hold up running answers at one stage.


class Estimate:
    """Falls fast and rises slowly, since waiting for a busy core only ever adds time."""

    def __init__(self, value: float) -> None:
        self.value = value
        self._samples = 0

    def observe(self, sample: float) -> None:
        self._samples += 1  # The first few outweigh what was only predicted.
        rate = max(1 / self._samples, 0.3 if sample < self.value else 0.02)
        self.value += rate * (min(sample, 4 * self.value + 1e-3) - self.value)


class CostModel:
    def __init__(self, predicted: RingCost) -> None:
        stages = predicted.stages
        self._resources = [stage.resource for stage in stages]
        self._step = [Estimate(stage.step_s) for stage in stages]
        self._prompt_row = [Estimate(stage.prompt_row_s) for stage in stages]
        row_share = sum(s.prompt_row_s for s in stages) / max(sum(s.step_s for s in stages), 1e-9)
        self.sizes = BatchSizeCosts(row_share)
        self._links = Estimate(predicted.links_s)
        self._link_row_s = predicted.link_row_s
        self._overlap = len(set(self._resources))
        self.shares_cores = self._overlap < len(stages)
        self._returned_s = -math.inf
        self.wasted_share = wasted_share(shared_cores=self.shares_cores)
        self._derive()

    def observe(self, lap: RoundTrip, *, more_in_flight: bool) -> None:
        """`more_in_flight` says that a later batch is in flight."""
        alone = not more_in_flight and lap.sent_s >= self._returned_s
        self._returned_s = lap.returned_s
        if len(lap.visits) < len(self._step) or not lap.rows:
            return
        if lap.rows in SMALL_BATCHES:
            self._observe_small(lap, disturbed=self.shares_cores and not alone)
        elif lap.rows >= 2 * _CHUNK_STEP:
            for row, visit in zip(self._prompt_row, lap.visits, strict=True):
                row.observe(visit.compute_s / lap.rows)
        if lap.rows <= 4:
            self._links.observe(lap.links_s)
        self._derive()

    def _observe_small(self, lap: RoundTrip, *, disturbed: bool) -> None:
        compute_s = sum(visit.compute_s for visit in lap.visits)
        behind_prompt = sum(visit.queued_s for visit in lap.visits) > compute_s
        # A single row that was held up would make every other size look cheap.
        if not (disturbed and (lap.rows == 1 or behind_prompt)):
            self.sizes.observe(lap.rows, compute_s)
        if lap.rows == 1 or self.sizes.is_timed(lap.rows):
            for step, visit in zip(self._step, lap.visits, strict=True):
                step.observe(visit.compute_s / self.sizes.factor(lap.rows))

    def extra_s(self, rows: int, *, hopeful: bool) -> float:
        """How much longer a small batch's lap takes than a single row's."""
        factor = self.sizes.hoped(rows) if hopeful else self.sizes.factor(rows)
        computing_s = max(0.0, factor - 1) * self._compute_s
        return computing_s + (rows - 1) * self._link_row_s

    def chunk_rows(self, prefill_rows: int, *, shared: bool) -> int:
        """Rows of a prompt to send at once; `shared` when answers are running beside it."""
        row_s = max(self._slowest(self._prompt_row), self._link_row_s, 1e-9)
        overlap = self._overlap + (self._link_row_s > row_s / 4)
        rows = float(BATCH_ROWS)
        if overlap > 1:
            # Small chunks each pay for reading the weights; large ones leave stages idle at the
            # start and the end. The sum of the two is least here.
            rows = max(32.0, math.sqrt(prefill_rows * self.gap_s / ((overlap - 1) * row_s)))
        if shared:
            rows = min(rows, max(_SHARED_CHUNK_S, 2 * self.gap_s) / row_s)
        return min(BATCH_ROWS, _CHUNK_STEP * max(1, round(rows / _CHUNK_STEP)))

    @property
    def prompt_depth(self) -> int:
        """Prompt chunks in flight that leave no stage waiting for the next."""
        return 1 if len(self._step) == 1 else max(self.depth, self._overlap) + 1

    @property
    def guess_depth(self) -> int:
        """Batches in flight, guesses included, past which more would only queue."""
        return min(MAX_DEPTH, math.ceil(self.lap_s / self.gap_s - 0.1))

    @property
    def slack_s(self) -> float:
        """How long the head can work after sending a batch, without taking time from it."""
        if self._resources.count(self._resources[-1]) > 1:
            return self._links.value / len(self._step)
        return self.lap_s - self._step[-1].value

    def _derive(self) -> None:
        self._compute_s = max(sum(step.value for step in self._step), 1e-9)
        self.lap_s = self._compute_s + self._links.value
        self.links_share = self._links.value / self.lap_s
        self.gap_s = max(self._slowest(self._step), 1e-9)  # Between batches of a full ring.
        self.depth = max(1, min(MAX_DEPTH, round(self.lap_s / self.gap_s)))

    def _slowest(self, estimates: Sequence[Estimate]) -> float:
        totals: defaultdict[int, float] = defaultdict(float)
        for resource, estimate in zip(self._resources, estimates, strict=True):
            totals[resource] += estimate.value
        return max(totals.values())


# JOINED: How fast a head has lately been drawing tokens, and where their time has gone.

_WINDOW_S = 2.0


class ThroughputMeter:
    """Noting a lap is all that a token pays for. The sums wait until somebody reads them."""

    def __init__(self) -> None:
        self._tokens = 0
        self._laps: deque[tuple[RoundTrip, int]] = deque()
        self._since_s = 0.0  # When the time began in which those laps drew their tokens.

    def record(self, lap: RoundTrip, tokens: int) -> None:
        if not self._laps:
            self._since_s = lap.sent_s
        self._laps.append((lap, tokens))
        self._tokens += tokens

    def reset(self) -> None:
        """No request is left, so the time until the next one isn't slowness."""
        self._laps.clear()

    def read(self, now_s: float, *, prompt_tokens: int, held_tokens: int, waiting: int) -> Activity:
        if not self._laps:
            return Activity(prompt_tokens, self._tokens, held_tokens, waiting)
        while len(self._laps) > 1 and self._laps[0][0].returned_s < now_s - _WINDOW_S:
            self._since_s = self._laps.popleft()[0].returned_s
        laps = [lap for lap, _ in self._laps]
        by_stage = list(zip(*(lap.visits for lap in laps), strict=True))
        return Activity(
            prompt_tokens,
            self._tokens,
            held_tokens,
            waiting,
            sum(tokens for _, tokens in self._laps) / max(now_s - self._since_s, 1e-9),
            tuple(fmean(visit.compute_s for visit in visits) for visits in by_stage),
            fmean(lap.links_s for lap in laps),
            sum(fmean(visit.queued_s for visit in visits) for visits in by_stage),
        )
