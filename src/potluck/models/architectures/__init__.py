"""One reviewed rule for each architecture that can be split. Any other runs whole.

A rule describes the pinned libllama. Read its source again when the pin moves.
"""

from collections.abc import Mapping

from potluck.models.architectures.deepseek2 import DeepSeek2
from potluck.models.architectures.embedding import embeds
from potluck.models.architectures.gemma import Gemma3, Gemma4
from potluck.models.architectures.glm4moe import Glm4Moe
from potluck.models.architectures.gpt_oss import GptOss
from potluck.models.architectures.granite import Granite
from potluck.models.architectures.layout import OUTPUT, OUTPUT_NORM, TABLE, Layout
from potluck.models.architectures.qwen35 import Qwen35
from potluck.models.architectures.rule import Rule
from potluck.models.architectures.smollm3 import SmolLM3

RULES: Mapping[str, Rule] = {
    "deepseek2": DeepSeek2(),
    "gemma3": Gemma3(),
    "gemma4": Gemma4(),
    "glm4moe": Glm4Moe(),
    "gpt-oss": GptOss(),
    "granite": Granite(),
    "llama": Rule(),
    "mistral3": Rule(),
    "phi3": Rule(),  # libllama ignores its sliding window.
    "qwen2": Rule(),
    "qwen3": Rule(),
    "qwen35": Qwen35(),
    "qwen35moe": Qwen35(),
    "qwen3moe": Rule(),
    "smollm3": SmolLM3(),
}

HEAD_TENSORS = (OUTPUT_NORM, OUTPUT, "output.bias", "output.scale", "output.input_scale")


def legal_cuts(model: Layout) -> tuple[int, ...]:
    """None, unless the model has a rule and nothing that its rule wasn't written for."""
    rule = RULES.get(model.header.architecture)
    if rule is None or embeds(model.header):
        return ()
    known = {TABLE, *HEAD_TENSORS, *rule.rope_tensors(model, 0, model.layer_count)}
    # Hadamard-rotated weights are listed by name in the metadata, and the table's rows are rotated.
    rotated = "prism.hadamard.version" in model.header.metadata
    if rotated or not known.issuperset(model.globals) or model.table.dims[0] != model.width:
        return ()
    return tuple(rule.cuts(model))


def head_holds_table(model: Layout) -> bool:
    """Whether the head of a split model must load the token table beside its output matrix."""
    rule = RULES.get(model.header.architecture)
    if rule is None or OUTPUT not in model.globals:
        return False
    return not rule.ties_output or "output.scale" in model.globals
