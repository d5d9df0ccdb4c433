"""The draft model, which proposes draft tokens beside the head."""

import math
import time
from collections.abc import Sequence

from potluck.core.errors import PotluckError
from potluck.engine.stage import Stage
from potluck.scheduler.costs import Estimate
from potluck.scheduler.kv_cache import common_length
from potluck.scheduler.sampling import Logits
from potluck.stage import protocol

_CATCH_UP_ROWS = 64  # The most rows of one call, so that a long prompt doesn't hold the head up.


class DraftModel:
    """The scheduler's Drafter: a whole small model in the head's process.

    Its cache holds one text. Each call trims that to the prefix shared with the tokens given, and
    computes only what follows. The output never depends on it, so if it fails it is only dropped.
    """

    def __init__(self, setup: protocol.DraftSetup, target_vocabulary: int) -> None:
        self._stage = Stage(setup.file, setup.options)
        self._context = setup.options.context
        # One family's models may pad their vocabularies differently.
        self._shared_vocabulary = min(target_vocabulary, self._stage.vocabulary.size)
        self._cached: list[int] = []
        self.failure: str | None = None
        self.total_s = 0.0
        self._decode_s = Estimate(0.0)
        self.logits([0])  # The first call pays for page faults; the second is a fair measure.
        self.total_s = 0.0
        self.logits([0, 0])
        self._decode_s = Estimate(self.total_s)

    @property
    def decode_s(self) -> float:
        return self._decode_s.value

    def logits(self, tokens: Sequence[int]) -> Logits | None:
        if self.failure or len(tokens) > self._context:
            return None
        try:
            logits = self._logits(tokens)
            if logits is None or math.isfinite(logits.max()):
                return logits
            self.failure = "Its output is not a number."
        except PotluckError as error:
            self.failure = str(error)
        return None

    def _logits(self, tokens: Sequence[int]) -> Logits | None:
        keep = common_length(self._cached, tokens, len(tokens) - 1)
        rows = tokens[keep : keep + _CATCH_UP_ROWS]
        if max(rows) >= self._shared_vocabulary:
            return None
        started_s = time.perf_counter()
        if keep < len(self._cached):
            self._stage.trim(0, keep)
        self._cached[keep:] = rows
        caught_up = len(self._cached) == len(tokens)
        [output] = self._stage.forward(
            [0] * len(rows),
            range(keep, len(self._cached)),
            rows,
            [len(rows) - 1] if caught_up else [],
        )
        elapsed_s = time.perf_counter() - started_s
        self.total_s += elapsed_s
        if len(rows) == 1:
            self._decode_s.observe(elapsed_s)
        return output[0, : self._shared_vocabulary] if caught_up else None
