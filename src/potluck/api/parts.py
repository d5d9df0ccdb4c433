"""An answer's events gathered into parts: runs of reasoning or of text, and tool calls."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from pydantic_core import from_json

from potluck.core.requests import (
    Begun,
    CallArguments,
    CallBegun,
    ChatEvent,
    Done,
    Logprob,
    Message,
    Reasoning,
    Text,
    Usage,
)

Kind = Literal["reasoning", "text", "call"]

_IMPOSSIBLE = -9999.0  # JSON has no infinity.


@dataclass
class Part:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


@dataclass(frozen=True)
class Opened:
    part: Part


@dataclass(frozen=True)
class Grown:
    part: Part
    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Closed:
    part: Part


Step = Begun | Opened | Grown | Closed | Done


class Answer:
    """One part is open at a time."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.logprobs: list[Logprob] = []
        self.done = Done("stop", Usage(0, 0, 0))  # Until the real one comes.

    def text(self, kind: Kind = "text") -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    async def steps(self, events: AsyncGenerator[ChatEvent]) -> AsyncGenerator[Step]:
        async with aclosing(events):
            async for event in events:
                for step in self.add(event):
                    yield step

    async def gather(self, events: AsyncGenerator[ChatEvent]) -> "Answer":
        async with aclosing(events):
            async for event in events:
                self.add(event)
        return self

    def add(self, event: ChatEvent) -> list[Step]:
        match event:
            case Begun():
                return [event]
            case Reasoning():
                return self._grow("reasoning", event.text)
            case Text():
                self.logprobs += event.logprobs
                return self._grow("text", event.text, event.logprobs)
            case CallBegun():
                return self._open(Part(len(self.parts), "call", event.id, event.name))
            case CallArguments():
                return self._grow("call", event.text)
            case Done():
                self.done = event
                for part in self.parts[-1:]:
                    part.cut_short = event.reason == "length"
                return [*map(Closed, self.parts[-1:]), event]

    def _open(self, part: Part) -> list[Step]:
        self.parts.append(part)
        return [*map(Closed, self.parts[-2:-1]), Opened(part)]

    def _grow(self, kind: Kind, text: str, logprobs: tuple[Logprob, ...] = ()) -> list[Step]:
        if self.parts and self.parts[-1].kind == kind:
            steps = []
        elif text:
            steps = self._open(Part(len(self.parts), kind))
        else:
            return []
        part = self.parts[-1]
        part.pieces.append(text)
        part.logprobs += logprobs
        return [*steps, Grown(part, text, logprobs)]


def arguments_of(call: Part) -> dict[str, Any]:
    """As much of them as there is."""
    try:
        arguments = from_json(call.text, allow_partial=True)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def logprobs_json(logprobs: Iterable[Logprob]) -> list[dict[str, Any]]:
    """The form that OpenAI and Ollama share."""

    def token(entry: Logprob) -> dict[str, Any]:
        text, logprob = entry.piece.decode(errors="replace"), max(entry.logprob, _IMPOSSIBLE)
        return {"token": text, "logprob": logprob, "bytes": list(entry.piece)}

    return [
        token(entry) | {"top_logprobs": list(map(token, entry.top_logprobs))} for entry in logprobs
    ]


def turns(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Joins neighbours of one role, for the dialects that give a turn as several parts."""
    joined: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        if role == "tool":
            joined += group
            continue
        run = list(group)
        content = "\n\n".join(message.content for message in run if message.content)
        reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
        calls = tuple(call for message in run for call in message.tool_calls)
        joined.append(Message(role, content, reasoning, calls))
    return tuple(joined)
