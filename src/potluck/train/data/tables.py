"""Reads the rows of a table: CSV and its kin, Markdown or Parquet."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from potluck.core.errors import InvalidRequestError
from potluck.core.units import MIB
from potluck.train.data import records
from potluck.train.data.fields import MAP_THEM, SHAPES, Columns, listed, plain_name
from potluck.train.data.records import MAX_ROW_CHARS, BadRow, Record, Where

_SEPARATORS = ",;\t|"
TITLE_LINES = 20  # An exported table may have so many lines above its header.
_MARKDOWN_TITLE_LINES = 2  # With more, the table is part of a document.
_MARKDOWN_RULE = re.compile(r"[\s|:-]*-[\s:]*\|[\s|:-]*")
_PARQUET_ROWS = 64  # So many rows are read at a time.


class Header(NamedTuple):
    """A table's header, and what it shows of the file's dialect."""

    line: int  # It is 0 if the table has none, and --columns gives numbers.
    names: list[str]
    separator: str
    spaced: bool = False  # A space follows each separator.
    markdown: bool = False


def no_columns(path: Path, found: str) -> InvalidRequestError:
    return InvalidRequestError(f"{path} needs a header that names {SHAPES}. {found}. {MAP_THEM}")


def find_header(head: str, columns: Columns, *, sure: bool, pipes: bool) -> Header | None:
    """Unless the file is `sure` to be a table, a line of prose must not pass for a header."""
    every = head.split("\n")
    lines = every[: TITLE_LINES + 1]
    found: list[Header] = []
    widest = Header(0, [], ",")
    for number, line in enumerate(lines, 1):
        if pipes and not found and _MARKDOWN_RULE.fullmatch("".join(every[number : number + 1])):
            # The last line of `head` may be cut short.
            prose = [
                one for one in every[:-1] if one.strip() and "|" not in one and "```" not in one
            ]
            is_table = sure or len(prose) <= _MARKDOWN_TITLE_LINES
            if is_table and columns.can_make_row(names := _markdown_cells(line)):
                return Header(number, names, "|", markdown=True)
            return None
        for separator in _SEPARATORS:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if number == 1 and len(names) > len(widest.names):
                widest = Header(0, list(map(str, range(len(names)))), separator)
            if columns.can_make_row(names):
                found.append(Header(number, names, separator, f"{separator} " in line))
    if columns.numbered:
        return widest if widest.names else None
    # A title may well be the one word "Text".
    header = next((one for one in found if sum(map(bool, one.names)) > 1), None)
    if sure:
        return header or next(iter(found), None)
    if header is None or any(line.strip() for line in lines[: header.line - 1]):
        return None
    below = next((line for line in lines[header.line :] if line.strip()), "")
    wordy = any(len(name.split()) > 2 for name in header.names)
    return header if not wordy and (header.separator in below or '"' in below) else None


def _markdown_cells(line: str) -> list[str]:
    cells = re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", line.strip()))
    return [re.sub(r"<br ?/?>", "\n", cell.strip()).replace("\\|", "|") for cell in cells]


def text_records(file: TextIO, header: Header, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARS)
    line = header.line + header.markdown
    for _ in range(line):
        file.readline()
    where, taken = Where(line + 1), 0

    def lines() -> Iterator[str]:
        nonlocal taken, line
        while text := file.readline(MAX_ROW_CHARS + 1):
            if (taken := taken + len(text)) > MAX_ROW_CHARS:
                raise records.too_long(where)
            line += 1
            yield text

    rows: Iterator[list[str]]
    if header.markdown:
        rows, advice = map(_markdown_cells, lines()), "Write a | within a cell as \\|."
    else:
        rows = csv.reader(
            lines(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True
        )
        advice = f"Put double quotes around a cell that holds {header.separator!r}."
    table = Table(header.names, columns, Where(header.line), advice)
    try:
        for cells in rows:
            if not (header.markdown and _MARKDOWN_RULE.fullmatch("|".join(cells))):
                yield Record(where, table.row(cells))
            where, taken = Where(line + 1), 0
    except csv.Error as error:
        raise BadRow(
            f"its quotes don't match ({error}). Put double quotes around the whole cell, and "
            "double those inside it.",
            where,
        ) from None


class Table:
    """Gives a row's cells their header's names."""

    def __init__(self, names: list[str], columns: Columns, where: Where, advice: str) -> None:
        self._plain = plain = list(map(plain_name, names))
        if twice := [name for name in plain if columns.reads(name) and plain.count(name) > 1]:
            raise BadRow(f"two columns are named {twice[0]}. Rename one.", where)
        self._names = [name.strip(" \ufeff") or f"column {n}" for n, name in enumerate(names, 1)]
        self._width = max(column for column, name in enumerate(plain, 1) if name)
        self._advice = advice

    def row(self, cells: Sequence[Any]) -> object:
        if any(str(cell).strip() for cell in cells[self._width :]):
            return BadRow(f"it has more cells than the header's {self._width}. {self._advice}")
        # Joined files repeat their header, and a pasted table ends with a fence.
        if [plain_name(str(cell)) for cell in cells] in (self._plain, ["```"]):
            return {}
        return dict(zip(self._names, chain(cells, repeat("")), strict=False))


def parquet_records(path: Path, columns: Columns) -> Iterator[Record]:
    import pyarrow  # It is imported late, because it takes tens of megabytes.
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not columns.can_make_row(names):
                raise no_columns(path, f"Its columns are {listed(names)}")
            wanted = [name for name in names if columns.reads(plain_name(name))]
            unread = dict.fromkeys(names, "unread")  # They are only reported as ignored.
            item = 0
            for batch in file.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
                for row in batch.to_pylist():
                    yield Record(Where(item=(item := item + 1)), unread | row)
    except pyarrow.ArrowException as error:
        raise InvalidRequestError(
            f"{path} is a damaged Parquet file ({error}). Download or export it again."
        ) from error
