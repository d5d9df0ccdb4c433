"""A SigLIP vision encoder and its projection to the text model, as libmtmd's `clip` GGUF."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar

from gguf.constants import GGUFValueType, LlamaFileType
from msgspec import Meta, Struct, field

from potluck.models.convert.config import CONFIG, Epsilon, Layers, Width
from potluck.models.convert.families import read_config, read_model_type
from potluck.models.convert.mapping import TensorMapping, linear
from potluck.models.convert.safetensors import TensorLocation, read_json, read_optional_json
from potluck.models.convert.transform import PLUS_ONE
from potluck.models.files import Files
from potluck.models.gguf.header import Array, Scalar, Value, typed_metadata

# SigLIP's own pooling head, which some models keep, is not used.
_VISION_TENSOR = re.compile(
    r"(?:model\.)?(?:(?:vision_tower\.|vision_model\.)++(?!head\.)|connector\."
    r"|multi_modal_projector\.)(.+)"
)
_CHANNELS = 3

_Mean = Annotated[float, Meta(ge=0, le=1)]
_Deviation = Annotated[float, Meta(gt=0, le=1)]


class _Encoder(Struct):
    """config.json's `vision_config`, with SigLIP's defaults."""

    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Width = 12
    image_size: Width = 224
    patch_size: Width = 16
    layer_norm_eps: Epsilon = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _SmolVlmEncoder(_Encoder):
    """The same with Idefics3's defaults."""

    hidden_size: Width = 1152
    num_attention_heads: Width = 16
    patch_size: Width = 32


class _Size(Struct):
    """The size to which a picture is scaled before it is cut into tiles."""

    longest_edge: Annotated[int, Meta(gt=0, le=8192)] | None = None


class _Preprocessor(Struct):
    """preprocessor_config.json."""

    image_mean: tuple[_Mean, _Mean, _Mean] = (0.5, 0.5, 0.5)
    image_std: tuple[_Deviation, _Deviation, _Deviation] = (0.5, 0.5, 0.5)
    size: _Size = field(default_factory=_Size)


class _Processor(Struct):
    """processor_config.json, into which newer versions of transformers put the file above."""

    image_processor: _Preprocessor | None = None


