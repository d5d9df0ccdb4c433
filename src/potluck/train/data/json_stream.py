"""Reads JSON and JSON Lines a row at a time, however the rows are wrapped."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

from potluck.train.data import records
from potluck.train.data.fields import Columns, is_message
from potluck.train.data.records import MAX_ROW_CHARS, BadRow, Record, Where

_BLOCK_CHARS = 1 << 16
_DECODER = json.JSONDecoder(strict=False)  # People leave tabs and line breaks in strings.
# Joining files leaves each one's byte order mark behind.
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_REMARKS = ("#", "/", "`")  # They open comments, and the fences that come with a pasted answer.


def json_records(file: TextIO, columns: Columns) -> Iterator[Record]:
    """Reads JSON Lines and JSON alike, as values one after another, perhaps in a list."""
    stream = _JsonStream(file)
    while mark := stream.peek():
        if mark == "[":
            yield from _json_list(stream)
            continue
        where = Where(stream.line)
        try:
            value = stream.value(where)
        except BadRow as error:
            stream.skip_row()
            extent = f" The row is taken to end at line {stream.line - 1}."
            value = BadRow(f"{error}{extent if stream.line > where.line + 1 else ''}")
        if inner := _wrapped(value, columns):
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
        if messages or (item == 1 and is_message(value)):
            messages.append(value)
            if stream.taken - start > MAX_ROW_CHARS:
                raise records.too_long(opening)
        else:
            yield Record(where, value)
    stream.skip()
    if messages:
        yield Record(opening, messages)


def _wrapped(value: object, columns: Columns) -> list[dict[str, object]] | None:
    """The rows of `{"data": [...]}`, whatever the key, or of any layout that pandas writes."""
    if not isinstance(value, dict):
        return None
    names, parts = list(value), list(value.values())
    if columns.is_row(value):
        if all(isinstance(part, dict) and all(map(str.isdecimal, part)) for part in parts):
            labels = dict.fromkeys(label for part in parts for label in part)
            return [{name: value[name].get(label) for name in names} for label in labels]
        is_list = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
        if is_list and len(parts) > 1 and not any(isinstance(one, dict) for one in chain(*parts)):
            return [dict(zip(names, cells, strict=True)) for cells in zip(*parts, strict=True)]
        return None
    header, data = value.get("columns"), value.get("data")
    if isinstance(header, list) and isinstance(data, list):
        fitting = [row for row in data if isinstance(row, list) and len(row) == len(header)]
        if len(fitting) == len(data):
            return [dict(zip(map(str, header), row, strict=True)) for row in data]
    if all(map(columns.is_row, parts)):
        return parts
    keys = [k for k, v in value.items() if isinstance(v, list) and v and columns.is_row(v[0])]
    if len(keys) != 1:
        return None
    # What stands beside the list, such as a system prompt, belongs to each row.
    shared = {name: part for name, part in value.items() if name != keys[0]}
    return [shared | row if isinstance(row, dict) else row for row in value[keys[0]]]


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

    def skip_row(self) -> None:
        """Goes on to the next line that begins with a bracket, as only a row does."""
        while True:
            self._skip_line()
            if self._at + 2 > len(self._text) and not self._read():
                self._move(len(self._text))
                return
            self.skip()
            if self._text.startswith(("{", "["), self._at):
                return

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
