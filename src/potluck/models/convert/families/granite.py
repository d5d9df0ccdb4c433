"""Granite: dense, with experts, and 4.0, in which most layers may be Mamba-2."""

from collections.abc import Container, Iterator
from typing import Annotated

from gguf.constants import GGUFValueType
from msgspec import Meta

from potluck.models.convert import config
from potluck.models.convert.families.llama import Llama
from potluck.models.convert.mapping import TensorMapping, gate_and_up, linear
from potluck.models.convert.rope import Positive
from potluck.models.convert.transform import Transform
from potluck.models.gguf.header import Array

_SharedWidth = Annotated[int, Meta(ge=0, le=config.MAX_WIDTH)]

# transformers has these names in memory, and can be asked to save them.
_PUBLISHED_NAMES = {
    ".experts.gate_up_proj": ".input_linear.weight",
    ".experts.down_proj": ".output_linear.weight",
    ".router.weight": ".router.layer.weight",
}


class Granite(Llama):
    """Llama with a multiplier on the embeddings, attention, residuals and logits."""

    ARCHITECTURE = "granite"
    ROPE_SCALINGS = config.ModelConfig.ROPE_SCALINGS

    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def _own_metadata(self) -> config.Metadata:
        return {
            "attention.scale": self.attention_multiplier,
            "embedding_scale": self.embedding_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }


class GraniteMoe(Granite):
    """Routed experts, a shared one, or both. Gate and up are the halves of one matrix."""

    ARCHITECTURE = "granitemoe"

    num_local_experts: config.Experts = 8
    num_experts_per_tok: config.Experts = 2
    shared_intermediate_size: _SharedWidth = 0

    def text_name(self, name: str) -> str:
        for ending, published in _PUBLISHED_NAMES.items():
            name = name.replace(ending, published)
        return name

    def _supported(self) -> dict[str, bool]:
        has_ffn = bool(self.num_local_experts or self.shared_intermediate_size)
        return super()._supported() | {"num_local_experts": has_ffn}

    def _own_metadata(self) -> config.Metadata:
        values, shared = super()._own_metadata(), self.shared_intermediate_size
        if not self.num_local_experts:
            return values | {"feed_forward_length": shared}
        values["expert_shared_feed_forward_length"] = shared
        return values | config.expert_metadata(self.num_local_experts, self.num_experts_per_tok)

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        if experts := self.num_local_experts:
            router_shape = (experts, self.hidden_size)
            yield from linear("block_sparse_moe.router.layer", "ffn_gate_inp", router_shape)
            yield from self._joined("block_sparse_moe", "_exps", self.intermediate_size, experts)
        if shared := self.shared_intermediate_size:
            yield from self._joined("shared_mlp", "_shexp" if experts else "", shared)

    def _joined(self, source: str, ending: str, ffn: int, *stack: int) -> Iterator[TensorMapping]:
        width, name = self.hidden_size, f"ffn_{{}}{ending}.weight"
        shape = (*stack, ffn, width)
        yield from gate_and_up(f"{source}.input_linear.weight", name, shape, ffn * width)
        yield from linear(f"{source}.output_linear", f"ffn_down{ending}", (*stack, width, ffn))


class GraniteHybrid(GraniteMoe):
    """Granite 4.0. One with only attention is an earlier Granite to libllama."""

    shared_intermediate_size: _SharedWidth = 1024
    position_embedding_type: str | None = None
    mamba_n_heads: config.Width = 128
    mamba_n_groups: config.Width = 1
    mamba_d_state: config.Width = 256
    mamba_d_conv: config.Width = 4
    mamba_expand: config.Width = 2
    mamba_conv_bias: bool = True
    time_step_limit: tuple[float, object] | None = None

    @property
    def architecture(self) -> str:
        if any(self._mamba_layers()):
            return "granitehybrid"
        return "granitemoe" if self.num_local_experts else "granite"

    def _mamba_layers(self) -> list[bool]:
        # No period ends within the model, since every layer is Mamba by default.
        return self._layers_of_type(("mamba", "linear_attention"), self.layers + 1)

    def _supported(self) -> dict[str, bool]:
        if self.architecture == "granitemoe":
            has_rope = self.position_embedding_type == "rope"
            return super()._supported() | {"position_embedding_type": has_rope}
        if self.architecture == "granite":
            return super()._supported()
        least, most = self.time_step_limit or (0, None)  # JSON has no number for infinity.
        return super()._supported() | {
            "layer_types": not all(self._mamba_layers()),
            "mamba_expand": self.mamba_expand == 2,
            "mamba_n_heads": 2 * self.hidden_size % self.mamba_n_heads == 0,
            "mamba_n_groups": self.mamba_n_heads % self.mamba_n_groups == 0,
            "time_step_limit": least == 0 and not isinstance(most, int | float),
        }

    def _own_metadata(self) -> config.Metadata:
        values = super()._own_metadata()
        values["rope.scaling.finetuned"] = self.position_embedding_type == "rope"  # Rope's switch.
        if self.architecture != "granitehybrid":
            return values
        kv_heads = [0 if is_mamba else self.kv_heads for is_mamba in self._mamba_layers()]
        return values | {
            "attention.head_count_kv": Array.of(GGUFValueType.INT32, kv_heads),
            "ssm.conv_kernel": self.mamba_d_conv,
            "ssm.inner_size": 2 * self.hidden_size,
            "ssm.state_size": self.mamba_d_state,
            "ssm.time_step_rank": self.mamba_n_heads,
            "ssm.group_count": self.mamba_n_groups,
        }

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        if not self._mamba_layers()[layer]:
            yield from super()._attention(layer)
            return
        width, inner = self.hidden_size, 2 * self.hidden_size
        heads, groups, kernel = self.mamba_n_heads, self.mamba_n_groups, self.mamba_d_conv
        channels = inner + 2 * groups * self.mamba_d_state
        yield from linear("mamba.in_proj", "ssm_in", (inner + channels + heads, width))
        yield from linear("mamba.out_proj", "ssm_out", (width, inner))
        yield TensorMapping("mamba.dt_bias", "ssm_dt.bias", (heads,))
        if self.mamba_conv_bias:
            yield TensorMapping("mamba.conv1d.bias", "ssm_conv1d.bias", (channels,))
        for source, name, shape, stored_shape in (
            ("conv1d.weight", "ssm_conv1d.weight", (channels, kernel), (channels, 1, kernel)),
            ("norm.weight", "ssm_norm.weight", (groups, inner // groups), (inner,)),
            ("D", "ssm_d", (heads, 1), (heads,)),
        ):
            yield TensorMapping(f"mamba.{source}", name, shape, stored_shape=stored_shape)
        decay = Transform(function="negative_exp")
        yield TensorMapping("mamba.A_log", "ssm_a", (heads, 1), 0, decay, (heads,))
