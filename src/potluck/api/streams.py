"""From the backend's events to the client: content blocks, their encodings, and responses.

`ResponseBuilder` groups events into blocks, and a dialect formats those. When the client hangs up,
`while_connected` cancels the work on a whole response or on a `StreamResponse`, which
closes the backend's generator and so cancels the request at the head. For that to be prompt, every
generator on the way closes its source with `aclosing`.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar

import msgspec
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from potluck.api.errors import UNEXPECTED, ErrorResponse
from potluck.api.middleware import stats_of
from potluck.core import requests
from potluck.core.errors import Failure, PotluckError

KEEP_ALIVE_S = 5.0  # Proxies and clients drop a connection that is silent through a long prefill.
EVENTS = "text/event-stream; charset=utf-8"
LINES = "application/x-ndjson"
SSE_COMMENT = b": waiting\n\n"
_MIN_LOGPROB = -9999.0  # JSON has no infinity.

Json = dict[str, Any]
BlockKind = Literal["reasoning", "text", "call"]
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    deltas: list[str] = field(default_factory=list)
    logprobs: list[requests.Logprob] = field(default_factory=list)
    truncated: bool = False

    @property
    def text(self) -> str:
        """A call's text is its arguments, as JSON."""
        return "".join(self.deltas)

    def arguments(self) -> Json:
        """A call's arguments. A truncated call gives those that can still be parsed."""
        try:
            arguments = from_json(self.text, allow_partial=True)
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}


@dataclass(frozen=True)
class BlockStart:
    """A block begins. It may already hold the text of the delta that follows."""

    block: Block


@dataclass(frozen=True)
class BlockDelta:
    """Text was added to the open block."""

    block: Block
    text: str
    logprobs: tuple[requests.Logprob, ...] = ()


@dataclass(frozen=True)
class BlockStop:
    """A block is complete."""

    block: Block


BlockEvent = requests.Begun | BlockStart | BlockDelta | BlockStop | requests.Done


class ResponseBuilder:
    """Collects one request's events into blocks. Only the last block is ever open."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.logprobs: list[requests.Logprob] = []
        self.done = requests.Done("stop", requests.Usage(0, 0, 0))  # The last event replaces this.

    def text(self, kind: BlockKind = "text") -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    async def stream(
        self, events: AsyncGenerator[requests.ChatEvent]
    ) -> AsyncGenerator[BlockEvent]:
        async with aclosing(events):
            async for event in events:
                for block_event in self.add(event):
                    yield block_event

    async def collect(self, events: AsyncGenerator[requests.ChatEvent]) -> Self:
        await drain(self.stream(events))
        return self

    def add(self, event: requests.ChatEvent) -> list[BlockEvent]:
        match event:
            case requests.Begun():
                return [event]
            case requests.Reasoning():
                return self._append("reasoning", event.text)
            case requests.Text():
                self.logprobs += event.logprobs
                return self._append("text", event.text, event.logprobs)
            case requests.CallBegun():
                return self._open(Block(len(self.blocks), "call", event.id, event.name))
            case requests.CallArguments():
                return self._append("call", event.text)
            case requests.Done():
                self.done = event
                if not self.blocks:
                    return [event]
                self.blocks[-1].truncated = event.reason == "length"
                return [BlockStop(self.blocks[-1]), event]

    def _open(self, block: Block) -> list[BlockEvent]:
        stops = [BlockStop(self.blocks[-1])] if self.blocks else []
        self.blocks.append(block)
        return [*stops, BlockStart(block)]

    def _append(
        self, kind: BlockKind, text: str, logprobs: tuple[requests.Logprob, ...] = ()
    ) -> list[BlockEvent]:
        if self.blocks and self.blocks[-1].kind == kind:
            events = []
        elif text:
            events = self._open(Block(len(self.blocks), kind))
        else:
            return []
        block = self.blocks[-1]
        block.deltas.append(text)
        block.logprobs += logprobs
        return [*events, BlockDelta(block, text, logprobs)]


def logprobs_json(logprobs: Iterable[requests.Logprob]) -> list[Json]:
    """Logprobs in the form that OpenAI and Ollama share."""

    def token(entry: requests.Logprob) -> Json:
        text, logprob = entry.piece.decode(errors="replace"), max(entry.logprob, _MIN_LOGPROB)
        return {"token": text, "logprob": logprob, "bytes": list(entry.piece)}

    return [
        token(entry) | {"top_logprobs": list(map(token, entry.top_logprobs))} for entry in logprobs
    ]


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def data_event(value: Json) -> bytes:
    return b"data: " + json_line(value) + b"\n"


def named_event(value: Json) -> bytes:
    return f"event: {value['type']}\n".encode() + data_event(value)


async def encoded(items: AsyncGenerator[T], encode: Callable[[T], bytes]) -> AsyncGenerator[bytes]:
    async with aclosing(items):
        async for item in items:
            yield encode(item)


async def drain(items: AsyncGenerator[T]) -> T | None:
    """Runs a generator to its end, and returns its last item."""
    last = None
    async with aclosing(items):
        async for item in items:
            last = item
    return last


class StreamResponse(Response):
    """Sends chunks as they come, and `keep_alive` when none has for a while.

    The status is held back until the first of either, so that an early error gets a status of its
    own. A later error is sent as the last chunk, in the form that `on_error` gives it.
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
            (b"x-accel-buffering", b"no"),  # Without it, nginx holds chunks back.
        ]
        self._started = False
        self._idle = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._send_chunks(scope, receive, send))

    async def _send_chunks(self, scope: Scope, receive: Receive, send: Send) -> None:
        keep_alives = asyncio.create_task(self._send_keep_alives(send))
        failure = None
        try:
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    if chunk:
                        self._idle = False
                        await self._send(send, chunk)
        except PotluckError as error:
            failure = error.failure()
        except Exception:
            log.exception("A stream failed unexpectedly")
            failure = UNEXPECTED
        finally:
            keep_alives.cancel()
        if failure is None:
            await self._send(send, b"", more=False)
        elif self._started:
            stats_of(scope).error_code = failure.code
            await self._send(send, self._on_error(failure), more=False)
        else:
            await ErrorResponse(failure)(scope, receive, send)

    async def _send_keep_alives(self, send: Send) -> None:
        while True:
            self._idle = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._idle:
                await self._send(send, self._keep_alive)

    async def _send(self, send: Send, body: bytes, *, more: bool = True) -> None:
        if not self._started:
            self._started = True
            await send(
                {"type": "http.response.start", "status": 200, "headers": self._headers_to_send}
            )
        await send({"type": "http.response.body", "body": body, "more_body": more})


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Raises ClientDisconnect if the client hangs up first, once `work` has cleaned up."""

    async def disconnected() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.ensure_future(work), asyncio.ensure_future(disconnected())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if tasks[0].cancelled():
        raise ClientDisconnect
    return tasks[0].result()
