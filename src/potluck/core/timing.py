"""Where a batch's time goes on its way round the ring."""

from msgspec import Struct


def wasted_share(*, shared_cores: bool) -> float:
    """What a wrong guess has had of a stage's time before it is withdrawn.

    Where stages share cores, it also takes time from the batch ahead.
    """
    return 0.6 if shared_cores else 0.15


class StageCost(Struct, frozen=True):
    """A stage's predicted times, which the scheduler starts from and then corrects."""

    step_s: float  # A batch of one row.
    prompt_row_s: float  # Each row of a large batch.
    resource: int  # Stages with the same number compete for the same cores.


class RingCost(Struct, frozen=True):
    stages: tuple[StageCost, ...]
    links_s: float = 0.0  # All the hops together, for one row.
    link_row_s: float = 0.0  # Each further row on the slowest link.


class StageTiming(Struct, frozen=True, array_like=True):
    """One batch at one stage. Durations only, so that no two clocks need agree."""

    queued_s: float
    compute_s: float


class RoundTrip(Struct, frozen=True, array_like=True):
    """One batch's whole trip, timed by the head."""

    sent_s: float
    returned_s: float
    rows: int
    visits: tuple[StageTiming, ...]  # In layer order; fewer than the stages if it was withdrawn.

    @property
    def links_s(self) -> float:
        at_stages = sum(visit.queued_s + visit.compute_s for visit in self.visits)
        return max(0.0, self.returned_s - self.sent_s - at_stages)


class Activity(Struct, frozen=True):
    """What a head has done, and how its ring has lately been running."""

    prompt_tokens: int = 0  # Read since it began, cached ones aside.
    tokens: int = 0  # Drawn since it began.
    held_tokens: int = 0  # In the cache now.
    waiting: int = 0  # Requests in its queue.
    tokens_per_s: float = 0.0  # For all requests together; 0 when idle.
    # The mean lap of a batch that draws tokens: computing at each stage, on links, and queued.
    stages_s: tuple[float, ...] = ()
    links_s: float = 0.0
    queued_s: float = 0.0


class Trace(Struct, frozen=True):
    """The batches that went round while one request ran."""

    placement: str
    laps: tuple[RoundTrip, ...]
    guesses_sent: int
    guesses_accepted: int
    drafting_s: float
