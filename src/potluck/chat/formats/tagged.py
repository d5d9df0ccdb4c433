"""Calls with each argument between tags: Qwen's XML, and GLM's.

A string is written as it is and any other value as JSON, so only the schema tells 7 from "7".
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from potluck.chat import schemas
from potluck.chat.formats.values import as_json, quoted, stream_string
from potluck.chat.lark import Lark, literal
from potluck.chat.reading import Reading
from potluck.chat.scanner import Scanner, Steps

# Qwen at times forgets to close a parameter.
_QWEN_NEXT = ("\n<parameter=", "\n</function>")
QWEN_ENDS = ("\n</parameter>", "</parameter>", *_QWEN_NEXT)
GLM_ENDS = ("</arg_value>",)


@dataclass(frozen=True)
class Tags:
    open: str  # With {key}.
    ends: tuple[str, ...]  # What ends a value. The first is the proper one.
    gap: str

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            self.open.replace("{key}", key) + _spelt(value) + self.ends[0] + self.gap
            for key, value in arguments.items()
        )

    def rule(self, lark: Lark, schema: schemas.Schema) -> str:
        items = []
        for key, (part, required) in schemas.properties(schema, schema).items():
            opening, value = self.open.replace("{key}", key), self._value(lark, part, schema)
            items.append((f"{literal(opening)} {value} {literal(self.gap)}", required))
        return lark.some(items, "")

    def _value(self, lark: Lark, part: object, root: schemas.Schema) -> str:
        options, close = schemas.branches(part, root), self.ends[0]
        values = [lark.string(one, close, self.ends) for one in options if one["type"] == "string"]
        others = [one for one in options if one["type"] != "string"]
        if others:
            rest = schemas.standalone({"anyOf": others} if values else part, root)
            values.append(f"{lark.json(rest, lenient=True)} {literal(close)}")
        if any(one["type"] == "boolean" and "const" not in one for one in others):
            values.append(f'("True" | "False") {literal(close)}')  # As Qwen's templates show them.
        return lark.rule(*values)


def read_qwen(reading: Reading) -> Steps[bool]:
    """`NAME>`, then `<parameter=KEY>`, a value and `</parameter>` for each argument."""
    name, marker = yield from reading.scanner.gather(">", "\n")
    return marker == ">" and (yield from _read_call(reading, name.strip(), _qwen_key, QWEN_ENDS))


def read_glm(reading: Reading) -> Steps[bool]:
    """`NAME`, then `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` for each argument."""
    yield from reading.scanner.space()
    name, marker = yield from reading.scanner.gather("<", "\n")
    reading.scanner.unread(marker)
    return bool(marker) and (yield from _read_call(reading, name.strip(), _glm_key, GLM_ENDS))


def _qwen_key(scanner: Scanner) -> Steps[str | None]:
    if not (yield from scanner.skip("<parameter=")):
        return None
    key, closed = yield from scanner.gather(">")
    yield from scanner.take("\n")
    return key if closed else None


def _glm_key(scanner: Scanner) -> Steps[str | None]:
    if not (yield from scanner.skip("<arg_key>")):
        return None
    key, closed = yield from scanner.gather("</arg_key>")
    yield from scanner.skip("<arg_value>")
    return key if closed else None


def _read_call(
    reading: Reading,
    name: str,
    read_key: Callable[[Scanner], Steps[str | None]],
    ends: tuple[str, ...],
) -> Steps[bool]:
    if not reading.is_name(name):
        return False
    scanner, schema = reading.scanner, reading.schemas.get(name, {})
    parameters = schemas.properties(schema, schema)
    reading.begin_call(name)
    reading.argue("{")
    separator = ""
    while (key := (yield from read_key(scanner))) is not None:
        reading.argue(f"{separator}{quoted(key)}: ")
        separator = ", "
        part, _ = parameters.get(key, ({}, False))
        kinds = {option["type"] for option in schemas.branches(part, schema)}
        if kinds == {"string"}:
            end = yield from stream_string(reading, *ends)
        else:
            text, end = yield from scanner.gather(*ends)
            reading.argue(as_json(text, kinds) if end or not scanner.cut_off else text)
        if end in _QWEN_NEXT:
            scanner.unread(end)
    if not scanner.cut_off:
        reading.argue("}")
    return True


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
