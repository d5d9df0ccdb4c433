"""An answer, read from the node's stream of chunks and timed."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Literal, Self

import msgspec
from msgspec import Struct

from potluck.client.transport import Body, Transport
from potluck.core.errors import Failure, UnavailableError
from potluck.core.requests import Message, ToolCall, Usage
from potluck.core.timing import Trace

Reason = Literal["stop", "length", "tool_calls"]
OnText = Callable[[str], object]


class Answer(Struct, frozen=True, kw_only=True):
    """A model's whole reply, with its token counts and timings."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: Reason
    usage: Usage
    first_token_s: float
    tokens_per_s: float | None  # After the first token; None if there were no more.
    trace: Trace | None = None

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> Message:
        """To add to the conversation before asking again."""
        return Message("assistant", self.text, self.reasoning, self.tool_calls)


class AnswerStream:
    """Gives an answer's text as it is generated. The request is sent at the first `next`.

    Closing it, or dropping it, stops the answer and frees its slot on the cluster.
    """

    def __init__(self, transport: Transport, body: Body, on_reasoning: OnText | None) -> None:
        self._texts = _read(transport, body, on_reasoning)
        self._answer: Answer | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return next(self._texts)
        except StopIteration as end:
            self._answer = self._answer or end.value
            raise StopIteration from None

    def answer(self) -> Answer:
        """Waits for what is left, and gives the whole."""
        for _ in self:
            pass
        if self._answer is None:
            raise ValueError("The stream was closed, or failed, before its answer was complete.")
        return self._answer

    def close(self) -> None:
        self._texts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _FunctionDelta(Struct):
    """Part of a tool call's name and arguments."""

    name: str | None = None
    arguments: str | None = None


class _ToolCallDelta(Struct):
    """Part of a tool call."""

    function: _FunctionDelta
    id: str | None = None  # Only where a call begins.


class _Delta(Struct):
    """What one chunk adds to the reply."""

    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None


class _Choice(Struct):
    """A chunk's part of one reply."""

    delta: _Delta
    finish_reason: Reason | None = None


class _Usage(Struct):
    """Token counts as OpenAI's API gives them."""

    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: dict[str, int] = {}
    completion_tokens_details: dict[str, int] = {}

    def to_usage(self) -> Usage:
        cached = self.prompt_tokens_details.get("cached_tokens", 0)
        reasoning = self.completion_tokens_details.get("reasoning_tokens", 0)
        return Usage(self.prompt_tokens, cached, self.completion_tokens, reasoning)


class _Chunk(Struct):
    """One event of a streamed chat completion."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    trace: Trace | None = None
    error: Failure | None = None


_CHUNKS = msgspec.json.Decoder(_Chunk)


def _read(
    transport: Transport, body: Body, on_reasoning: OnText | None
) -> Generator[str, None, Answer]:
    asked_at = time.perf_counter()
    deltas: list[tuple[float, _Delta]] = []
    calls: list[tuple[str, str, list[str]]] = []  # Each has an id, a name and its arguments' parts.
    reason: Reason = "stop"
    totals = None
    with closing(transport.stream("/v1/chat/completions", body, _CHUNKS, b"data: ")) as chunks:
        for chunk in chunks:
            if chunk.error:
                raise chunk.error.error()
            if chunk.usage:
                totals = chunk.usage.to_usage(), chunk.trace
            for choice in chunk.choices:
                reason, delta = choice.finish_reason or reason, choice.delta
                if delta.content or delta.reasoning_content or delta.tool_calls:
                    deltas.append((time.perf_counter(), delta))
                for part in delta.tool_calls or ():
                    if part.id or not calls:
                        calls.append((part.id or "", part.function.name or "", []))
                    calls[-1][2].append(part.function.arguments or "")
                if delta.reasoning_content and on_reasoning:
                    on_reasoning(delta.reasoning_content)
                if delta.content:
                    yield delta.content
    if totals is None:
        raise UnavailableError("The node stopped in the middle of the answer. Start it; ask again.")
    usage, trace = totals
    times = [at for at, _ in deltas] or [time.perf_counter()]
    later_s = times[-1] - times[0]
    return Answer(
        text="".join(delta.content or "" for _, delta in deltas),
        reasoning="".join(delta.reasoning_content or "" for _, delta in deltas),
        tool_calls=tuple(ToolCall(id, name, "".join(arguments)) for id, name, arguments in calls),
        finish_reason=reason,
        usage=usage,
        first_token_s=times[0] - asked_at,
        tokens_per_s=(usage.completion_tokens - 1) / later_s if later_s else None,
        trace=trace,
    )
