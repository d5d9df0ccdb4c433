"""Plans a conversion from a model's headers: the GGUF header, and how to make each tensor."""

from collections.abc import Collection

from gguf.constants import GGML_QUANT_VERSION, LlamaFileType
from gguf.constants import GGMLQuantizationType as Type
from msgspec import Struct

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.models.convert.adapter import AdaptedFiles, LoraDelta, Weights, adapt
from potluck.models.convert.bert import Bert, wordpiece_metadata
from potluck.models.convert.config import ModelConfig
from potluck.models.convert.families import FAMILIES, read_config, read_model_type
from potluck.models.convert.mapping import TensorMapping, check_mappings
from potluck.models.convert.projector import read_projector, vision_tensors
from potluck.models.convert.safetensors import (
    FETCH_AGAIN,
    MERGE_IT,
    TensorLocation,
    read_optional_json,
    read_tensors,
    weight_files,
)
from potluck.models.convert.streaming import TensorConversion
from potluck.models.convert.tensor_types import QUANTS, projector_type, tensor_types
from potluck.models.convert.tokenizer import tokenizer_metadata
from potluck.models.files import Files
from potluck.models.gguf.header import Header, TensorInfo, Value, sampling_metadata, typed_metadata


class ConversionPlan(Struct, frozen=True):
    """The converted model's header, and how to make each of its tensors."""

    header: Header
    conversions: dict[str, TensorConversion]  # By GGUF tensor name.


def describe(files: Files, quant: str) -> ConversionPlan:
    if quant.upper() not in QUANTS:
        raise InvalidRequestError(
            f"Safetensors can't be converted to {quant}. Choose one of {', '.join(QUANTS)}, "
            "or use a GGUF repository of this model."
        )
    try:
        return _describe(files, quant.upper())
    except BadModelError as error:
        raise BadModelError(f"Can't convert {files.label}: {error}") from error


def describe_projector(files: Files) -> ConversionPlan | None:
    """The vision encoder as libmtmd loads it, or None if the model has none that it can run."""
    try:
        projector = read_projector(files)
        if projector is None:
            return None
        stored = vision_tensors(read_tensors(files, weight_files(files)))
        if not stored:  # Fine-tunes for text often drop them, and keep config.json.
            return None
        mappings = list(projector.mappings())
        check_mappings(mappings, stored)
        metadata = projector.metadata(files)
    except BadModelError as error:
        raise BadModelError(f"Can't convert {files.label}: {error}") from error
    tensors = tuple(TensorInfo(m.name, m.shape[::-1], projector_type(m).value) for m in mappings)
    conversions = {m.name: _conversion(m, [stored[m.source]], {}) for m in mappings}
    return ConversionPlan(Header(metadata, tensors), conversions)


def read_weights(files: Files, model_types: Collection[str] = FAMILIES) -> Weights:
    """Locates the tensors of a model that generates text, without reading them."""
    if isinstance(files, AdaptedFiles):
        return adapt(read_weights(files.base, model_types), files.adapter)
    shards = weight_files(files)
    config = read_config(files, model_types)
    return Weights(config, config.text_tensors(read_tensors(files, shards)))


def _describe(files: Files, quant: str) -> ConversionPlan:
    tensors, conversions, deltas = [], {}, {}
    config: ModelConfig | Bert
    shards = [] if isinstance(files, AdaptedFiles) else weight_files(files)
    if shards and read_model_type(files) == "bert":
        config = Bert(files)
        mappings = config.map_tensors(read_tensors(files, shards))
        tokenizer = wordpiece_metadata(
            files, config.vocabulary_size, lowercase_first=config.lowercase
        )
    else:
        weights = read_weights(files)
        config, deltas = weights.config, weights.deltas
        mappings = config.map_tensors(weights.stored)
        tokenizer = tokenizer_metadata(files, config)
        for name, divisors in config.rope().divisors.items():
            tensors.append(TensorInfo(name, (len(divisors),), Type.F32.value))
            file = min(at.file for at in weights.stored.values())
            conversions[name] = TensorConversion(file, 0, 0, "F32", values=divisors)

    types = tensor_types(list(mappings), quant, config)
    for mapping, sources in mappings.items():
        tensors.append(TensorInfo(mapping.name, mapping.shape[::-1], types[mapping.name].value))
        conversions[mapping.name] = _conversion(mapping, sources, deltas)

    file_type = LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"].value
    general = {"file_type": file_type, "quantization_version": GGML_QUANT_VERSION}
    metadata = {
        **typed_metadata("general.", {"architecture": config.architecture}),
        **config.metadata(),
        **typed_metadata("general.", general),
        **_sampling(files),
        **tokenizer,
    }
    return ConversionPlan(Header(metadata, tuple(tensors)), conversions)


def _sampling(files: Files) -> dict[str, Value]:
    stated = read_optional_json(files, "generation_config.json", dict[str, object])
    return sampling_metadata(stated | {"repeat_penalty": stated.get("repetition_penalty")})


def _conversion(
    mapping: TensorMapping, sources: list[TensorLocation], deltas: dict[str, LoraDelta]
) -> TensorConversion:
    first, *others = sources
    if any(at.dtype != first.dtype for at in others):
        raise BadModelError(f"the experts in {mapping.name} differ in type. {FETCH_AGAIN}")
    if len(mapping.shape) != 2 and deltas.keys() & mapping.sources().keys():
        raise BadModelError(f"an adapter for {mapping.name} can't be applied. {MERGE_IT}")
    return TensorConversion(
        first.file,
        first.start,
        first.length,
        "MXFP4" if mapping.mxfp4 else first.dtype,
        mapping.head_rows,
        delta=deltas.get(mapping.source),
        transform=mapping.transform,
        more=tuple((at.file, at.start, at.length) for at in others),
    )
