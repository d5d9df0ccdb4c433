"""What every reader gives: records as they stand in the file."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

MAX_ROW_CHARS = 1 << 23
_NOT_UTF8 = re.compile("[\ud800-\udfff]")

PASSAGE_CHARS = 1 << 16
# These find the last cut that no token can span: before a lone space, or else a lone line break.
_CUTS = [re.compile(rf".*\S(?={gap}\S)", re.DOTALL) for gap in (" ", r"(?<=\w)\n")]


class Where(NamedTuple):
    """A record's place in its file, for messages."""

    line: int = 0  # It is 0 in a file that has no lines.
    item: int = 0  # It counts from 1 in a list or a Parquet file.

    def __str__(self) -> str:
        if not self.line:
            return f"row {self.item:,}"
        return f"line {self.line}" + (f" (item {self.item})" if self.item else "")


class Record(NamedTuple):
    """One row of the file, parsed but not yet understood."""

    where: Where
    value: object
    sheet: str = ""


class Passage(NamedTuple):
    """Part of a text that may be too long to tokenise at once."""

    text: str
    first: bool = True
    last: bool = True


class CellError(str):
    """What a workbook shows for a formula that failed, such as #DIV/0!."""

    @property
    def problem(self) -> str:
        if self == UNCOMPUTED:
            return "a formula without a result. Open the workbook in Excel, and save it."
        return f"the error {self}. Correct the formula, or type ' before it if it is meant as text."


UNCOMPUTED = CellError("=")


class BadRow(Exception):
    """A fault in one row of the file. Its message is written to follow "line 7: "."""

    def __init__(self, problem: str, where: Where | None = None) -> None:
        super().__init__(problem)
        self.where = where


class Unsupported(BadRow):
    """The row is of a kind that can't be trained on, so the whole file is refused."""


def too_long(where: Where) -> BadRow:
    return BadRow(f"it is over {MAX_ROW_CHARS:,} characters long. Split it into rows.", where)


def check_characters(text: str, where: Where | None = None) -> None:
    """Bytes that couldn't be decoded, and JSON's halves of a pair, both come as surrogates."""
    if not text.isascii() and (found := _NOT_UTF8.search(text)):
        line = where and Where(where.line + text.count("\n", 0, found.start()))
        raise BadRow("it has a broken character. Retype it, and save the file as UTF-8.", line)


def parsed(value: object) -> object:
    """What a text holds as JSON, as a table's cell may. Anything else stays as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        return value


def trimmed(text: str) -> str:
    """Without the blank lines before it and any white space after it."""
    return _from_first_line(text).rstrip()


def _from_first_line(text: str) -> str:
    """Indentation stays, but not a lone space, as in "a, b" or OpenAI's older files."""
    rest = text.lstrip()
    indent = text[: len(text) - len(rest)].rpartition("\n")[2]
    return indent + rest if indent.startswith(("  ", "\t")) else rest


def passages(file: TextIO, *, indented: bool = True) -> Iterator[Passage]:
    """Cuts a text into passages, which bounds the tokenizer's memory. Its ends are trimmed."""
    held, first = "", True
    begin = _from_first_line if indented else str.lstrip
    while block := file.read(PASSAGE_CHARS):
        held = begin(held + block) if first else held + block
        if len(held) > PASSAGE_CHARS:
            found = next(filter(None, (cut.match(held, len(held) // 2) for cut in _CUTS)), None)
            end = found.end() if found else len(held) - 1
            yield Passage(held[:end], first, last=False)
            held, first = held[end:], False
    if held.strip() or not first:
        yield Passage(held.rstrip(), first, last=True)
