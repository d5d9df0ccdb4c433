"""A lone answer's time for each token when the head guesses, at a typical rate of right guesses.

As in the scheduler, guesses ride in the batch of the last known token, and may also follow it in
batches of their own. Each size of batch is tried both ways, and the quickest counts.
"""

import math

import numpy as np
from msgspec import Struct

from potluck.core.timing import wasted_share
from potluck.planner.timing import Floats, Ints

ACCEPTANCE = 0.75
LOOKUP_SHARE = 0.2  # Of an answer, the part for which its own text offers guesses.

_BATCH_SIZES = (1, 2, 3, 4, 6, 8)
_MOST_IN_FLIGHT = 16
_SMALL_BATCH_ROW = 1.4  # What a row costs in a small batch, over its cost in a prompt's chunk.


class Steps(Struct, frozen=True):
    """A ring's times for small batches. Arrays are by stage, and the last is the head."""

    step_s: Floats  # One row.
    row_s: Floats  # Each row of a prompt's chunk.
    resources: Ints  # Stages with the same number take turns.
    links_s: float  # Every hop, for one row.
    link_row_s: float  # Each further row, on the slowest link.

    @property
    def lap_s(self) -> float:
        return float(self.step_s.sum()) + self.links_s

    @property
    def gap_s(self) -> float:
        """Between the batches of a full ring."""
        return float(np.bincount(self.resources, self.step_s).max())


def token_s(steps: Steps, draft_s: float | None) -> float:
    """`draft_s` is the draft model's step on the head's device, or None without one."""
    best_s = min(steps.lap_s, *(_at_size_s(steps, draft_s or 0.0, rows) for rows in _BATCH_SIZES))
    share = LOOKUP_SHARE if draft_s is None else 1.0
    return share * best_s + (1 - share) * steps.lap_s


def _at_size_s(steps: Steps, draft_s: float, rows: int) -> float:
    stages_s = steps.step_s + (rows - 1) * _SMALL_BATCH_ROW * steps.row_s
    lap_s = float(stages_s.sum()) + steps.links_s + (rows - 1) * steps.link_row_s
    first_s = (rows - 1) * draft_s + lap_s  # The batch that starts from a known token.
    all_right = ACCEPTANCE**rows
    riding_s = first_s * (1 - ACCEPTANCE) / (1 - all_right)
    depth = min(_MOST_IN_FLIGHT, math.ceil(steps.lap_s / steps.gap_s - 0.1))
    if depth < 2:
        return riding_s

    busy_s = np.bincount(steps.resources, stages_s)
    slowest_s = float(busy_s.max())
    head_s = float(busy_s[steps.resources[-1]]) + rows * draft_s
    follower_s = max(slowest_s, head_s, rows * steps.link_row_s, (lap_s + rows * draft_s) / depth)
    sharing = int(np.count_nonzero(busy_s)) < len(stages_s)
    wasted_s = wasted_share(shared_cores=sharing) * slowest_s
    # A stage that takes over half of the lap is still at a wrong guess when its correction comes.
    wasted_s += max(0.0, 2 * float(stages_s[:-1].max()) - lap_s)
    run_s = first_s + wasted_s + follower_s * all_right / (1 - all_right)  # Up to a wrong guess.
    return min(riding_s, run_s * (1 - ACCEPTANCE))
