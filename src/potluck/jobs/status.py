"""What the user sees of a running job: its phase, notes and speed."""

import math
import time
from collections import deque

from msgspec.structs import replace

from potluck.core.jobs import Status
from potluck.jobs.channel import LeaderContext

_PUBLISH_EVERY_S = 0.25
_MIN_SAMPLES = 10  # Kept however old they are, so that slow work still has a steady rate.


class StatusReporter:
    """Collects a leader's notes and progress, and publishes them as the job's `Status`.

    The leader samples counters that only grow, such as tokens trained on. A counter's rate is its
    growth over the samples of the last `window_s` seconds.
    """

    def __init__(self, context: LeaderContext, *, unit: str, window_s: float, max_notes: int):
        self.phase = "starting"
        self.waiting = False  # The job lacks the machines to go on.
        self.unit = unit
        self.context = context
        self._window_s = window_s
        self._max_notes = max_notes
        self._notes: dict[str, str] = {}
        self._samples: deque[tuple[float, dict[str, int]]] = deque()
        self._published_at, self._published_phase = -math.inf, ""

    def note(self, text: str, key: str | None = None) -> None:
        """Only the first note with a given key is shown. The key is the text by default."""
        if len(self._notes) < self._max_notes:
            self._notes.setdefault(key or text, text)

    def sample(self, at_s: float, counters: dict[str, int]) -> None:
        samples = self._samples
        if samples and at_s < samples[-1][0]:  # The job went back to a checkpoint.
            samples.clear()
        if not samples or counters != samples[-1][1]:
            # Samples in quick succession replace each other, which bounds their number.
            if len(samples) > 1 and samples[-1][0] - samples[-2][0] < _PUBLISH_EVERY_S:
                samples.pop()
            samples.append((at_s, counters))
        while len(samples) > _MIN_SAMPLES and at_s - samples[1][0] > self._window_s:
            samples.popleft()

    def rate(self, counter: str, until_s: float | None = None) -> float:
        """A counter's growth per second, up to the last sample or to a later time."""
        if not self._samples:
            return 0.0
        (start_s, first), (end_s, last) = self._samples[0], self._samples[-1]
        seconds = (until_s or end_s) - start_s
        return (last.get(counter, 0) - first.get(counter, 0)) / seconds if seconds > 0 else 0.0

    @property
    def is_due(self) -> bool:
        """Whether the phase has changed, or the published status is getting old."""
        age_s = time.monotonic() - self._published_at
        return self.phase != self._published_phase or age_s >= _PUBLISH_EVERY_S

    def publish(self, progress: Status | None = None) -> None:
        """`progress` has the job's figures, to which this adds the phase, unit and notes."""
        self._published_at, self._published_phase = time.monotonic(), self.phase
        notes = tuple(self._notes.values())
        status = replace(progress or Status(), phase=self.phase, unit=self.unit, notes=notes)
        self.context.publish(status, waiting=self.waiting)
