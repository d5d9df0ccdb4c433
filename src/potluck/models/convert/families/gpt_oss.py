"""gpt-oss, with its experts in MXFP4 as published, or in floats."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from potluck.models.convert import config
from potluck.models.convert.mapping import TensorMapping, gate_and_up, linear
from potluck.models.convert.rope import Count, Positive, RopeSettings

_DEFAULT_ROPE = RopeSettings("yarn", factor=32.0, original_max_position_embeddings=4096)


class GptOss(config.ModelConfig):
    """Every projection has a bias, and the rows of gate and up alternate in one tensor."""

    ARCHITECTURE = "gpt-oss"
    DEFAULT_CONTEXT_TOKENS = 131_072
    FFN_NORM = "post_attention_norm"

    num_key_value_heads: config.Width | None = 8
    head_dim: config.Width | None = 64
    rms_norm_eps: config.Epsilon = 1e-5
    rope_theta: Positive = 150_000.0
    sliding_window: Count | None = 128
    num_local_experts: config.Experts = 128
    num_experts_per_tok: config.Experts = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def _supported(self) -> dict[str, bool]:
        return {
            "swiglu_alpha": self.swiglu_alpha == 1.702,
            "swiglu_limit": self.swiglu_limit == 7,
            "tie_word_embeddings": not self.tied,
            "sliding_window": self.sliding_window is not None,
        }

    def _rope_settings(self) -> RopeSettings:
        # libllama always rounds the ends of YaRN's ramp, which this model doesn't ask for. Every
        # GGUF file of it runs that way, so it is not refused.
        return replace(self.rope_scaling or self.rope_parameters or _DEFAULT_ROPE, truncate=True)

    def _own_metadata(self) -> config.Metadata:
        sliding = self._layers_of_type(("sliding_attention",), period=2)
        return config.expert_metadata(self.num_local_experts, self.num_experts_per_tok) | {
            "expert_feed_forward_length": self.intermediate_size,
            "attention.sliding_window": self.sliding_window or 0,
            "attention.sliding_window_pattern": config.flags(sliding),
        }

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        yield from self._projections(qkv_bias=True, output_bias=True)
        yield TensorMapping("self_attn.sinks", "attn_sinks.weight", (self.heads,))

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        experts, width, ffn = self.num_local_experts, self.hidden_size, self.intermediate_size
        gate_up, down = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        yield from linear("mlp.router", "ffn_gate_inp", (experts, width), bias=True)
        yield from gate_and_up(f"{gate_up}_bias", "ffn_{}_exps.bias", (experts, ffn), 1)
        yield TensorMapping(f"{down}_bias", "ffn_down_exps.bias", (experts, width))
        for mapping in (
            *gate_and_up(gate_up, "ffn_{}_exps.weight", (experts, ffn, width), width),
            TensorMapping(down, "ffn_down_exps.weight", (experts, width, ffn)),
        ):
            if f"model.layers.0.{down}_blocks" in stored:
                yield replace(mapping, mxfp4=True)
            else:
                _, rows, columns = mapping.stored_shape or mapping.shape
                transform = replace(mapping.transform, transposed=True)
                yield replace(mapping, transform=transform, stored_shape=(experts, columns, rows))
