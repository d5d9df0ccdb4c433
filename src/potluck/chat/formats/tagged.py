"""Tool calls whose arguments aren't JSON: Qwen's XML, GLM's tags and Gemma 4's notation.

They are converted to JSON as they stream. Between tags, a string is written without quotes and any
other value as JSON, so only the tool's schema tells 7 from "7".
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
GEMMA_QUOTE = '<|"|>'
GEMMA_CLOSE = "<tool_call|>"

_GEMMA_PUNCTUATION = (GEMMA_QUOTE, GEMMA_CLOSE, "{", "}", "[", "]", ",")
_BARE_KEY = re.compile(r"[\w$@.-]+")
# Templates print Python's spellings, and models imitate them.
_PYTHON = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class TagNotation:
    """Arguments as a series of tagged values."""

    open: str  # It holds {key}.
    ends: tuple[str, ...]  # Any of these ends a value, and the first is the proper one.
    gap: str

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            self.open.replace("{key}", key) + _tag_value(value) + self.ends[0] + self.gap
            for key, value in arguments.items()
        )

    def rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        items = []
        for key, (part, required) in schemas.properties(schema, schema).items():
            opening, value = self.open.replace("{key}", key), self._value(lark, part, schema)
            items.append((f"{literal(opening)} {value} {literal(self.gap)}", required))
        return lark.subsequence(items, "")

    def _value(self, lark: LarkBuilder, part: object, root: schemas.Schema) -> str:
        options, close = schemas.branches(part, root), self.ends[0]
        values = [lark.string(one, close, self.ends) for one in options if one["type"] == "string"]
        others = [one for one in options if one["type"] != "string"]
        if others:
            rest = schemas.standalone({"anyOf": others} if values else part, root)
            values.append(f"{lark.json(rest, lenient=True)} {literal(close)}")
        if any(one["type"] == "boolean" and "const" not in one for one in others):
            values.append(f'("True" | "False") {literal(close)}')  # Qwen's templates write these.
        return lark.rule(*values)


def parse_qwen(state: ParseState) -> Parsing[bool]:
    """Parses `NAME>`, then `<parameter=KEY>`, a value and `</parameter>` for each argument."""
    name, marker = yield from state.scanner.gather(">", "\n")
    return marker == ">" and (yield from _parse_call(state, name.strip(), _qwen_key, QWEN_ENDS))


def parse_glm(state: ParseState) -> Parsing[bool]:
    """Parses `NAME`, then `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` repeated."""
    yield from state.scanner.space()
    name, marker = yield from state.scanner.gather("<", "\n")
    state.scanner.put_back(marker)
    return bool(marker) and (yield from _parse_call(state, name.strip(), _glm_key, GLM_ENDS))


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


def _parse_call(
    state: ParseState,
    name: str,
    parse_key: Callable[[Scanner], Parsing[str | None]],
    ends: tuple[str, ...],
) -> Parsing[bool]:
    if not state.is_tool_name(name):
        return False
    scanner, schema = state.scanner, state.schemas.get(name, {})
    parameters = schemas.properties(schema, schema)
    state.begin_call(name)
    state.add_arguments("{")
    separator = ""
    while (key := (yield from parse_key(scanner))) is not None:
        state.add_arguments(f"{separator}{_quoted(key)}: ")
        separator = ", "
        part, _ = parameters.get(key, ({}, False))
        kinds = {option["type"] for option in schemas.branches(part, schema)}
        if kinds == {"string"}:
            end = yield from _stream_string(state, *ends)
        else:
            text, end = yield from scanner.gather(*ends)
            state.add_arguments(_as_json(text, kinds) if end or not scanner.truncated else text)
        if end in _QWEN_NEXT:
            scanner.put_back(end)
    if not scanner.truncated:
        state.add_arguments("}")
    return True


def _tag_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class GemmaNotation:
    """Like JSON, but keys are bare and strings lie unescaped between two markers."""

    def write(self, arguments: dict[str, Any]) -> str:
        return _gemma_value(arguments)

    def rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        return _GemmaRules(lark, schema).value(schema)


def parse_gemma(state: ParseState) -> Parsing[bool]:
    """Parses `call:NAME{...}`."""
    scanner = state.scanner
    yield from scanner.skip("call:")
    name, marker = yield from scanner.gather("{", "\n", GEMMA_CLOSE)
    if marker != "{" or not state.is_tool_name(name.strip()):
        return False
    state.begin_call(name.strip())
    state.add_arguments("{")
    closers, at_key = ["}"], True
    while closers:
        word, marker = yield from scanner.gather(*_GEMMA_PUNCTUATION, *[":"] * at_key)
        if not marker and scanner.truncated:
            state.add_arguments(f'"{word}' if at_key and word else word)
            return True
        if word := word.strip():
            state.add_arguments(_quoted(word.strip('"')) if at_key else _as_json(word))
        if marker is None or marker == GEMMA_CLOSE:
            break
        if marker == GEMMA_QUOTE:
            yield from _stream_string(state, GEMMA_QUOTE)
            continue
        state.add_arguments(f"{marker} " if marker in ",:" else marker)
        if marker in "{[":
            closers.append("}" if marker == "{" else "]")
        elif marker in "}]":
            closers.pop()
        at_key = marker in "{," and closers[-1] == "}"
    state.add_arguments("".join(reversed(closers)))
    return True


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
            return f"{literal(GEMMA_QUOTE)} {self._lark.string(schema, GEMMA_QUOTE, [GEMMA_QUOTE])}"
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
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(f"{_gemma_key(key)}:{_gemma_value(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return json.dumps(value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, kinds: Collection[str] = ()) -> str:
    """An unquoted value as JSON. It is a string if it doesn't parse, or if `kinds` requires one."""
    source = _PYTHON.get(text.strip(), text.strip())
    try:
        kind = kind_of(msgspec.json.decode(source))
    except (msgspec.DecodeError, RecursionError):
        return _quoted(text)
    allowed = kind in kinds or (kind == "integer" and "number" in kinds)
    return _quoted(text) if "string" in kinds and (kind == "string" or not allowed) else source


def _stream_string(state: ParseState, *ends: str) -> Parsing[str | None]:
    state.add_arguments('"')
    end = yield from state.scanner.until(
        lambda text: state.add_arguments(_quoted(text)[1:-1]), *ends
    )
    if end or not state.scanner.truncated:
        state.add_arguments('"')
    return end
