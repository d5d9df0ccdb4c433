"""How fast a head has lately been drawing tokens, and where their time has gone."""

from collections import deque
from statistics import fmean

from potluck.core.timing import Activity, RoundTrip

_WINDOW_S = 2.0


class Meter:
    """Noting a lap is all that a token pays for. The sums wait until somebody reads them."""

    def __init__(self) -> None:
        self._tokens = 0
        self._laps: deque[tuple[RoundTrip, int]] = deque()
        self._since_s = 0.0  # When the time began in which those laps drew their tokens.

    def note(self, lap: RoundTrip, tokens: int) -> None:
        if not self._laps:
            self._since_s = lap.sent_s
        self._laps.append((lap, tokens))
        self._tokens += tokens

    def rest(self) -> None:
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
