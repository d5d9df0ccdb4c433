"""Dividing what a model writes into text, reasoning and calls."""

import codecs
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby

from potluck.chat.formats import FORMATS, HARMONY, harmony, json_calls
from potluck.chat.protocol import THINK_TAGS, ChatSyntax, ReasoningTags
from potluck.chat.scanner import ParseState, Parsing, TextSpan, pattern
from potluck.core.requests import (
    CallArguments,
    CallBegun,
    ChatEvent,
    ChatRequest,
    Done,
    FinishReason,
    Logprob,
    Text,
    Usage,
)
from potluck.core.timing import Trace

# JOINED: Turning an answer's tokens into events: whole characters, no markup, and no stop string.


class OutputProcessor:
    """`style` is None for a raw prompt, whose answer is all text."""

    def __init__(
        self, request: ChatRequest, syntax: ChatSyntax | None, new_id: Callable[[], str]
    ) -> None:
        self._constrained = request.generation.grammar is not None
        self._parallel = request.tools.parallel
        self._reading = ParseState(
            request.tools, new_id, may_think=bool(syntax and syntax.thinking)
        )
        parser = Parser(self._reading, syntax, constrained=self._constrained)
        self._markers = parser.markers
        self._steps = parser.read()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = _StopChecker(request.stop)
        self._logprobs = _Logprobs()
        self._starts: list[int] = []  # Where each token begins in what the model wrote.
        self._calls = 0
        self.finished = False  # Whether the answer has ended, whatever more the model writes.

    def feed(self, piece: bytes, control: bool, logprob: Logprob | None) -> list[ChatEvent]:
        scanner = self._reading.scanner
        if control and not self._constrained:
            name = piece.decode(errors="replace")
            piece = piece if any(name in marker for marker in self._markers) else b""
        self._starts.append(start := scanner.length)
        scanner.feed(self._decoder.decode(piece))
        if logprob:
            # A token that completes no character goes with the next one.
            unfinished = bool(self._decoder.getstate()[0])
            self._logprobs.add(start, max(scanner.length + unfinished, start + 1), logprob)
        return self._advance()

    def finish(
        self, reason: FinishReason, prompt_tokens: int, cached_tokens: int, trace: Trace | None
    ) -> list[ChatEvent]:
        """What was held back, and Done."""
        events: list[ChatEvent] = []
        if not self.finished:
            self._reading.scanner.feed(self._decoder.decode(b"", final=True))
            self._reading.scanner.end(cut=reason == "length")
            events = self._advance()
        if not self.finished:
            events += self._release("", last=True)
            if textless := self._logprobs.from_position(self._reading.scanner.length):
                events.append(Text("", textless))
        self._reading.end_thought()
        reasoning_tokens = sum(
            bisect_left(self._starts, span.stop) - bisect_left(self._starts, span.start)
            for span in self._reading.thoughts
        )
        usage = Usage(prompt_tokens, cached_tokens, len(self._starts), reasoning_tokens)
        if reason == "length" and not self.finished:
            return [*events, Done("length", usage, trace)]
        if self._calls:
            return [*events, Done("tool_calls", usage, trace)]
        return [*events, Done("stop", usage, trace, self._stops.found)]

    def _advance(self) -> list[ChatEvent]:
        next(self._steps, None)
        parts, self._reading.parts = self._reading.parts, []
        events: list[ChatEvent] = []
        for part in parts:
            if isinstance(part, TextSpan):
                self._logprobs.place(part)
                events += self._release(part.text)
            else:
                events += self._release("", last=True)
                self._calls += isinstance(part, CallBegun)
                self.finished = self._calls > 1 and not self._parallel
                if not self.finished:
                    events.append(part)
            if self.finished:
                break
        return _joined(events)

    def _release(self, text: str, *, last: bool = False) -> list[Text]:
        released = self._stops.feed(text, last=last)
        self.finished = self._stops.found is not None
        return [Text(released, self._logprobs.release(len(released)))] if released else []


