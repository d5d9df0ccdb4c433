"""Reading a GGUF file's header by range, and writing a GGUF file as a stream.

Every count and length in a file is checked against a limit below, and against the file's size,
before anything is fetched or allocated for it.
"""

import math
import struct
from collections.abc import Callable, Iterable
from pathlib import Path

from gguf.constants import GGUFValueType

from potluck.core.errors import BadModelError
from potluck.core.units import KIB, MIB, format_size
from potluck.disk import replacing, writing
from potluck.ggml import tensor_type
from potluck.models.files import Files, require_free
from potluck.models.gguf.header import (
    NUMBER_CODES,
    STRING_LENGTH,
    Array,
    Header,
    Single,
    TensorInfo,
    Value,
    bad_key,
)

MAX_HEADER_BYTES = 128 * MIB
MAX_KEYS = 16_384
MAX_TENSORS = 262_144
MAX_ARRAY_ITEMS = 4_194_304
MAX_STRING_BYTES = 32 * MIB  # Some files carry a whole tokenizer.json as one string.
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4
MAX_ALIGNMENT = MIB

# A request is as long as everything read before it, within these bounds.
FIRST_REQUEST_BYTES = 128 * KIB
LONGEST_REQUEST_BYTES = 4 * MIB

_MAGIC = b"GGUF"
_VERSION = 3


def read_header(files: Files, name: str) -> tuple[Header, dict[str, int]]:
    """The header, and each tensor's offset from the start of the file."""
    reader = _Reader(files, name)
    _check_format(reader)
    tensor_count = reader.count("tensors", MAX_TENSORS)
    metadata: dict[str, Value] = {}
    for _ in range(reader.count("keys", MAX_KEYS)):
        key = reader.string(MAX_NAME_BYTES)
        if key in metadata:
            raise reader.damaged(f"it has the key {key!r} twice")
        metadata[key] = _read_value(reader)

    tensors = []
    offsets: dict[str, int] = {}
    for _ in range(tensor_count):
        tensor = _read_tensor(reader)
        if tensor.name in offsets:
            raise reader.damaged(f"it has the tensor {tensor.name!r} twice")
        tensors.append(tensor)
        offsets[tensor.name] = reader.integer("Q")

    header = Header(metadata, tuple(tensors))
    alignment = _alignment(header)
    data_start = reader.position + -reader.position % alignment
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (offsets[tensor.name], tensor.nbytes)):
        if offsets[tensor.name] < end or offsets[tensor.name] % alignment:
            raise reader.damaged(f"the tensor {tensor.name!r} overlaps another or is misaligned")
        end = offsets[tensor.name] + tensor.nbytes
    if tensors and data_start + end > reader.size:
        raise reader.truncated(f"its tensors need {data_start + end:,}")
    return header, {tensor: data_start + offset for tensor, offset in offsets.items()}


def write_gguf(path: Path, header: Header, chunks: Callable[[TensorInfo], Iterable[bytes]]) -> None:
    """Writes the file whole or not at all. `chunks` gives one tensor's bytes, in chunks."""
    alignment = _alignment(header)
    preamble, _, size = encode_header(header)
    require_free(path.parent, path.name, size)
    with writing(path), replacing(path) as file:
        file.write(preamble)
        for tensor in header.tensors:
            written = 0
            for chunk in chunks(tensor):
                if (written := written + file.write(chunk)) > tensor.nbytes:
                    break
            if written != tensor.nbytes:
                sizes = f"has {written:,} bytes, not {tensor.nbytes:,}"
                raise bad_key(f"tensor {tensor.name}", sizes)
            file.write(bytes(-written % alignment))


class _Reader:
    """A cursor over the start of a file, which fetches more as it advances."""

    def __init__(self, files: Files, name: str) -> None:
        self._files = files
        self._name = name
        sizes = files.sizes()
        if name not in sizes:
            raise BadModelError(f"{files.label} has no file {name}. Check the model's name.")
        self.size = sizes[name]
        self.data = bytearray()
        self.position = 0

    def refusal(self, reason: str) -> BadModelError:
        return BadModelError(f"{self._name} in {self._files.label} {reason}")

    def damaged(self, how: str) -> BadModelError:
        return self.refusal(f"is damaged: {how}. Download or convert it again.")

    def truncated(self, need: str) -> BadModelError:
        return self.refusal(
            f"is truncated: it has {self.size:,} bytes and {need}. Download or copy it again."
        )

    def fetch_to(self, end: int) -> None:
        have = len(self.data)
        if end <= have:
            return
        if end > self.size:
            raise self.truncated("ends inside its header")
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over the limit of {format_size(MAX_HEADER_BYTES)}")
        step = min(max(have, FIRST_REQUEST_BYTES), LONGEST_REQUEST_BYTES)
        stop = min(max(end, have + step), self.size, MAX_HEADER_BYTES)
        for chunk in self._files.stream(self._name, have, stop - have):
            self.data += chunk

    def skip(self, length: int) -> int:
        """Moves past `length` bytes, and returns where they start."""
        start = self.position
        self.position += length
        self.fetch_to(self.position)
        return start

    def number(self, code: str) -> bool | int | float:
        start = self.skip(struct.calcsize(f"<{code}"))
        value: bool | int | float = struct.unpack_from(f"<{code}", self.data, start)[0]
        return value

    def integer(self, code: str) -> int:
        return int(self.number(code))

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count = self.integer(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self, limit: int) -> str:
        start = self.skip(self.count("bytes in a string", limit))
        return self.data[start : self.position].decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        """This loop makes no method calls, since a vocabulary can be a million strings."""
        data, position, unpack = self.data, self.position, STRING_LENGTH.unpack_from
        for remaining in range(count, 0, -1):
            if position + 8 > len(data):
                self.fetch_to(position + 8 * remaining)
            position += 8 + unpack(data, position)[0]
        self.skip(position - self.position)


