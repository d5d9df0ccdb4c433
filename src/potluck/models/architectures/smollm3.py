"""SmolLM3: every fourth layer has no RoPE, by its index, and no key says otherwise."""

from collections.abc import Iterable

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Rule

_PERIOD = 4


class SmolLM3(Rule):
    """The rule for SmolLM3."""

    def cuts(self, model: Layout) -> Iterable[int]:
        # After the last layer without RoPE there is no pattern left to keep in step with.
        patterned = model.layer_count - model.layer_count % _PERIOD
        return (cut for cut in super().cuts(model) if cut % _PERIOD == 0 or cut > patterned)
