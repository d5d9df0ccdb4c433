"""Turns a request's output tokens into events: text, reasoning and tool calls."""

import codecs
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import groupby

from potluck.chat import formats
from potluck.chat.formats.markup import NAME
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

_HARMONY_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_HARMONY_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HARMONY_HEADER_WORDS = re.compile(r"<[\w|]*>?\w*|\bto\b=?(?:functions\.?)?")


class OutputProcessor:
    """Detokenizes one request's output, parses it, and ends it at a stop string.

    A token's bytes pass through a UTF-8 decoder, `_Parser` and `_StopChecker`. Each holds back what
    it can't decide yet, so an event never has part of a character, of a marker or of a stop string.
    `syntax` is None for a raw prompt, whose output is all text.
    """

    def __init__(
        self, request: ChatRequest, syntax: ChatSyntax | None, new_id: Callable[[], str]
    ) -> None:
        self._constrained = request.generation.grammar is not None and not request.is_strict_only
        self._parallel = request.tools.parallel
        self._state = ParseState(request.tools, new_id, may_reason=bool(syntax and syntax.tags))
        parser = _Parser(self._state, syntax, constrained=self._constrained)
        self._reads = parser.reads
        self._parsing = parser.parse()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = _StopChecker(request.stop)
        self._logprobs = _LogprobQueue()
        self._token_starts: list[int] = []  # These are positions in the scanner's text.
        self._calls = 0
        self.finished = False  # Once this is true, the caller stops feeding tokens.

    def feed(self, piece: bytes, control: bool, logprob: Logprob | None) -> list[ChatEvent]:
        """Takes one token's bytes. A control token that isn't part of a marker adds no text."""
        scanner = self._state.scanner
        if control and not self._constrained:
            piece = piece if self._reads(piece.decode(errors="replace")) else b""
        self._token_starts.append(start := scanner.length)
        scanner.feed(self._decoder.decode(piece))
        if logprob:
            # A token that completes no character goes with the next one.
            unfinished = bool(self._decoder.getstate()[0])
            self._logprobs.add(start, max(scanner.length + unfinished, start + 1), logprob)
        return self._advance()

    def finish(
        self, reason: FinishReason, prompt_tokens: int, cached_tokens: int, trace: Trace | None
    ) -> list[ChatEvent]:
        """Returns the events that were held back, and then `Done`."""
        events: list[ChatEvent] = []
        if not self.finished:
            self._state.scanner.feed(self._decoder.decode(b"", final=True))
            self._state.scanner.end(truncated=reason == "length")
            events = self._advance()
        if not self.finished:
            events += self._release("", last=True)
            if textless := self._logprobs.from_position(self._state.scanner.length):
                events.append(Text("", textless))
        self._state.end_reasoning()
        reasoning_tokens = sum(
            bisect_left(self._token_starts, span.stop) - bisect_left(self._token_starts, span.start)
            for span in self._state.reasoning_spans
        )
        usage = Usage(prompt_tokens, cached_tokens, len(self._token_starts), reasoning_tokens)
        if reason == "length" and not self.finished:
            return [*events, Done("length", usage, trace)]
        if self._calls:
            return [*events, Done("tool_calls", usage, trace)]
        return [*events, Done("stop", usage, trace, self._stops.found)]

    def _advance(self) -> list[ChatEvent]:
        next(self._parsing, None)
        parsed, self._state.parsed = self._state.parsed, []
        events: list[ChatEvent] = []
        for part in parsed:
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
        return _merge_arguments(events)

    def _release(self, text: str, *, last: bool = False) -> list[Text]:
        released = self._stops.feed(text, last=last)
        self.finished = self._stops.found is not None
        return [Text(released, self._logprobs.release(len(released)))] if released else []


