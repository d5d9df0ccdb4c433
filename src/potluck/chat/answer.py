"""Turning an answer's tokens into events: whole characters, no markup, and no stop string."""

import codecs
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from itertools import groupby

from potluck.chat.parser import Parser
from potluck.chat.reading import Reading, Said
from potluck.chat.stops import Stops
from potluck.chat.style import Style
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


class Answer:
    """`style` is None for a raw prompt, whose answer is all text."""

    def __init__(
        self, request: ChatRequest, style: Style | None, new_id: Callable[[], str]
    ) -> None:
        self._constrained = request.generation.grammar is not None
        self._parallel = request.tools.parallel
        self._reading = Reading(request.tools, new_id, may_think=bool(style and style.thinking))
        parser = Parser(self._reading, style, constrained=self._constrained)
        self._markers = parser.markers
        self._steps = parser.read()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = Stops(request.stop)
        self._logprobs = _Logprobs()
        self._starts: list[int] = []  # Where each token begins in what the model wrote.
        self._calls = 0
        self.over = False  # Whether the answer has ended, whatever more the model writes.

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
        if not self.over:
            self._reading.scanner.feed(self._decoder.decode(b"", final=True))
            self._reading.scanner.end(cut=reason == "length")
            events = self._advance()
        if not self.over:
            events += self._release("", last=True)
            if textless := self._logprobs.from_position(self._reading.scanner.length):
                events.append(Text("", textless))
        self._reading.end_thought()
        reasoning_tokens = sum(
            bisect_left(self._starts, span.stop) - bisect_left(self._starts, span.start)
            for span in self._reading.thoughts
        )
        usage = Usage(prompt_tokens, cached_tokens, len(self._starts), reasoning_tokens)
        if reason == "length" and not self.over:
            return [*events, Done("length", usage, trace)]
        if self._calls:
            return [*events, Done("tool_calls", usage, trace)]
        return [*events, Done("stop", usage, trace, self._stops.found)]

    def _advance(self) -> list[ChatEvent]:
        next(self._steps, None)
        parts, self._reading.parts = self._reading.parts, []
        events: list[ChatEvent] = []
        for part in parts:
            if isinstance(part, Said):
                self._logprobs.place(part)
                events += self._release(part.text)
            else:
                events += self._release("", last=True)
                self._calls += isinstance(part, CallBegun)
                self.over = self._calls > 1 and not self._parallel
                if not self.over:
                    events.append(part)
            if self.over:
                break
        return _joined(events)

    def _release(self, text: str, *, last: bool = False) -> list[Text]:
        released = self._stops.feed(text, last=last)
        self.over = self._stops.found is not None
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

    def place(self, said: Said) -> None:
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
