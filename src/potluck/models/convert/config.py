"""config.json: a model's sizes and rotary scaling as GGUF metadata, and its tensors' names."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from potluck.core.errors import BadModelError
from potluck.models.convert.safetensors import FETCH_AGAIN, USE_GGUF, TensorLocation, read_json
from potluck.models.files import Files
from potluck.models.gguf.header import Scalar, Value, typed_metadata

MAX_HEAD_DIM = 1024
MAX_WIDTH = 1 << 20

_NAME = "config.json"
Count = Annotated[int, Meta(gt=0, lt=1 << 31)]
Positive = Annotated[float, Meta(gt=1e-30, lt=1e30)]  # GGUF keeps these as 32-bit floats.
Width = Annotated[int, Meta(gt=0, le=MAX_WIDTH)]
Layers = Annotated[int, Meta(gt=0, le=512)]  # This is libllama's own limit.


class RopeSettings(Struct, frozen=True):
    """config.json's `rope_parameters`, or its older `rope_scaling`."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    mscale: Annotated[float, Meta(ge=0, lt=1e6)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0, lt=1e6)] | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True


class Rope(Struct, frozen=True):
    """The rotary embedding in libllama's terms."""

    metadata: dict[str, Scalar]  # The keys lack the architecture's prefix.
    context_tokens: int
    divisors: tuple[float, ...] = ()  # One for each frequency: the tensor rope_freqs.


class _Family(Struct, frozen=True):
    """GGUF's name for a model type, and what transformers assumes where config.json is silent."""

    architecture: str
    context_tokens: int
    kv_heads: int | None = None
    head_dim: int | None = None


_FAMILIES = {
    "llama": _Family("llama", 2048),
    "mistral": _Family("llama", 131_072, kv_heads=8),
    "qwen2": _Family("qwen2", 32_768, kv_heads=32),
    "qwen3": _Family("qwen3", 32_768, kv_heads=32, head_dim=128),
}
_DEFAULT_WINDOW_TOKENS = 4096


class _Quantisation(Struct):
    """config.json's `quantization_config`."""

    quant_method: str = "an unnamed method"


class _Identity(Struct):
    """The model's type. It is read first, so that an unsupported model is refused by name."""

    model_type: str = ""
    architectures: list[str] | None = None
    quantization_config: _Quantisation | None = None


class Sizes(Struct):
    """What every architecture's config.json must give."""

    hidden_size: Width
    intermediate_size: Width
    vocab_size: Width
    num_hidden_layers: Layers
    num_attention_heads: Width


class _Settings(Sizes):
    """config.json of a model that generates text."""

    num_key_value_heads: Width | UnsetType | None = UNSET
    head_dim: Width | None = None
    max_position_embeddings: Count | None = None
    rms_norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = _DEFAULT_WINDOW_TOKENS
    use_sliding_window: bool = False
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: float | None = None
    rope_scaling: RopeSettings | None = None
    rope_parameters: RopeSettings | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class ModelConfig(Struct, frozen=True):
    """A text-generating model's configuration, checked and with every default filled in."""

    architecture: str  # GGUF's name for it.
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary_size: int
    context_tokens: int
    norm_epsilon: float
    tied: bool
    attention_bias: bool
    ffn_bias: bool
    rope: Rope
    bos_id: int | None
    end_ids: int | list[int] | None

    def metadata(self) -> dict[str, Value]:
        values: dict[str, Scalar] = {
            "block_count": self.layers,
            "context_length": self.context_tokens,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "vocab_size": self.vocabulary_size,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.norm_epsilon,
        }
        return typed_metadata(f"{self.architecture}.", values | self.rope.metadata)


def read_config(files: Files, model_type: str) -> ModelConfig:
    family = _FAMILIES[model_type]
    settings = read_json(files, _NAME, _Settings)
    heads = settings.num_attention_heads
    stated_kv_heads = settings.num_key_value_heads
    kv_heads = (family.kv_heads if stated_kv_heads is UNSET else stated_kv_heads) or heads
    head_dim = settings.head_dim or family.head_dim or settings.hidden_size // heads
    if heads % kv_heads or head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise BadModelError(
            f"{_NAME} gives {heads} heads and {kv_heads} key-value heads of size {head_dim}, "
            f"which can't be right. {FETCH_AGAIN}"
        )
    if settings.hidden_act not in ("silu", "swish"):
        raise BadModelError(
            f"libllama runs {model_type} only with silu, not {settings.hidden_act!r}. "
            "Choose another model."
        )
    rope = _rope(settings, family, head_dim)
    # libllama has no window for these architectures; within one window that changes nothing.
    windowed = model_type == "mistral" or (model_type != "llama" and settings.use_sliding_window)
    window_tokens = settings.sliding_window if windowed else None
    return ModelConfig(
        architecture=family.architecture,
        layers=settings.num_hidden_layers,
        width=settings.hidden_size,
        ffn_width=settings.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary_size=settings.vocab_size,
        context_tokens=min(rope.context_tokens, window_tokens or rope.context_tokens),
        norm_epsilon=settings.rms_norm_eps,
        tied=settings.tie_word_embeddings,
        attention_bias=model_type == "llama" and settings.attention_bias,
        ffn_bias=model_type == "llama" and settings.mlp_bias,
        rope=rope,
        bos_id=settings.bos_token_id,
        end_ids=settings.eos_token_id,
    )


