"""What a model costs in memory and work, from its header alone.

Weights are counted exactly, from the tensors. Caches follow libllama's formulas for the
architectures that have a rule; for the others they are an estimate from the same keys.
"""

import math
from collections import Counter

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, PoolingType
from msgspec import Struct
from msgspec.structs import replace

from potluck.core.memory import CONTEXT_STEP
from potluck.core.shape import Family, KvType, LayerShape, ModelShape
from potluck.models.architectures import RULES, embedding, head_holds_table, legal_cuts
from potluck.models.architectures.layout import OUTPUT, TABLE, Layout
from potluck.models.architectures.rule import Rule
from potluck.models.gguf.header import Header, TensorInfo, bad_key

_PER_LAYER_TABLE = "per_layer_token_embd.weight"
_BERT_TABLES = (TABLE, "position_embd.weight", "token_types.weight")
_FLASH_HEAD_SIZES = (64, 128, 256)  # Other sizes lack flash attention on some GPUs.
_KV_BLOCK = 32  # A quantised cache needs head sizes that are a multiple of this.
_MAX_CONTEXT = 1 << 30
_MAX_EXPERTS = 1024  # libllama's own limit.

# Tensors that mark a layer as keeping a state for each sequence, and as attending as well.
_RECURRENT = ("ssm_", "shortconv.", "time_mix_")
_ATTENDING = "attn_output."


class _Attention(Struct, frozen=True):
    """The sizes of one layer's attention and cache."""

    heads: int
    key_length: int
    value_length: int
    kv_values: int
    window: int


def shape_of(header: Header) -> ModelShape:
    model = Layout(header)
    _check_usable(model)
    attention = _attention(model)
    experts = model.size("expert_count", 0, high=_MAX_EXPERTS)
    chosen = model.per_layer("expert_used_count", 0)
    if max(chosen) > experts or (experts > 1 and not max(chosen)):
        raise bad_key("expert counts", f"choose {max(chosen)} of {experts}")

    # Tables are only looked up in; every other tensor outside the layers is the head's.
    bert = header.architecture in embedding.BERTS
    tables = _BERT_TABLES if bert else (TABLE,)
    tied = not bert and (OUTPUT not in model.globals or head_holds_table(model))
    apart = (_PER_LAYER_TABLE,) if tied else (_PER_LAYER_TABLE, *tables)
    output_bytes = sum(tensor.nbytes for name, tensor in model.globals.items() if name not in apart)

    indices = range(model.layer_count)
    lengths = [length for a in attention if a.heads for length in (a.key_length, a.value_length)]
    cached = any(a.kv_values for a in attention)
    quantisable = cached and all(length % _KV_BLOCK == 0 for length in lengths)
    kv_types: tuple[KvType, ...] = ("f16", "q8_0", "q4_0") if quantisable else ("f16",)
    shape = ModelShape(
        architecture=header.architecture,
        layers=tuple(_layer(model, i, attention[i], chosen[i], experts) for i in indices),
        cuts=legal_cuts(model),
        width=model.width,
        vocabulary=model.vocabulary,
        trained_context=model.size("context_length", low=1, high=_MAX_CONTEXT),
        family=_family(model),
        output_bytes=output_bytes,
        embedding_bytes=sum(model.globals[name].nbytes for name in tables if name in model.globals),
        tied=tied,
        scratch_row_bytes=max(
            _scratch_row_bytes(model, i, attention[i], chosen[i]) for i in indices
        ),
        kv_types=kv_types,
    )
    return _for_embedding(shape, header, attention) if embedding.embeds(header) else shape


def _for_embedding(shape: ModelShape, header: Header, attention: list[_Attention]) -> ModelShape:
    # libllama pools a batch at a time. That is right in steps only for a decoder's last token.
    in_steps = (
        header.architecture in RULES
        and embedding.is_causal(header)
        and embedding.pooling(header) == PoolingType.LAST
    )
    context = min(shape.trained_context, embedding.MAX_INPUT_TOKENS)
    slow_heads = max(a.heads * (a.key_length not in _FLASH_HEAD_SIZES) for a in attention)
    score_bytes = 0 if in_steps else 4 * slow_heads * (context + CONTEXT_STEP)
    return replace(
        shape,
        embeds=True,
        one_pass=not in_steps,
        trained_context=context,
        # Every row is an output, and libllama keeps room for them all.
        scratch_row_bytes=shape.scratch_row_bytes + 4 * shape.width + score_bytes,
    )


def _check_usable(model: Layout) -> None:
    if not embedding.embeds(model.header):
        if embedding.pooling(model.header):
            raise model.unusable("is for ranking")
        if not embedding.is_causal(model.header):
            raise model.unusable("is a diffusion model, or an encoder that names no pooling type")
    if any(name.startswith("enc.blk.") for name in model.globals):
        raise model.unusable("has a T5 encoder")
    for index, layer in enumerate(model.layers):
        # Nemotron's pruned Llamas have layers that do nothing.
        if not layer and model.header.architecture != "deci":
            raise bad_key(f"layer {index}", "has no tensors, as if a part of the file were missing")


