"""Arguments between tags, or as in a Python call, which are converted to JSON as they stream.

Between tags, a string is written without quotes and any other value as JSON, so often only the
tool's schema tells 7 from "7".
"""

import ast
import itertools
import json
import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from potluck.chat import schemas
from potluck.chat.formats.markup import KEY, words
from potluck.chat.lark import LarkBuilder, literal
from potluck.chat.scanner import ParseState, Parsing, Scanner
from potluck.chat.schemas import Schema, kind_of

_MAX_DEPTH = 32  # Of nested tags. Deeper ones are text.
_MAX_RULE_DEPTH = 3  # A schema may refer to itself, so a grammar has JSON below this.
_MAX_LITERAL_CHARS = 1 << 20  # Python's parser takes hundreds of bytes for each.


class TagNotation(Struct, frozen=True, tag=True):
    """Each argument is `open`, its key, one of `key_ends`, its value, `close` and `gap`."""

    open: str
    key_ends: dict[str, str]  # By the value's type, which some formats state there.
    close: str  # It may hold KEY.
    gap: str
    last: str  # What follows the last argument.
    item: str | None = None  # If lists and objects are nested tags, the key of a list's items.
    quotes: tuple[str, ...] = ()  # A string that has markup may lie between these two.

    @property
    def start(self) -> str:
        return self.open.strip()

    @property
    def markup(self) -> tuple[str, ...]:
        named = self.open + KEY
        return (named, *self.key_ends.values(), self.close) if KEY not in self.close else ()

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            self.open
            + key
            + self.key_ends[kind_of(value)]
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + self.close.replace(KEY, key)
            + self.gap
            for key, value in arguments.items()
        )

    def rule(self, lark: LarkBuilder, schema: Schema) -> str:
        return self._members_rule(lark, schema, schema, 0)

    def parse(self, state: ParseState, schema: Schema) -> Parsing[None]:
        scanner, separator = state.scanner, ""
        parameters = schemas.properties(schema, schema)
        state.add_arguments("{")
        while (found := (yield from self._key(scanner))) is not None:
            key, stated = found
            state.add_arguments(f"{separator}{quoted(key)}: ")
            separator, (part, _) = ", ", parameters.get(key, ({}, False))
            kinds = {option["type"] for option in schemas.branches(part, schema)}
            if self.quotes and (yield from scanner.take(self.quotes[0])):
                yield from stream_string(state, self.quotes[1])
                yield from scanner.skip(self.close)
                continue
            if kinds == {"string"} or (stated and "string" in kinds):
                end = yield from stream_string(state, *self._ends(key))
            else:
                value, end = yield from self._value(scanner, key, part, schema, 0)
                state.add_arguments(value)
            if end in self._ends(key)[2:]:
                scanner.put_back(end)
        if not scanner.truncated:
            state.add_arguments("}")

    def _ends(self, key: str) -> tuple[str, ...]:
        """The first is the proper one. Where tags have their own lines, Qwen may forget it."""
        close = self.close.replace(KEY, key)
        forgetting = (f"\n{self.start}", f"\n{self.last}") if close.startswith("\n") else ()
        return (close, close.lstrip(), *forgetting)

    def _key(self, scanner: Scanner) -> Parsing[tuple[str, bool] | None]:
        """The next key, and whether its tag says that the value is a string."""
        if (marker := (yield from scanner.skip(self.start, self.last))) != self.start:
            scanner.put_back(marker)
            return None
        firsts = {kind: words(end)[0] for kind, end in self.key_ends.items()}
        key, end = yield from scanner.gather(*dict.fromkeys(firsts.values()))
        for word in words(self.key_ends["string"])[1:]:
            yield from scanner.skip(word)
        if self.key_ends["string"].endswith("\n"):
            yield from scanner.take("\n")
        return (key, end == firsts["string"] != firsts["object"]) if end else None

    def _value(
        self, scanner: Scanner, key: str, part: object, root: Schema, depth: int
    ) -> Parsing[tuple[str, str | None]]:
        """A value as JSON, and the marker that ended it."""
        options, ends = schemas.branches(part, root), self._ends(key)
        kinds = {option["type"] for option in options}
        members: list[tuple[str, str]] = []
        while self.item and depth < _MAX_DEPTH and kinds != {"string"}:
            if (marker := (yield from scanner.take(self.start, ends[0]))) != self.start:
                scanner.put_back(marker)
                break
            name, _ = yield from scanner.gather(self.key_ends["string"])
            inner = _member(options, name, root, is_item=name == self.item)
            members.append(
                (name, (yield from self._value(scanner, name, inner, root, depth + 1))[0])
            )
        text, end = yield from scanner.gather(*ends)
        if not end and scanner.truncated:
            return text, end
        if members or (self.item and not text and "string" not in kinds):
            if "array" in kinds and all(name == self.item for name, _ in members):
                return f"[{', '.join(value for _, value in members)}]", end
            return f"{{{', '.join(f'{quoted(name)}: {value}' for name, value in members)}}}", end
        return as_json(text, kinds), end

    def _members_rule(self, lark: LarkBuilder, shape: Schema, root: Schema, depth: int) -> str:
        items = [
            (self._member_rule(lark, key, part, root, depth), required)
            for key, (part, required) in schemas.properties(shape, root).items()
        ]
        return lark.subsequence(items, "")

    def _member_rule(
        self, lark: LarkBuilder, key: str, part: object, root: Schema, depth: int
    ) -> str:
        ends, options = self._ends(key), schemas.branches(part, root)
        close, values, others = literal(ends[0]), [], defaultdict[str, list[Schema]](list)
        for one in options:
            key_end = literal(self.key_ends[one["type"]])
            nests = self.item and depth < _MAX_RULE_DEPTH and len(options) == 1
            if one["type"] == "string":
                values.append(f"{key_end} {lark.string(one, ends[0], ends)}")
            elif nests and one.get("properties"):
                values.append(f"{key_end} {self._members_rule(lark, one, root, depth + 1)} {close}")
            elif nests and self.item and one["type"] == "array" and "items" in one:
                item = self._member_rule(lark, self.item, one["items"], root, depth + 1)
                count = f"{int(one.get('minItems', 0))},{one.get('maxItems', '')}"
                values.append(f"{key_end} ({item}){{{count}}} {close}")
            else:
                others[key_end].append(one)
            if one["type"] == "boolean" and "const" not in one:  # Qwen's templates write these.
                values.append(f'{key_end} ("True" | "False") {close}')
        for key_end, own in others.items():
            schema = schemas.standalone(part if own == options else {"anyOf": own}, root)
            values.append(f"{key_end} {lark.json(schema, lenient=True)} {close}")
        return f"{literal(self.open + key)} {lark.rule(*values)} {literal(self.gap)}"


