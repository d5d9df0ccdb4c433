"""config.json: which model this is, its sizes, and the GGUF metadata that says the same."""

from typing import Annotated

from gguf.constants import GGUFValueType
from msgspec import UNSET, Meta, Struct, UnsetType

from potluck.core.errors import BadModelError
from potluck.models.convert.documents import FETCH_AGAIN, USE_GGUF, read_json
from potluck.models.convert.rope import Count, Positive, Rope, RopeSettings, translate
from potluck.models.files import Files
from potluck.models.gguf.header import Single, Value

MAX_HEAD_DIM = 1024
MAX_WIDTH = 1 << 20

_NAME = "config.json"
Width = Annotated[int, Meta(gt=0, le=MAX_WIDTH)]
Layers = Annotated[int, Meta(gt=0, le=512)]  # libllama's own limit.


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
    quant_method: str = "an unnamed method"


class _Identity(Struct):
    """Read first, so that a foreign model is refused by name and not for a missing size."""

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


class Config(Struct, frozen=True):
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
        counts = {
            "block_count": self.layers,
            "context_length": self.context_tokens,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "vocab_size": self.vocabulary_size,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
        }
        values: dict[str, Value] = {
            key: Single(GGUFValueType.UINT32.value, count) for key, count in counts.items()
        }
        values["attention.layer_norm_rms_epsilon"] = Single(
            GGUFValueType.FLOAT32.value, self.norm_epsilon
        )
        values |= self.rope.metadata
        return {
            "general.architecture": Single(GGUFValueType.STRING.value, self.architecture),
            **{f"{self.architecture}.{key}": value for key, value in values.items()},
        }


def read_config(files: Files, model_type: str) -> Config:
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
    return Config(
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
    rope = translate(scaling, theta or settings.rope_theta, head_dim, context_tokens)
    if rope.divisors and family.architecture != "llama":
        raise BadModelError(
            f"libllama has no llama3 rope scaling for {family.architecture}. Choose another model."
        )
    return rope
