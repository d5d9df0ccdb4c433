"""Which ggml type each tensor gets: the choice that llama.cpp's own quantiser makes."""

from gguf.constants import GGML_QUANT_SIZES, LlamaFileType
from gguf.constants import GGMLQuantizationType as Type

from potluck.models.convert.bert import Bert
from potluck.models.convert.config import Config

_MAIN_TYPE = {
    "F32": Type.F32,
    "F16": Type.F16,
    "BF16": Type.BF16,
    "Q8_0": Type.Q8_0,
    "Q6_K": Type.Q6_K,
    "Q5_K_M": Type.Q5_K,
    "Q4_K_M": Type.Q4_K,
    "Q4_0": Type.Q4_0,
}
_FOR_NARROW_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}

QUANTS = tuple(_MAIN_TYPE)
DEFAULT_QUANT = "Q8_0"
FLOAT_TYPES = frozenset({Type.F32, Type.F16, Type.BF16})
TENSOR_TYPES = frozenset({*_MAIN_TYPE.values(), *_FOR_NARROW_ROWS.values()})


def file_type(quant: str) -> int:
    return LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"].value


def tensor_type(
    name: str, dims: tuple[int, ...], quant: str, config: Config | Bert, output: str
) -> int:
    """`output` names the tensor that makes the logits: the embedding table, if they are tied."""
    main = _MAIN_TYPE[quant]
    if len(dims) == 1 or name in ("position_embd.weight", "token_types.weight"):
        return Type.F32.value
    if main in FLOAT_TYPES:
        return main.value
    wanted = main
    if name == output and main != Type.Q8_0:
        wanted = Type.Q6_K
    elif quant.endswith("_K_M") and name.endswith((".attn_v.weight", ".ffn_down.weight")):
        if _is_sensitive(int(name.split(".")[1]), config.layers):
            wanted = Type.Q6_K
        elif name.endswith(".attn_v.weight") and _is_70b(config):
            wanted = Type.Q5_K
    for candidate in (wanted, _FOR_NARROW_ROWS.get(wanted, wanted)):
        if dims[0] % GGML_QUANT_SIZES[candidate][0] == 0:
            return candidate.value
    return Type.F16.value


def _is_sensitive(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    middle = range(layers // 8, 7 * layers // 8)
    return layer not in middle or layer in middle[2::3]


def _is_70b(config: Config | Bert) -> bool:
    """llama.cpp spends a little more on the small value matrices of the models that it calls so."""
    grouped_llama = config.architecture == "llama" and config.heads != config.kv_heads
    return config.layers == 80 and (grouped_llama or config.architecture == "qwen2")
