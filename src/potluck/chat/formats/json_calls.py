"""Tool calls whose arguments are JSON, which is streamed to the client as it comes."""

import json
from typing import Any

import msgspec

from potluck.chat.lark import LarkBuilder
from potluck.chat.scanner import ParseState, Parsing, Scanner, Sink
from potluck.chat.schemas import Schema

DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
KIMI_SEPARATOR = "<|tool_call_argument_begin|>"

_CLOSERS = {"{": "}", "[": "]"}
_MARKUP = ("<", "`")  # Outside a string, these can only begin what follows the arguments.
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_ARGUMENTS = ("arguments", "parameters")
_LABELS = ("type", "id")


class JsonNotation:
    """Arguments as one JSON object."""

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, lark: LarkBuilder, schema: Schema) -> str:
        return lark.json(schema, lenient=True)


def parse_objects(state: ParseState) -> Parsing[bool]:
    """Parses `{"name": ..., "arguments": ...}`, or a list of them."""
    scanner = state.scanner
    listed = yield from scanner.skip("[")
    if not (yield from parse_object(state)):
        return False
    while (yield from scanner.skip(",", ";")) or (yield from scanner.peek("{")):
        start = scanner.position
        if not (yield from parse_object(state)):
            state.add_text(scanner.since(start))
            break
    if listed:
        yield from scanner.take("]")
    return True


def parse_object(state: ParseState, *, bare: bool = False) -> Parsing[bool]:
    """Parses one call. A `bare` one may be text, which waits, so it is rejected early."""
    scanner = state.scanner
    if not (yield from scanner.skip("{")):
        return False
    name, begun = None, False
    members: dict[str, str] = {}
    while key := (yield from _key(scanner)):
        if name and not begun and key in _ARGUMENTS and (yield from scanner.peek("{")):
            state.begin_call(name)
            begun = True
            yield from _copy(scanner, state.add_arguments)
        elif bare and not begun and key not in (*_LABELS, *(_ARGUMENTS if name else ["name"])):
            return False
        elif key == "name" and not name:
            name = _string((yield from _value(scanner)))
            if not name or not state.is_tool_name(name) or (bare and name not in state.schemas):
                return False
        else:
            members[key] = yield from _value(scanner)
        yield from scanner.skip(",")
    whole = (yield from scanner.skip("}")) or not scanner.truncated
    if not name:
        return False
    given = next((members.pop(key) for key in _ARGUMENTS if key in members), None)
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


def parse_mistral(state: ParseState) -> Parsing[bool]:
    """Parses a list of objects, or `NAME[CALL_ID]ID[ARGS]{...}`, whose markers are optional."""
    scanner = state.scanner
    yield from scanner.space()
    if (yield from scanner.peek("[", "{")):
        return (yield from parse_objects(state))
    name, marker = yield from scanner.gather("[CALL_ID]", "[ARGS]", "{", "\n")
    if marker == "[CALL_ID]":
        _, marker = yield from scanner.gather("[ARGS]", "{", "\n")
    if marker == "{":
        scanner.put_back(marker)
    return marker in ("[ARGS]", "{") and (yield from parse_arguments(state, name))


def parse_deepseek(state: ParseState) -> Parsing[bool]:
    """Parses `function<sep>NAME` and a fenced block (V3 and R1), or `NAME<sep>{...}` (V3.1)."""
    scanner = state.scanner
    name, marker = yield from scanner.gather(DEEPSEEK_SEPARATOR, "\n")
    if marker != DEEPSEEK_SEPARATOR:
        return False
    if name == "function" and not (yield from scanner.peek("{")):
        name, marker = yield from scanner.gather("\n", "{", *_MARKUP)
        scanner.put_back(marker)
        if not marker:
            return False
    fenced = yield from scanner.skip("```json", "```")
    if not (yield from parse_arguments(state, name)):
        return False
    if fenced:
        yield from scanner.skip("```")
    return True


def parse_kimi(state: ParseState) -> Parsing[bool]:
    """Parses `functions.NAME:NUMBER`, a separator, and the arguments."""
    label, marker = yield from state.scanner.gather(KIMI_SEPARATOR, "\n")
    name = label.strip().removeprefix("functions.").rsplit(":", 1)[0]
    return marker == KIMI_SEPARATOR and (yield from parse_arguments(state, name))


def parse_arguments(state: ParseState, name: str) -> Parsing[bool]:
    """Begins a call. If no object follows, it has no arguments, and what does follow is text."""
    if not state.is_tool_name(name.strip()):
        return False
    state.begin_call(name.strip())
    yield from state.scanner.space()
    if (yield from state.scanner.peek("{")):
        yield from _copy(state.scanner, state.add_arguments)
    elif not state.scanner.truncated:
        state.add_arguments("{}")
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
