"""A checkpoint as a GGUF header and a recipe for each tensor, without reading any weights."""

from gguf.constants import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValueType
from msgspec import Struct

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.models.convert.adapter import Adapted, Weights, adapt
from potluck.models.convert.bert import Bert
from potluck.models.convert.checkpoint import read_tensors, weight_files
from potluck.models.convert.config import Config, read_config, read_model_type
from potluck.models.convert.layout import match_slots
from potluck.models.convert.mix import QUANTS, file_type, tensor_type
from potluck.models.convert.recipe import Recipe
from potluck.models.convert.tokenizer import tokenizer_metadata
from potluck.models.convert.wordpiece import wordpiece_metadata
from potluck.models.files import Files
from potluck.models.gguf.header import Header, Single, TensorInfo


class Conversion(Struct, frozen=True):
    header: Header
    recipes: dict[str, Recipe]  # By GGUF tensor name.


def describe(files: Files, quant: str) -> Conversion:
    if quant.upper() not in QUANTS:
        raise InvalidRequestError(
            f"Safetensors can't be converted to {quant}. Choose one of {', '.join(QUANTS)}, "
            "or use a GGUF repository of this model."
        )
    try:
        return _describe(files, quant.upper())
    except BadModelError as error:
        raise BadModelError(f"Can't convert {files.label}: {error}") from error


def read_weights(files: Files) -> Weights:
    """Of a model that generates text."""
    if isinstance(files, Adapted):
        return adapt(read_weights(files.base), files.adapter)
    shards = weight_files(files)
    return Weights(read_text_config(files), read_tensors(files, shards))


def read_text_config(files: Files) -> Config:
    if (model_type := read_model_type(files)) == "bert":
        raise BadModelError("a bert model doesn't generate text. Choose another model.")
    return read_config(files, model_type)


def _describe(files: Files, quant: str) -> Conversion:
    tensors, recipes, deltas = [], {}, {}
    config: Config | Bert
    shards = [] if isinstance(files, Adapted) else weight_files(files)
    if shards and read_model_type(files) == "bert":
        config = Bert(files)
        slots = config.match(read_tensors(files, shards))
        tokenizer = wordpiece_metadata(
            files, config.vocabulary_size, lowercase_first=config.lowercase
        )
    else:
        weights = read_weights(files)
        config, deltas = weights.config, weights.deltas
        slots = match_slots(config, weights.stored)
        tokenizer = tokenizer_metadata(files, config)
        if divisors := config.rope.divisors:
            name = "rope_freqs.weight"
            tensors.append(TensorInfo(name, (len(divisors),), GGMLQuantizationType.F32.value))
            recipes[name] = Recipe(min(at.file for at in slots.values()), 0, 0, "F32", 0, divisors)

    untied = any(slot.name == "output.weight" for slot in slots)
    output = "output.weight" if untied else "token_embd.weight"
    for slot, at in slots.items():
        dims = at.shape[::-1]
        kind = tensor_type(slot.name, dims, quant, config, output)
        tensors.append(TensorInfo(slot.name, dims, kind))
        recipes[slot.name] = Recipe(
            at.file, at.start, at.length, at.dtype, slot.head_rows, delta=deltas.get(slot.source)
        )

    metadata = {
        **config.metadata(),
        "general.file_type": Single(GGUFValueType.UINT32.value, file_type(quant)),
        "general.quantization_version": Single(GGUFValueType.UINT32.value, GGML_QUANT_VERSION),
        **tokenizer,
    }
    return Conversion(Header(metadata, tuple(tensors)), recipes)
