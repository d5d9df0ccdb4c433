"""Noticing that an engine hangs inside a batch, while its process still sends heartbeats."""

from collections.abc import Callable

from potluck.core.timing import StageCost

_DOUBLING_TOKENS = 4096  # Predictions are for a short text. Each so many tokens may add as much.
# A batch's limit is the longer of a time and a multiple of what is expected of it.
_IDLE_LIMIT = 8.0, 10
# A game or swapping can slow an engine that is at work, and a GPU compiles in its first batch.
_WORKING_LIMIT = 80.0, 30


class Watchdog:
    """Gives each batch a limit, from its predicted time and how far earlier ones passed theirs.

    The main thread calls `start` and `stop`, and the heartbeat's thread `tick`. Time is counted in
    ticks and not read from a clock, so a machine's sleep doesn't count.
    """

    def __init__(self) -> None:
        self._cost, self._context = StageCost(0.0, 0.0, 0), 0
        self._computed_rows = 0  # The cache holds no more tokens than this.
        self._slowdown = 1.0
        self._predicted_s = self._elapsed_s = self._used_share = 0.0
        self._rows: int | None = None  # None while it waits for work.

    def expect(self, cost: StageCost, context: int) -> None:
        self._cost, self._context = cost, context

    def start(self, rows: int) -> None:
        """Call it before work, which need not include a batch."""
        cost = self._cost
        self._predicted_s = max(cost.decode_s + rows * cost.prefill_row_s, 1e-3)
        self._predicted_s += cost.copy_s * (rows > 1)
        self._elapsed_s = self._used_share = 0.0
        self._rows = rows

    def note_progress(self) -> None:
        """The time so far went into saving or loading a cache, and not into the batch."""
        self._elapsed_s = self._used_share = 0.0

    def stop(self) -> None:
        rows, self._rows = self._rows or 0, None
        if rows and self._computed_rows:  # Two ticks may fall into a batch of little over one.
            seen = (self._elapsed_s - 1) / self._predicted_s
            self._slowdown = max(0.99 * self._slowdown, seen, 1.0)
        self._computed_rows += rows

    def tick(self, seconds: float, is_working: Callable[[], bool]) -> str | None:
        """Why the engine counts as hung, if it does. It works if it uses the CPU or the disk."""
        if self._rows is None:
            return None
        attention = 1 + min(self._context, self._computed_rows) / _DOUBLING_TOKENS
        expected_s = max(attention, self._slowdown) * self._predicted_s
        least_s, times = _WORKING_LIMIT if is_working() or not self._computed_rows else _IDLE_LIMIT
        self._elapsed_s += seconds
        self._used_share += seconds / max(least_s, times * expected_s)
        if self._used_share <= 1:
            return None
        return (
            f"Its engine hung: a batch of at most {expected_s:.2f} s hadn't ended after "
            f"{self._elapsed_s:.0f} s. If that recurs, check the device with `potluck doctor`."
        )
