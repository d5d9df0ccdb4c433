"""What the reader of an answer has found so far: text, reasoning and calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from potluck.chat.scanner import Scanner
from potluck.core.requests import CallArguments, CallBegun, Reasoning, Tools

_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class Said:
    text: str
    position: int  # In all that the model wrote, markup included.


Part = Said | Reasoning | CallBegun | CallArguments


class Reading:
    """Space around reasoning, and between markup and either end of the text, is only layout."""

    def __init__(self, tools: Tools, new_id: Callable[[], str], *, may_think: bool) -> None:
        self.scanner = Scanner(drop_unfinished=bool(tools.offered))
        self.schemas = {tool.name: tool.parameters for tool in tools.offered}
        self.may_call = bool(tools.offered) and tools.choice != "none"
        self.must_call = tools.choice == "required"
        self.parts: list[Part] = []
        self.thoughts: list[range] = []  # Where reasoning was, its tags included.
        self.thinking_since: int | None = None
        self.spoke = False
        self._may_think = may_think
        self._new_id = new_id
        self._after_markup = False
        self._space: list[Said] = []
        self._thought_space: list[str] | None = None  # None until there is a thought.

    def say(self, text: str, position: int | None = None) -> None:
        """The text was just read, unless `position` says where it was."""
        start = self.scanner.position - len(text) if position is None else position
        if not self.spoke and self._after_markup:
            self._space.clear()
            start += len(text) - len(text := text.lstrip())
        markup_may_follow = self.may_call or (self._may_think and not self.spoke)
        if words := text.rstrip() if markup_may_follow else text:
            self.parts += [*self._space, Said(words, start)]
            self._space.clear()
            self.spoke, self._after_markup = True, False
        if space := text[len(words) :]:
            self._space.append(Said(space, start + len(words)))

    def think(self, text: str) -> None:
        if self._thought_space is None:
            text = text.lstrip()
        if words := text.rstrip():
            self.parts.append(Reasoning("".join([*(self._thought_space or ()), words])))
            self._thought_space = []
        if self._thought_space is not None:
            self._thought_space.append(text[len(words) :])

    def end_thought(self) -> None:
        if self.thinking_since is not None:
            self.thoughts.append(range(self.thinking_since, self.scanner.position))
            self.thinking_since = None
            self.think("\n")

    def saw_markup(self) -> None:
        self._after_markup = True

    def is_name(self, name: str) -> bool:
        """A call of a tool that doesn't exist is still a call, for the client to refuse."""
        return self.may_call and (name in self.schemas or bool(_NAME.fullmatch(name)))

    def begin_call(self, name: str) -> None:
        self._after_markup = True
        self.parts.append(CallBegun(self._new_id(), name))

    def argue(self, text: str) -> None:
        if text:
            self.parts.append(CallArguments(text))

    def end(self) -> None:
        if not self._after_markup:
            self.parts += self._space
