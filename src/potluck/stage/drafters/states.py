"""Drafters that were trained on a model's hidden states, which its batches bring to the head."""

import time
from collections.abc import Sequence

import numpy as np

from potluck.core.memory import DRAFT_CONTEXT, KEPT_STATES, OUTPUT_ROWS
from potluck.engine import native
from potluck.scheduler.costs import Estimate
from potluck.scheduler.kv_cache import common_length
from potluck.scheduler.sampling import Logits
from potluck.stage.drafters.base import TimedDrafter

_MOST_AHEAD = 32  # Tokens past the last state that is known.
_USUAL_DRAFTS = 4  # So many of a block's tokens share its time.


class StateDrafter(TimedDrafter):
    """Keeps the latest states of one request. Its own cache starts at the earliest that it has, so
    it needs nothing of a cached prefix, and only the end of a long prompt."""

    def __init__(self, context: native.DraftContext) -> None:
        super().__init__()
        self._context = context
        self._request = ""
        self._first = 0  # The position of the first state that is kept.
        self._state_tokens: list[int] = []
        self._states: list[Logits] = []
        self._base = 0  # The position of the first row in its cache.
        self._cached: list[int] = []
        for _ in range(2):  # The first call pays for page faults.
            self._decode_s = Estimate(0.0)
            self.observe("", 0, [0], [np.zeros(context.reader.width, np.float32)])
            self.logits([0, 0])
            self.observe("unused", 0, [], [])
        self.total_s = 0.0

    def observe(
        self, request: str, start: int, tokens: Sequence[int], states: list[Logits]
    ) -> None:
        """Takes the rows that a batch has just computed for the request that it follows."""
        if request != self._request or not 0 <= start - self._first <= len(self._states):
            self._request, self._first = request, start
            self._cached.clear()
        self._state_tokens[start - self._first :] = tokens
        self._states[start - self._first :] = states
        if (excess := len(self._states) - KEPT_STATES) > 0:
            del self._state_tokens[:excess], self._states[:excess]
            self._first += excess

    def _known(self, tokens: Sequence[int]) -> int | None:
        """The first position of the text that has no state. None if too few have one."""
        count = common_length(self._state_tokens, tokens[self._first : -1], len(tokens))
        is_near = len(tokens) - self._first - count <= _MOST_AHEAD
        return self._first + count if count and is_near else None

    def _cached_until(self, tokens: Sequence[int], end: int) -> int:
        return self._base + common_length(self._cached, tokens[self._base : end], end)

    def _go_back(self, position: int, earliest: int, tokens: Sequence[int], end: int) -> int:
        """Leaves the cache ready for rows up to `end`, and gives the first of them."""
        is_full = end - self._base + OUTPUT_ROWS > DRAFT_CONTEXT
        if not self._cached or position < max(earliest, self._base) or is_full:
            position = self._base = earliest
        self._context.remove(0, position - self._base)
        self._cached[position - self._base :] = tokens[position:end]
        return position


class ChainDrafter(StateDrafter):
    """An MTP layer or EAGLE-3, which reads each token with the state of the position before it.

    For a draft token that state is the drafter's own last output. Such rows are computed again once
    the model's state has come.
    """

    def __init__(self, context: native.DraftContext) -> None:
        self._is_mtp = context.reader.kind == "mtp"
        self._zeros = np.zeros(context.width, np.float32)
        self._exact_end = 0  # Rows before this position were made from the model's own states.
        self._outputs: dict[int, Logits] = {}  # Its latest states, by position.
        super().__init__(context)

    def _logits(self, tokens: Sequence[int]) -> Logits | None:
        if (known := self._known(tokens)) is None:
            return None
        first, last = self._first, len(tokens) - 1
        position = self._cached_until(tokens, last)
        if self._exact_end <= known or (position > known and position - 1 not in self._outputs):
            position = min(position, self._exact_end, known)
        # An MTP layer reads the text's first token too, with zeros.
        earliest = first if self._is_mtp and first == 0 else first + 1
        position = self._go_back(position, earliest, tokens, len(tokens))
        self._outputs = {at: own for at, own in self._outputs.items() if known <= at < position}
        while True:
            started_s = time.perf_counter()
            if position <= known:
                # The row that gives logits runs alone, since EAGLE-3 gives a batch's first row's.
                end = max(position + 1, min(known + 1, last, position + OUTPUT_ROWS))
                before = range(position - 1 - first, end - 1 - first)
                states = [self._states[at] if at >= 0 else self._zeros for at in before]
                if not self._is_mtp:
                    states = self._context.encode(states)
                self._exact_end = end
            else:
                end, states = position + 1, [self._outputs[position - 1]]
            logits, self._outputs[end - 1] = self._context.run_layer(
                position - self._base, tokens[position:end], states, logits=end > last
            )
            if logits is not None:
                self._decode_s.observe(time.perf_counter() - started_s)
                return logits
            position = end


class BlockDrafter(StateDrafter):
    """DFlash or DSpark, which guesses a whole block from the states and the token after them."""

    def __init__(self, context: native.DraftContext) -> None:
        self._block: tuple[int, Logits] | None = None  # With the token that it follows.
        super().__init__(context)

    def _logits(self, tokens: Sequence[int]) -> Logits | None:
        if (known := self._known(tokens)) is None:
            return None
        position = self._cached_until(tokens, known)
        is_current = self._cached and position == known == self._base + len(self._cached)
        if not (is_current and self._block and self._block[0] == tokens[known]):
            position = self._go_back(position, self._first, tokens, known)
            for start in range(position, known, OUTPUT_ROWS):
                rows = slice(start - self._first, min(known, start + OUTPUT_ROWS) - self._first)
                self._context.add_states(start - self._base, self._states[rows])
            started_s = time.perf_counter()
            self._block = tokens[known], self._context.run_block(known - self._base, tokens[known])
            self._decode_s.observe((time.perf_counter() - started_s) / _USUAL_DRAFTS)
        ahead, logits = len(tokens) - 1 - known, self._block[1]
        return logits[ahead] if ahead < len(logits) else None
