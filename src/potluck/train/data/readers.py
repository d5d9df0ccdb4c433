"""Reads a data file's records: plain text, JSON, JSON Lines, CSV or Parquet, perhaps gzipped.

The format is told from the content first and the suffix second. No reader holds the whole file.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from potluck.core.errors import InvalidRequestError
from potluck.core.units import MIB
from potluck.train.data import records
from potluck.train.data.records import KNOWN, MAX_ROW_CHARS, BadRow, Record, Where, plain_name

_FORMATS = "Use plain text, JSON Lines, JSON, CSV or Parquet."
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
# Western languages never have so many accented letters in a row.
_OTHER_ALPHABET = re.compile(rb"[\xc0-\xff]{5}")

_SEPARATORS = ",;\t|"
_TITLE_LINES = 20  # An exported table may have so many lines above its header.
_PARQUET_ROWS = 64  # So many rows are read at a time.

_BLOCK_CHARS = 1 << 16
_DECODER = json.JSONDecoder(strict=False)  # People leave tabs and line breaks in strings.
_JSON_BEGINNING = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')
# Joining files leaves each one's byte order mark behind.
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_REMARKS = ("#", "/", "`")  # They open comments, and the fences that come with a pasted answer.


def read_records(path: Path, notes: list[str]) -> Iterator[Record]:
    """Adds to `notes` what it assumed. Raises BadRow where the file can't be read further."""
    try:
        if not path.is_file():
            state = "is not a file" if path.exists() else "doesn't exist"
            raise InvalidRequestError(f"{path} {state}. Give --data one file. {_FORMATS}")
        yield from _records(path, notes)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InvalidRequestError(
            f"{path} can't be read: {getattr(error, 'strerror', None) or error}. "
            "Check its permissions, or copy it again."
        ) from error


def _records(path: Path, notes: list[str]) -> Iterator[Record]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        yield from _parquet_records(path)
        return
    with gzip.GzipFile(path) if magic.startswith(b"\x1f\x8b") else path.open("rb") as file:
        encoding = _encoding(path, file)
        if encoding == "cp1252":
            notes.append(f"{path.name} isn't UTF-8, so it was read as Windows-1252.")
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            yield from _text_records(path, text, notes)


def _encoding(path: Path, file: io.BufferedIOBase) -> str:
    """Takes a file for Windows-1252 if its first bytes outside ASCII are not valid UTF-8."""
    block = file.read(MIB)
    for magic, kind in _FOREIGN.items():
        if block.startswith(magic):
            raise InvalidRequestError(f"{path} is {kind}. {_FORMATS}")
    if (encoding := json.detect_encoding(block)) != "utf-8":
        return encoding
    while block and block.isascii():
        block = file.read(MIB)
    block += file.read(4)  # The only character outside ASCII may lie across the block's end.
    if block.isascii() or not block.decode(errors="ignore").isascii():
        return "utf-8"
    if _OTHER_ALPHABET.search(block):
        raise InvalidRequestError(f"{path} is neither Unicode nor Windows-1252. Save it as UTF-8.")
    return "cp1252"


