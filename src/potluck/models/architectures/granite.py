"""Granite: libllama scales whatever enters the first layer, so no stage may keep that key."""

from collections.abc import Iterable

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Keys, Rule
from potluck.models.gguf.header import bad_key


class Granite(Rule):
    """The rule for IBM's Granite."""

    def cuts(self, model: Layout) -> Iterable[int]:
        # A vision model's input rows are wider than its layers' and feed several of them.
        return () if model.has("deepstack_mapping") else super().cuts(model)

    def keys(self, model: Layout, first: int, end: int) -> Keys:
        return {"embedding_scale": None}

    def embedding_scale(self, model: Layout) -> float:
        scale = model.header.get_float("{arch}.embedding_scale", 0.0)
        if not abs(scale) < 1e30:
            raise bad_key("embedding scale", f"is {scale}")
        return scale or 1.0
