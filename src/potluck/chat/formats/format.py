"""One family's way to write tool calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from potluck.chat.lark import LarkBuilder
from potluck.chat.scanner import ParseState, Parsing
from potluck.chat.schemas import Schema


class Notation(Protocol):
    """How a call's arguments are written."""

    def write(self, arguments: dict[str, Any]) -> str: ...

    def rule(self, lark: LarkBuilder, schema: Schema) -> str: ...


@dataclass(frozen=True)
class CallIds:
    """For a family that wants ids of its own kind."""

    pattern: str  # Of what the model writes in place of {id}.
    convert: Callable[[str, int], str]  # From a tool's name and the call's number in the chat.


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are written as `before`, then `head`, arguments and `tail` for each, then `after`."""

    name: str
    signs: tuple[str, ...]  # A template that has all of these uses this format.
    read: Callable[[ParseState], Parsing[bool]]  # What follows an opener. False if that is no call.
    openers: tuple[str, ...]
    markup: tuple[str, ...]  # The other markers, which are never text.
    notation: Notation
    head: str  # With {name}, and perhaps {id}.
    tail: str = ""
    before: str = ""
    between: str | None = ""  # None if an answer can hold only one call.
    after: str = ""
    bare: bool = False  # Whether the model also writes calls with no opener.
    ids: CallIds | None = None

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = (
            self.head.replace("{id}", self._label(name, number)).replace("{name}", name)
            + self.notation.write(arguments)
            + self.tail
            for number, (name, arguments) in enumerate(calls)
        )
        return self.before + (self.between or "").join(written) + self.after

    def _label(self, name: str, number: int) -> str:
        """The part of an id that the model writes in place of {id}."""
        return self.ids.convert(name, number).rpartition(":")[2] if self.ids else ""
