"""A model's rotary embedding and its scaling, from transformers' terms to libllama's."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from potluck.core.errors import BadModelError
from potluck.models.convert.safetensors import FETCH_AGAIN
from potluck.models.gguf.header import Scalar

Count = Annotated[int, Meta(gt=0, lt=1 << 31)]
Positive = Annotated[float, Meta(gt=1e-30, lt=1e30)]  # GGUF keeps these as 32-bit floats.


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
    long_factor: tuple[Positive, ...] = ()
    short_factor: tuple[Positive, ...] = ()
    # Gemma 3 has settings for each kind of layer.
    full_attention: "RopeSettings | None" = None
    sliding_attention: "RopeSettings | None" = None

    @property
    def kind(self) -> str:
        return (self.rope_type or self.type or "default").lower()


class Rope(Struct, frozen=True):
    """The rotary embedding in libllama's terms."""

    metadata: dict[str, Scalar]  # The keys lack the architecture's prefix.
    context_tokens: int
    divisors: dict[str, tuple[float, ...]] = {}  # Tensors by name, with a value for each frequency.


def translate_rope(settings: RopeSettings, theta: float, dims: int, context_tokens: int) -> Rope:
    """`dims` is how many of a head's values are rotated."""
    kind = settings.kind
    metadata: dict[str, Scalar] = {"rope.freq_base": theta, "rope.dimension_count": dims}
    # Dynamic scaling does nothing until the trained length is passed, and the context ends there.
    if kind in ("default", "dynamic"):
        return Rope(metadata, context_tokens)
    original_tokens = settings.original_max_position_embeddings or context_tokens
    if kind == "longrope":
        if not len(settings.long_factor) == len(settings.short_factor) == dims // 2:
            raise BadModelError(f"config.json needs {dims // 2} rope factors. {FETCH_AGAIN}")
        stretch = max(settings.factor or context_tokens / original_tokens, 1)
        gain = math.sqrt(1 + math.log(stretch) / math.log(max(original_tokens, 2)))
        metadata["rope.scaling.original_context_length"] = original_tokens
        metadata["rope.scaling.attn_factor"] = settings.attention_factor or gain
        factors = {
            "rope_factors_long.weight": settings.long_factor,
            "rope_factors_short.weight": settings.short_factor,
        }
        return Rope(metadata, context_tokens, factors)
    factor = settings.factor
    if factor is None:
        raise BadModelError(f"config.json's {kind} rope scaling has no factor. {FETCH_AGAIN}")
    if kind == "llama3":
        divisors = _llama3_divisors(settings, factor, theta, dims, original_tokens)
        return Rope(metadata, context_tokens, {"rope_freqs.weight": divisors})
    metadata["rope.scaling.type"] = kind
    metadata["rope.scaling.factor"] = factor
    if kind == "linear":
        return Rope(metadata, context_tokens)
    metadata["rope.scaling.original_context_length"] = original_tokens
    metadata["rope.scaling.attn_factor"] = _yarn_extra_gain(settings, factor)
    stretched_tokens = min(int(original_tokens * factor), (1 << 31) - 1)
    return Rope(metadata, max(context_tokens, stretched_tokens))


def _llama3_divisors(
    settings: RopeSettings, factor: float, theta: float, dims: int, original_tokens: int
) -> tuple[float, ...]:
    """Pairs that rotate often in the original context keep their speed; the slowest lose most."""
    low, high = settings.low_freq_factor, settings.high_freq_factor
    divisors = []
    for pair in range(dims // 2):
        turns = original_tokens * theta ** (-2 * pair / dims) / math.tau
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
