"""What batches cost on this ring, as predicted at first and then as measured."""

import math
from collections import defaultdict
from collections.abc import Sequence

from potluck.core.memory import BATCH_ROWS
from potluck.core.timing import Lap, RingCost

MAX_DEPTH = 16
# The sizes that guesses may bring a batch to. Each is timed by itself, since kernels work on tiles:
# on a CPU four rows can cost less than three.
SMALL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)
_FORGETTING = 0.001
_CHUNK_STEP = 16
# libllama's attention on a CPU works on tiles of this many rows, and far more slowly on fewer.
TILE_ROWS = 64
_SHARED_CHUNK_S = 0.1  # How long a prompt chunk may hold up running answers at one stage.


class Estimate:
    """Falls fast and rises slowly, since waiting for a busy core only ever adds time."""

    def __init__(self, value: float) -> None:
        self.value = value

    def observe(self, sample: float) -> None:
        rate = 0.3 if sample < self.value else 0.02
        self.value += rate * (min(sample, 4 * self.value + 1e-3) - self.value)


class Costs:
    def __init__(self, predicted: RingCost) -> None:
        stages = predicted.stages
        self._resources = [stage.resource for stage in stages]
        self._step = [Estimate(stage.step_s) for stage in stages]
        self._prompt_row = [Estimate(stage.prompt_row_s) for stage in stages]
        # A small batch's time over that of one row. It starts at the least that it could be, so
        # that each size that might pay is tried.
        row_share = sum(s.prompt_row_s for s in stages) / max(sum(s.step_s for s in stages), 1e-9)
        self._least_factor = {rows: 1 + (rows - 1) * row_share for rows in SMALL_BATCHES[1:]}
        self._factor: dict[int, Estimate] = {}
        self._links = Estimate(predicted.links_s)
        self._link_row_s = predicted.link_row_s
        self._overlap = len(set(self._resources))
        # What a wrong guess has had of a stage's time before it is withdrawn. Where stages share
        # cores, it also takes time from the batch ahead.
        self.wasted_share = 0.6 if self._overlap < len(stages) else 0.15
        self._derive()

    def observe(self, lap: Lap) -> None:
        if len(lap.visits) < len(self._step) or not lap.rows:
            return
        for index, visit in enumerate(lap.visits):
            if lap.rows == 1:
                self._step[index].observe(visit.compute_s)
            elif lap.rows >= 2 * _CHUNK_STEP:
                self._prompt_row[index].observe(visit.compute_s / lap.rows)
        if lap.rows in self._least_factor:
            factor = sum(visit.compute_s for visit in lap.visits) / self._compute_s
            self._factor.setdefault(lap.rows, Estimate(factor)).observe(factor)
        for rows, estimate in self._factor.items():  # One unlucky timing isn't the last word.
            estimate.value += _FORGETTING * (self._least_factor[rows] - estimate.value)
        if lap.rows <= 4:
            self._links.observe(lap.links_s)
        self._derive()

    def extra_s(self, rows: int) -> float:
        """How much longer a small batch's lap takes than a single row's."""
        factor = (
            self._factor[rows].value if rows in self._factor else self._least_factor.get(rows, 1)
        )
        return max(0.0, factor - 1) * self._compute_s + (rows - 1) * self._link_row_s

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
        self.gap_s = max(self._slowest(self._step), 1e-9)  # Between batches of a full ring.
        self.depth = max(1, min(MAX_DEPTH, round(self.lap_s / self.gap_s)))

    def _slowest(self, estimates: Sequence[Estimate]) -> float:
        totals: defaultdict[int, float] = defaultdict(float)
        for resource, estimate in zip(self._resources, estimates, strict=True):
            totals[resource] += estimate.value
        return max(totals.values())
