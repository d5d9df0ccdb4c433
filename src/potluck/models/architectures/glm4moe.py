"""GLM 4.5 and its kin: leading dense layers, and no input but tokens unless M-RoPE is on."""

from gguf.constants import GGUFValueType

from potluck.models.architectures.layout import Layout
from potluck.models.architectures.rule import Keys, Rule, leading_dense_keys
from potluck.models.gguf.header import Array

_SECTIONS = "rope.dimension_sections"


class Glm4Moe(Rule):
    """The rule for GLM 4's mixtures of experts."""

    def keys(self, model: Layout, first: int, end: int) -> Keys:
        keys = leading_dense_keys(model, first, end)
        if not _has_mrope(model):
            # M-RoPE with the same position in each section is the model's own rotation.
            heads = max(1, model.per_layer("attention.head_count")[0])
            key_length = model.size("attention.key_length", model.width // heads)
            pairs = model.size("rope.dimension_count", key_length, low=4) // 2
            keys[_SECTIONS] = Array.of(GGUFValueType.INT32, [pairs - 1, 1, 0, 0])
        return keys


def _has_mrope(model: Layout) -> bool:
    return model.is_list(_SECTIONS) and all(model.header.get_list(f"{{arch}}.{_SECTIONS}")[:2])
