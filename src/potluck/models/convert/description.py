"""A checkpoint as a GGUF header and a recipe for each tensor, without reading any weights."""

from gguf.constants import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValueType
from msgspec import Struct

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.models.convert.checkpoint import read_tensors, weight_files
from potluck.models.convert.config import read_config
from potluck.models.convert.layout import match_slots
from potluck.models.convert.mix import QUANTS, file_type, tensor_type
from potluck.models.convert.recipe import Recipe
from potluck.models.convert.tokenizer import tokenizer_metadata
from potluck.models.files import Files
from potluck.models.header import Header, Single, TensorInfo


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


def _describe(files: Files, quant: str) -> Conversion:
    shards = weight_files(files)
    config = read_config(files)
    stored = read_tensors(files, shards)
    slots = match_slots(config, stored)
    untied = any(slot.name == "output.weight" for slot in slots)
    output = "output.weight" if untied else "token_embd.weight"

    tensors, recipes = [], {}
    if divisors := config.rope.divisors:
        name = "rope_freqs.weight"
        tensors.append(TensorInfo(name, (len(divisors),), GGMLQuantizationType.F32.value))
        recipes[name] = Recipe(shards[0], 0, 0, "F32", values=divisors)
    for slot in slots:
        dims, at = slot.shape[::-1], stored[slot.source]
        kind = tensor_type(slot.name, dims, quant, config, output)
        tensors.append(TensorInfo(slot.name, dims, kind))
        recipes[slot.name] = Recipe(at.file, at.start, at.length, at.dtype, slot.head_rows)

    metadata = {
        **config.metadata(),
        "general.file_type": Single(GGUFValueType.UINT32.value, file_type(quant)),
        "general.quantization_version": Single(GGUFValueType.UINT32.value, GGML_QUANT_VERSION),
        **tokenizer_metadata(files, config),
    }
    return Conversion(Header(metadata, tuple(tensors)), recipes)