class _LogprobQueue:
    """Holds each token's logprob until the first of its characters is released as text.

    `add` takes positions in the whole output, and `place` converts them to positions in the text
    alone. The logprobs of markup, reasoning and calls are dropped on the way.
    """

    def __init__(self) -> None:
        self._unplaced: deque[tuple[int, int, Logprob]] = deque()
        self._placed: deque[tuple[int, Logprob]] = deque()
        self._text_length = 0
        self._released = 0

    def add(self, start: int, end: int, logprob: Logprob) -> None:
        self._unplaced.append((start, end, logprob))

    def place(self, span: TextSpan) -> None:
        while self._unplaced and self._unplaced[0][0] < span.position + len(span.text):
            start, end, logprob = self._unplaced.popleft()
            if end > span.position:
                self._placed.append((self._text_length + max(0, start - span.position), logprob))
        self._text_length += len(span.text)

    def release(self, length: int) -> tuple[Logprob, ...]:
        self._released += length
        released = []
        while self._placed and self._placed[0][0] < self._released:
            released.append(self._placed.popleft()[1])
        return tuple(released)

    def from_position(self, position: int) -> tuple[Logprob, ...]:
        return tuple(logprob for start, _, logprob in self._unplaced if start >= position)


def _merge_arguments(events: list[ChatEvent]) -> list[ChatEvent]:
    """Joins consecutive `CallArguments`, so that a token gives at most one for each call."""
    joined: list[ChatEvent] = []
    for is_arguments, run in groupby(events, lambda event: isinstance(event, CallArguments)):
        if is_arguments:
            texts = (event.text for event in run if isinstance(event, CallArguments))
            joined.append(CallArguments("".join(texts)))
        else:
            joined += run
    return joined


