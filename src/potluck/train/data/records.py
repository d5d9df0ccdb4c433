"""What every reader gives: records as they stand in the file, and the names of their fields."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

MAX_ROW_CHARS = 1 << 23
_NOT_UTF8 = re.compile("[\ud800-\udfff]")

# These are the names that people give to a row's fields.
SHAPES = "`text`, `messages`, or `prompt` and `completion`"
TEXT = "text"
MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "input")
COMPLETIONS = ("completion", "response", "answer", "output")
CONTEXTS = ("input", "context")  # They follow the prompt.
KNOWN = frozenset((TEXT, *MESSAGES, *PROMPTS, *COMPLETIONS, *CONTEXTS, "system", "tools"))

_GAP = re.compile(r"[\s-]+")
_LONGEST_NAME = 100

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


class Passage(NamedTuple):
    """Part of a text that may be too long to tokenise at once."""

    text: str
    first: bool = True
    last: bool = True


class BadRow(Exception):
    """A fault in one row of the file. Its message is written to follow "line 7: "."""

    def __init__(self, problem: str, where: Where | None = None) -> None:
        super().__init__(problem)
        self.where = where


def too_long(where: Where) -> BadRow:
    return BadRow(f"it is over {MAX_ROW_CHARS:,} characters long. Split it into rows.", where)


def check_characters(text: str, where: Where | None = None) -> None:
    """Bytes that couldn't be decoded, and JSON's halves of a pair, both come as surrogates."""
    if not text.isascii() and (found := _NOT_UTF8.search(text)):
        line = where and Where(where.line + text.count("\n", 0, found.start()))
        raise BadRow("it has a broken character. Retype it, and save the file as UTF-8.", line)


def plain_name(name: str) -> str:
    """A field's name in lower case, with underscores for spaces and hyphens."""
    return _GAP.sub("_", name[:_LONGEST_NAME].strip(" \t\xa0\ufeff").lower())


def fields_of(value: dict[str, Any]) -> dict[str, Any]:
    """A row's fields by plain name. A blank counts as absent, since a table fills every column."""
    fields: dict[str, Any] = {}
    for key, field in value.items():
        if field is None or field == [] or (isinstance(field, str) and not field.strip()):
            continue
        if (name := plain_name(key)) in fields and name in KNOWN:
            raise BadRow(f"it has two fields named {name}. Remove one.")
        fields[name] = field
    return fields


def can_make_row(names: Iterable[str]) -> bool:
    """Whether fields with these plain names are enough for an example."""
    have = set(names)
    return bool(have & {TEXT, *MESSAGES} or (have & {*PROMPTS} and have & {*COMPLETIONS}))


def is_row(value: object) -> bool:
    return isinstance(value, dict) and can_make_row(map(plain_name, value))


def is_message(value: object) -> bool:
    names = set(map(plain_name, value)) if isinstance(value, dict) else set()
    return names >= {"role", "content"} or names >= {"from", "value"}


def passages(file: TextIO) -> Iterator[Passage]:
    """Cuts a text into passages, which bounds the tokenizer's memory. Its ends are stripped."""
    held, first = "", True
    while block := file.read(PASSAGE_CHARS):
        held = (held + block).lstrip() if first else held + block
        if len(held) > PASSAGE_CHARS:
            found = next(filter(None, (cut.match(held, len(held) // 2) for cut in _CUTS)), None)
            end = found.end() if found else len(held) - 1
            yield Passage(held[:end], first, last=False)
            held, first = held[end:], False
    if held or not first:
        yield Passage(held.rstrip(), first, last=True)