def _member(options: list[Schema], name: str, root: Schema, *, is_item: bool) -> object:
    """The schema of a nested tag."""
    for one in options:
        if one["type"] == "array" and is_item:
            return one.get("items", {})
        if one["type"] == "object" and name in (listed := schemas.properties(one, root)):
            return listed[name][0]
    return {"type": ["array", "object", "string", "number", "boolean"]}


class PythonNotation(Struct, frozen=True, tag=True):
    """Arguments as `key=value, key=value`, where a value is JSON or a literal of Python."""

    start: ClassVar = "("
    markup: ClassVar = ()

    def write(self, arguments: dict[str, Any]) -> str:
        return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())

    def rule(self, lark: LarkBuilder, schema: Schema) -> str:
        items = []
        for key, (part, required) in schemas.properties(schema, schema).items():
            value = lark.json(schemas.standalone(part, schema), lenient=True)
            items.append((f"{literal(key + '=')} {value}", required))
        return lark.subsequence(items, ", ")

    def parse(self, state: ParseState, schema: Schema) -> Parsing[None]:
        scanner = state.scanner
        state.add_arguments("{")
        parameters = schemas.properties(schema, schema)
        for position in itertools.count():
            text = yield from _expression(scanner)
            if (yield from scanner.take("=")):
                key, text = text.strip(), (yield from _expression(scanner))
            elif text.strip() and not scanner.truncated:
                key = next(itertools.islice(parameters, position, None), str(position))
            else:
                break
            if not scanner.truncated:
                part, _ = parameters.get(key, ({}, False))
                kinds = {option["type"] for option in schemas.branches(part, schema)}
                text = as_json(text, () if text.strip()[:1] in "\"'" else kinds)
            state.add_arguments(f"{', ' * bool(position)}{quoted(key)}: {text}")
            if not (yield from scanner.take(",")):
                break
        if not scanner.truncated:
            state.add_arguments("}")


def _expression(scanner: Scanner) -> Parsing[str]:
    """The text up to a comma, an equals sign or a parenthesis outside any string or bracket."""
    text: list[str] = []
    depth = 0
    while marker := (yield from scanner.until(text.append, *"\"'[]{}(),=<")):
        if marker == "<" or (not depth and marker in ",=)"):
            scanner.put_back(marker)
            break
        text.append(marker)
        depth += (marker in "[{(") - (marker in "]})")
        while marker in "\"'":
            end = yield from scanner.until(text.append, marker, f"\\{marker}", "\\\\", "\n")
            text.append("\\n" if end == "\n" else end or "")
            if end in (marker, None):
                break
    return "".join(text)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str, kinds: Collection[str] = ()) -> str:
    """An unquoted value as JSON. It is a string if it doesn't parse, or if `kinds` requires one."""
    for as_source in (str.strip, _from_python):
        with suppress(msgspec.DecodeError, RecursionError):
            kind = kind_of(msgspec.json.decode(found := as_source(text)))
            allowed = kind in kinds or (kind == "integer" and "number" in kinds)
            # To Python, a telephone number and `12 # Main St` are numbers too.
            is_odd = kind in ("integer", "number") and as_source is _from_python
            if "string" not in kinds or (allowed and kind != "string" and not is_odd):
                return found
    return quoted(text)


def _from_python(text: str) -> str:
    """Templates print Python's spellings, and models imitate them."""
    with suppress(SyntaxError, ValueError, TypeError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of unknown escapes.
        found = ast.literal_eval(text.strip() if len(text) <= _MAX_LITERAL_CHARS else "")
        if not isinstance(found, tuple) or text.lstrip().startswith("("):  # `1, 2` is text.
            return json.dumps(found, ensure_ascii=False).encode().decode()
    return ""


def stream_string(state: ParseState, *ends: str) -> Parsing[str | None]:
    state.add_arguments('"')
    end = yield from state.scanner.until(
        lambda text: state.add_arguments(quoted(text)[1:-1]), *ends
    )
    if end or not state.scanner.truncated:
        state.add_arguments('"')
    return end
