"""Reads a safetensors model's JSON files, and where its tensors lie, but none of its weights.

Every read is bounded, and a text file is accepted however an editor has saved it.
"""

import codecs
import math
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.core.units import KIB, MIB, format_size
from potluck.models.files import Files

T = TypeVar("T")

MAX_SETTINGS_BYTES = 8 * MIB
USE_GGUF = "Use a GGUF file or repository of this model instead."
_CHOOSE_ANOTHER = "Choose another model."
MERGE_IT = "Merge it into its base model (peft's merge_and_unload) and use the result."
FETCH_AGAIN = "Download or export the model again."
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
MAX_HEADER_BYTES = 8 * MIB
MAX_SHARDS = 1024
MAX_TENSORS = 65_536
PICKLES = (".bin", ".pt", ".pth", ".ckpt")

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MXFP4_ENDINGS = ("_proj_blocks", "_proj_scales")
_LENGTH_BYTES = 8
_FIRST_READ_BYTES = 128 * KIB  # Nearly any header fits, so a shard takes one request.

_Size = Annotated[int, Meta(ge=0, lt=1 << 60)]


class UnconvertibleError(BadModelError):
    """The converter can't read a model, though a GGUF copy of it might be served.

    Its message advises that copy. `without_gguf` is the message for whoever can't use one.
    """

    def __init__(self, cause: str, alternative: str = "") -> None:
        advice = f"Use {alternative}, or a GGUF repository of this model."
        super().__init__(f"{cause} {advice if alternative else USE_GGUF}")
        self.without_gguf = f"{cause} {f'Use {alternative}.' if alternative else _CHOOSE_ANOTHER}"


class TensorLocation(Struct, frozen=True):
    """Where a tensor lies in a safetensors file. Stored manifests hold these for adapters."""

    file: str
    start: int
    length: int
    dtype: str
    shape: tuple[int, ...]


