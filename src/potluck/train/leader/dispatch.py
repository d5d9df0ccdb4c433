"""Which replica is given the next batch. There is no clock here: the time is passed in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

UNLIMITED = 1 << 60
_LOOKAHEAD_S = 0.4  # So much work is sent ahead, to hide the link's delay.
_MAX_PENDING = 32


@dataclass(eq=False)
class Pace:
    """One replica's speed, and the batches that it has been given."""

    step_s: float | None = None  # A moving average.
    dispatched: int = 0  # In this inner loop.
    pending: int = 0
    since: float = 0.0  # When it began the oldest pending step.
    paused: bool = False  # Its round wasn't finite, so more steps would be wasted.

    def dispatch(self, now: float) -> None:
        if not self.pending:
            self.since = now
        self.dispatched += 1
        self.pending += 1

    def finish(self, now: float, seconds: float) -> None:
        self.pending -= 1
        self.since = now
        seconds = max(seconds, 1e-6)
        # A first step is slow, so a much quicker one replaces the average at once.
        old = self.step_s if self.step_s and self.step_s < 2 * seconds else seconds
        self.step_s = 0.7 * old + 0.3 * seconds

    def free_at(self, now: float) -> float:
        """When its pending steps will be over. A late step is expected to be as late again."""
        if not self.pending:
            return now
        step_s = self.step_s or 0.0
        return now + abs(self.since + step_s - now) + (self.pending - 1) * step_s

    def needs_batch(self, now: float) -> bool:
        if not self.pending:
            return True
        can_queue = self.step_s is not None and self.pending < _MAX_PENDING
        return can_queue and self.free_at(now) - now < _LOOKAHEAD_S


@dataclass
class InnerLoop:
    """A run of steps without a pause. It moves the job on by its fastest replica's steps.

    Replicas step at their own speeds, and should all finish at about the same time. So one gets a
    batch if at least half of that step would come before the loop's expected end, or if it would
    otherwise wait for a slower replica. Each gets a first batch unless the job would end sooner.
    """

    quota: int  # It ends when a replica has made this many steps, or soon after.
    limit: int  # No replica makes more steps than this.
    deadline: float = math.inf
    lockstep: bool = False  # All make the same steps, so the result doesn't depend on timing.
    closing: bool = False

    def due(self, paces: Sequence[Pace], now: float) -> list[Pace]:
        """Who should get a batch now. When none is due or pending, the inner loop is over."""
        if self.closing:
            return []
        if self.lockstep:
            made = max(pace.dispatched for pace in paces)
            wanted = made < min(self.quota, self.limit) and (not made or now < self.deadline)
            return list(paces) if wanted and all(p.needs_batch(now) for p in paces) else []
        able = [pace for pace in paces if not pace.paused]
        needy = [pace for pace in able if pace.dispatched < self.limit and pace.needs_batch(now)]
        if not needy:
            return []
        loop_end = min(self.deadline, _first_to_reach(self.quota, able, now))
        job_end = _first_to_reach(self.limit, able, now)
        all_free_at = max(pace.free_at(now) for pace in able if pace.pending or pace in needy)

        def fits(pace: Pace) -> bool:
            if pace.step_s is None:
                return not pace.dispatched
            start, end = pace.free_at(now), loop_end if pace.dispatched else job_end
            return start + pace.step_s / 2 <= end or start + pace.step_s <= all_free_at

        return list(filter(fits, needy))


def _first_to_reach(steps: int, paces: Sequence[Pace], now: float) -> float:
    """When the first of the replicas will have made so many steps."""
    times = [
        pace.free_at(now) + (steps - pace.dispatched) * (pace.step_s or 0.0)
        for pace in paces
        if pace.step_s or pace.dispatched >= steps
    ]
    return min(times, default=math.inf)
