"""Gemma 4's calls: like JSON, but keys are bare, and strings lie unescaped between two markers."""

import json
import re
from typing import Any

from potluck.chat import schemas
from potluck.chat.formats.values import as_json, quoted, stream_string
from potluck.chat.lark import Lark, literal
from potluck.chat.reading import Reading
from potluck.chat.scanner import Steps

QUOTE = '<|"|>'
CLOSE = "<tool_call|>"

_PUNCTUATION = (QUOTE, CLOSE, "{", "}", "[", "]", ",")
_BARE_KEY = re.compile(r"[\w$@.-]+")


class Gemma:
    def write(self, arguments: dict[str, Any]) -> str:
        return _written(arguments)

    def rule(self, lark: Lark, schema: schemas.Schema) -> str:
        return _Rules(lark, schema).value(schema)


def read(reading: Reading) -> Steps[bool]:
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

    def __init__(self, lark: Lark, root: schemas.Schema) -> None:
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
