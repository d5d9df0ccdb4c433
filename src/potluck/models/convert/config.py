"""config.json of a plain decoder, as GGUF metadata and tensors. Each family changes parts of it."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Annotated, ClassVar

from gguf.constants import GGUFValueType
from msgspec import Meta, Struct
from msgspec.structs import replace

from potluck.core.errors import BadModelError
from potluck.models.convert.mapping import TensorMapping, check_mappings, linear
from potluck.models.convert.rope import Count, Positive, Rope, RopeSettings, translate_rope
from potluck.models.convert.safetensors import FETCH_AGAIN, TensorLocation, UnconvertibleError
from potluck.models.convert.transform import UNCHANGED, Transform
from potluck.models.gguf.header import Array, Scalar, Value, typed_metadata

CONFIG = "config.json"
MAX_HEAD_DIM = 1024
MAX_WIDTH = 1 << 20

Width = Annotated[int, Meta(gt=0, le=MAX_WIDTH)]
Epsilon = Annotated[float, Meta(ge=0, le=1)]
# These two are libllama's own limits.
Layers = Annotated[int, Meta(gt=0, le=512)]
Experts = Annotated[int, Meta(ge=0, le=1024)]

Metadata = dict[str, Scalar | Array]  # The keys lack the architecture's prefix.

# Multimodal models keep the text model under a prefix, which has several spellings.
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)(language|text)_model\.")


class Sizes(Struct, kw_only=True):
    """What every architecture's config.json must give."""

    hidden_size: Width
    intermediate_size: Width
    vocab_size: Width
    num_hidden_layers: Layers
    num_attention_heads: Width


