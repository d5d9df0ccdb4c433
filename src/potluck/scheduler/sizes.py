"""What each size of small batch costs, as a multiple of a single row's time.

A machine's speed drifts, so each batch is compared with the pace of those just before it. Only a
single row ties that pace to the truth, so one is called for now and then. Without it, a wrong
prediction that made rows look free would never be put right.
"""

from dataclasses import dataclass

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


class Sizes:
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
