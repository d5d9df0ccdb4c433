"""Phi-3, Phi-3.5 and Phi-4, which libllama takes with their projections joined as they are."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from potluck.models.convert.config import Epsilon, ModelConfig
from potluck.models.convert.mapping import TensorMapping, linear
from potluck.models.convert.rope import Count, RopeSettings


class Phi3(ModelConfig):
    """One matrix makes queries, keys and values, and another is both gate and up."""

    ARCHITECTURE = "phi3"
    DEFAULT_CONTEXT_TOKENS = 4096
    ROPE_SCALINGS = ("longrope",)
    PARTIAL_ROPE = True

    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Count | None = None
    original_max_position_embeddings: Count = 4096

    def _supported(self) -> dict[str, bool]:
        return super()._supported() | {"head_dim": self.head_size * self.heads == self.hidden_size}

    def _rope_settings(self) -> RopeSettings:
        settings = super()._rope_settings()
        kind = "longrope" if settings.kind in ("su", "yarn") else settings.kind  # Its older names.
        original_tokens = self.original_max_position_embeddings
        return replace(settings, rope_type=kind, original_max_position_embeddings=original_tokens)

    def _window(self) -> int | None:
        return self.sliding_window

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        width, keys = self.hidden_size, self.kv_heads * self.head_size
        yield from linear("self_attn.qkv_proj", "attn_qkv", (width + 2 * keys, width))
        yield from linear("self_attn.o_proj", "attn_output", (width, width))

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        width, ffn = self.hidden_size, self.intermediate_size
        yield from linear("mlp.gate_up_proj", "ffn_up", (2 * ffn, width))
        yield from linear("mlp.down_proj", "ffn_down", (width, ffn))
