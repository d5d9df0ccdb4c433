"""A checkpoint's small files, read within a bound and however an editor saved them."""

import codecs
from typing import TypeVar

import msgspec

from potluck.core.errors import BadModelError
from potluck.core.units import MIB, format_size
from potluck.models.files import Files

T = TypeVar("T")

MAX_SETTINGS_BYTES = 8 * MIB
USE_GGUF = "Use a GGUF file or repository of this model instead."
FETCH_AGAIN = "Download or export the model again."


def read_range(files: Files, name: str, start: int, length: int) -> bytearray:
    data = bytearray()
    for piece in files.stream(name, start, length):
        data += piece
    return data


def read_file(files: Files, name: str, limit_bytes: int) -> bytearray:
    size = files.sizes().get(name)
    if size is None:
        raise BadModelError(f"{name} is missing. {FETCH_AGAIN}")
    if size > limit_bytes:
        raise BadModelError(
            f"{name} is {format_size(size)}, over the limit of {format_size(limit_bytes)}. "
            + USE_GGUF
        )
    return read_range(files, name, 0, size) if size else bytearray()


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