def _text_records(path: Path, file: TextIO, notes: list[str]) -> Iterator[Record]:
    head = file.read(MIB // 16)
    file.seek(0)
    if head.count("\0") > 2 + len(head) // 1000:  # Some exports leave a stray NUL.
        raise InvalidRequestError(f"{path} is not text. {_FORMATS}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if _JSON_BEGINNING.match(head):
        yield from json_records(file)
    elif header := _find_header(head, sure=suffix in _TABLE_SUFFIXES):
        yield from _csv_records(file, header)
    elif suffix in _JSON_SUFFIXES:
        yield from json_records(file)
    elif suffix in _TABLE_SUFFIXES and head.strip():
        raise _no_columns(path, f"It begins {head.strip().splitlines()[0][:80]!r}")
    elif suffix == ".parquet":
        raise InvalidRequestError(f"{path} is not a Parquet file. Download or export it again.")
    else:
        notes.append(f"{path.name} is read as plain text, so all of it is learnt.")
        line = 1
        for passage in records.passages(file):
            records.check_characters(passage.text, Where(line))
            yield Record(Where(line), passage)
            line += passage.text.count("\n")


class _Header(NamedTuple):
    """A CSV file's header, and what it shows of the file's dialect."""

    line: int
    names: list[str]
    separator: str
    spaced: bool  # A space follows each separator.


def _find_header(head: str, *, sure: bool) -> _Header | None:
    """Unless the file is `sure` to be a table, a line of prose must not pass for a header."""
    lines = head.split("\n")[: _TITLE_LINES + 1]
    found = []
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if records.can_make_row(map(plain_name, names)):
                found.append(_Header(number, names, separator, f"{separator} " in line))
    # A title may well be the one word "Text".
    header = next((one for one in found if sum(map(bool, one.names)) > 1), None)
    if sure:
        return header or next(iter(found), None)
    if header is None or any(line.strip() for line in lines[: header.line - 1]):
        return None
    below = next((line for line in lines[header.line :] if line.strip()), "")
    wordy = any(len(name.split()) > 2 for name in header.names)
    return header if not wordy and (header.separator in below or '"' in below) else None


def _csv_records(file: TextIO, header: _Header) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARS)
    for _ in range(header.line):
        file.readline()
    where, taken = Where(header.line + 1), 0

    def lines() -> Iterator[str]:
        nonlocal taken
        while line := file.readline(MAX_ROW_CHARS + 1):
            if (taken := taken + len(line)) > MAX_ROW_CHARS:
                raise records.too_long(where)
            yield line

    names = [plain_name(name) for name in header.names]
    if twice := [name for name in KNOWN if names.count(name) > 1]:
        raise BadRow(f"two columns are named {twice[0]}. Rename one.", Where(header.line))
    width = max(column for column, name in enumerate(names, 1) if name)
    reader = csv.reader(
        lines(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True
    )
    try:
        for cells in reader:
            value: object = dict(zip(names, cells, strict=False))
            if any(cell.strip() for cell in cells[width:]):
                value = BadRow(
                    f"it has more cells than the header's {width}. Put double quotes around a "
                    f"cell that holds {header.separator!r}."
                )
            # Joined files repeat their header, and a pasted table ends with a fence.
            if list(map(plain_name, cells)) not in (names, ["```"]):
                yield Record(where, value)
            where, taken = Where(header.line + reader.line_num + 1), 0
    except csv.Error as error:
        raise BadRow(
            f"its quotes don't match ({error}). Put double quotes around the whole cell, and "
            "double those inside it.",
            where,
        ) from None


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow  # It is imported late, because it takes tens of megabytes.
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not records.can_make_row(map(plain_name, names)):
                raise _no_columns(path, f"Its columns are {', '.join(names)[:200]}")
            columns = [name for name in names if plain_name(name) in KNOWN]
            item = 0
            for batch in file.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    yield Record(Where(item=(item := item + 1)), row)
    except pyarrow.ArrowException as error:
        raise InvalidRequestError(
            f"{path} is a damaged Parquet file ({error}). Download or export it again."
        ) from error


def _no_columns(path: Path, found: str) -> InvalidRequestError:
    return InvalidRequestError(f"{path} needs a header that names {records.SHAPES}. {found}.")


def json_records(file: TextIO) -> Iterator[Record]:
    """Reads JSON Lines and JSON alike, as values one after another, perhaps in a list."""
    stream = _JsonStream(file)
    while mark := stream.peek():
        if mark == "[":
            yield from _json_list(stream)
            continue
        where = Where(stream.line)
        value = stream.value(where)
        if inner := _wrapped(value):
            yield from (Record(Where(where.line, n), row) for n, row in enumerate(inner, 1))
        else:
            yield Record(where, value)


def _json_list(stream: "_JsonStream") -> Iterator[Record]:
    """Reads a list of rows, or a list of the messages of one row."""
    opening = Where(stream.line)
    stream.skip()
    messages: list[object] = []
    item, start = 0, stream.taken
    while (mark := stream.peek()) != "]":
        if not mark:
            raise BadRow("the list that opens here never closes. Is the file cut short?", opening)
        where = Where(stream.line, item := item + 1)
        value = stream.value(where)
        if messages or (item == 1 and records.is_message(value)):
            messages.append(value)
            if stream.taken - start > MAX_ROW_CHARS:
                raise records.too_long(opening)
        else:
            yield Record(where, value)
    stream.skip()
    if messages:
        yield Record(opening, messages)


def _wrapped(value: object) -> list[object] | None:
    """The rows of `{"data": [...]}`, whatever the key."""
    if not isinstance(value, dict) or records.is_row(value):
        return None
    lists = [
        one for one in value.values() if isinstance(one, list) and one and records.is_row(one[0])
    ]
    return lists[0] if len(lists) == 1 else None


class _JsonStream:
    """Parses one JSON value at a time from a window on the file, and counts lines."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self.line = 1
        self.taken = 0  # The characters passed so far.

    def peek(self) -> str:
        """The next character that matters, or "" at the end."""
        while True:
            gap = _BETWEEN.match(self._text, self._at)
            assert gap is not None
            self._move(gap.end())
            if self._text.startswith(_REMARKS, self._at):
                self._skip_line()
            elif self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._move(self._at + 1)

    def value(self, where: Where) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The block may have ended within a string, a word such as `false`, or an escape.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                line = self.line + self._text.count("\n", self._at, error.pos)
                if cut and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise records.too_long(where) from None
                if not (cut and self._read()):
                    place = "" if line == where.line else f" on line {line}"
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    before, after = self._text[: error.pos].rstrip(), self._text[error.pos :]
                    if before.endswith(",") and after.startswith(("}", "]")):
                        reason = f"a comma before {after[0]}"
                    raise BadRow(f"it isn't JSON ({reason}{place}). Correct it.", where) from None
            except (RecursionError, ValueError):
                raise BadRow("it nests too deeply, or has too long a number.", where) from None
            else:
                if end - self._at > MAX_ROW_CHARS:
                    raise records.too_long(where)
                self._move(end)
                return value

    def _skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0:
            self._move(len(self._text))
            if not self._read():
                return
        self._move(end)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self.taken += to - self._at
        self._at = to

    def _read(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        rest = self._text[self._at :]
        block = self._file.read(max(_BLOCK_CHARS, len(rest)))
        self._text, self._at = rest + block, 0
        return bool(block)
