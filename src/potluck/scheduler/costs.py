"""What batches cost on this ring, as predicted at first and then as measured."""

import math
from collections import defaultdict
from collections.abc import Sequence

from potluck.core.memory import BATCH_ROWS
from potluck.core.timing import RingCost, RoundTrip, wasted_share
from potluck.scheduler.sizes import SMALL_BATCHES, Sizes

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


class Costs:
    def __init__(self, predicted: RingCost) -> None:
        stages = predicted.stages
        self._resources = [stage.resource for stage in stages]
        self._step = [Estimate(stage.step_s) for stage in stages]
        self._prompt_row = [Estimate(stage.prompt_row_s) for stage in stages]
        row_share = sum(s.prompt_row_s for s in stages) / max(sum(s.step_s for s in stages), 1e-9)
        self.sizes = Sizes(row_share)
        self._links = Estimate(predicted.links_s)
        self._link_row_s = predicted.link_row_s
        self._overlap = len(set(self._resources))
        self.shares_cores = self._overlap < len(stages)
        self._returned_s = -math.inf
        self.wasted_share = wasted_share(shared_cores=self.shares_cores)
        self._derive()

    def observe(self, lap: RoundTrip, *, followed: bool) -> None:
        """`followed` says that a later batch is in flight."""
        alone = not followed and lap.sent_s >= self._returned_s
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

    def chunk_rows(self, prompt_rows: int, *, shared: bool) -> int:
        """Rows of a prompt to send at once; `shared` when answers are running beside it."""
        row_s = max(self._slowest(self._prompt_row), self._link_row_s, 1e-9)
        overlap = self._overlap + (self._link_row_s > row_s / 4)
        rows = float(BATCH_ROWS)
        if overlap > 1:
            # Small chunks each pay for reading the weights; large ones leave stages idle at the
            # start and the end. The sum of the two is least here.
            rows = max(32.0, math.sqrt(prompt_rows * self.gap_s / ((overlap - 1) * row_s)))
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
