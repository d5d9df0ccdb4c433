"""Safetensors to GGUF in two steps: `describe` plans from the headers, `convert` makes a tensor.

- Work is cut into blocks of whole rows by the tensor's shape alone, and every type encodes each row
  by itself, so the result depends on neither the chunks that arrive nor the number of threads.
- Only a few blocks exist at a time, whatever the tensor's size.
- A TensorConversion may come from a peer, so it is checked against its tensor before any read.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial

import numpy as np
from gguf import quants
from gguf.constants import GGML_QUANT_SIZES, GGML_QUANT_VERSION, LlamaFileType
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
from potluck.models.gguf.header import Header, TensorInfo, typed_metadata
from potluck.threads import ThreadPool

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
# A K-quant's block is 256 values. A row that doesn't divide into those gets the type beside it.
_FOR_NARROW_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}

QUANTS = tuple(_MAIN_TYPE)
DEFAULT_QUANT = "Q8_0"
_FLOAT_TYPES = frozenset({Type.F32, Type.F16, Type.BF16})
_TENSOR_TYPES = frozenset({*_MAIN_TYPE.values(), *_FOR_NARROW_ROWS.values()})


Quantise = Callable[[NDArray[np.float32], int], bytes]

_BLOCK_VALUES = 1 << 18  # A usual block is 1 MiB of float32.
_MAX_BLOCK_VALUES = 1 << 23  # A block is at least one row, or one head.
_MAX_VALUES_IN_FLIGHT = 1 << 22
_MAX_THREADS = 8
_F16_MAX = 65504.0
_F32_MAX = float(np.finfo(np.float32).max)


class TensorConversion(Struct, frozen=True, omit_defaults=True):
    """How one GGUF tensor is made from a range of a safetensors file. Manifests store it."""

    file: str
    start: int
    length: int
    dtype: str  # As safetensors names it.
    head_rows: int = 0  # If set, the two halves of each run of so many rows are interleaved.
    values: tuple[float, ...] = ()  # The whole of a computed tensor, which reads no bytes.
    delta: LoraDelta | None = None  # An adapter's change, added before anything is rounded.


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


def read_weights(files: Files) -> Weights:
    """Locates the tensors of a model that generates text, without reading them."""
    if isinstance(files, AdaptedFiles):
        return adapt(read_weights(files.base), files.adapter)
    shards = weight_files(files)
    return Weights(read_text_config(files), read_tensors(files, shards))


def read_text_config(files: Files) -> ModelConfig:
    if (model_type := read_model_type(files)) == "bert":
        raise BadModelError("a bert model doesn't generate text. Choose another model.")
    return read_config(files, model_type)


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
        mappings = map_tensors(config, weights.stored)
        tokenizer = tokenizer_metadata(files, config)
        if divisors := config.rope.divisors:
            name = "rope_freqs.weight"
            tensors.append(TensorInfo(name, (len(divisors),), Type.F32.value))
            file = min(at.file for at in mappings.values())
            conversions[name] = TensorConversion(file, 0, 0, "F32", values=divisors)

    untied = any(mapping.name == "output.weight" for mapping in mappings)
    output = "output.weight" if untied else "token_embd.weight"
    for mapping, at in mappings.items():
        dims = at.shape[::-1]
        kind = _tensor_type(mapping.name, dims, quant, config, output)
        tensors.append(TensorInfo(mapping.name, dims, kind))
        conversions[mapping.name] = TensorConversion(
            at.file,
            at.start,
            at.length,
            at.dtype,
            mapping.head_rows,
            delta=deltas.get(mapping.source),
        )

    file_type = LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"].value
    general = {"file_type": file_type, "quantization_version": GGML_QUANT_VERSION}
    metadata = {
        **typed_metadata("general.", {"architecture": config.architecture}),
        **config.metadata(),
        **typed_metadata("general.", general),
        **tokenizer,
    }
    return ConversionPlan(Header(metadata, tuple(tensors)), conversions)


def _tensor_type(
    name: str, dims: tuple[int, ...], quant: str, config: ModelConfig | Bert, output: str
) -> int:
    """The ggml type that llama.cpp's own quantiser would give this tensor.

    `output` names the tensor that makes the logits, which is the embedding matrix if they are tied.
    """
    main = _MAIN_TYPE[quant]
    if len(dims) == 1 or name in ("position_embd.weight", "token_types.weight"):
        return Type.F32.value
    if main in _FLOAT_TYPES:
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


def convert(
    tensor: TensorInfo,
    conversion: TensorConversion,
    source: Iterable[bytes],
    quantise: Quantise,
    factors: bytes = b"",
) -> Iterator[bytes]:
    """The tensor's GGUF bytes. `source` yields the conversion's range, in chunks of any size.

    `factors` has the bytes of the conversion's delta, if it has one.
    """
    if problem := _inconsistency(tensor, conversion):
        raise BadModelError(
            f"The conversion of {tensor.name} is inconsistent: {problem}. "
            "Remove the model with `potluck rm` and pull it again."
        )
    if conversion.values:
        return iter([np.array(conversion.values, "<f4").tobytes()])
    assert len(factors) == (conversion.delta.length if conversion.delta else 0)
    lora = LoraFactors(conversion.delta, factors) if conversion.delta else None
    return _stream(tensor, conversion, source, quantise, lora)


def _inconsistency(tensor: TensorInfo, conversion: TensorConversion) -> str | None:
    dims = tensor.dims
    if len(dims) not in (1, 2) or min(dims) < 1:
        return "the shape is not a vector's or a matrix's"
    if tensor.type not in _TENSOR_TYPES or (len(dims) == 1 and tensor.type != Type.F32):
        return f"conversion doesn't make type {tensor.type} for it"
    if dims[0] % GGML_QUANT_SIZES[Type(tensor.type)][0]:
        return "its rows don't fit its type"
    if conversion.delta and not conversion.delta.fits(dims[::-1]):
        return "its adapter's factors don't fit it"
    if conversion.values:
        if conversion.length or conversion.head_rows or dims != (len(conversion.values),):
            return "its computed values don't fit it"
        in_range = all(abs(value) <= _F32_MAX for value in conversion.values)
        return None if in_range else "a computed value is out of range"
    if conversion.dtype not in ITEM_BYTES:
        return f"{conversion.dtype[:20]!r} is not a type that can be read"
    if conversion.start < 0 or conversion.length != math.prod(dims) * ITEM_BYTES[conversion.dtype]:
        return "its byte range doesn't match its shape"
    head_rows = conversion.head_rows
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
    conversion: TensorConversion,
    source: Iterable[bytes],
    quantise: Quantise,
    lora: LoraFactors | None,
) -> Iterator[bytes]:
    unit_values = _row_values(tensor) * max(conversion.head_rows, 1)
    block_values = max(_BLOCK_VALUES // unit_values, 1) * unit_values
    threads = min(os.cpu_count() or 1, _MAX_THREADS, max(_MAX_VALUES_IN_FLIGHT // block_values, 1))
    pending: deque[Future[bytes]] = deque()

    def encode(block: bytearray, number: int) -> bytes:
        rows = to_float32(block, conversion.dtype).reshape(-1, _row_values(tensor))
        if lora:
            rows = lora.added_to(rows, number * block_values // rows.shape[1])
        return _encode(rows, tensor, conversion, quantise)

    blocks = _blocks(source, block_values * ITEM_BYTES[conversion.dtype], tensor, conversion)
    with closing(ThreadPool("convert", threads, backlog=threads + 1)) as pool:
        for number, block in enumerate(blocks):
            pending.append(pool.submit(partial(encode, block, number)))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _blocks(
    source: Iterable[bytes], block_bytes: int, tensor: TensorInfo, conversion: TensorConversion
) -> Iterator[bytearray]:
    block = bytearray()
    received = 0
    for chunk in source:
        received += len(chunk)
        if received > conversion.length:
            break
        rest = memoryview(chunk)
        while rest:
            free = block_bytes - len(block)
            block += rest[:free]
            rest = rest[free:]
            if len(block) == block_bytes:
                yield block
                block = bytearray()
    if received != conversion.length:
        raise BadModelError(
            f"{conversion.file} gave {received} bytes for {tensor.name}, not {conversion.length}. "
            + FETCH_AGAIN
        )
    if block:
        yield block


def _encode(
    rows: NDArray[np.float32], tensor: TensorInfo, conversion: TensorConversion, quantise: Quantise
) -> bytes:
    width = rows.shape[1]
    if conversion.head_rows:
        rows = rows.reshape(-1, 2, conversion.head_rows // 2, width).swapaxes(1, 2)
    rows = np.ascontiguousarray(rows).reshape(-1, width)
    largest = float(np.maximum(rows.max(), -rows.min()))
    if not math.isfinite(largest):
        place = f"{conversion.file} or its adapter" if conversion.delta else conversion.file
        raise BadModelError(f"{tensor.name} in {place} holds NaN or infinity. {FETCH_AGAIN}")
    if tensor.type == Type.F16 and largest > _F16_MAX:
        raise BadModelError(f"{tensor.name} holds values too large for F16. Use :BF16 instead.")
    if tensor.type in _FLOAT_TYPES:
        return quants.quantize(rows, Type(tensor.type)).tobytes()
    return quantise(rows, tensor.type)
