"""Granite: libllama scales whatever enters the first layer, so no stage may keep that key."""

from collections.abc import Iterable

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Keys, Rule


class Granite(Rule):
    def cuts(self, model: Layout) -> Iterable[int]:
        # A vision model's input rows are wider than its layers' and feed several of them.
        return () if model.has("deepstack_mapping") else super().cuts(model)

    def keys(self, model: Layout, first: int, end: int) -> Keys:
        return {"embedding_scale": None}

    def embedding_scale(self, model: Layout) -> float:
        return model.header.get_float("{arch}.embedding_scale", 0.0) or 1.0
