"""What all drafters share: their time is measured, and their failure fails no request."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from potluck.core.errors import PotluckError
from potluck.scheduler.costs import Estimate
from potluck.scheduler.sampling import Logits


class TimedDrafter(ABC):
    """The output never depends on a drafter, so one that fails is only dropped."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.total_s = 0.0
        self._decode_s = Estimate(0.0)

    @property
    def decode_s(self) -> float:
        return self._decode_s.value

    def logits(self, tokens: Sequence[int]) -> Logits | None:
        if self.failure:
            return None
        started_s = time.perf_counter()
        try:
            logits = self._logits(tokens)
            if logits is None or math.isfinite(logits.max()):
                return logits
            self.failure = "Its output is not a number."
        except PotluckError as error:
            self.failure = str(error)
        finally:
            self.total_s += time.perf_counter() - started_s
        return None

    @abstractmethod
    def _logits(self, tokens: Sequence[int]) -> Logits | None:
        """Over the target's vocabulary or the start of it. It keeps `_decode_s` up to date."""