class _Entry(Struct):
    """One tensor in a safetensors header."""

    dtype: str
    shape: Annotated[tuple[_Size, ...], Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


class _Index(Struct):
    """model.safetensors.index.json, which gives each tensor's shard."""

    weight_map: dict[str, str]


def read_bytes(files: Files, name: str, start: int, length: int) -> bytearray:
    data = bytearray()
    for chunk in files.stream(name, start, length):
        data += chunk
    return data


def read_file(files: Files, name: str, limit_bytes: int) -> bytearray:
    size = files.sizes().get(name)
    if size is None:
        raise BadModelError(f"{name} is missing. {FETCH_AGAIN}")
    if size > limit_bytes:
        raise UnconvertibleError(
            f"{name} is {format_size(size)}, over the limit of {format_size(limit_bytes)}."
        )
    return read_bytes(files, name, 0, size) if size else bytearray()


def read_text(files: Files, name: str) -> str:
    try:
        text = _as_utf8(read_file(files, name, MAX_SETTINGS_BYTES), name).decode()
    except UnicodeError as error:
        raise _not_text(name) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(files: Files, name: str, kind: type[T], limit_bytes: int = MAX_SETTINGS_BYTES) -> T:
    return parse_json(_as_utf8(read_file(files, name, limit_bytes), name), name, kind)


def read_optional_json(files: Files, name: str, kind: type[T]) -> T:
    return read_json(files, name, kind) if name in files.sizes() else kind()


def parse_json(data: bytes | bytearray | msgspec.Raw, name: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)  # People write 8192.0 for 8192.
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadModelError(f"{name} can't be read: {error}. {FETCH_AGAIN}") from error


def _as_utf8(data: bytearray, name: str) -> bytearray:
    if data.startswith(codecs.BOM_UTF8):
        del data[: len(codecs.BOM_UTF8)]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return bytearray(data.decode("utf-16"), "utf-8")
        except UnicodeError as error:
            raise _not_text(name) from error
    return data


def _not_text(name: str) -> BadModelError:
    return BadModelError(f"{name} is not valid Unicode text. Save it as UTF-8.")


def weight_files(files: Files) -> list[str]:
    names = files.sizes()
    if _SINGLE in names:
        return [_SINGLE]
    if _INDEX in names:
        shards = sorted(set(read_json(files, _INDEX, _Index).weight_map.values()))
        if len(shards) > MAX_SHARDS:
            raise UnconvertibleError(f"{_INDEX} lists more than {MAX_SHARDS} files.")
        for shard in shards:
            if shard not in names:
                raise BadModelError(f"{shard}, which {_INDEX} lists, is missing. {FETCH_AGAIN}")
        return shards
    if "adapter_config.json" in names:
        raise BadModelError(
            "this is an adapter, but not one in adapter_model.safetensors over a whole model. "
            + MERGE_IT
        )
    others = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if len(others) == 1 and "-of-" not in others[0]:
        return others
    if others:
        raise BadModelError(f"{_INDEX} is missing. {FETCH_AGAIN}")
    if any(name.endswith(PICKLES) for name in names):
        raise UnconvertibleError(
            "the weights are pickles, which can run code and are never opened.",
            "a safetensors copy",
        )
    raise BadModelError("there are no safetensors weights here. Check the model's name or path.")


def read_tensors(files: Files, shards: list[str]) -> dict[str, TensorLocation]:
    tensors: dict[str, TensorLocation] = {}
    for shard in shards:
        for name, tensor in _read_shard(files, shard).items():
            if name in tensors:
                raise BadModelError(
                    f"{name} is in both {tensors[name].file} and {shard}. {FETCH_AGAIN}"
                )
            tensors[name] = tensor
        if len(tensors) > MAX_TENSORS:
            raise UnconvertibleError(f"there are more than {MAX_TENSORS} tensors.")
    return tensors


def to_float32(data: bytes | bytearray | memoryview, dtype: str) -> NDArray[np.float32]:
    if dtype == "BF16":  # A bfloat16 is the upper half of a float32.
        bits = np.frombuffer(data, "<u2").astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return np.frombuffer(data, "<f4" if dtype == "F32" else "<f2").astype(np.float32, copy=False)


def _read_shard(files: Files, shard: str) -> dict[str, TensorLocation]:
    size = files.sizes()[shard]
    header, data_start = _read_header(files, shard, size)
    entries = parse_json(header, f"the header of {shard}", dict[str, Raw])
    entries.pop("__metadata__", None)
    tensors = {}
    for name, raw in entries.items():
        if name.endswith("embeddings.position_ids"):  # Old BERTs saved the numbers 0, 1, 2...
            continue
        entry = parse_json(raw, f"the entry for {name} in {shard}", _Entry)
        begin, end = entry.data_offsets
        item_bytes = {"U8": 1} if name.endswith(_MXFP4_ENDINGS) else ITEM_BYTES
        if entry.dtype not in item_bytes:
            raise UnconvertibleError(
                f"{name} is stored as {entry.dtype}, and only F32, F16 and BF16 can be converted.",
                "the unquantised original",
            )
        if end - begin != math.prod(entry.shape) * item_bytes[entry.dtype]:
            raise BadModelError(f"the size of {name} in {shard} is not its shape's. {FETCH_AGAIN}")
        if data_start + end > size:
            raise _truncated(shard)
        tensors[name] = TensorLocation(
            shard, data_start + begin, end - begin, entry.dtype, entry.shape
        )
    position = data_start
    for start, length in sorted((tensor.start, tensor.length) for tensor in tensors.values()):
        if start < position:
            raise BadModelError(f"tensors overlap in {shard}. {FETCH_AGAIN}")
        position = start + length
    return tensors


def _read_header(files: Files, shard: str, size: int) -> tuple[bytearray, int]:
    if size <= _LENGTH_BYTES:
        raise _truncated(shard)
    head = read_bytes(files, shard, 0, min(size, _FIRST_READ_BYTES))
    if head.startswith(b"version https://git-lfs"):
        raise BadModelError(f"{shard} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if head[_LENGTH_BYTES] != ord("{"):
        raise BadModelError(f"{shard} is not a safetensors file. {FETCH_AGAIN}")
    if length > MAX_HEADER_BYTES:
        raise UnconvertibleError(
            f"the header of {shard} is over the limit of {MAX_HEADER_BYTES // MIB} MiB."
        )
    end = _LENGTH_BYTES + length
    if end > size:
        raise _truncated(shard)
    if end > len(head):
        head += read_bytes(files, shard, len(head), end - len(head))
    return head[_LENGTH_BYTES:end], end


def _truncated(shard: str) -> BadModelError:
    return BadModelError(f"{shard} is truncated. {FETCH_AGAIN}")