class _Logprobs:
    """Each goes with the first of its token's characters to be released as text, if any is."""

    def __init__(self) -> None:
        self._unplaced: deque[tuple[int, int, Logprob]] = deque()
        self._placed: deque[tuple[int, Logprob]] = deque()  # By position in the text alone.
        self._said = 0
        self._released = 0

    def add(self, start: int, end: int, logprob: Logprob) -> None:
        self._unplaced.append((start, end, logprob))

    def place(self, said: TextSpan) -> None:
        while self._unplaced and self._unplaced[0][0] < said.position + len(said.text):
            start, end, logprob = self._unplaced.popleft()
            if end > said.position:
                self._placed.append((self._said + max(0, start - said.position), logprob))
        self._said += len(said.text)

    def release(self, length: int) -> tuple[Logprob, ...]:
        self._released += length
        released = []
        while self._placed and self._placed[0][0] < self._released:
            released.append(self._placed.popleft()[1])
        return tuple(released)

    def from_position(self, position: int) -> tuple[Logprob, ...]:
        return tuple(logprob for start, _, logprob in self._unplaced if start >= position)


def _joined(events: list[ChatEvent]) -> list[ChatEvent]:
    """One token's arguments are one event, however many steps it took to read them."""
    joined: list[ChatEvent] = []
    for is_arguments, run in groupby(events, lambda event: isinstance(event, CallArguments)):
        if is_arguments:
            texts = (event.text for event in run if isinstance(event, CallArguments))
            joined.append(CallArguments("".join(texts)))
        else:
            joined += run
    return joined


# JOINED: Ending an answer's text at a stop string.


class _StopChecker:
    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = [text for text in stop if text]
        self._longest = max(map(len, self._stop), default=0)
        self._held = ""
        self.found: str | None = None

    def feed(self, more: str, *, last: bool = False) -> str:
        """The text that can be released. What may begin a stop string is held back."""
        text, self._held = self._held + more, ""
        # The first to be complete wins, so that it doesn't matter how the text was divided.
        found = [(at + len(stop), at, stop) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.found = min(found)
            return text[:start]
        keep = len(text) if last else self._first_possible_stop(text)
        self._held = text[keep:]
        return text[:keep]

    def _first_possible_stop(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)


class Parser:
    """Under a grammar, text is passed on exactly as it is: a JSON string may hold any marker."""

    def __init__(
        self, reading: ParseState, syntax: ChatSyntax | None, *, constrained: bool
    ) -> None:
        self._reading = reading
        self._scanner = reading.scanner
        self._style = syntax
        self._constrained = constrained
        self._format = FORMATS[syntax.format] if syntax else None
        self.markers: tuple[str, ...] = ()
        if syntax and (thinking := syntax.thinking):
            self.markers += (thinking.open, thinking.close, *thinking.wrappers)
        # Without tools, a client that describes its own in the prompt reads the tags itself.
        if self._format and (reading.schemas or self._format is HARMONY):
            self.markers += self._format.openers + self._format.markup

    def read(self) -> Parsing[None]:
        reading, syntax = self._reading, self._style
        if syntax is None:
            yield from self._scanner.until(reading.say)
        elif self._format is HARMONY:
            in_text = syntax.start == "text"
            yield from harmony._read_harmony(
                reading, in_text=in_text, constrained=self._constrained
            )
        else:
            yield from self._read_tagged(syntax)
        reading.end()

    def _read_tagged(self, syntax: ChatSyntax) -> Parsing[None]:
        # Many tunings reason in think tags that their template never mentions.
        thinking, openers = syntax.thinking or THINK_TAGS, FORMATS[syntax.format].openers
        if syntax.start == "reasoning" or (
            not syntax.thinking and (yield from self._scanner.take(thinking.open))
        ):
            yield from self._reason(thinking, 0)
        while marker := (yield from self._next_marker(syntax)):
            self._reading.saw_markup()
            start = self._scanner.position
            if marker == thinking.open:
                yield from self._reason(thinking, start - len(marker))
            elif marker in openers and not (yield from FORMATS[syntax.format].read(self._reading)):
                self._say_again(start)

    def _reason(self, thinking: ReasoningTags, since: int) -> Parsing[None]:
        self._reading.saw_markup()
        self._reading.thinking_since = since
        tags = (thinking.open, thinking.close)
        while (yield from self._scanner.until(self._reading.think, *tags)) == thinking.open:
            pass
        self._reading.end_thought()

    def _next_marker(self, syntax: ChatSyntax) -> Parsing[str | None]:
        reading, scanner = self._reading, self._scanner
        expected = reading.must_call if self._constrained else reading.may_call
        if expected and FORMATS[syntax.format].bare:
            while not reading.spoke and (yield from self._bare_call()):
                pass
        if self._constrained:
            marker = yield from scanner.skip(*self.markers)
            return marker or (yield from scanner.until(reading.say))
        return (yield from scanner.until(reading.say, *self.markers))

    def _bare_call(self) -> Parsing[bool]:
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
