"""Qwen 3.5, dense or with experts: libllama aborts unless a stage has layers of both kinds.

Each cut follows a full-attention layer, so a pattern given as an interval stays in step.
"""

from collections.abc import Iterable

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Rule

_RECURRENT = "attention.recurrent_layers"


class Qwen35(Rule):
    """The rule for Qwen 3.5, which mixes recurrent and attention layers."""

    def cuts(self, model: Layout) -> Iterable[int]:
        if model.has(_RECURRENT):
            recurrent = [bool(flag) for flag in model.per_layer(_RECURRENT)]
        else:
            period = model.size("full_attention_interval", 4, low=1)
            recurrent = [(layer + 1) % period != 0 for layer in range(model.layer_count)]
        first = 0
        for cut in super().cuts(model):
            if len(set(recurrent[first:cut])) == len(set(recurrent[cut:])) == 2:
                yield cut
                first = cut
