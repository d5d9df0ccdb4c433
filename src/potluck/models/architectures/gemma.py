"""Gemma 3 and Gemma 4."""

import math
from collections.abc import Iterable

from gguf.constants import GGMLQuantizationType

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Keys, SlidingRule, uint32

_QUERY_NORM = "attn_q_norm.weight"
_SHARED_LAYERS = "attention.shared_kv_layers"
_LAYERS_OF_27B = 62


class _Gemma(SlidingRule):
    """What the rules for Gemma 3 and Gemma 4 share."""

    period = 6

    def embedding_scale(self, model: Layout) -> float:
        return math.sqrt(model.width)


class Gemma3(_Gemma):
    """libllama picks the queries' scale from the layer count, and no key overrides it.

    Where a stage would get another scale than its model, the ratio goes into the query norm's
    weights. That is the same arithmetic in another order: it is equal bit for bit only when the
    ratio is a power of two, and otherwise to within float32 rounding.
    """

    def cuts(self, model: Layout) -> Iterable[int]:
        norms = (layer.get(_QUERY_NORM) for layer in model.layers)
        if all(norm is not None and norm.type == GGMLQuantizationType.F32 for norm in norms):
            return super().cuts(model)
        return ()

    def tensor_factors(self, model: Layout, first: int, end: int) -> dict[str, float]:
        width_per_head = max(1, model.width // max(1, model.per_layer("attention.head_count")[0]))
        key_length = model.size("attention.key_length", width_per_head, low=1)

        def scale(layer_count: int) -> float:
            return 1 / math.sqrt(width_per_head if layer_count == _LAYERS_OF_27B else key_length)

        ratio = scale(model.layer_count) / scale(end - first)
        return {} if ratio == 1 else {_QUERY_NORM: ratio}


class Gemma4(_Gemma):
    """The rule for Gemma 4."""

    def cuts(self, model: Layout) -> Iterable[int]:
        if model.size("embedding_length_per_layer_input", 0):
            return ()  # Every layer looks up the token's id, which a stage isn't sent.
        cached = self.cached_layers(model)
        if cached < model.layer_count:  # The rest read the caches of the last two of these.
            return range(1, cached - 1)
        return super().cuts(model)

    def cached_layers(self, model: Layout) -> int:
        return model.layer_count - model.size(_SHARED_LAYERS, 0, high=model.layer_count - 2)

    def keys(self, model: Layout, first: int, end: int) -> Keys:
        shared = model.size(_SHARED_LAYERS, 0) if end == model.layer_count else 0
        return super().keys(model, first, end) | {_SHARED_LAYERS: uint32(shared)}

    def needs_spare_layer(self, model: Layout, first: int, end: int) -> bool:
        # libllama aborts on a Gemma 4 of fewer than two layers.
        return end - first == 1 or super().needs_spare_layer(model, first, end)

    def rope_tensors(self, model: Layout, first: int, end: int) -> tuple[str, ...]:
        # Only full-attention layers load it, and libllama refuses a file with an unused tensor.
        return () if all(self.sliding(model)[first:end]) else ("rope_freqs.weight",)