class _StopChecker:
    """Ends the text at the first stop string, which may span tokens."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = [text for text in stop if text]
        self._longest = max(map(len, self._stop), default=0)
        self._held = ""
        self.found: str | None = None

    def feed(self, more: str, *, last: bool = False) -> str:
        """Returns the text that can be released. What may begin a stop string is held back."""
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


def _for_each_tool(markers: Sequence[str], names: Collection[str]) -> tuple[str, ...]:
    plain = (marker for marker in markers if NAME not in marker)
    named = (each.replace(NAME, name) for each in markers if NAME in each for name in names)
    return (*plain, *named)


class _Parser:
    """Splits the output into text, reasoning and tool calls, which it adds to a `ParseState`.

    Under a grammar, text is passed on exactly as it is, since a JSON string may hold any marker.
    """

    def __init__(self, state: ParseState, syntax: ChatSyntax | None, *, constrained: bool) -> None:
        self._state = state
        self._scanner = state.scanner
        self._syntax = syntax
        self._constrained = constrained
        format = syntax.format if syntax else None
        self.markers: tuple[str, ...] = ()
        self._inner: tuple[str, ...] = ()
        if syntax and (tags := syntax.tags):
            self.markers += (tags.open, tags.close, *tags.wrappers)
        # Without tools, a client that describes its own in the prompt reads the tags itself.
        self._openers: tuple[str, ...] = ()
        if format and (state.schemas or format.is_harmony):
            self._openers = _for_each_tool(format.openers, state.schemas)
            self.markers += self._openers + _for_each_tool(format.markup, state.schemas)
            self._inner = (format.head, format.tail, *format.notation.markup)

    def reads(self, control_token: str) -> bool:
        return any(control_token in each for each in (*self.markers, *self._inner))

    def parse(self) -> Parsing[None]:
        state, syntax = self._state, self._syntax
        if syntax is None:
            yield from self._scanner.until(state.add_text)
        elif syntax.format.is_harmony:
            yield from self._harmony(in_text=syntax.start == "text")
        else:
            yield from self._tagged(syntax)
        state.end()

    def _tagged(self, syntax: ChatSyntax) -> Parsing[None]:
        # Many fine-tuned models reason in think tags that their template never mentions.
        tags = syntax.tags or THINK_TAGS
        if syntax.start == "reasoning" or (
            not syntax.tags and (yield from self._scanner.take(tags.open))
        ):
            yield from self._reasoning(tags, 0)
        while marker := (yield from self._next_marker(syntax)):
            self._state.saw_markup()
            start = self._scanner.position
            if marker == tags.open:
                yield from self._reasoning(tags, start - len(marker))
            elif marker in self._openers and not (yield from syntax.format.parse(self._state)):
                self._revert_to_text(start)

    def _reasoning(self, tags: ReasoningTags, since: int) -> Parsing[None]:
        self._state.saw_markup()
        self._state.reasoning_start = since
        markers = (tags.open, tags.close)
        while (yield from self._scanner.until(self._state.add_reasoning, *markers)) == tags.open:
            pass
        self._state.end_reasoning()

    def _next_marker(self, syntax: ChatSyntax) -> Parsing[str | None]:
        state, scanner = self._state, self._scanner
        expected = state.must_call if self._constrained else state.may_call
        if expected and syntax.format.keys:
            while not state.has_text and (yield from self._bare_call(syntax.format.keys)):
                pass
        if self._constrained:
            marker = yield from scanner.skip(*self.markers)
            return marker or (yield from scanner.until(state.add_text))
        return (yield from scanner.until(state.add_text, *self.markers))

    def _bare_call(self, keys: tuple[str, str]) -> Parsing[bool]:
        """Parses a call that has no opener. Only a tool's name tells it from other JSON."""
        yield from self._scanner.space(self._state.add_text)
        start = self._scanner.position
        if (yield from formats.json_calls.parse_object(self._state, keys, bare=True)):
            yield from self._scanner.space(self._state.add_text)
            yield from self._scanner.take(";", ",")
            return True
        self._revert_to_text(start)
        return False

    def _revert_to_text(self, start: int) -> None:
        """Adds what turned out to be no call as text, without its markers."""
        text, at = self._scanner.since(start), 0
        for marker in pattern(self.markers).finditer(text):
            self._state.add_text(text[at : marker.start()], start + at)
            at = marker.end()
        self._state.add_text(text[at:], start + at)

    def _harmony(self, *, in_text: bool) -> Parsing[None]:
        """Parses gpt-oss's messages, whose headers say which are reasoning and which are calls."""
        state, scanner = self._state, self._scanner
        boundaries = formats.HARMONY_STARTS + formats.HARMONY_ENDS
        reasoning_ends = formats.HARMONY_ENDS[:1] if self._constrained else boundaries
        text_ends = () if self._constrained else boundaries
        more = in_text or (yield from self._harmony_header())
        while more:
            if state.reasoning_start is not None:
                marker = yield from scanner.until(state.add_reasoning, *reasoning_ends)
            else:
                marker = yield from scanner.until(state.add_text, *text_ends)
            if marker in formats.HARMONY_STARTS:
                scanner.put_back(marker)
            state.end_reasoning()
            more = bool(marker) and (yield from self._harmony_header())

    def _harmony_header(self) -> Parsing[bool]:
        """Parses any header, and a call's arguments after it. Returns False if the output ends."""
        state, scanner = self._state, self._scanner
        start = scanner.position
        yield from scanner.space()
        if not (yield from scanner.peek(*formats.HARMONY_STARTS, "to=")):
            return True
        state.saw_markup()
        header, marker = yield from scanner.gather(formats.HARMONY_MESSAGE)
        if not marker:
            state.add_text(_HARMONY_HEADER_WORDS.sub("", header).strip(), scanner.position)
            return False
        recipient = _HARMONY_RECIPIENT.search(header)
        if recipient and state.is_tool_name(recipient[1]):
            state.begin_call(recipient[1])
            yield from formats.HARMONY.notation.parse(state, {})
        elif _HARMONY_ANALYSIS.search(header):
            state.reasoning_start = start
        return True