def _check_format(reader: _Reader) -> None:
    reader.fetch_to(min(reader.size, 256))
    start = bytes(reader.data[:256])
    if not start.startswith(_MAGIC):
        raise reader.refusal(f"is not a GGUF file. {_describe_other_format(start)}")
    reader.skip(len(_MAGIC))
    version = reader.integer("I")
    if version and version & 0xFFFF == 0:
        raise reader.refusal("is a big-endian GGUF file. Use the little-endian one.")
    if version < 2:
        raise reader.refusal(f"is GGUF version {version}, which is too old. Use a newer file.")
    if version > _VERSION:
        raise reader.refusal(f"is GGUF version {version}, which is too new. Update Potluck.")


def _describe_other_format(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "It is empty. Download or copy it again."
    if start[8:10] == b'{"':
        return "It looks like safetensors. Name the folder that holds it and its config.json."
    if text.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer. Run `git lfs pull` to fetch the real file."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "It looks like an HTML page. Download the file itself, not the page about it."
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return (
            "It looks like a zip or pickle checkpoint, which can run code and is never loaded. "
            "Use the model's safetensors or GGUF files."
        )
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "It is in the old GGML format. Use a GGUF file of the same model."
    return "Name a GGUF file, a folder of safetensors, or org/repo."


def _read_value(reader: _Reader) -> Value:
    kind = reader.integer("I")
    if kind == GGUFValueType.STRING:
        return Single(kind, reader.string(MAX_STRING_BYTES))
    if kind in NUMBER_CODES:
        return Single(kind, reader.number(NUMBER_CODES[kind]))
    if kind != GGUFValueType.ARRAY:
        raise reader.damaged(f"it has a value of unknown type {kind}")
    item_type = reader.integer("I")
    count = reader.count("items in a list", MAX_ARRAY_ITEMS)
    start = reader.position
    if item_type == GGUFValueType.STRING:
        reader.skip_strings(count)
    elif item_type in NUMBER_CODES:
        reader.skip(count * struct.calcsize(f"<{NUMBER_CODES[item_type]}"))
    else:
        raise reader.damaged(f"it has a list of lists or of unknown items (type {item_type})")
    return Array(item_type, count, bytes(reader.data[start : reader.position]))


def _read_tensor(reader: _Reader) -> TensorInfo:
    name = reader.string(MAX_NAME_BYTES)
    rank = reader.count("dimensions in a tensor", MAX_DIMENSIONS, "I")
    dims = tuple(reader.integer("Q") for _ in range(rank))
    kind = reader.integer("I")
    if (known := tensor_type(kind)) is None:
        raise reader.refusal(
            f"stores {name!r} in an unknown tensor type ({kind}). "
            "Choose another quantisation, such as Q4_K_M, or update Potluck."
        )
    if math.prod(dims[:1]) % known.block_values or max(dims, default=0) >= 1 << 63:
        raise reader.damaged(f"the tensor {name!r} has the impossible shape {dims}")
    return TensorInfo(name, dims, kind)


def _alignment(header: Header) -> int:
    alignment = header.get_int("general.alignment", 32)
    if not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
        raise bad_key("general.alignment", f"is {alignment}, not a small power of two")
    return alignment


def encode_header(header: Header) -> tuple[bytes, dict[str, int], int]:
    """What comes before a file's tensors, each tensor's offset in the file, and the file's size."""

    def string(text: str) -> bytes:
        return Array.of(GGUFValueType.STRING, [text]).data

    parts = [_MAGIC, struct.pack("<IQQ", _VERSION, len(header.tensors), len(header.metadata))]
    for key, value in header.metadata.items():
        parts.append(string(key))
        if isinstance(value, Array):
            parts += (
                struct.pack("<IIQ", GGUFValueType.ARRAY, value.item_type, value.count),
                value.data,
            )
        else:
            parts += struct.pack("<I", value.type), Array.of(value.type, [value.value]).data
    alignment, offset, offsets = _alignment(header), 0, {}
    for tensor in header.tensors:
        offsets[tensor.name] = offset
        rank = len(tensor.dims)
        parts.append(string(tensor.name))
        parts.append(struct.pack(f"<I{rank}QIQ", rank, *tensor.dims, tensor.type, offset))
        offset += tensor.nbytes + -tensor.nbytes % alignment
    encoded = b"".join(parts)
    encoded += bytes(-len(encoded) % alignment)
    return encoded, {name: len(encoded) + at for name, at in offsets.items()}, len(encoded) + offset
