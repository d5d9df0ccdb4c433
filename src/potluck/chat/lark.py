"""Builds a grammar in llguidance's Lark syntax.

A grammar describes text, in which a control token is its name. So it needs no vocabulary.
"""

import json
import re
from collections.abc import Sequence

from llguidance import regex_to_lark

from potluck.chat.schemas import Schema

_ANY = "/(?s:.*)/"
# JSON is kept to one line with single spaces, or a small model writes whitespace without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PLAIN_PATTERN = re.compile(r"(\^?)((?:\\[^bB]|\[\^|[^\\^$])*)(\$?)")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


class LarkBuilder:
    """Collects a grammar's rules. Its methods return an expression for use in another rule."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def reserve(self) -> str:
        """Returns a name to `define` later, so that a rule can refer to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, *options: str) -> str:
        self._lines.append(f"{name}: " + " | ".join(option.strip() or '""' for option in options))
        return name

    def mention(self, *texts: str) -> None:
        self._lines.append(f"// {' '.join(map(literal, texts))}")

    def rule(self, *options: str) -> str:
        return self.define(self.reserve(), *options)

    def json(self, schema: Schema, *, lenient: bool) -> str:
        """Matches JSON that fits `schema`. `lenient` ignores keywords that can't be enforced."""
        options = {"x-guidance": _LAYOUT | {"lenient": lenient}}
        return self.rule(f"%json {json.dumps(schema | options)}")

    def through(self, close: str) -> str:
        """Matches any text up to and including the first `close`."""
        name = self.reserve()
        self.define(f"{name}[lazy]", f"{_ANY} {literal(close)}")
        return name

    def string(
        self, schema: Schema, close: str, ends: Sequence[str], unless: str | None = None
    ) -> str:
        """Matches an unquoted string with none of `ends` in it, and then `close`.

        It can't begin with a match of the pattern `unless`.
        """
        if "const" in schema:
            return literal(schema["const"] + close)
        length = ",".join(
            str(int(schema[key])) if key in schema else default
            for key, default in (("minLength", "0"), ("maxLength", ""))
        )
        terms = [f"/(?s:.{{{length}}})/", f"~({_ANY} ({' | '.join(map(literal, ends))}) {_ANY})"]
        if unless:
            terms.append(f"~(/{unless}/ {_ANY})")
        # llguidance's own expressions have no anchors, so only those at the ends can be kept.
        if "pattern" in schema and (parts := _PLAIN_PATTERN.fullmatch(schema["pattern"])):
            before, after = ("" if anchor else _ANY for anchor in (parts[1], parts[3]))
            terms.append(f"({before} /(?:{regex_to_lark(parts[2], 'dw')})/ {after})")
        body = f"({' & '.join(terms)}) {literal(close)}"
        if body not in self._names:
            self._names[body] = self.define(self.reserve().upper(), body)
        return self._names[body]

    def subsequence(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Matches items in their order. Each is paired with whether it is required."""
        # Both match the remaining items, but `later` follows an item and so needs a separator.
        first = later = ""
        for item, required in reversed(items):
            taken = self.rule(f"{item} {later}")
            first = taken if required else self.rule(taken, first)
            later = self.rule(f"{literal(separator)} {taken}", *([] if required else [later]))
        return first
