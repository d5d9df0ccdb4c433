"""Gemma 3, and the text model within the multimodal ones."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from potluck.models.convert.config import Metadata, ModelConfig, Width, flags
from potluck.models.convert.mapping import TensorMapping
from potluck.models.convert.rope import Count, Positive, RopeSettings
from potluck.models.convert.transform import PLUS_ONE

_LAYERS_OF_27B = 62  # libllama knows that model by this, and scales its attention differently.


class Gemma3(ModelConfig):
    """Most layers have a sliding window, and a rotary embedding of their own."""

    ARCHITECTURE = "gemma3"
    DEFAULT_CONTEXT_TOKENS = 131_072
    ROPE_SCALINGS = ("linear",)
    NORM = PLUS_ONE
    FFN_NORM = "post_attention_norm"
    NOT_FOR_TEXT = ("vision_tower.", "multi_modal_projector.")

    vocab_size: Width = 262_208
    num_attention_heads: Width = 8
    num_key_value_heads: Width | None = 4
    head_dim: Width | None = 256
    tie_word_embeddings: bool = True
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    sliding_window_pattern: Count = 6
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = False

    def _supported(self) -> dict[str, bool]:
        is_27b = self.layers == _LAYERS_OF_27B
        scalar = self.hidden_size // self.heads if is_27b else self.head_size
        return {
            "hidden_activation": self.hidden_activation == "gelu_pytorch_tanh",
            "query_pre_attn_scalar": self.query_pre_attn_scalar == scalar,
            "attn_logit_softcapping": self.attn_logit_softcapping is None,
            "use_bidirectional_attention": not self.use_bidirectional_attention,
            "rope_parameters": self._window_rope().kind == "default",
        }

    def _rope_settings(self) -> RopeSettings:
        full = (self.rope_parameters or RopeSettings()).full_attention or RopeSettings()
        scaling = self.rope_scaling or full
        return replace(scaling, rope_theta=scaling.rope_theta or full.rope_theta)

    def _window_rope(self) -> RopeSettings:
        return (self.rope_parameters or RopeSettings()).sliding_attention or RopeSettings()

    def _own_metadata(self) -> Metadata:
        values: Metadata = {"final_logit_softcapping": self.final_logit_softcapping or 0.0}
        sliding = self._layers_of_type(("sliding_attention",), self.sliding_window_pattern)
        if self.sliding_window and any(sliding):
            values |= {
                "attention.sliding_window": self.sliding_window,
                "attention.sliding_window_pattern": flags(sliding),
                "rope.freq_base_swa": self._window_rope().rope_theta or self.rope_local_base_freq,
            }
        return values

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        yield from self._projections()
        yield from self._head_norms()

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        yield self._norm("pre_feedforward_layernorm", "ffn_norm")
        yield from super()._feed_forward(stored)
        yield self._norm("post_feedforward_layernorm", "post_ffw_norm")
