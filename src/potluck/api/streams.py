"""Responses that take a while, and stop their work when the client hangs up."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from pydantic_core import from_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from potluck.api.errors import UNEXPECTED, error_response
from potluck.api.middleware import stats_of
from potluck.core.errors import Failure, PotluckError
from potluck.core.requests import (
    Begun,
    CallArguments,
    CallBegun,
    ChatEvent,
    Done,
    Logprob,
    Reasoning,
    Text,
    Usage,
)

# JOINED: An answer's events gathered into parts: runs of reasoning or of text, and tool calls.

BlockKind = Literal["reasoning", "text", "call"]

_IMPOSSIBLE = -9999.0  # JSON has no infinity.


@dataclass
class Block:
    index: int
    kind: BlockKind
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
class BlockStart:
    part: Block


@dataclass(frozen=True)
class BlockDelta:
    part: Block
    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class BlockStop:
    part: Block


BlockEvent = Begun | BlockStart | BlockDelta | BlockStop | Done


class ResponseBuilder:
    """One part is open at a time."""

    def __init__(self) -> None:
        self.parts: list[Block] = []
        self.logprobs: list[Logprob] = []
        self.done = Done("stop", Usage(0, 0, 0))  # Until the real one comes.

    def text(self, kind: BlockKind = "text") -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def calls(self) -> list[Block]:
        return [part for part in self.parts if part.kind == "call"]

    async def steps(self, events: AsyncGenerator[ChatEvent]) -> AsyncGenerator[BlockEvent]:
        async with aclosing(events):
            async for event in events:
                for step in self.add(event):
                    yield step

    async def gather(self, events: AsyncGenerator[ChatEvent]) -> "ResponseBuilder":
        async with aclosing(events):
            async for event in events:
                self.add(event)
        return self

    def add(self, event: ChatEvent) -> list[BlockEvent]:
        match event:
            case Begun():
                return [event]
            case Reasoning():
                return self._grow("reasoning", event.text)
            case Text():
                self.logprobs += event.logprobs
                return self._grow("text", event.text, event.logprobs)
            case CallBegun():
                return self._open(Block(len(self.parts), "call", event.id, event.name))
            case CallArguments():
                return self._grow("call", event.text)
            case Done():
                self.done = event
                for part in self.parts[-1:]:
                    part.cut_short = event.reason == "length"
                return [*map(BlockStop, self.parts[-1:]), event]

    def _open(self, part: Block) -> list[BlockEvent]:
        self.parts.append(part)
        return [*map(BlockStop, self.parts[-2:-1]), BlockStart(part)]

    def _grow(
        self, kind: BlockKind, text: str, logprobs: tuple[Logprob, ...] = ()
    ) -> list[BlockEvent]:
        if self.parts and self.parts[-1].kind == kind:
            steps = []
        elif text:
            steps = self._open(Block(len(self.parts), kind))
        else:
            return []
        part = self.parts[-1]
        part.pieces.append(text)
        part.logprobs += logprobs
        return [*steps, BlockDelta(part, text, logprobs)]


def arguments_of(call: Block) -> dict[str, Any]:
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


KEEP_ALIVE_S = 5.0
EVENTS = "text/event-stream; charset=utf-8"
LINES = "application/x-ndjson"
COMMENT = b": waiting\n\n"

Json = dict[str, Any]

log = logging.getLogger(__name__)


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def data_event(value: Json) -> bytes:
    return b"data: " + json_line(value) + b"\n"


def named_event(value: Json) -> bytes:
    return f"event: {value['type']}\n".encode() + data_event(value)


class CancellableResponse(Response):
    """Works out a response for as long as the client waits for it."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, Response]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            await (await self._work())(scope, receive, send)

        await _while_connected(receive, respond())


class StreamResponse(Response):
    """Sends chunks as they come, and `keep_alive` when none has for a while.

    The status waits for the first of either, so that an early error gets a status of its own.
    A later one is sent as the last chunk.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[bytes],
        media_type: str,
        keep_alive: bytes,
        on_error: Callable[[Failure], bytes],
    ) -> None:
        super().__init__()
        self._chunks = chunks
        self._keep_alive = keep_alive
        self._on_error = on_error
        self._headers_to_send = [
            (b"content-type", media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        self._begun = False
        self._quiet = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(receive, self._relay(scope, receive, send))

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        pulse = asyncio.create_task(self._pulse(send))
        failure = None
        try:
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    if chunk:
                        self._quiet = False
                        await self._send(send, chunk)
        except PotluckError as error:
            failure = error.failure()
        except Exception:
            log.exception("A stream failed unexpectedly")
            failure = UNEXPECTED
        finally:
            pulse.cancel()
        if failure is None:
            await self._send(send, b"", more=False)
        elif self._begun:
            stats_of(scope).failure = failure.code
            await self._send(send, self._on_error(failure), more=False)
        else:
            await error_response(failure)(scope, receive, send)

    async def _pulse(self, send: Send) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._quiet:
                await self._send(send, self._keep_alive)

    async def _send(self, send: Send, body: bytes, *, more: bool = True) -> None:
        if not self._begun:
            self._begun = True
            await send(
                {"type": "http.response.start", "status": 200, "headers": self._headers_to_send}
            )
        await send({"type": "http.response.body", "body": body, "more_body": more})


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(hang_up())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()
