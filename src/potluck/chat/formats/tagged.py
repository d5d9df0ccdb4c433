"""Calls with each argument between tags: Qwen's XML, and GLM's.

A string is written as it is and any other value as JSON, so only the schema tells 7 from "7".
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import msgspec

from potluck.chat import schemas
from potluck.chat.lark import LarkBuilder, literal
from potluck.chat.scanner import ParseState, Parsing, Scanner
from potluck.chat.schemas import kind_of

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

    def rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        items = []
        for key, (part, required) in schemas.properties(schema, schema).items():
            opening, value = self.open.replace("{key}", key), self._value(lark, part, schema)
            items.append((f"{literal(opening)} {value} {literal(self.gap)}", required))
        return lark.some(items, "")

    def _value(self, lark: LarkBuilder, part: object, root: schemas.Schema) -> str:
        options, close = schemas.branches(part, root), self.ends[0]
        values = [lark.string(one, close, self.ends) for one in options if one["type"] == "string"]
        others = [one for one in options if one["type"] != "string"]
        if others:
            rest = schemas.standalone({"anyOf": others} if values else part, root)
            values.append(f"{lark.json(rest, lenient=True)} {literal(close)}")
        if any(one["type"] == "boolean" and "const" not in one for one in others):
            values.append(f'("True" | "False") {literal(close)}')  # As Qwen's templates show them.
        return lark.rule(*values)


def read_qwen(reading: ParseState) -> Parsing[bool]:
    """`NAME>`, then `<parameter=KEY>`, a value and `</parameter>` for each argument."""
    name, marker = yield from reading.scanner.gather(">", "\n")
    return marker == ">" and (yield from _read_call(reading, name.strip(), _qwen_key, QWEN_ENDS))


def read_glm(reading: ParseState) -> Parsing[bool]:
    """`NAME`, then `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` for each argument."""
    yield from reading.scanner.space()
    name, marker = yield from reading.scanner.gather("<", "\n")
    reading.scanner.unread(marker)
    return bool(marker) and (yield from _read_call(reading, name.strip(), _glm_key, GLM_ENDS))


def _qwen_key(scanner: Scanner) -> Parsing[str | None]:
    if not (yield from scanner.skip("<parameter=")):
        return None
    key, closed = yield from scanner.gather(">")
    yield from scanner.take("\n")
    return key if closed else None


def _glm_key(scanner: Scanner) -> Parsing[str | None]:
    if not (yield from scanner.skip("<arg_key>")):
        return None
    key, closed = yield from scanner.gather("</arg_key>")
    yield from scanner.skip("<arg_value>")
    return key if closed else None


def _read_call(
    reading: ParseState,
    name: str,
    read_key: Callable[[Scanner], Parsing[str | None]],
    ends: tuple[str, ...],
) -> Parsing[bool]:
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


# JOINED: Gemma 4's calls: like JSON, but keys are bare, and strings lie unescaped between two markers.

QUOTE = '<|"|>'
CLOSE = "<tool_call|>"

_PUNCTUATION = (QUOTE, CLOSE, "{", "}", "[", "]", ",")
_BARE_KEY = re.compile(r"[\w$@.-]+")


class Gemma:
    def write(self, arguments: dict[str, Any]) -> str:
        return _written(arguments)

    def rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        return _Rules(lark, schema).value(schema)


def read_gemma(reading: ParseState) -> Parsing[bool]:
    """`call:NAME{...}`."""
    scanner = reading.scanner
    yield from scanner.skip("call:")
    name, marker = yield from scanner.gather("{", "\n", CLOSE)
    if marker != "{" or not reading.is_name(name.strip()):
        return False
    reading.begin_call(name.strip())
    reading.argue("{")
    closers, at_key = ["}"], True
    while closers:
        word, marker = yield from scanner.gather(*_PUNCTUATION, *[":"] * at_key)
        if not marker and scanner.cut_off:
            reading.argue(f'"{word}' if at_key and word else word)
            return True
        if word := word.strip():
            reading.argue(quoted(word.strip('"')) if at_key else as_json(word))
        if marker is None or marker == CLOSE:
            break
        if marker == QUOTE:
            yield from stream_string(reading, QUOTE)
            continue
        reading.argue(f"{marker} " if marker in ",:" else marker)
        if marker in "{[":
            closers.append("}" if marker == "{" else "]")
        elif marker in "}]":
            closers.pop()
        at_key = marker in "{," and closers[-1] == "}"
    reading.argue("".join(reversed(closers)))
    return True


class _Rules:
    """llguidance compiles schemas only to JSON, so here it gets the numbers and no more."""

    def __init__(self, lark: LarkBuilder, root: schemas.Schema) -> None:
        self._lark = lark
        self._root = root
        self._names: dict[str, str] = {}

    def value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = name = self._lark.reserve()
            self._lark.define(name, *map(self._option, schemas.branches(schema, self._root)))
        return self._names[key]

    def _option(self, schema: schemas.Schema) -> str:
        if schema["type"] == "string":
            return f"{literal(QUOTE)} {self._lark.string(schema, QUOTE, [QUOTE])}"
        if "const" in schema:
            return literal(_written(schema["const"]))
        if schema["type"] == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if schema["type"] == "array":
            return f'"[" {self._items(schema)} "]"'
        return self._lark.json(schemas.standalone(schema, self._root), lenient=True)

    def _members(self, schema: schemas.Schema) -> str:
        if listed := schemas.properties(schema, self._root):
            # In the order in which the template shows them to the model.
            ordered = sorted(listed.items(), key=lambda item: item[0].lower())
            members = [
                (f"{literal(_key(key) + ':')} {self.value(part)}", required)
                for key, (part, required) in ordered
            ]
            return self._lark.some(members, ",")
        if (others := schema.get("additionalProperties", {})) is False:
            return ""
        return _repeated(f"/[A-Za-z0-9_-]{{1,64}}:/ {self.value(others)}", 0, None)

    def _items(self, schema: schemas.Schema) -> str:
        if fixed := schema.get("prefixItems"):
            return ' "," '.join(map(self.value, fixed))
        item = self.value(schema.get("items", {}))
        return _repeated(item, int(schema.get("minItems", 0)), schema.get("maxItems"))


def _repeated(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    count = f"{max(0, least - 1)},{'' if most is None else int(most) - 1}"
    more = "" if most == 1 else f'("," {item}){{{count}}}'
    return f"({item} {more})" + ("" if least else "?")


def _key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _written(key)


def _written(value: object) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{_key(key)}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return json.dumps(value)


# JOINED: Making JSON of values that a model writes without JSON's quotes.

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # Templates write them so.


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str, kinds: Collection[str] = ()) -> str:
    """The value that the text spells, unless it spells none or `kinds` says that it is a string."""
    spelt = _PYTHON.get(text.strip(), text.strip())
    try:
        kind = kind_of(msgspec.json.decode(spelt))
    except (msgspec.DecodeError, RecursionError):
        return quoted(text)
    allowed = kind in kinds or (kind == "integer" and "number" in kinds)
    return quoted(text) if "string" in kinds and (kind == "string" or not allowed) else spelt


def stream_string(reading: ParseState, *ends: str) -> Parsing[str | None]:
    reading.argue('"')
    end = yield from reading.scanner.until(lambda text: reading.argue(quoted(text)[1:-1]), *ends)
    if end or not reading.scanner.cut_off:
        reading.argue('"')
    return end
