"""DeepSeek 2 and 3, Kimi K2 and GLM 4.7 Flash.

libllama guesses two settings from the layer count and the vocabulary's size. A key overrides the
gating function. Nothing overrides the guess that a model is "lite" and has no query rank, so a
model that has one can't have a stage of such a length.
"""

from collections.abc import Iterable

from gguf.constants import ExpertGatingFuncType

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Keys, Rule, leading_dense_keys, uint32


class DeepSeek2(Rule):
    """The rule for DeepSeek V2 and V3, and for the models that share their architecture."""

    def cuts(self, model: Layout) -> Iterable[int]:
        if not _query_rank(model):
            return super().cuts(model)
        lite = _lite_lengths(model)
        bounds = {0, model.layer_count}
        # No two of 0, 1, 6, 7, 12, 13... are 26 or 27 apart, so taking those first spreads the
        # cuts evenly. In plain order, the first 25 would rule out the next 27.
        for cut in sorted(super().cuts(model), key=lambda cut: cut % 6 > 1):
            if not any(abs(cut - bound) in lite for bound in bounds):
                bounds.add(cut)
        return sorted(bounds)[1:-1]

    def keys(self, model: Layout, first: int, end: int) -> Keys:
        is_glm_flash = model.layer_count in (47, 48) and _vocabulary(model) == 154_880
        guess = ExpertGatingFuncType.SIGMOID if is_glm_flash else ExpertGatingFuncType.SOFTMAX
        return leading_dense_keys(model, first, end) | {
            "attention.q_lora_rank": uint32(_query_rank(model)),
            "expert_gating_func": uint32(model.size("expert_gating_func", 0) or int(guess)),
        }


def _vocabulary(model: Layout) -> int:
    return model.size("vocab_size", model.vocabulary)


def _lite_lengths(model: Layout) -> tuple[int, ...]:
    return (26, 27, 48) if _vocabulary(model) == 128_256 else (26, 27)


def _query_rank(model: Layout) -> int:
    return 0 if model.layer_count in _lite_lengths(model) else model.size("attention.q_lora_rank")
