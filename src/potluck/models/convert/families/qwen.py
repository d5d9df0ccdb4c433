"""Qwen 2 and 3, and the text model of Qwen 3.5, in which most layers have linear attention."""

from collections.abc import Container, Iterator

from gguf.constants import GGUFValueType
from msgspec.structs import replace

from potluck.models.convert import config
from potluck.models.convert.mapping import TensorMapping, gate_and_up, linear
from potluck.models.convert.rope import Count
from potluck.models.convert.transform import PLUS_ONE, Tiling, Transform
from potluck.models.gguf.header import Array

# How the rotary pairs are shared between time, height and width. Text has one position for all
# three, so a model's own sections would give the same result.
_ROPE_SECTIONS = Array.of(GGUFValueType.INT32, [11, 11, 10, 0])


class Qwen2(config.ModelConfig):
    """Queries, keys and values have biases."""

    ARCHITECTURE = "qwen2"
    DEFAULT_CONTEXT_TOKENS = 32_768

    num_key_value_heads: config.Width | None = 32

    def _window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        return self._projections(qkv_bias=True)


class Qwen3(Qwen2):
    """Queries and keys have norms, and there are no biases."""

    ARCHITECTURE = "qwen3"

    @property
    def head_size(self) -> int:
        return self.head_dim or 128

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        yield from self._projections()
        yield from self._head_norms()


class Qwen3Moe(Qwen3):
    """Qwen 3 with experts in every layer."""

    ARCHITECTURE = "qwen3moe"

    num_key_value_heads: config.Width | None = 4
    num_experts: config.Experts = 128
    num_local_experts: config.Experts = 0  # transformers 5 saves num_experts under this name.
    num_experts_per_tok: config.Experts = 8
    moe_intermediate_size: config.Width = 768
    norm_topk_prob: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    def _supported(self) -> dict[str, bool]:
        return super()._supported() | {"norm_topk_prob": self.norm_topk_prob}

    def _own_metadata(self) -> config.Metadata:
        experts = self.num_local_experts or self.num_experts
        values = config.expert_metadata(experts, self.num_experts_per_tok)
        return values | {"expert_feed_forward_length": self.moe_intermediate_size}

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        experts = self.num_local_experts or self.num_experts
        return _experts(experts, self.moe_intermediate_size, self.hidden_size, stored)


