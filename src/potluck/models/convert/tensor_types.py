"""Chooses each tensor's ggml type as llama.cpp's own quantiser would."""

from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Type

from potluck.models.convert.bert import Bert
from potluck.models.convert.config import ModelConfig
from potluck.models.convert.mapping import TensorMapping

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
# A K-quant's block is 256 values. A row that doesn't divide into those gets the type beside it.
_FOR_NARROW_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}

QUANTS = tuple(_MAIN_TYPE)
DEFAULT_QUANT = "Q8_0"
FLOAT_TYPES = frozenset({Type.F32, Type.F16, Type.BF16})
TENSOR_TYPES = frozenset({*_MAIN_TYPE.values(), *_FOR_NARROW_ROWS.values()})

# These matrices are small and sensitive, or libllama's kernels take them only as F32.
_KEPT_AS_F32 = (
    "position_embd",
    "patch_embd",
    "token_types",
    "ffn_gate_inp",
    "ssm_conv1d",
    "ssm_norm",
)


def tensor_types(
    mappings: list[TensorMapping], quant: str, config: ModelConfig | Bert
) -> dict[str, Type]:
    names = [mapping.name for mapping in mappings]
    main = _MAIN_TYPE[quant]
    wanted = dict.fromkeys(names, main)
    if main not in FLOAT_TYPES and main != Type.Q8_0:
        wanted["output.weight" if "output.weight" in wanted else "token_embd.weight"] = Type.Q6_K
    if quant.endswith("_K_M"):
        values = [name for name in names if name.endswith((".attn_v.weight", ".attn_qkv.weight"))]
        for number, name in enumerate(values):
            if _is_sensitive(number, len(values)):
                wanted[name] = Type.Q6_K
            elif _is_70b(config):
                wanted[name] = Type.Q5_K
        for name in names:
            if ".ffn_down" in name and _is_sensitive(int(name.split(".")[1]), config.layers):
                wanted[name] = Type.Q6_K
    return {mapping.name: _possible_type(mapping, wanted[mapping.name]) for mapping in mappings}


def projector_type(mapping: TensorMapping) -> Type:
    """A vision encoder is small and loses much by quantisation, so it has one type."""
    return _possible_type(mapping, Type.F16)


def _possible_type(mapping: TensorMapping, wanted: Type) -> Type:
    if mapping.mxfp4:
        return Type.MXFP4
    role, suffix = mapping.name.split(".")[-2:]
    is_kept = role in _KEPT_AS_F32 or mapping.name.startswith("cls.")
    if len(mapping.shape) == 1 or suffix != "weight" or is_kept:
        return Type.F32
    for candidate in (wanted, _FOR_NARROW_ROWS.get(wanted, wanted)):
        if mapping.shape[-1] % GGML_QUANT_SIZES[candidate][0] == 0:
            return candidate
    return Type.F16


def _is_sensitive(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    middle = range(layers // 8, 7 * layers // 8)
    return layer not in middle or layer in middle[2::3]


def _is_70b(config: ModelConfig | Bert) -> bool:
    """llama.cpp spends a little more on the small value matrices of the models that it calls so."""
    grouped_llama = config.architecture == "llama" and config.heads != config.kv_heads
    return config.layers == 80 and (grouped_llama or config.architecture == "qwen2")
