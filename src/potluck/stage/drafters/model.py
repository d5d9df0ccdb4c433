"""A whole small model as a drafter."""

import time
from collections.abc import Sequence

from potluck.engine.stage import Stage
from potluck.scheduler.costs import Estimate
from potluck.scheduler.kv_cache import common_length
from potluck.scheduler.sampling import Logits
from potluck.stage import protocol
from potluck.stage.drafters.base import TimedDrafter

_CATCH_UP_ROWS = 64  # The most rows of one call, so that a long prompt doesn't hold the head up.
_SNAPSHOT_EVERY = 4  # Seven snapshots then reach past the most draft tokens that are unverified.
_KEPT_LOGITS = 6


class DraftModel(TimedDrafter):
    """Continues its own tokens, which are the target's unless a TextDrafter translates them.

    Its cache holds one text, or the end of one that is longer than its context. Each call trims
    that to the prefix shared with the tokens given, and computes only what follows.
    """

    def __init__(self, setup: protocol.DraftSetup, target_vocabulary: int | None = None) -> None:
        super().__init__()
        self._stage = Stage(setup.file, setup.options)
        self._options = setup.options
        self.vocabulary = self._stage.vocabulary
        # One family's models may pad their vocabularies differently.
        self._shared_vocabulary = min(target_vocabulary or 1 << 31, self.vocabulary.size)
        self._cached: list[int] = []
        self._skipped = 0  # Tokens of the text that are left out after its first.
        self._snapshots: dict[int, int] = {}  # Of recurrent state: sequences, by ascending length.
        self._recent: dict[int, Logits] = {}  # By the length of the cached prefix that they follow.
        self.logits([0])  # The first call pays for page faults; the second is a fair measure.
        self.total_s = 0.0
        self.logits([0, 0])
        self._decode_s = Estimate(self.total_s)

    def _logits(self, tokens: Sequence[int]) -> Logits | None:
        tokens = self._window_of(tokens)
        shared = common_length(self._cached, tokens, len(tokens))
        if shared == len(tokens) and shared in self._recent:
            return self._recent[shared]
        started_s = time.perf_counter()
        keep = self._go_back(min(shared, len(tokens) - 1))
        rows = tokens[keep : keep + _CATCH_UP_ROWS]
        if max(rows) >= self._shared_vocabulary:
            return None
        if self._options.recurrent:
            self._snapshot()
        self._cached += rows
        end = len(self._cached)
        outputs = [len(rows) - 1] if end == len(tokens) else []
        [output] = self._stage.forward([0] * len(rows), range(keep, end), rows, outputs)
        if len(rows) == 1:
            self._decode_s.observe(time.perf_counter() - started_s)
        if outputs:
            self._recent[end] = output[0, : self._shared_vocabulary]
        self._recent = {at: each for at, each in self._recent.items() if at > end - _KEPT_LOGITS}
        return self._recent.get(len(tokens))

    def _window_of(self, tokens: Sequence[int]) -> Sequence[int]:
        """The window moves by half a context, since all of it must then be computed again."""
        context = self._options.context
        if not min(context // 4, len(tokens)) <= len(tokens) - self._skipped <= context:
            self._skipped = len(tokens) - context // 2 if len(tokens) > context else 0
        return [tokens[0], *tokens[self._skipped + 1 :]] if self._skipped else tokens

    def _go_back(self, keep: int) -> int:
        """Gives the length that is left, which for recurrent state may be less."""
        if keep < len(self._cached):
            if self._options.recurrent:
                for length in [at for at in self._snapshots if at > keep]:
                    self._stage.trim(self._snapshots.pop(length), 0)
                keep = max(self._snapshots, default=0)
            if keep in self._snapshots:
                self._stage.restore(0, self._snapshots[keep], keep)
            else:
                self._stage.trim(0, keep)
            del self._cached[keep:]
            self._recent = {at: logits for at, logits in self._recent.items() if at <= keep}
        return keep

    def _snapshot(self) -> None:
        length, snapshots = len(self._cached), self._snapshots
        if length >= max(snapshots, default=0) + _SNAPSHOT_EVERY:
            if len(snapshots) == self._options.slots - 1:
                self._stage.trim(snapshots.pop(min(snapshots)), 0)
            snapshots[length] = min(set(range(1, self._options.slots)) - set(snapshots.values()))
            self._stage.snapshot(0, snapshots[length], length)