def read_model_type(files: Files) -> str:
    identity = read_json(files, _NAME, _Identity)
    if identity.quantization_config is not None:
        raise BadModelError(
            f"the weights are already quantised with {identity.quantization_config.quant_method}. "
            "Use the unquantised original, or a GGUF repository of this model."
        )
    model_type = identity.model_type.lower()
    if model_type == "bert":
        return model_type
    if model_type not in _FAMILIES:
        raise BadModelError(
            f"the model type {identity.model_type!r} in {_NAME} can't be converted from "
            f"safetensors (these can: {', '.join(_FAMILIES)}, bert). {USE_GGUF}"
        )
    for name in identity.architectures or ():
        if name.lower() != f"{model_type}forcausallm":
            raise BadModelError(
                f"this is a {name}, not a plain text-generating {model_type} model. {USE_GGUF}"
            )
    return model_type


def _rope(settings: _Settings, family: _Family, head_dim: int) -> Rope:
    scaling = settings.rope_scaling or settings.rope_parameters or RopeSettings()
    if (scaling.partial_rotary_factor or settings.partial_rotary_factor or 1) != 1:
        raise BadModelError(f"a partial rotary embedding can't be converted. {USE_GGUF}")
    # A rope_scaling added by hand to a new-style file leaves theta in rope_parameters.
    theta = scaling.rope_theta or (settings.rope_parameters or scaling).rope_theta
    context_tokens = settings.max_position_embeddings or family.context_tokens
    rope = _translate_rope(scaling, theta or settings.rope_theta, head_dim, context_tokens)
    if rope.divisors and family.architecture != "llama":
        raise BadModelError(
            f"libllama has no llama3 rope scaling for {family.architecture}. Choose another model."
        )
    return rope


def _translate_rope(
    settings: RopeSettings, theta: float, head_dim: int, context_tokens: int
) -> Rope:
    kind = (settings.rope_type or settings.type or "default").lower()
    metadata: dict[str, Scalar] = {"rope.freq_base": theta, "rope.dimension_count": head_dim}
    # Dynamic scaling does nothing until the trained length is passed, and the context ends there.
    if kind in ("default", "dynamic"):
        return Rope(metadata, context_tokens)
    if kind not in ("linear", "yarn", "llama3"):
        raise BadModelError(f"the rope scaling {kind!r} can't be converted. {USE_GGUF}")
    original_tokens = settings.original_max_position_embeddings or context_tokens
    factor = settings.factor
    if factor is None:
        raise BadModelError(f"config.json's {kind} rope scaling has no factor. {FETCH_AGAIN}")
    if kind == "llama3":
        divisors = _llama3_divisors(settings, factor, theta, head_dim, original_tokens)
        return Rope(metadata, context_tokens, divisors)
    metadata["rope.scaling.type"] = kind
    metadata["rope.scaling.factor"] = factor
    if kind == "linear":
        return Rope(metadata, context_tokens)
    metadata["rope.scaling.original_context_length"] = original_tokens
    metadata["rope.scaling.attn_factor"] = _yarn_extra_gain(settings, factor)
    stretched_tokens = min(int(original_tokens * factor), (1 << 31) - 1)
    return Rope(metadata, max(context_tokens, stretched_tokens))


