"""Rotary position scaling, from config.json's terms to libllama's."""

import math
from typing import Annotated

from gguf.constants import GGUFValueType
from msgspec import Meta, Struct

from potluck.core.errors import BadModelError
from potluck.models.convert.documents import FETCH_AGAIN, USE_GGUF
from potluck.models.gguf.header import Single, Value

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


class Rope(Struct, frozen=True):
    metadata: dict[str, Value]  # Keys lack the architecture's prefix.
    context_tokens: int
    divisors: tuple[float, ...] = ()  # One for each frequency: the tensor rope_freqs.


def translate(settings: RopeSettings, theta: float, head_dim: int, context_tokens: int) -> Rope:
    kind = (settings.rope_type or settings.type or "default").lower()
    metadata: dict[str, Value] = {
        "rope.freq_base": Single(GGUFValueType.FLOAT32.value, theta),
        "rope.dimension_count": Single(GGUFValueType.UINT32.value, head_dim),
    }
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
    metadata["rope.scaling.type"] = Single(GGUFValueType.STRING.value, kind)
    metadata["rope.scaling.factor"] = Single(GGUFValueType.FLOAT32.value, factor)
    if kind == "linear":
        return Rope(metadata, context_tokens)
    metadata["rope.scaling.original_context_length"] = Single(
        GGUFValueType.UINT32.value, original_tokens
    )
    metadata["rope.scaling.attn_factor"] = Single(
        GGUFValueType.FLOAT32.value, _yarn_extra_gain(settings, factor)
    )
    stretched_tokens = min(int(original_tokens * factor), (1 << 31) - 1)
    return Rope(metadata, max(context_tokens, stretched_tokens))


def _llama3_divisors(
    settings: RopeSettings, factor: float, theta: float, head_dim: int, original_tokens: int
) -> tuple[float, ...]:
    """Pairs that turn often within the original context keep their speed; the slowest lose most."""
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
