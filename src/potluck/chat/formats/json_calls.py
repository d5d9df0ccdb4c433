"""Calls whose arguments are JSON, which is passed on as it comes."""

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


class Json:
    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def rule(self, lark: LarkBuilder, schema: Schema) -> str:
        return lark.json(schema, lenient=True)


def read_objects(reading: ParseState) -> Parsing[bool]:
    """`{"name": ..., "arguments": ...}`, or a list of them."""
    scanner = reading.scanner
    listed = yield from scanner.skip("[")
    if not (yield from read_object(reading)):
        return False
    while (yield from scanner.skip(",", ";")) or (yield from scanner.peek("{")):
        start = scanner.position
        if not (yield from read_object(reading)):
            reading.say(scanner.since(start))
            break
    if listed:
        yield from scanner.take("]")
    return True


def read_object(reading: ParseState, *, bare: bool = False) -> Parsing[bool]:
    """A `bare` object is given up as soon as it can be, since text waits for it."""
    scanner = reading.scanner
    if not (yield from scanner.skip("{")):
        return False
    name, begun = None, False
    members: dict[str, str] = {}
    while key := (yield from _key(scanner)):
        if name and not begun and key in _ARGUMENTS and (yield from scanner.peek("{")):
            reading.begin_call(name)
            begun = True
            yield from copy(scanner, reading.argue)
        elif bare and not begun and key not in (*_LABELS, *(_ARGUMENTS if name else ["name"])):
            return False
        elif key == "name" and not name:
            name = _string((yield from _value(scanner)))
            if not name or not reading.is_name(name) or (bare and name not in reading.schemas):
                return False
        else:
            members[key] = yield from _value(scanner)
        yield from scanner.skip(",")
    whole = (yield from scanner.skip("}")) or not scanner.cut_off
    if not name:
        return False
    given = next((members.pop(key) for key in _ARGUMENTS if key in members), None)
    others = ", ".join(f"{json.dumps(k)}: {v}" for k, v in members.items() if k not in _LABELS)
    if not begun:
        reading.begin_call(name)
        if given not in (None, "", "null", '""'):
            reading.argue(_string(given) or given)
        elif whole or others:
            reading.argue("{" + others + "}" * bool(whole))
            others = ""
    reading.say(others, scanner.position)
    return True


def read_mistral(reading: ParseState) -> Parsing[bool]:
    """A list of objects, or `NAME[CALL_ID]ID[ARGS]{...}` with or without the two markers."""
    scanner = reading.scanner
    yield from scanner.space()
    if (yield from scanner.peek("[", "{")):
        return (yield from read_objects(reading))
    name, marker = yield from scanner.gather("[CALL_ID]", "[ARGS]", "{", "\n")
    if marker == "[CALL_ID]":
        _, marker = yield from scanner.gather("[ARGS]", "{", "\n")
    if marker == "{":
        scanner.unread(marker)
    return marker in ("[ARGS]", "{") and (yield from read_arguments(reading, name))


def read_deepseek(reading: ParseState) -> Parsing[bool]:
    """`function<sep>NAME` and a fenced block (V3 and R1), or `NAME<sep>{...}` (V3.1)."""
    scanner = reading.scanner
    name, marker = yield from scanner.gather(DEEPSEEK_SEPARATOR, "\n")
    if marker != DEEPSEEK_SEPARATOR:
        return False
    if name == "function" and not (yield from scanner.peek("{")):
        name, marker = yield from scanner.gather("\n", "{", *_MARKUP)
        scanner.unread(marker)
        if not marker:
            return False
    fenced = yield from scanner.skip("```json", "```")
    if not (yield from read_arguments(reading, name)):
        return False
    if fenced:
        yield from scanner.skip("```")
    return True


def read_kimi(reading: ParseState) -> Parsing[bool]:
    """`functions.NAME:NUMBER`, a separator, and the arguments."""
    label, marker = yield from reading.scanner.gather(KIMI_SEPARATOR, "\n")
    name = label.strip().removeprefix("functions.").rsplit(":", 1)[0]
    return marker == KIMI_SEPARATOR and (yield from read_arguments(reading, name))


def read_arguments(reading: ParseState, name: str) -> Parsing[bool]:
    """Begin a call. If no object follows, it has no arguments, and what does follow is text."""
    if not reading.is_name(name.strip()):
        return False
    reading.begin_call(name.strip())
    yield from reading.scanner.space()
    if (yield from reading.scanner.peek("{")):
        yield from copy(reading.scanner, reading.argue)
    elif not reading.scanner.cut_off:
        reading.argue("{}")
    return True


def copy(scanner: Scanner, sink: Sink) -> Parsing[None]:
    """Pass on the object, list or string that comes next.

    Two slips are mended: a line break in a string, and brackets that the model leaves open.
    """
    closers: list[str] = []
    while marker := (yield from scanner.until(sink, '"', "{", "}", "[", "]", *_MARKUP)):
        if marker in _MARKUP:
            scanner.unread(marker)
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
    if not scanner.cut_off:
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
        yield from copy(scanner, parts.append)
    else:
        scanner.unread((yield from scanner.until(parts.append, ",", "}", *_MARKUP)))
    return "".join(parts).strip()


def _string(text: str) -> str | None:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None
