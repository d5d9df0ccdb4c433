"""The vocabulary in SentencePiece's own tokenizer.model, for checkpoints that have no other.

The file is one protocol buffer, of which a few fields matter. Their numbers and defaults are those
of ModelProto in SentencePiece's sentencepiece_model.proto.
"""

import struct
from collections.abc import Iterator

from gguf.constants import TokenType

from potluck.core.errors import BadModelError
from potluck.core.units import MIB
from potluck.models.convert.documents import FETCH_AGAIN, USE_GGUF, read_file
from potluck.models.convert.pieces import Pieces
from potluck.models.convert.splitting import sentencepiece_style
from potluck.models.files import Files

NAME = "tokenizer.model"
MAX_MODEL_BYTES = 16 * MIB

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _SPACE_PREFIX, _SQUEEZE_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5
_BPE = 2
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def read_tokenizer_model(files: Files, rows: int) -> Pieces:
    data = bytes(read_file(files, NAME, MAX_MODEL_BYTES))
    try:
        return _pieces(data, rows)
    except (ValueError, LookupError, struct.error) as error:
        raise BadModelError(f"{NAME} is not a whole SentencePiece model. {FETCH_AGAIN}") from error


def _pieces(data: bytes, rows: int) -> Pieces:
    specs = {number: value for number, value in _fields(data) if number in (_TRAINER, _NORMALIZER)}
    trainer, normalizer = dict(_fields(specs[_TRAINER])), dict(_fields(specs[_NORMALIZER]))
    if (
        trainer.get(_ALGORITHM) != _BPE
        or not trainer.get(_BYTE_FALLBACK)
        or trainer.get(_SPACE_AS_SUFFIX)
        or normalizer.get(_CHARACTER_MAP)
        or normalizer.get(_SQUEEZE_SPACES, True)
        or not normalizer.get(_ESCAPE_SPACES, True)
    ):
        raise BadModelError(
            f"{NAME} is not BPE with byte fallback on unnormalised text, which is the kind that "
            f"libllama reproduces. {USE_GGUF}"
        )
    pieces = Pieces.empty(sentencepiece_style(bool(normalizer.get(_SPACE_PREFIX, True))), rows)
    pieces.scores = [0.0] * rows
    entries = (dict(_fields(value)) for number, value in _fields(data) if number == _PIECE)
    for token_id, entry in enumerate(entries):
        text = _as_bytes(entry[_TEXT]).decode()
        kind = TokenType(_as_int(entry.get(_KIND, TokenType.NORMAL)))  # GGUF numbers them alike.
        if kind == TokenType.USER_DEFINED:
            text = text.replace("▁", " ")
        pieces.put(token_id, text, kind)
        (pieces.scores[token_id],) = struct.unpack("<f", _as_bytes(entry.get(_SCORE, bytes(4))))
        if kind == TokenType.CONTROL and text == "<s>":
            pieces.leading_id = token_id
    return pieces


def _fields(message: int | bytes) -> Iterator[tuple[int, int | bytes]]:
    data, position = _as_bytes(message), 0
    while position < len(data):
        key, position = _varint(data, position)
        number, encoding = divmod(key, 8)
        if encoding == _VARINT:
            value, position = _varint(data, position)
            yield number, value
            continue
        if encoding == _DELIMITED:
            length, position = _varint(data, position)
        else:
            length = _FIXED_BYTES[encoding]
        if position + length > len(data):
            raise ValueError("a field runs past the end")
        yield number, data[position : position + length]
        position += length


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number has more than 64 bits")


def _as_bytes(value: int | bytes) -> bytes:
    if isinstance(value, int):
        raise ValueError("a number stands where bytes belong")
    return value


def _as_int(value: int | bytes) -> int:
    if isinstance(value, bytes):
        raise ValueError("bytes stand where a number belongs")
    return value
