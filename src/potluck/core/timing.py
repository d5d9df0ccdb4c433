"""Where a batch's time goes on its way round the ring, as predicted and as measured.

The fields of Trace, RoundTrip and Activity are part of the public interface, and keep their
released spellings.
"""

from msgspec import Struct

from potluck.core.shape import BATCH_ROWS, Family


def wasted_share(*, shared_cores: bool) -> float:
    """The share of a stage's time that a batch of rejected draft tokens uses until it is cancelled.

    It is higher where stages share cores, since that batch also slows the one ahead of it.
    """
    return 0.6 if shared_cores else 0.15


class StageCost(Struct, frozen=True):
    """A stage's predicted times, which the scheduler starts from and then corrects."""

    decode_s: float  # For a batch of one row.
    prefill_row_s: float  # For each row of a large batch.
    resource: int  # Stages with the same number compete for the same cores.
    copy_s: float = 0.0  # For each large batch, to copy weights from RAM to a GPU.


class RingCost(Struct, frozen=True):
    """The predicted times of a placement's stages and links."""

    stages: tuple[StageCost, ...]
    links_s: float = 0.0  # For one row, over all the hops together.
    link_row_s: float = 0.0  # For each further row, on the slowest link.
    batch_rows: int = BATCH_ROWS
    family: Family = "f16"  # Which of the devices' speeds the times come from.
    hops_s: tuple[float, ...] = ()  # The parts of `links_s`: the hop into each stage of a ring.


class StageTiming(Struct, frozen=True, array_like=True):
    """One batch at one stage. It holds only durations, so that no two clocks need agree."""

    queued_s: float
    compute_s: float


class RoundTrip(Struct, frozen=True, array_like=True):
    """One batch's whole trip, timed by the head."""

    sent_s: float
    returned_s: float
    rows: int
    visits: tuple[StageTiming, ...]  # In layer order. A cancelled batch lacks the last ones.

    @property
    def links_s(self) -> float:
        at_stages = sum(visit.queued_s + visit.compute_s for visit in self.visits)
        return max(0.0, self.returned_s - self.sent_s - at_stages)


class Activity(Struct, frozen=True):
    """What a head has done, and how its ring has lately been running."""

    prompt_tokens: int = 0  # Prefilled since it began, without those found in the cache.
    tokens: int = 0  # Sampled since it began.
    held_tokens: int = 0  # In the cache now.
    waiting: int = 0  # Requests in its queue.
    tokens_per_s: float = 0.0  # For all requests together; 0 when idle.
    # The mean round trip of a decode batch: computing at each stage, on links, and in queues.
    stages_s: tuple[float, ...] = ()
    links_s: float = 0.0
    queued_s: float = 0.0
    measured_tokens_per_s: float = 0.0  # Of recent requests that ran alone; 0 until there was one.


class Trace(Struct, frozen=True):
    """The batches that went round while one request ran."""

    placement: str
    laps: tuple[RoundTrip, ...]
    guesses_sent: int  # This and the next count draft tokens.
    guesses_accepted: int
    drafting_s: float  # The time that the draft model took.
    runner_ups_accepted: int = 0  # Those of `guesses_accepted` that were a second choice.
