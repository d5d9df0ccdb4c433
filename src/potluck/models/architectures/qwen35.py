"""Qwen 3.5, dense or with experts: recurrent layers follow the index unless they are listed."""

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Keys, Rule, flags

_RECURRENT = "attention.recurrent_layers"


class Qwen35(Rule):
    def keys(self, model: Layout, first: int, end: int) -> Keys:
        if model.has(_RECURRENT):
            recurrent = [bool(flag) for flag in model.per_layer(_RECURRENT)]
        else:
            period = model.size("full_attention_interval", 4, low=1)
            recurrent = [(layer + 1) % period != 0 for layer in range(model.layer_count)]
        return {_RECURRENT: flags(recurrent[first:end])}
