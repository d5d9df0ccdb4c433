"""Gemma 4's notation for arguments, which is converted to JSON as it streams."""

import json
import re
from typing import Any, ClassVar

from msgspec import Struct

from potluck.chat import schemas
from potluck.chat.formats.tagged import as_json, quoted, stream_string
from potluck.chat.lark import LarkBuilder, literal
from potluck.chat.scanner import ParseState, Parsing

_QUOTE = '<|"|>'
_CLOSE = "<tool_call|>"
_PUNCTUATION = (_QUOTE, _CLOSE, "{", "}", "[", "]", ",")
_BARE_KEY = re.compile(r"[\w$@.-]+")


class GemmaNotation(Struct, frozen=True, tag=True):
    """Like JSON, but keys are bare and strings lie unescaped between two markers."""

    start: ClassVar = "{"
    markup: ClassVar = (_QUOTE, "<|tool_response>")

    def write(self, arguments: dict[str, Any]) -> str:
        return _gemma_value(arguments)

    def rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        return _GemmaRules(lark, schema).value(schema)

    def parse(self, state: ParseState, schema: schemas.Schema) -> Parsing[None]:
        scanner = state.scanner
        yield from scanner.skip("{")
        state.add_arguments("{")
        closers, at_key = ["}"], True
        while closers:
            word, marker = yield from scanner.gather(*_PUNCTUATION, *[":"] * at_key)
            if not marker and scanner.truncated:
                state.add_arguments(f'"{word}' if at_key and word else word)
                return
            if word := word.strip():
                state.add_arguments(quoted(word.strip('"')) if at_key else as_json(word))
            if marker is None or marker == _CLOSE:
                break
            if marker == _QUOTE:
                yield from stream_string(state, _QUOTE)
                continue
            state.add_arguments(f"{marker} " if marker in ",:" else marker)
            if marker in "{[":
                closers.append("}" if marker == "{" else "]")
            elif marker in "}]":
                closers.pop()
            at_key = marker in "{," and closers[-1] == "}"
        state.add_arguments("".join(reversed(closers)))


class _GemmaRules:
    """Compiles a JSON Schema to grammar rules for Gemma's notation.

    llguidance compiles schemas only to JSON, so it is given just the numbers, booleans and nulls.
    """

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
            return f"{literal(_QUOTE)} {self._lark.string(schema, _QUOTE, [_QUOTE])}"
        if "const" in schema:
            return literal(_gemma_value(schema["const"]))
        if schema["type"] == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if schema["type"] == "array":
            return f'"[" {self._items(schema)} "]"'
        return self._lark.json(schemas.standalone(schema, self._root), lenient=True)

    def _members(self, schema: schemas.Schema) -> str:
        if listed := schemas.properties(schema, self._root):
            # The template sorts the keys, so the model expects that order.
            ordered = sorted(listed.items(), key=lambda item: item[0].lower())
            members = [
                (f"{literal(_gemma_key(key) + ':')} {self.value(part)}", required)
                for key, (part, required) in ordered
            ]
            return self._lark.subsequence(members, ",")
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


def _gemma_key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _gemma_value(key)


def _gemma_value(value: object) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(f"{_gemma_key(key)}:{_gemma_value(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return json.dumps(value)
