"""Llama, and Mistral, SmolLM3 and SmolVLM, which have its tensors."""

from collections.abc import Container, Iterator

from msgspec import Struct, field

from potluck.models.convert.config import ModelConfig, Width
from potluck.models.convert.mapping import TensorMapping
from potluck.models.convert.rope import Count, Positive


class Llama(ModelConfig):
    """Llama 2 and 3, and the many models that have their shape."""

    ARCHITECTURE = "llama"
    ROTATES_NEIGHBOURS = True
    ROPE_SCALINGS = (*ModelConfig.ROPE_SCALINGS, "llama3")

    def _attention(self, layer: int) -> Iterator[TensorMapping]:
        return self._projections(self.attention_bias, self.attention_bias)

    def _feed_forward(self, stored: Container[str]) -> Iterator[TensorMapping]:
        return self._mlp("mlp", "ffn_{}", self.intermediate_size, self.mlp_bias)


class _TextModel(Struct):
    """config.json's `text_config`."""

    model_type: str = "llama"


class SmolVlm(Llama):
    """The Llama within SmolVLM and Idefics3."""

    NOT_FOR_TEXT = ("vision_model.", "connector.")

    num_attention_heads: Width = 32
    text_config: _TextModel = field(default_factory=_TextModel)

    def _supported(self) -> dict[str, bool]:
        return super()._supported() | {"text_config": self.text_config.model_type == "llama"}


class Mistral(ModelConfig):
    """Llama with no biases, and perhaps a sliding window."""

    ARCHITECTURE = "llama"
    DEFAULT_CONTEXT_TOKENS = 131_072
    ROTATES_NEIGHBOURS = True
    ROPE_SCALINGS = Llama.ROPE_SCALINGS

    num_key_value_heads: Width | None = 8

    def _window(self) -> int | None:
        return self.sliding_window


class SmolLM3(ModelConfig):
    """Llama with no rotary embedding in every fourth layer."""

    ARCHITECTURE = "smollm3"
    DEFAULT_CONTEXT_TOKENS = 32_768
    ROTATES_NEIGHBOURS = True

    num_key_value_heads: Width | None = 4
    tie_word_embeddings: bool = True
    rope_theta: Positive = 2_000_000.0
    sliding_window: Count | None = None
    no_rope_layers: list[int] | None = None  # Despite the name, 1 marks a layer with rope.
    no_rope_layer_interval: Count = 4

    def _supported(self) -> dict[str, bool]:
        if self.no_rope_layers is None:
            return super()._supported() | {
                "no_rope_layer_interval": self.no_rope_layer_interval == 4
            }
        with_rope = [int(layer % 4 != 3) for layer in range(self.layers)]
        return super()._supported() | {
            "no_rope_layers": self.no_rope_layers[: self.layers] == with_rope
        }

    def _window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None