def _attention(model: Layout) -> list[_Attention]:
    heads = model.per_layer("attention.head_count", 0)
    has_groups = model.has("attention.head_count_kv")
    kv_heads = model.per_layer("attention.head_count_kv") if has_groups else heads
    default_length = model.width // max(heads) if any(heads) else 0
    rule = RULES.get(model.header.architecture, Rule())
    sliding, cached_layers = rule.sliding(model), rule.cached_layers(model)
    if model.header.architecture in embedding.ENCODERS:
        cached_layers = 0
    # With latent attention the values are a view of the keys.
    latent = model.size("attention.key_length_mla", 0) > 0

    def length(key: str, index: int) -> int:
        full = model.size(key, default_length)
        return model.size(f"{key}_swa", full) if sliding[index] else full

    layers = []
    for index, layer in enumerate(model.layers):
        if _has_any(layer, _RECURRENT) and not _has_any(layer, (_ATTENDING,)):
            layers.append(_Attention(0, 0, 0, 0, 0))
            continue
        key, value = length("attention.key_length", index), length("attention.value_length", index)
        kv_values = kv_heads[index] * (key if latent else key + value)
        window = model.size("attention.sliding_window") if sliding[index] else 0
        cached = kv_values if index < cached_layers else 0
        layers.append(_Attention(heads[index], key, value, cached, window))
    return layers


def _layer(
    model: Layout, index: int, attention: _Attention, chosen: int, experts: int
) -> LayerShape:
    layer = model.layers[index]
    routed = [tensor for name, tensor in layer.items() if _is_routed(name)]
    expert_bytes = sum(tensor.nbytes for tensor in routed)
    share = (chosen, experts) if experts else (1, 1)
    routed_params = sum(math.prod(tensor.dims) for tensor in routed)
    all_params = sum(math.prod(tensor.dims) for tensor in layer.values())
    # Like an expert that is never chosen, a layer's part of this table is held but hardly read.
    table = model.globals.get(_PER_LAYER_TABLE)
    table_bytes = -(-table.nbytes // model.layer_count) if table else 0
    return LayerShape(
        weight_bytes=sum(tensor.nbytes for tensor in layer.values()) + table_bytes,
        active_params=all_params - routed_params + routed_params * share[0] // share[1],
        kv_values=attention.kv_values,
        attention_params=attention.heads * (attention.key_length + attention.value_length),
        expert_bytes=expert_bytes + table_bytes,
        active_expert_bytes=expert_bytes * share[0] // share[1],
        window=attention.window,
        state_bytes=_state_bytes(model) if _has_any(layer, _RECURRENT) else 0,
    )


def _state_bytes(model: Layout) -> int:
    width = model.width
    if head := model.size("wkv.head_size", 0):
        return 4 * width * (head + model.size("token_shift_count", 2))
    if steps := model.size("shortconv.l_cache", 0):
        return 4 * width * (steps - 1)
    past_steps = max(0, model.size("ssm.conv_kernel", 4) - 1)
    if head := model.size("kda.head_dim", 0):
        return 4 * max(model.per_layer("attention.head_count")) * head * (3 * past_steps + head)
    inner, state = model.size("ssm.inner_size", 0), model.size("ssm.state_size", 0)
    channels = inner + 2 * model.size("ssm.group_count", 0) * state
    return 4 * (past_steps * channels + state * inner)


def _scratch_row_bytes(model: Layout, index: int, attention: _Attention, chosen: int) -> int:
    """libllama reuses one buffer for every layer, and within a layer for its two halves.

    Each half needs its matrices' outputs, and copies of them for norms, rotations and
    activations. The multiples are checked against libllama's log by the tests.
    """
    layer = model.layers[index]
    mixing = feed_forward = 0
    for name, tensor in layer.items():
        if name.endswith(".weight") and len(tensor.dims) > 1:
            outputs = tensor.dims[1] * (chosen if _is_routed(name) else 1)
            if name.startswith("ffn_"):
                feed_forward += outputs
            else:
                mixing += outputs
    mixing = 2 * (mixing + attention.heads * (attention.key_length + attention.value_length))
    if _has_any(layer, _RECURRENT):
        mixing *= 3
    per_layer_inputs = model.size("embedding_length_per_layer_input", 0) * model.layer_count
    return 4 * (8 * model.width + 4 * per_layer_inputs + max(mixing, 7 * feed_forward // 4))


def _family(model: Layout) -> Family:
    params: Counter[Family] = Counter({"f16": 0})
    for layer in model.layers:
        for tensor in layer.values():
            block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(tensor.type)]
            bits = 8 * block_bytes / block
            params["q4" if bits < 6 else "q8" if bits < 16 else "f16"] += math.prod(tensor.dims)
    return params.most_common(1)[0][0]


def _is_routed(name: str) -> bool:
    return "_exps." in name


def _has_any(layer: dict[str, TensorInfo], prefixes: tuple[str, ...]) -> bool:
    return any(name.startswith(prefixes) for name in layer)
