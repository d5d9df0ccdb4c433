"""Dividing what a model writes into text, reasoning and calls."""

from potluck.chat.formats import FORMATS, HARMONY, harmony, json_calls
from potluck.chat.reading import Reading
from potluck.chat.scanner import Steps, pattern
from potluck.chat.style import THINK_TAGS, Style, Thinking


class Parser:
    """Under a grammar, text is passed on exactly as it is: a JSON string may hold any marker."""

    def __init__(self, reading: Reading, style: Style | None, *, constrained: bool) -> None:
        self._reading = reading
        self._scanner = reading.scanner
        self._style = style
        self._constrained = constrained
        self._format = FORMATS[style.format] if style else None
        self.markers: tuple[str, ...] = ()
        if style and (thinking := style.thinking):
            self.markers += (thinking.open, thinking.close, *thinking.wrappers)
        # Without tools, a client that describes its own in the prompt reads the tags itself.
        if self._format and (reading.schemas or self._format is HARMONY):
            self.markers += self._format.openers + self._format.markup

    def read(self) -> Steps[None]:
        reading, style = self._reading, self._style
        if style is None:
            yield from self._scanner.until(reading.say)
        elif self._format is HARMONY:
            in_text = style.start == "text"
            yield from harmony.read(reading, in_text=in_text, constrained=self._constrained)
        else:
            yield from self._read_tagged(style)
        reading.end()

    def _read_tagged(self, style: Style) -> Steps[None]:
        # Many tunings reason in think tags that their template never mentions.
        thinking, openers = style.thinking or THINK_TAGS, FORMATS[style.format].openers
        if style.start == "reasoning" or (
            not style.thinking and (yield from self._scanner.take(thinking.open))
        ):
            yield from self._reason(thinking, 0)
        while marker := (yield from self._next_marker(style)):
            self._reading.saw_markup()
            start = self._scanner.position
            if marker == thinking.open:
                yield from self._reason(thinking, start - len(marker))
            elif marker in openers and not (yield from FORMATS[style.format].read(self._reading)):
                self._say_again(start)

    def _reason(self, thinking: Thinking, since: int) -> Steps[None]:
        self._reading.saw_markup()
        self._reading.thinking_since = since
        tags = (thinking.open, thinking.close)
        while (yield from self._scanner.until(self._reading.think, *tags)) == thinking.open:
            pass
        self._reading.end_thought()

    def _next_marker(self, style: Style) -> Steps[str | None]:
        reading, scanner = self._reading, self._scanner
        expected = reading.must_call if self._constrained else reading.may_call
        if expected and FORMATS[style.format].bare:
            while not reading.spoke and (yield from self._bare_call()):
                pass
        if self._constrained:
            marker = yield from scanner.skip(*self.markers)
            return marker or (yield from scanner.until(reading.say))
        return (yield from scanner.until(reading.say, *self.markers))

    def _bare_call(self) -> Steps[bool]:
        """A call with no marker before it, which only the name of a tool tells from other JSON."""
        yield from self._scanner.space(self._reading.say)
        start = self._scanner.position
        if (yield from json_calls.read_object(self._reading, bare=True)):
            yield from self._scanner.space(self._reading.say)
            yield from self._scanner.take(";", ",")
            return True
        self._say_again(start)
        return False

    def _say_again(self, start: int) -> None:
        """What turned out to be no call is text, less its markers."""
        text, at = self._scanner.since(start), 0
        for marker in pattern(self.markers).finditer(text):
            self._reading.say(text[at : marker.start()], start + at)
            at = marker.end()
        self._reading.say(text[at:], start + at)
