"""Reading text that is still arriving.

A reader is a generator that yields when it needs more text, so it is written as if it had it all.
What it finds never depends on how the text was divided. Less than one marker is ever left unread,
which keeps the time linear.
"""

import io
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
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

    def until(self, sink: Sink, *markers: str) -> Steps[str | None]:
        """Pass text to `sink` up to a marker, and read that. None if the text ends first."""
        while True:
            found = self._pattern(markers).search(self._window, self._at)
            self._pass(sink, found.start() if found else len(self._window))
            if found and (found["whole"] or self._ended):
                return self._read(found)
            if self._ended:
                return None
            yield

    def gather(self, *markers: str) -> Steps[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(parts.append, *markers)
        return "".join(parts), marker

    def take(self, *markers: str) -> Steps[str | None]:
        """Read a marker, if one comes next."""
        while True:
            found = self._pattern(markers).match(self._window, self._at)
            if found and (found["whole"] or self._ended):
                return self._read(found)
            if self._ended or (not found and self._at < len(self._window)):
                return None
            yield

    def peek(self, *markers: str) -> Steps[str | None]:
        marker = yield from self.take(*markers)
        self.unread(marker)
        return marker

    def space(self, sink: Sink = len) -> Steps[None]:
        while True:
            found = _SPACE.match(self._window, self._at)
            assert found is not None
            self._pass(sink, found.end())
            if self._ended or self._at < len(self._window):
                return
            yield

    def skip(self, *markers: str) -> Steps[str | None]:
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
