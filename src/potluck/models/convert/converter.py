"""A checkpoint as a GGUF header and a recipe for each tensor, without reading any weights."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from gguf import quants
from gguf.constants import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFValueType,
    LlamaFileType,
)
from gguf.constants import GGMLQuantizationType as Type
from msgspec import Struct
from numpy.typing import NDArray

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.models.convert.adapter import AdaptedFiles, LoraDelta, LoraFactors, Weights, adapt
from potluck.models.convert.bert import Bert, wordpiece_metadata
from potluck.models.convert.config import (
    MAX_HEAD_DIM,
    ModelConfig,
    map_tensors,
    read_config,
    read_model_type,
)
from potluck.models.convert.safetensors import (
    FETCH_AGAIN,
    ITEM_BYTES,
    read_tensors,
    to_float32,
    weight_files,
)
from potluck.models.convert.tokenizer import tokenizer_metadata
from potluck.models.files import Files
from potluck.models.gguf.header import Header, Single, TensorInfo

# JOINED: Which ggml type each tensor gets: the choice that llama.cpp's own quantiser makes.

_MAIN_TYPE = {
    "F32": Type.F32,
    "F16": Type.F16,
    "BF16": Type.BF16,
    "Q8_0": Type.Q8_0,
    "Q6_K": Type.Q6_K,
    "Q5_K_M": Type.Q5_K,
    "Q4_K_M": Type.Q4_K,
    "Q4_0": Type.Q4_0,
}
_FOR_NARROW_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}

QUANTS = tuple(_MAIN_TYPE)
DEFAULT_QUANT = "Q8_0"
FLOAT_TYPES = frozenset({Type.F32, Type.F16, Type.BF16})
TENSOR_TYPES = frozenset({*_MAIN_TYPE.values(), *_FOR_NARROW_ROWS.values()})


def file_type(quant: str) -> int:
    return LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"].value


def tensor_type(
    name: str, dims: tuple[int, ...], quant: str, config: ModelConfig | Bert, output: str
) -> int:
    """`output` names the tensor that makes the logits: the embedding table, if they are tied."""
    main = _MAIN_TYPE[quant]
    if len(dims) == 1 or name in ("position_embd.weight", "token_types.weight"):
        return Type.F32.value
    if main in FLOAT_TYPES:
        return main.value
    wanted = main
    if name == output and main != Type.Q8_0:
        wanted = Type.Q6_K
    elif quant.endswith("_K_M") and name.endswith((".attn_v.weight", ".ffn_down.weight")):
        if _is_sensitive(int(name.split(".")[1]), config.layers):
            wanted = Type.Q6_K
        elif name.endswith(".attn_v.weight") and _is_70b(config):
            wanted = Type.Q5_K
    for candidate in (wanted, _FOR_NARROW_ROWS.get(wanted, wanted)):
        if dims[0] % GGML_QUANT_SIZES[candidate][0] == 0:
            return candidate.value
    return Type.F16.value


def _is_sensitive(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    middle = range(layers // 8, 7 * layers // 8)
    return layer not in middle or layer in middle[2::3]


def _is_70b(config: ModelConfig | Bert) -> bool:
    """llama.cpp spends a little more on the small value matrices of the models that it calls so."""
    grouped_llama = config.architecture == "llama" and config.heads != config.kv_heads
    return config.layers == 80 and (grouped_llama or config.architecture == "qwen2")


# JOINED: One tensor's bytes, from safetensors to GGUF.
# JOINED: - Work is cut into blocks of whole rows by the tensor's shape alone, and every type encodes each row
# JOINED:   by itself, so the result depends on neither the pieces that arrive nor the number of threads.
# JOINED: - Only a few blocks exist at a time, whatever the tensor's size.
# JOINED: - A recipe may come from a peer, so it is checked against its tensor before anything is read.

Quantise = Callable[[NDArray[np.float32], int], bytes]

_BLOCK_VALUES = 1 << 18
_MAX_BLOCK_VALUES = 1 << 23  # A block is at least one row, or one head.
_MAX_VALUES_IN_FLIGHT = 1 << 22
_MAX_THREADS = 8
_F16_MAX = 65504.0
_F32_MAX = float(np.finfo(np.float32).max)


class TensorConversion(Struct, frozen=True, omit_defaults=True):
    file: str
    start: int
    length: int
    dtype: str  # As safetensors names it.
    head_rows: int = 0  # Unless 0: the two halves of each run of so many rows are interleaved.
    values: tuple[float, ...] = ()  # The whole of a computed tensor, which reads no bytes.
    delta: LoraDelta | None = None  # An adapter's change, added before anything is rounded.


def convert(
    tensor: TensorInfo,
    recipe: TensorConversion,
    source: Iterable[bytes],
    quantise: Quantise,
    patch: bytes = b"",
) -> Iterator[bytes]:
    """The tensor's GGUF bytes. `source` yields the recipe's range, in pieces of any size.

    `patch` has the bytes of the recipe's delta.
    """
    if flaw := _flaw(tensor, recipe):
        raise BadModelError(
            f"The recipe for {tensor.name} is inconsistent: {flaw}. "
            "Remove the model with `potluck rm` and pull it again."
        )
    if recipe.values:
        return iter([np.array(recipe.values, "<f4").tobytes()])
    assert len(patch) == (recipe.delta.length if recipe.delta else 0)
    change = LoraFactors(recipe.delta, patch) if recipe.delta else None
    return _stream(tensor, recipe, source, quantise, change)


def _flaw(tensor: TensorInfo, recipe: TensorConversion) -> str | None:
    dims = tensor.dims
    if len(dims) not in (1, 2) or min(dims) < 1:
        return "the shape is not a vector's or a matrix's"
    if tensor.type not in TENSOR_TYPES or (len(dims) == 1 and tensor.type != Type.F32):
        return f"conversion doesn't make type {tensor.type} for it"
    if dims[0] % GGML_QUANT_SIZES[Type(tensor.type)][0]:
        return "its rows don't fit its type"
    if recipe.delta and not recipe.delta.fits(dims[::-1]):
        return "its adapter's factors don't fit it"
    if recipe.values:
        if recipe.length or recipe.head_rows or dims != (len(recipe.values),):
            return "its computed values don't fit it"
        in_range = all(abs(value) <= _F32_MAX for value in recipe.values)
        return None if in_range else "a computed value is out of range"
    if recipe.dtype not in ITEM_BYTES:
        return f"{recipe.dtype[:20]!r} is not a type that can be read"
    if recipe.start < 0 or recipe.length != math.prod(dims) * ITEM_BYTES[recipe.dtype]:
        return "its byte range doesn't match its shape"
    head_rows = recipe.head_rows
    if head_rows and (not 0 < head_rows <= MAX_HEAD_DIM or head_rows % 2 or dims[-1] % head_rows):
        return "its rows don't divide into heads"
    if _row_values(tensor) * max(head_rows, 1) > _MAX_BLOCK_VALUES:
        return "its rows are too long"
    return None


def _row_values(tensor: TensorInfo) -> int:
    """A bias counts as a column, so that it is reordered as its matrix is."""
    return tensor.dims[0] if len(tensor.dims) == 2 else 1


def _stream(
    tensor: TensorInfo,
    recipe: TensorConversion,
    source: Iterable[bytes],
    quantise: Quantise,
    change: LoraFactors | None,
) -> Iterator[bytes]:
    unit_values = _row_values(tensor) * max(recipe.head_rows, 1)
    block_values = max(_BLOCK_VALUES // unit_values, 1) * unit_values
    threads = min(os.cpu_count() or 1, _MAX_THREADS, max(_MAX_VALUES_IN_FLIGHT // block_values, 1))
    pending: deque[Future[bytes]] = deque()

    def encode(block: bytearray, number: int) -> bytes:
        rows = to_float32(block, recipe.dtype).reshape(-1, _row_values(tensor))
        if change:
            rows = change.added_to(rows, number * block_values // rows.shape[1])
        return _encode(rows, tensor, recipe, quantise)

    blocks = _blocks(source, block_values * ITEM_BYTES[recipe.dtype], tensor, recipe)
    with ThreadPoolExecutor(threads, thread_name_prefix="convert") as pool:
        for number, block in enumerate(blocks):
            pending.append(pool.submit(encode, block, number))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _blocks(
    source: Iterable[bytes], block_bytes: int, tensor: TensorInfo, recipe: TensorConversion
) -> Iterator[bytearray]:
    block = bytearray()
    received = 0
    for piece in source:
        received += len(piece)
        if received > recipe.length:
            break
        rest = memoryview(piece)
        while rest:
            room = block_bytes - len(block)
            block += rest[:room]
            rest = rest[room:]
            if len(block) == block_bytes:
                yield block
                block = bytearray()
    if received != recipe.length:
        raise BadModelError(
            f"{recipe.file} gave {received} bytes for {tensor.name}, not {recipe.length}. "
            + FETCH_AGAIN
        )
    if block:
        yield block


def _encode(
    rows: NDArray[np.float32], tensor: TensorInfo, recipe: TensorConversion, quantise: Quantise
) -> bytes:
    width = rows.shape[1]
    if recipe.head_rows:
        rows = rows.reshape(-1, 2, recipe.head_rows // 2, width).swapaxes(1, 2)
    rows = np.ascontiguousarray(rows).reshape(-1, width)
    largest = float(np.maximum(rows.max(), -rows.min()))
    if not math.isfinite(largest):
        place = f"{recipe.file} or its adapter" if recipe.delta else recipe.file
        raise BadModelError(f"{tensor.name} in {place} holds NaN or infinity. {FETCH_AGAIN}")
    if tensor.type == Type.F16 and largest > _F16_MAX:
        raise BadModelError(f"{tensor.name} holds values too large for F16. Use :BF16 instead.")
    if tensor.type in FLOAT_TYPES:
        return quants.quantize(rows, Type(tensor.type)).tobytes()
    return quantise(rows, tensor.type)


class ConversionPlan(Struct, frozen=True):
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


def read_weights(files: Files) -> Weights:
    """Of a model that generates text."""
    if isinstance(files, AdaptedFiles):
        return adapt(read_weights(files.base), files.adapter)
    shards = weight_files(files)
    return Weights(read_text_config(files), read_tensors(files, shards))


def read_text_config(files: Files) -> ModelConfig:
    if (model_type := read_model_type(files)) == "bert":
        raise BadModelError("a bert model doesn't generate text. Choose another model.")
    return read_config(files, model_type)


def _describe(files: Files, quant: str) -> ConversionPlan:
    tensors, recipes, deltas = [], {}, {}
    config: ModelConfig | Bert
    shards = [] if isinstance(files, AdaptedFiles) else weight_files(files)
    if shards and read_model_type(files) == "bert":
        config = Bert(files)
        slots = config.match(read_tensors(files, shards))
        tokenizer = wordpiece_metadata(
            files, config.vocabulary_size, lowercase_first=config.lowercase
        )
    else:
        weights = read_weights(files)
        config, deltas = weights.config, weights.deltas
        slots = map_tensors(config, weights.stored)
        tokenizer = tokenizer_metadata(files, config)
        if divisors := config.rope.divisors:
            name = "rope_freqs.weight"
            tensors.append(TensorInfo(name, (len(divisors),), GGMLQuantizationType.F32.value))
            recipes[name] = TensorConversion(
                min(at.file for at in slots.values()), 0, 0, "F32", 0, divisors
            )

    untied = any(slot.name == "output.weight" for slot in slots)
    output = "output.weight" if untied else "token_embd.weight"
    for slot, at in slots.items():
        dims = at.shape[::-1]
        kind = tensor_type(slot.name, dims, quant, config, output)
        tensors.append(TensorInfo(slot.name, dims, kind))
        recipes[slot.name] = TensorConversion(
            at.file, at.start, at.length, at.dtype, slot.head_rows, delta=deltas.get(slot.source)
        )

    metadata = {
        **config.metadata(),
        "general.file_type": Single(GGUFValueType.UINT32.value, file_type(quant)),
        "general.quantization_version": Single(GGUFValueType.UINT32.value, GGML_QUANT_VERSION),
        **tokenizer,
    }
    return ConversionPlan(Header(metadata, tuple(tensors)), recipes)