class ModelConfig(Sizes, kw_only=True):
    """config.json of a model that generates text, and what libllama needs to run the model.

    A family's subclass restates a field where transformers gives it another default.
    """

    ARCHITECTURE: ClassVar[str]  # GGUF's name for it.
    DEFAULT_CONTEXT_TOKENS: ClassVar[int] = 2048
    # libllama rotates neighbouring values for some architectures. transformers rotates halves.
    ROTATES_NEIGHBOURS: ClassVar[bool] = False
    ROPE_SCALINGS: ClassVar[tuple[str, ...]] = ("linear", "yarn")
    PARTIAL_ROPE: ClassVar[bool] = False
    NORM: ClassVar[Transform] = UNCHANGED
    FFN_NORM: ClassVar[str] = "ffn_norm"  # GGUF's name for post_attention_layernorm.
    # For a multimodal family, how the names of the tensors that text doesn't need begin.
    NOT_FOR_TEXT: ClassVar[tuple[str, ...]] = ()

    model_type: str = ""
    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    max_position_embeddings: Count | None = None
    rms_norm_eps: Epsilon = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = 4096
    use_sliding_window: bool = False
    layer_types: list[str] | None = None
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: float | None = None
    rope_scaling: RopeSettings | None = None
    rope_parameters: RopeSettings | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def architecture(self) -> str:
        return self.ARCHITECTURE

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def heads(self) -> int:
        return self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    @property
    def vocabulary_size(self) -> int:
        return self.vocab_size

    @property
    def tied(self) -> bool:
        return self.tie_word_embeddings

    def check(self) -> None:
        heads, kv_heads, size = self.heads, self.kv_heads, self.head_size
        if heads % kv_heads or size % 2 or not 0 < size <= MAX_HEAD_DIM:
            raise BadModelError(
                f"{CONFIG} gives {heads} heads and {kv_heads} key-value heads of size {size}, "
                f"which can't be right. {FETCH_AGAIN}"
            )
        for setting, is_supported in self._supported().items():
            if not is_supported:
                raise BadModelError(
                    f"libllama can't run {self.model_type} with {setting} set to "
                    f"{getattr(self, setting)!r:.80} in {CONFIG}. Choose another model."
                )
        self.metadata()

    def rope(self) -> Rope:
        scaling = self._rope_settings()
        if scaling.kind not in ("default", "dynamic", *self.ROPE_SCALINGS):
            raise UnconvertibleError(
                f"the rope scaling {scaling.kind!r} can't be converted for {self.model_type}."
            )
        share = scaling.partial_rotary_factor or self.partial_rotary_factor or 1
        dims = int(self.head_size * share) if 0 < share <= 1 else 0
        if share != 1 and (not self.PARTIAL_ROPE or dims == 0 or dims % 2):
            raise UnconvertibleError("this partial rotary embedding can't be converted.")
        # A rope_scaling added by hand to a new-style file leaves theta in rope_parameters.
        theta = scaling.rope_theta or (self.rope_parameters or scaling).rope_theta
        context_tokens = self.max_position_embeddings or self.DEFAULT_CONTEXT_TOKENS
        return translate_rope(scaling, theta or self.rope_theta, dims, context_tokens)

    def metadata(self) -> dict[str, Value]:
        rope = self.rope()
        values: Metadata = {
            "block_count": self.layers,
            "context_length": min(rope.context_tokens, self._window() or rope.context_tokens),
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "vocab_size": self.vocab_size,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            **rope.metadata,
        }
        return typed_metadata(f"{self.architecture}.", values | self._own_metadata())

    def text_name(self, name: str) -> str | None:
        """A stored tensor's name as the mappings spell it, or None if text doesn't need it."""
        if name.removeprefix("model.").startswith(self.NOT_FOR_TEXT):
            return None
        return _TEXT_PREFIX.sub("", name) if self.NOT_FOR_TEXT else name

    def text_tensors(self, stored: Mapping[str, TensorLocation]) -> dict[str, TensorLocation]:
        return {name: at for own, at in stored.items() if (name := self.text_name(own)) is not None}

    def map_tensors(
        self, stored: Mapping[str, TensorLocation]
    ) -> dict[TensorMapping, list[TensorLocation]]:
        mappings = list(self._mappings(stored))
        check_mappings(mappings, stored)
        return {mapping: [stored[name] for name in mapping.sources()] for mapping in mappings}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape, by its name in safetensors."""
        return {name: shape for m in self._mappings(()) for name, shape in m.sources().items()}

    def _supported(self) -> dict[str, bool]:
        """For each setting that libllama's graph fixes, whether this model agrees with it."""
        return {"hidden_act": self.hidden_act in ("silu", "swish")}

    def _rope_settings(self) -> RopeSettings:
        return self.rope_scaling or self.rope_parameters or RopeSettings()

    def _window(self) -> int | None:
        """A sliding window that libllama ignores. It is the context, so nothing slides."""
        return None

    def _own_metadata(self) -> Metadata:
        return {}

    def _layers_of_type(self, kinds: tuple[str, ...], period: int) -> list[bool]:
        """Which layers are of these kinds. Without layer_types, all but each period's last are."""
        if self.layer_types is None:
            return [(layer + 1) % period != 0 for layer in range(self.layers)]
        known = {*kinds, "full_attention", "attention"}
        if len(self.layer_types) != self.layers or not known.issuperset(self.layer_types):
            raise BadModelError(f"layer_types in {CONFIG} doesn't fit this model. {FETCH_AGAIN}")
        return [kind in kinds for kind in self.layer_types]

    def _mappings(self, stored: Container[str]) -> Iterator[TensorMapping]:
        embedding_shape = (self.vocab_size, self.hidden_size)
        yield TensorMapping("model.embed_tokens.weight", "token_embd.weight", embedding_shape)
        for layer in range(self.layers):
            prefix = f"model.layers.{layer}."
            for mapping in (
                self._norm("input_layernorm", "attn_norm"),
                *self._attention(layer),
                self._norm("post_attention_layernorm", self.FFN_NORM),
                *self._feed_forward(stored),
            ):
                name = f"blk.{layer}.{mapping.name}"
                yield replace(mapping, source=prefix + mapping.source, name=name)
        yield self._norm("model.norm", "output_norm")
        if not self.tied or "lm_head.weight" in stored:
            yield TensorMapping("lm_head.weight", "output.weight", embedding_shape)

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        yield from self._projections()

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        """`stored` has the whole model's names, for a family that has been saved in two ways."""
        yield from self._mlp("mlp", "ffn_{}", self.intermediate_size)

    def _projections(
        self, qkv_bias: bool = False, output_bias: bool = False, per_query: int = 1
    ) -> Iterator[TensorMapping]:
        width = self.hidden_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        head_rows = self.head_size if self.ROTATES_NEIGHBOURS else 0
        query_shape = (queries * per_query, width)
        yield from linear("self_attn.q_proj", "attn_q", query_shape, qkv_bias, head_rows)
        yield from linear("self_attn.k_proj", "attn_k", (keys, width), qkv_bias, head_rows)
        yield from linear("self_attn.v_proj", "attn_v", (keys, width), qkv_bias)
        yield from linear("self_attn.o_proj", "attn_output", (width, queries), output_bias)

    def _head_norms(self) -> Iterator[TensorMapping]:
        yield self._norm("self_attn.q_norm", "attn_q_norm", self.head_size)
        yield self._norm("self_attn.k_norm", "attn_k_norm", self.head_size)

    def _mlp(self, source: str, name: str, ffn: int, bias: bool = False) -> Iterator[TensorMapping]:
        """`name` has `{}` for "gate", "up" or "down"."""
        width = self.hidden_size
        for role, shape in (("gate", (ffn, width)), ("up", (ffn, width)), ("down", (width, ffn))):
            yield from linear(f"{source}.{role}_proj", name.format(role), shape, bias)

    def _norm(self, source: str, name: str, size: int = 0) -> TensorMapping:
        shape = (size or self.hidden_size,)
        return TensorMapping(f"{source}.weight", f"{name}.weight", shape, transform=self.NORM)


def flags(values: Iterable[bool]) -> Array:
    return Array.of(GGUFValueType.BOOL, values)


def expert_metadata(experts: int, per_token: int) -> Metadata:
    if not 0 < per_token <= experts:
        raise BadModelError(
            f"num_experts_per_tok in {CONFIG} is {per_token} of {experts} experts. {FETCH_AGAIN}"
        )
    return {"expert_count": experts, "expert_used_count": per_token}
