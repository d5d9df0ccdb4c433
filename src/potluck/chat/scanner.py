"""The state that the output's parsers share: the text to scan, and what was found in it.

A parser is a generator that yields when it needs more text, so it is written as if it had it all.
Its result never depends on how the text was divided into tokens.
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
_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")


class Scanner:
    """Finds markers, such as `<tool_call>`, in text that is still arriving.

    Text that could be the start of a marker is held back until the next `feed` decides it. So less
    than one marker is ever left unconsumed, which keeps the time linear.
    """

    def __init__(self, *, drop_unfinished: bool) -> None:
        """`drop_unfinished` discards half a marker at the end of truncated text."""
        self._drop_unfinished = drop_unfinished
        self._history = io.StringIO(newline="")
        self._window = ""
        self._at = 0
        self.length = 0
        self._ended = False
        self._truncated = False
        self._dropped = 0

    @property
    def position(self) -> int:
        return self.length - len(self._window) + self._at

    @property
    def truncated(self) -> bool:
        """Whether everything is consumed, and the token limit ended the output."""
        return self._truncated and self.position == self.length

    def feed(self, text: str) -> None:
        self._history.seek(self.length)
        self.length += self._history.write(text)
        self._window, self._at = self._window[self._at :] + text, 0

    def end(self, *, truncated: bool) -> None:
        self._ended, self._truncated = True, truncated

    def since(self, position: int) -> str:
        """The text consumed from `position` on."""
        self._history.seek(position)
        return self._history.read(max(0, self.position - self._dropped - position))

    def put_back(self, marker: str | None) -> None:
        """Undoes the consuming of the marker that was just returned."""
        self._at -= len(marker or "")

    def until(self, sink: Sink, *markers: str) -> Parsing[str | None]:
        """Passes text to `sink` up to a marker, and returns that, or None if the text ends."""
        while True:
            found = self._pattern(markers).search(self._window, self._at)
            self._emit(sink, found.start() if found else len(self._window))
            if found and (found["whole"] or self._ended):
                return self._consume(found)
            if self._ended:
                return None
            yield

    def gather(self, *markers: str) -> Parsing[tuple[str, str | None]]:
        """Like `until`, but returns the text too."""
        parts: list[str] = []
        marker = yield from self.until(parts.append, *markers)
        return "".join(parts), marker

    def take(self, *markers: str) -> Parsing[str | None]:
        """Consumes and returns a marker, if one comes next."""
        while True:
            found = self._pattern(markers).match(self._window, self._at)
            if found and (found["whole"] or self._ended):
                return self._consume(found)
            if self._ended or (not found and self._at < len(self._window)):
                return None
            yield

    def peek(self, *markers: str) -> Parsing[str | None]:
        marker = yield from self.take(*markers)
        self.put_back(marker)
        return marker

    def space(self, sink: Sink = len) -> Parsing[None]:
        while True:
            found = _SPACE.match(self._window, self._at)
            assert found is not None
            self._emit(sink, found.end())
            if self._ended or self._at < len(self._window):
                return
            yield

    def skip(self, *markers: str) -> Parsing[str | None]:
        """Like `take`, after any space."""
        yield from self.space()
        return (yield from self.take(*markers))

    def _consume(self, found: re.Match[str]) -> str | None:
        self._at = found.end()
        if not found["whole"]:
            self._dropped = len(found[0])
        return found["whole"] or None

    def _emit(self, sink: Sink, end: int) -> None:
        text, self._at = self._window[self._at : end], end
        if text:
            sink(text)

    def _pattern(self, markers: tuple[str, ...]) -> re.Pattern[str]:
        return pattern(markers, not self._ended or (self._truncated and self._drop_unfinished))


@lru_cache(maxsize=256)
def pattern(markers: tuple[str, ...], unfinished: bool = False) -> re.Pattern[str]:
    """Matches a whole marker, the longest first, or the start of one at the end of the text."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = {marker[:n] for marker in markers for n in range(1, len(marker)) if unfinished}
    start = "|".join(map(re.escape, starts)) or "(?!)"
    return re.compile(rf"(?:{start})\Z|(?P<whole>{whole})")


@dataclass(frozen=True)
class TextSpan:
    """Text for the client, and its position in the whole output, markup included."""

    text: str
    position: int


Parsed = TextSpan | Reasoning | CallBegun | CallArguments


class ParseState:
    """Collects the text, reasoning and tool calls that the parsers find in one output.

    Whitespace around reasoning, and between markup and either end of the text, is only layout. So
    trailing whitespace is held back until what follows shows whether it belongs to the text.
    """

    def __init__(self, tools: Tools, new_id: Callable[[], str], *, may_reason: bool) -> None:
        self.scanner = Scanner(drop_unfinished=bool(tools.offered))
        self.schemas = {tool.name: tool.parameters for tool in tools.offered}
        self.may_call = bool(tools.offered) and tools.choice != "none"
        self.must_call = tools.choice == "required"
        self.parsed: list[Parsed] = []
        self.reasoning_spans: list[range] = []  # These positions include the tags.
        self.reasoning_start: int | None = None
        self.has_text = False
        self._may_reason = may_reason
        self._new_id = new_id
        self._after_markup = False
        self._space: list[TextSpan] = []
        self._reasoning_space: list[str] | None = None  # It is None until reasoning begins.

    def add_text(self, text: str, position: int | None = None) -> None:
        """Adds text that was just consumed, or that began at `position`."""
        start = self.scanner.position - len(text) if position is None else position
        if not self.has_text and self._after_markup:
            self._space.clear()
            start += len(text) - len(text := text.lstrip())
        markup_may_follow = self.may_call or (self._may_reason and not self.has_text)
        if words := text.rstrip() if markup_may_follow else text:
            self.parsed += [*self._space, TextSpan(words, start)]
            self._space.clear()
            self.has_text, self._after_markup = True, False
        if space := text[len(words) :]:
            self._space.append(TextSpan(space, start + len(words)))

    def add_reasoning(self, text: str) -> None:
        if self._reasoning_space is None:
            text = text.lstrip()
        if words := text.rstrip():
            self.parsed.append(Reasoning("".join([*(self._reasoning_space or ()), words])))
            self._reasoning_space = []
        if self._reasoning_space is not None:
            self._reasoning_space.append(text[len(words) :])

    def end_reasoning(self) -> None:
        if self.reasoning_start is not None:
            self.reasoning_spans.append(range(self.reasoning_start, self.scanner.position))
            self.reasoning_start = None
            self.add_reasoning("\n")

    def saw_markup(self) -> None:
        self._after_markup = True

    def is_tool_name(self, name: str) -> bool:
        """A call of a tool that doesn't exist is still a call, for the client to refuse."""
        return self.may_call and (name in self.schemas or bool(_TOOL_NAME.fullmatch(name)))

    def begin_call(self, name: str) -> None:
        self._after_markup = True
        self.parsed.append(CallBegun(self._new_id(), name))

    def add_arguments(self, text: str) -> None:
        if text:
            self.parsed.append(CallArguments(text))

    def end(self) -> None:
        if not self._after_markup:
            self.parsed += self._space
