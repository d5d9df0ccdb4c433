"""Tool calls whose arguments are JSON, which is streamed to the client as it comes."""

import json
from typing import Any, ClassVar

import msgspec

from potluck.chat.lark import LarkBuilder
from potluck.chat.scanner import ParseState, Parsing, Scanner, Sink
from potluck.chat.schemas import Schema

_CLOSERS = {"{": "}", "[": "]"}
_MARKUP = ("<", "`")  # Outside a string, these can only begin what follows the arguments.
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_LABELS = ("type", "id", "tool_call_id")


class JsonNotation(msgspec.Struct, frozen=True, tag=True):
    """Arguments as one JSON object."""

    start: ClassVar = "{"
    markup: ClassVar = ()

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, lark: LarkBuilder, schema: Schema) -> str:
        return lark.json(schema, lenient=True)

    def parse(self, state: ParseState, schema: Schema) -> Parsing[None]:
        """If no object follows, there are no arguments, and what does follow is text."""
        scanner = state.scanner
        fence = yield from scanner.skip("```json", "```")
        yield from scanner.space()
        if (yield from scanner.peek("{")):
            yield from _copy(scanner, state.add_arguments)
        elif not scanner.truncated:
            state.add_arguments("{}")
        if fence:
            yield from scanner.skip("```")


def parse_objects(state: ParseState, keys: tuple[str, str] | None) -> Parsing[bool]:
    """Parses `{"name": ..., "arguments": ...}`, or a list of them."""
    scanner = state.scanner
    listed = yield from scanner.skip("[")
    if not (yield from parse_object(state, keys)):
        return False
    while (yield from scanner.skip(",", ";")) or (yield from scanner.peek("{")):
        start = scanner.position
        if not (yield from parse_object(state, keys)):
            state.add_text(scanner.since(start))
            break
    if listed:
        yield from scanner.take("]")
    return True


def parse_object(
    state: ParseState, keys: tuple[str, str] | None, *, bare: bool = False
) -> Parsing[bool]:
    """Parses one call. A `bare` one may be text, which waits, so it is rejected early."""
    scanner, own = state.scanner, keys or ("name", "arguments")
    names, arguments = (own[0], "name"), (own[1], "arguments", "parameters")
    if not (yield from scanner.skip("{")):
        return False
    name, begun = None, False
    members: dict[str, str] = {}
    while key := (yield from _key(scanner)):
        if name and not begun and key in arguments and (yield from scanner.peek("{")):
            state.begin_call(name)
            begun = True
            yield from _copy(scanner, state.add_arguments)
        elif bare and not begun and key not in (*_LABELS, *(arguments if name else names)):
            return False
        elif key in names and not name:
            name = _string((yield from _value(scanner)))
            if not name or not state.is_tool_name(name) or (bare and name not in state.schemas):
                return False
        else:
            members[key] = yield from _value(scanner)
        yield from scanner.skip(",")
    whole = (yield from scanner.skip("}")) or not scanner.truncated
    if not name:
        return False
    given = next((members.pop(key) for key in arguments if key in members), None)
    others = ", ".join(f"{json.dumps(k)}: {v}" for k, v in members.items() if k not in _LABELS)
    if not begun:
        state.begin_call(name)
        if given not in (None, "", "null", '""'):
            state.add_arguments(_string(given) or given)
        elif whole or others:
            state.add_arguments("{" + others + "}" * bool(whole))
            others = ""
    state.add_text(others, scanner.position)
    return True


def _copy(scanner: Scanner, sink: Sink) -> Parsing[None]:
    """Passes on the object, list or string that comes next.

    It repairs two common mistakes: a raw line break in a string, and unclosed brackets.
    """
    closers: list[str] = []
    while marker := (yield from scanner.until(sink, '"', "{", "}", "[", "]", *_MARKUP)):
        if marker in _MARKUP:
            scanner.put_back(marker)
            break
        sink(marker)
        if marker in _CLOSERS:
            closers.append(_CLOSERS[marker])
        elif marker != '"':
            closers.pop()
        elif not (yield from _copy_string(scanner, sink)):
            return
        if not closers:
            return
    if not scanner.truncated:
        sink("".join(reversed(closers)))


def _copy_string(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    def escaped(text: str) -> None:
        sink(text.translate(_CONTROLS))

    while marker := (yield from scanner.until(escaped, '"', '\\"', "\\\\")):
        sink(marker)
        if marker == '"':
            return True
    return False


def _key(scanner: Scanner) -> Parsing[str | None]:
    yield from scanner.space()
    if not (yield from scanner.peek('"')):
        return None
    key = _string((yield from _value(scanner)))
    if not (yield from scanner.skip(":")):
        return None
    yield from scanner.space()
    return key


def _value(scanner: Scanner) -> Parsing[str]:
    parts: list[str] = []
    if (yield from scanner.peek('"', "{", "[")):
        yield from _copy(scanner, parts.append)
    else:
        scanner.put_back((yield from scanner.until(parts.append, ",", "}", *_MARKUP)))
    return "".join(parts).strip()


def _string(text: str) -> str | None:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None
