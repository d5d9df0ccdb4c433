"""Drafting with the model's own layer for multi-token prediction (MTP), which the head holds."""

import time
from collections.abc import Sequence

import numpy as np

from potluck.core.memory import BATCH_ROWS, DRAFT_CONTEXT, MTP_STATES
from potluck.engine import native
from potluck.scheduler.kv_cache import common_length
from potluck.scheduler.sampling import Logits
from potluck.stage.drafters.base import TimedDrafter


class MtpDrafter(TimedDrafter):
    """The layer reads a token with the hidden state of the position before it.

    That state is the model's own where a batch has returned it. For a draft token it is the
    layer's last output, and such rows are computed again once the model's has come. The layer's
    cache starts at the earliest state that is still kept, so a cached prefix costs it nothing.
    """

    def __init__(self, layer: native.MtpContext) -> None:
        super().__init__()
        self._layer = layer
        self._zeros = np.zeros(layer.width, np.float32)
        self._request = ""
        self._first = 0  # The position of the first state that is kept.
        self._state_tokens: list[int] = []
        self._states: list[Logits] = []
        self._base = 0  # The position of the first row in the layer's cache.
        self._cached: list[int] = []
        self._exact_end = 0  # Rows before this position were made from the model's own states.
        self._outputs: dict[int, Logits] = {}  # The layer's latest states, by position.
        for position in range(2):  # The first call pays for page faults.
            started_s = time.perf_counter()
            layer.run_layer(position, [0], [self._zeros], logits=True)
        self._decode_s.observe(time.perf_counter() - started_s)
        layer.remove(0, 0)

    def observe(
        self, request: str, start: int, tokens: Sequence[int], states: list[Logits]
    ) -> None:
        """Takes the rows that a batch has just computed for the request that it follows."""
        if request != self._request or not 0 <= start - self._first <= len(self._states):
            self._request, self._first = request, start
            self._cached.clear()
        self._state_tokens[start - self._first :] = tokens
        self._states[start - self._first :] = states
        if (excess := len(self._states) - MTP_STATES) > 0:
            del self._state_tokens[:excess], self._states[:excess]
            self._first += excess

    def _logits(self, tokens: Sequence[int]) -> Logits | None:
        first, last = self._first, len(tokens) - 1
        known = first + common_length(self._state_tokens, tokens[first:last], len(tokens))
        earliest = first + bool(first)  # The text's first token is read with zeros.
        if known == first or last - known > BATCH_ROWS:
            return None
        position = self._base + common_length(self._cached, tokens[self._base : last], last)
        if self._exact_end <= known or (position > known and position - 1 not in self._outputs):
            position = min(position, self._exact_end, known)
        if (
            not self._cached
            or position < max(earliest, self._base)
            or last - self._base >= DRAFT_CONTEXT
        ):
            position = self._base = earliest
        self._layer.remove(0, position - self._base)
        self._cached[position - self._base :] = tokens[position:]
        self._outputs = {at: own for at, own in self._outputs.items() if known <= at < position}
        while True:
            started_s = time.perf_counter()
            if position <= known:
                end = self._exact_end = min(known + 1, position + BATCH_ROWS)
                before = range(position - 1 - first, end - 1 - first)
                states = [self._states[at] if at >= 0 else self._zeros for at in before]
            else:
                end, states = position + 1, [self._outputs[position - 1]]
            logits, self._outputs[end - 1] = self._layer.run_layer(
                position - self._base, tokens[position:end], states, logits=end > last
            )
            if logits is not None:
                if len(states) == 1:
                    self._decode_s.observe(time.perf_counter() - started_s)
                return logits
            position = end