class Qwen35(config.ModelConfig):
    """Gated DeltaNet layers, with gated attention between them."""

    ARCHITECTURE = "qwen35"
    DEFAULT_CONTEXT_TOKENS = 32_768
    PARTIAL_ROPE = True
    NORM = PLUS_ONE
    FFN_NORM = "post_attention_norm"
    NOT_FOR_TEXT = ("visual.", "mtp.")  # The second is a layer that only drafts tokens.

    num_key_value_heads: config.Width | None = 4
    head_dim: config.Width | None = 256
    partial_rotary_factor: float | None = 0.25
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: config.Width = 4
    linear_key_head_dim: config.Width = 128
    linear_value_head_dim: config.Width = 128
    linear_num_key_heads: config.Width = 16
    linear_num_value_heads: config.Width = 32

    def _linear_layers(self) -> list[bool]:
        return self._layers_of_type(("linear_attention",), self.full_attention_interval)

    def _supported(self) -> dict[str, bool]:
        return super()._supported() | {
            "layer_types": len(set(self._linear_layers())) == 2,
            "linear_value_head_dim": self.linear_value_head_dim == self.linear_key_head_dim,
            "linear_num_value_heads": self.linear_num_value_heads % self.linear_num_key_heads == 0,
        }

    def _own_metadata(self) -> config.Metadata:
        return {
            "rope.dimension_sections": _ROPE_SECTIONS,
            "attention.recurrent_layers": config.flags(self._linear_layers()),
            "ssm.conv_kernel": self.linear_conv_kernel_dim,
            "ssm.inner_size": self.linear_num_value_heads * self.linear_value_head_dim,
            "ssm.state_size": self.linear_key_head_dim,
            "ssm.time_step_rank": self.linear_num_value_heads,
            "ssm.group_count": self.linear_num_key_heads,
        }

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        if not self._linear_layers()[layer]:
            yield from self._projections(per_query=2)  # Each query has its gate beside it.
            yield from self._head_norms()
            return
        width, size, kernel = (
            self.hidden_size,
            self.linear_key_head_dim,
            self.linear_conv_kernel_dim,
        )
        key_heads, heads = self.linear_num_key_heads, self.linear_num_value_heads
        channels = (2 * key_heads + heads) * size
        tiling = Tiling(key_heads, heads // key_heads, size)
        rows = Transform(tiling=tiling)
        columns = Transform(tiling=replace(tiling, columns=True))
        by_head = Transform(tiling=replace(tiling, head_size=1))
        for source, name, shape, transform in (
            ("in_proj_qkv.weight", "attn_qkv.weight", (channels, width), rows),
            ("in_proj_z.weight", "attn_gate.weight", (heads * size, width), rows),
            ("in_proj_a.weight", "ssm_alpha.weight", (heads, width), by_head),
            ("in_proj_b.weight", "ssm_beta.weight", (heads, width), by_head),
            ("out_proj.weight", "ssm_out.weight", (width, heads * size), columns),
            ("dt_bias", "ssm_dt.bias", (heads,), by_head),
            ("A_log", "ssm_a", (heads,), replace(by_head, function="negative_exp")),
        ):
            yield TensorMapping(f"linear_attn.{source}", name, shape, transform=transform)
        yield TensorMapping("linear_attn.norm.weight", "ssm_norm.weight", (size,))
        yield TensorMapping(
            "linear_attn.conv1d.weight",
            "ssm_conv1d.weight",
            (channels, kernel),
            transform=rows,
            stored_shape=(channels, 1, kernel),
        )


class Qwen35Moe(Qwen35):
    """Qwen 3.5 with routed experts, and a shared one that has a gate of its own."""

    ARCHITECTURE = "qwen35moe"

    intermediate_size: config.Width = 1  # No layer is dense, so config.json leaves this out.
    num_key_value_heads: config.Width | None = 2
    num_experts: config.Experts = 256
    num_experts_per_tok: config.Experts = 8
    moe_intermediate_size: config.Width = 512
    shared_expert_intermediate_size: config.Width = 512

    def _own_metadata(self) -> config.Metadata:
        return {
            **super()._own_metadata(),
            **config.expert_metadata(self.num_experts, self.num_experts_per_tok),
            "expert_feed_forward_length": self.moe_intermediate_size,
            "expert_shared_feed_forward_length": self.shared_expert_intermediate_size,
        }

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        width, shared = self.hidden_size, self.shared_expert_intermediate_size
        yield from _experts(self.num_experts, self.moe_intermediate_size, width, stored)
        yield from self._mlp("mlp.shared_expert", "ffn_{}_shexp", shared)
        source, name = "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"
        yield TensorMapping(source, name, (width,), stored_shape=(1, width))


def _experts(count: int, ffn: int, width: int, stored: Container[str]) -> Iterator[TensorMapping]:
    """A layer's experts are saved either as two stacks, or as three matrices each."""
    up_shape, down_shape = (count, ffn, width), (count, width, ffn)
    yield from linear("mlp.gate", "ffn_gate_inp", (count, width))
    if "model.layers.0.mlp.experts.down_proj" in stored:
        source = "mlp.experts.gate_up_proj"
        yield from gate_and_up(source, "ffn_{}_exps.weight", up_shape, ffn * width)
        yield TensorMapping("mlp.experts.down_proj", "ffn_down_exps.weight", down_shape)
    else:
        for role, shape in (("gate", up_shape), ("up", up_shape), ("down", down_shape)):
            yield from linear(f"mlp.experts.{{}}.{role}_proj", f"ffn_{role}_exps", shape)
