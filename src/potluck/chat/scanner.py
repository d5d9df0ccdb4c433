"""Reading text that is still arriving.

A reader is a generator that yields when it needs more text, so it is written as if it had it all.
What it finds never depends on how the text was divided. Less than one marker is ever left unread,
which keeps the time linear.
"""

import io
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias, TypeVar

from potluck.core.requests import CallArguments, CallBegun, Reasoning, Tools

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self, *, drop_unfinished: bool) -> None:
        """`drop_unfinished` drops the start of a marker in which the text is cut off."""
        self._drop_unfinished = drop_unfinished
        self._all = io.StringIO(newline="")
        self._window = ""
        self._at = 0
        self.length = 0
        self._ended = False
        self._cut = False
        self._dropped = 0

    @property
    def position(self) -> int:
        return self.length - len(self._window) + self._at

    @property
    def cut_off(self) -> bool:
        """Whether all is read, and the model had more to say."""
        return self._cut and self.position == self.length

    def feed(self, text: str) -> None:
        self._all.seek(self.length)
        self.length += self._all.write(text)
        self._window, self._at = self._window[self._at :] + text, 0

    def end(self, *, cut: bool) -> None:
        self._ended, self._cut = True, cut

    def since(self, position: int) -> str:
        self._all.seek(position)
        return self._all.read(max(0, self.position - self._dropped - position))

    def unread(self, marker: str | None) -> None:
        """Put back the marker that was just read."""
        self._at -= len(marker or "")

    def until(self, sink: Sink, *markers: str) -> Parsing[str | None]:
        """Pass text to `sink` up to a marker, and read that. None if the text ends first."""
        while True:
            found = self._pattern(markers).search(self._window, self._at)
            self._pass(sink, found.start() if found else len(self._window))
            if found and (found["whole"] or self._ended):
                return self._read(found)
            if self._ended:
                return None
            yield

    def gather(self, *markers: str) -> Parsing[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(parts.append, *markers)
        return "".join(parts), marker

    def take(self, *markers: str) -> Parsing[str | None]:
        """Read a marker, if one comes next."""
        while True:
            found = self._pattern(markers).match(self._window, self._at)
            if found and (found["whole"] or self._ended):
                return self._read(found)
            if self._ended or (not found and self._at < len(self._window)):
                return None
            yield

    def peek(self, *markers: str) -> Parsing[str | None]:
        marker = yield from self.take(*markers)
        self.unread(marker)
        return marker

    def space(self, sink: Sink = len) -> Parsing[None]:
        while True:
            found = _SPACE.match(self._window, self._at)
            assert found is not None
            self._pass(sink, found.end())
            if self._ended or self._at < len(self._window):
                return
            yield

    def skip(self, *markers: str) -> Parsing[str | None]:
        """Like `take`, after any space."""
        yield from self.space()
        return (yield from self.take(*markers))

    def _read(self, found: re.Match[str]) -> str | None:
        self._at = found.end()
        if not found["whole"]:
            self._dropped = len(found[0])
        return found["whole"] or None

    def _pass(self, sink: Sink, end: int) -> None:
        text, self._at = self._window[self._at : end], end
        if text:
            sink(text)

    def _pattern(self, markers: tuple[str, ...]) -> re.Pattern[str]:
        return pattern(markers, not self._ended or (self._cut and self._drop_unfinished))


@lru_cache(maxsize=256)
def pattern(markers: tuple[str, ...], unfinished: bool = False) -> re.Pattern[str]:
    """Matches a whole marker, the longest first, or the start of one at the end of the text."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = {marker[:n] for marker in markers for n in range(1, len(marker)) if unfinished}
    start = "|".join(map(re.escape, starts)) or "(?!)"
    return re.compile(rf"(?:{start})\Z|(?P<whole>{whole})")


# JOINED: What the reader of an answer has found so far: text, reasoning and calls.

_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class TextSpan:
    text: str
    position: int  # In all that the model wrote, markup included.


Parsed = TextSpan | Reasoning | CallBegun | CallArguments


class ParseState:
    """Space around reasoning, and between markup and either end of the text, is only layout."""

    def __init__(self, tools: Tools, new_id: Callable[[], str], *, may_think: bool) -> None:
        self.scanner = Scanner(drop_unfinished=bool(tools.offered))
        self.schemas = {tool.name: tool.parameters for tool in tools.offered}
        self.may_call = bool(tools.offered) and tools.choice != "none"
        self.must_call = tools.choice == "required"
        self.parts: list[Parsed] = []
        self.thoughts: list[range] = []  # Where reasoning was, its tags included.
        self.thinking_since: int | None = None
        self.spoke = False
        self._may_think = may_think
        self._new_id = new_id
        self._after_markup = False
        self._space: list[TextSpan] = []
        self._thought_space: list[str] | None = None  # None until there is a thought.

    def say(self, text: str, position: int | None = None) -> None:
        """The text was just read, unless `position` says where it was."""
        start = self.scanner.position - len(text) if position is None else position
        if not self.spoke and self._after_markup:
            self._space.clear()
            start += len(text) - len(text := text.lstrip())
        markup_may_follow = self.may_call or (self._may_think and not self.spoke)
        if words := text.rstrip() if markup_may_follow else text:
            self.parts += [*self._space, TextSpan(words, start)]
            self._space.clear()
            self.spoke, self._after_markup = True, False
        if space := text[len(words) :]:
            self._space.append(TextSpan(space, start + len(words)))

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