class Projector(Struct):
    """config.json of a model that sees pictures."""

    TYPE: ClassVar[str]  # libmtmd's name for it.

    vision_config: _Encoder = field(default_factory=_Encoder)
    text_width: int = 0  # `read_projector` sets it.

    @property
    def patches(self) -> int:
        """Along one side of a tile."""
        return self.vision_config.image_size // self.vision_config.patch_size

    @property
    def merged(self) -> int:
        """A square with so many patches on a side becomes one token."""
        raise NotImplementedError

    def is_supported(self) -> bool:
        encoder = self.vision_config
        return (
            encoder.hidden_act in ("gelu_pytorch_tanh", "gelu_new", "gelu")
            and encoder.hidden_size % encoder.num_attention_heads == 0
            and 0 < self.merged <= self.patches
            and self.patches % self.merged == 0
        )

    def metadata(self, files: Files) -> dict[str, Value]:
        encoder = self.vision_config
        pictures = read_optional_json(
            files, "processor_config.json", _Processor
        ).image_processor or read_optional_json(files, "preprocessor_config.json", _Preprocessor)
        general: dict[str, Scalar] = {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "general.file_type": LlamaFileType.MOSTLY_F16.value,
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.TYPE,
            "clip.use_gelu": True,
        }
        vision: dict[str, Scalar | Array] = {
            "projection_dim": self.text_width,
            "image_size": encoder.image_size,
            "patch_size": encoder.patch_size,
            "embedding_length": encoder.hidden_size,
            "feed_forward_length": encoder.intermediate_size,
            "block_count": encoder.num_hidden_layers,
            "attention.head_count": encoder.num_attention_heads,
            "attention.layer_norm_epsilon": encoder.layer_norm_eps,
            "image_mean": Array.of(GGUFValueType.FLOAT32, pictures.image_mean),
            "image_std": Array.of(GGUFValueType.FLOAT32, pictures.image_std),
            "preproc_image_size": pictures.size.longest_edge or encoder.image_size,
            "projector.scale_factor": self.merged,
        }
        return typed_metadata("", general) | typed_metadata("clip.vision.", vision)

    def mappings(self) -> Iterator[TensorMapping]:
        encoder = self.vision_config
        width, ffn, patch = encoder.hidden_size, encoder.intermediate_size, encoder.patch_size
        kernel = (width, _CHANNELS, patch, patch)
        yield from linear("embeddings.patch_embedding", "v.patch_embd", kernel, bias=True)
        positions = (self.patches**2, width)
        yield from linear("embeddings.position_embedding", "v.position_embd", positions)
        # Early files had these two names reversed. libmtmd takes square matrices for such a file's.
        up, down = ("ffn_down", "ffn_up") if ffn == width else ("ffn_up", "ffn_down")
        parts: tuple[tuple[str, str, tuple[int, ...]], ...] = (
            ("layer_norm1", "ln1", (width,)),
            ("self_attn.q_proj", "attn_q", (width, width)),
            ("self_attn.k_proj", "attn_k", (width, width)),
            ("self_attn.v_proj", "attn_v", (width, width)),
            ("self_attn.out_proj", "attn_out", (width, width)),
            ("layer_norm2", "ln2", (width,)),
            ("mlp.fc1", up, (ffn, width)),
            ("mlp.fc2", down, (width, ffn)),
        )
        for layer in range(encoder.num_hidden_layers):
            for source, name, shape in parts:
                yield from linear(
                    f"encoder.layers.{layer}.{source}", f"v.blk.{layer}.{name}", shape, bias=True
                )
        yield from linear("post_layernorm", "v.post_ln", (width,), bias=True)
        yield from self._projection()

    def _projection(self) -> Iterator[TensorMapping]:
        raise NotImplementedError


class _SmolVlm(Projector):
    """Neighbouring patches are joined end to end, and then projected."""

    TYPE = "idefics3"

    vision_config: _SmolVlmEncoder = field(default_factory=_SmolVlmEncoder)
    scale_factor: Width = 2

    @property
    def merged(self) -> int:
        return self.scale_factor

    def _projection(self) -> Iterator[TensorMapping]:
        joined = self.vision_config.hidden_size * self.merged**2
        return linear("modality_projection.proj", "mm.model.fc", (self.text_width, joined))


class _Gemma3(Projector):
    """Neighbouring patches are averaged, normalised and projected."""

    TYPE = "gemma3"

    mm_tokens_per_image: Width = 256

    @property
    def merged(self) -> int:
        return self.patches // math.isqrt(self.mm_tokens_per_image)

    def _projection(self) -> Iterator[TensorMapping]:
        width = self.vision_config.hidden_size
        yield TensorMapping(
            "mm_soft_emb_norm.weight", "mm.soft_emb_norm.weight", (width,), transform=PLUS_ONE
        )
        yield TensorMapping(
            "mm_input_projection_weight", "mm.input_projection.weight", (width, self.text_width)
        )


_PROJECTORS: dict[str, type[Projector]] = {
    "idefics3": _SmolVlm,
    "smolvlm": _SmolVlm,
    "gemma3": _Gemma3,
}


def read_projector(files: Files) -> Projector | None:
    kind = _PROJECTORS.get(read_model_type(files)) if CONFIG in files.sizes() else None
    if kind is None:
        return None
    projector = read_json(files, CONFIG, kind)
    projector.text_width = read_config(files).hidden_size
    return projector if projector.is_supported() else None


def vision_tensors(stored: Mapping[str, TensorLocation]) -> dict[str, TensorLocation]:
    """By their names as the mappings spell them."""
    return {found[1]: at for name, at in stored.items() if (found := _VISION_TENSOR.match(name))}