def _llama3_divisors(
    settings: RopeSettings, factor: float, theta: float, head_dim: int, original_tokens: int
) -> tuple[float, ...]:
    """Pairs that rotate often in the original context keep their speed; the slowest lose most."""
    low, high = settings.low_freq_factor, settings.high_freq_factor
    divisors = []
    for pair in range(head_dim // 2):
        turns = original_tokens * theta ** (-2 * pair / head_dim) / math.tau
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        divisors.append(1 / (kept + (1 - kept) / factor))
    return tuple(divisors)


def _yarn_extra_gain(settings: RopeSettings, factor: float) -> float:
    """libllama applies YaRN's usual gain itself, so the file holds only the ratio to that."""
    ramp = (settings.beta_fast or 32, settings.beta_slow or 1, settings.truncate)
    if ramp != (32, 1, True) or factor < 1:
        raise BadModelError(
            "libllama runs this architecture's YaRN only with a factor of at least 1 and the usual "
            "beta_fast, beta_slow and truncate. Remove the rope scaling from config.json to run "
            "the model at its original length."
        )

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    if settings.attention_factor is not None:
        return settings.attention_factor / gain(1)
    if settings.mscale and settings.mscale_all_dim:
        return gain(settings.mscale) / gain(settings.mscale_all_dim) / gain(1)
    return 1.0


class TensorMapping(Struct, frozen=True):
    """One tensor's name in safetensors (`source`) and in GGUF, and the shape it must have."""

    source: str
    name: str
    shape: tuple[int, ...]  # torch's order: the row length last.
    head_rows: int = 0  # See TensorConversion.


def map_tensors(
    config: ModelConfig, stored: Mapping[str, TensorLocation]
) -> dict[TensorMapping, TensorLocation]:
    mappings = list(_mappings(config, has_output=not config.tied or "lm_head.weight" in stored))
    check_mappings(mappings, stored)
    return {mapping: stored[mapping.source] for mapping in mappings}


def shapes_of(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Each tensor's shape, by its name in safetensors."""
    return {m.source: m.shape for m in _mappings(config, has_output=not config.tied)}


def check_mappings(mappings: list[TensorMapping], stored: Mapping[str, TensorLocation]) -> None:
    """Every stored tensor is used, since one left out would change the answers silently."""
    expected = {mapping.source for mapping in mappings}
    # Old models also saved the rotary frequencies, which follow from the configuration.
    extra = [n for n in stored if n not in expected and not n.endswith(".rotary_emb.inv_freq")]
    if extra:
        raise BadModelError(
            f"config.json leaves no place for the tensor {_some(extra)}. {USE_GGUF}"
        )
    if missing := [mapping.source for mapping in mappings if mapping.source not in stored]:
        raise BadModelError(f"the weights lack the tensor {_some(missing)}. {FETCH_AGAIN}")
    for mapping in mappings:
        if (shape := stored[mapping.source].shape) != mapping.shape:
            raise BadModelError(
                f"{mapping.source} has the shape {list(shape)}, but config.json "
                f"calls for {list(mapping.shape)}. {FETCH_AGAIN}"
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _mappings(config: ModelConfig, has_output: bool) -> Iterator[TensorMapping]:
    embedding_shape = (config.vocabulary_size, config.width)
    yield TensorMapping("model.embed_tokens.weight", "token_embd.weight", embedding_shape)
    for layer in range(config.layers):
        for mapping in _layer_mappings(config):
            source, name = f"model.layers.{layer}.{mapping.source}", f"blk.{layer}.{mapping.name}"
            yield TensorMapping(source, name, mapping.shape, mapping.head_rows)
    yield TensorMapping("model.norm.weight", "output_norm.weight", (config.width,))
    if has_output:
        yield TensorMapping("lm_head.weight", "output.weight", embedding_shape)


def _layer_mappings(config: ModelConfig) -> Iterator[TensorMapping]:
    width, ffn = config.width, config.ffn_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    # libllama's llama rotates neighbouring rows; its Qwen rotates halves, as transformers does.
    head_rows = config.head_dim if config.architecture == "llama" else 0
    qkv_bias = config.attention_bias or config.architecture == "qwen2"
    yield TensorMapping("input_layernorm.weight", "attn_norm.weight", (width,))
    yield from linear("self_attn.q_proj", "attn_q", (queries, width), qkv_bias, head_rows)
    yield from linear("self_attn.k_proj", "attn_k", (keys, width), qkv_bias, head_rows)
    yield from linear("self_attn.v_proj", "attn_v", (keys, width), qkv_bias)
    yield from linear("self_attn.o_proj", "attn_output", (width, queries), config.attention_bias)
    if config.architecture == "qwen3":
        yield TensorMapping("self_attn.q_norm.weight", "attn_q_norm.weight", (config.head_dim,))
        yield TensorMapping("self_attn.k_norm.weight", "attn_k_norm.weight", (config.head_dim,))
    yield TensorMapping("post_attention_layernorm.weight", "ffn_norm.weight", (width,))
    yield from linear("mlp.gate_proj", "ffn_gate", (ffn, width), config.ffn_bias)
    yield from linear("mlp.up_proj", "ffn_up", (ffn, width), config.ffn_bias)
    yield from linear("mlp.down_proj", "ffn_down", (width, ffn), config.ffn_bias)


def linear(
    source: str, name: str, shape: tuple[int, ...], bias: bool, head_rows: int = 0
) -> Iterator[TensorMapping]:
    yield TensorMapping(f"{source}.weight", f"{name}.weight", shape, head_rows)
    if bias:
        yield TensorMapping(f"{source}.bias", f"{name}.bias", shape[:1], head_rows)
