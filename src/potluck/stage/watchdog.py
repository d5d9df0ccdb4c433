"""Noticing that an engine hangs inside a batch, while its process still sends heartbeats."""

from potluck.core.timing import StageCost

_LEAST_LIMIT_S = 8.0
_DOUBLING_TOKENS = 4096  # Predictions are for a short text. This much context may double them.
_MARGIN = 10  # A batch may take this many times what is expected of it.
# Time counts this much while the engine may be at work: a game or swapping can slow it a hundred
# times, and a GPU compiles its kernels in the first batch.
_WORKING_SHARE = 0.1


class Watchdog:
    """Gives each batch a limit, from its predicted time and how far earlier ones passed theirs.

    The main thread calls `start` and `stop`, and the heartbeat's thread `tick`. Time is counted in
    ticks and not read from a clock, so a machine's sleep doesn't count.
    """

    def __init__(self) -> None:
        self._cost = StageCost(0.0, 0.0, 0)
        self._attention = self._slowdown = 1.0
        self._is_warm = False
        self._predicted_s = self._elapsed_s = self._counted_s = 0.0
        self._running, self._rows = False, 0

    def expect(self, cost: StageCost, context: int) -> None:
        self._cost, self._attention = cost, 1 + context / _DOUBLING_TOKENS

    def start(self, rows: int) -> None:
        """Call it before work, which need not include a batch."""
        self._predicted_s = max(self._cost.decode_s + rows * self._cost.prefill_row_s, 1e-3)
        self._elapsed_s = self._counted_s = 0.0
        self._running, self._rows = True, rows

    def stop(self) -> None:
        self._running = False
        if self._is_warm and self._rows:  # Two ticks may fall into a batch of little over one.
            seen = (self._elapsed_s - 1) / self._predicted_s
            self._slowdown = max(0.99 * self._slowdown, seen, 1.0)
        self._is_warm |= self._rows > 0

    def tick(self, seconds: float, *, uses_cpu: bool) -> str | None:
        """Why the engine counts as hung, if it does."""
        if not self._running:
            return None
        self._elapsed_s += seconds
        self._counted_s += seconds * (_WORKING_SHARE if uses_cpu or not self._is_warm else 1)
        expected_s = max(self._attention, self._slowdown) * self._predicted_s
        if self._counted_s <= max(_LEAST_LIMIT_S, _MARGIN * expected_s):
            return None
        return (
            f"Its engine hung: a batch of at most {expected_s:.2f} s hadn't ended after "
            f"{self._elapsed_s:.0f} s. If that recurs, check the device with `potluck doctor`."
        )
