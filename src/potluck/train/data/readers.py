"""Reads a data file's records: plain text, JSON, JSON Lines or a table. Text may be gzipped.

The format is told from the content first and the suffix second. No reader holds the whole file.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import chardet

from potluck.core.errors import InvalidRequestError
from potluck.core.units import MIB
from potluck.train.data import records, tables
from potluck.train.data.fields import Columns
from potluck.train.data.json_stream import json_records
from potluck.train.data.records import Record, Where

_FORMATS = "Use plain text, JSON Lines, JSON, CSV, Parquet or .xlsx."
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xd0\xcf\x11\xe0": "an older or encrypted Office file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
_JSON_BEGINNING = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')

# What Windows and Excel save where they don't save Unicode.
_CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949, 950)), "gb18030"]
_SAMPLE_LINES = 200


class Reading(NamedTuple):
    """How the user asks for files to be read."""

    columns: Columns = Columns()
    encoding: str | None = None
    skip_bad_rows: bool = False
    as_released: bool = False  # As the first release read them, so that its jobs can resume.


def read_records(path: Path, reading: Reading, notes: list[str]) -> Iterator[Record]:
    """Adds to `notes` what it assumed. Raises BadRow where the file can't be read further."""
    try:
        if not path.is_file():
            state = "is not a file" if path.exists() else "doesn't exist"
            raise InvalidRequestError(f"{path} {state}. Check --data. {_FORMATS}")
        yield from _records(path, reading, notes)
    except UnicodeError as error:
        raise InvalidRequestError(f"{path} can't be read: {error}. Check --encoding.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequestError(
            f"{path} can't be read: {getattr(error, 'strerror', None) or error}. "
            "Check its permissions, or copy it again."
        ) from error


def _records(path: Path, reading: Reading, notes: list[str]) -> Iterator[Record]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        yield from tables.parquet_records(path, reading.columns)
        return
    if magic == b"PK\x03\x04" and path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".csv"):
        from potluck.train.data.workbooks import workbook_records  # Few jobs need openpyxl.

        yield from workbook_records(path, reading.columns, notes)
        return
    with gzip.GzipFile(path) if magic.startswith(b"\x1f\x8b") else path.open("rb") as file:
        start = file.read(64)
        for magic, kind in _FOREIGN.items():
            if start.startswith(magic):
                raise InvalidRequestError(f"{path} is {kind}. {_FORMATS}")
        encoding = reading.encoding or json.detect_encoding(start)  # It knows Unicode's forms.
        file.seek(0)
        line = partial(file.readline, MIB // 64)
        unusual = (one for one in iter(line, b"") if not one.isascii())
        sample = b"".join(islice(unusual, _SAMPLE_LINES))
        if encoding == "utf-8" and not reading.encoding:
            encoding = _code_page(path, sample, reading, notes) or encoding
        elif sample and _is_utf8(sample) and not codecs.lookup(encoding).name.startswith("utf"):
            notes.append(f"{path.name} looks like UTF-8, but --encoding reads it as {encoding}.")
        file.seek(0)
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            yield from _text_records(path, text, reading, notes)


def _is_utf8(sample: bytes) -> bool:
    """A few broken characters are allowed, and are later reported by line."""
    as_utf8 = re.sub(r"[\0-\x7f]", "", sample.decode(errors="replace"))
    return 2 * as_utf8.count("\ufffd") <= len(as_utf8)


def _code_page(path: Path, sample: bytes, reading: Reading, notes: list[str]) -> str | None:
    """From the lines that aren't ASCII. None for UTF-8."""
    if _is_utf8(sample) or b"\0\0" in sample:
        return None
    if reading.as_released:
        return "cp1252"
    name = chardet.detect(sample, include_encodings=_CODE_PAGES)["encoding"] or "cp1252"
    words = re.findall(r"\w{0,12}[^\0-\x7f]+\w*", sample.decode(name, "replace"))
    notes.append(
        f"{path.name} isn't UTF-8, and was read as {name}, which gives "
        f"{' '.join(words[:4])[:60]!r}. If that is wrong, name its --encoding."
    )
    return name


def _text_records(path: Path, file: TextIO, reading: Reading, notes: list[str]) -> Iterator[Record]:
    head, columns = file.read(MIB // 16), reading.columns
    file.seek(0)
    if head.count("\0") > 2 + len(head) // 1000:  # Some exports leave a stray NUL.
        raise InvalidRequestError(f"{path} is not text. {_FORMATS}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_table = suffix in _TABLE_SUFFIXES
    if _JSON_BEGINNING.match(head) or (columns.numbered and suffix in _JSON_SUFFIXES):
        yield from json_records(file, columns)
    elif header := tables.find_header(head, columns, sure=is_table, pipes=not reading.as_released):
        if title := " ".join(head.split("\n")[: max(header.line - 1, 0)]).strip(" ,;\t"):
            notes.append(f"In {path.name}, what is above the header is ignored: {title[:80]!r}.")
        yield from tables.text_records(file, header, columns)
    elif suffix in _JSON_SUFFIXES:
        yield from json_records(file, columns)
    elif is_table and head.strip():
        raise tables.no_columns(path, f"It begins {head.strip().splitlines()[0][:80]!r}")
    elif suffix in (".parquet", ".xlsx"):
        raise InvalidRequestError(f"{path} is no {suffix} file. Download or export it again.")
    else:
        notes.append(f"{path.name} is read as plain text, so all of it is learnt.")
        line = 1
        for passage in records.passages(file, indented=not reading.as_released):
            records.check_characters(passage.text, Where(line))
            yield Record(Where(line), passage)
            line += passage.text.count("\n")
