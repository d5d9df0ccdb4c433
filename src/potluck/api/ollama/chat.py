"""Ollama's chat and generate routes, which differ in their input and in where the text goes."""

import json
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BeforeValidator, Field

from potluck.api import fields
from potluck.api.backend import Backend
from potluck.api.fields import ITEMS, Body, unsupported
from potluck.api.middleware import RequestStats
from potluck.api.ollama.models import KeepAliveBody, respond
from potluck.api.pictures import Picture, PictureBody, data_url
from potluck.api.routes import Routes
from potluck.api.streams import Block, BlockDelta, BlockStop, Json, ResponseBuilder, logprobs_json
from potluck.core.errors import InvalidRequestError
from potluck.core.pictures import MAX_PICTURES
from potluck.core.requests import ChatRequest, Done, Generation, Logprob, Message, ToolCall


def _schema_of(form: object) -> object:
    return fields.ANY_OBJECT if form == "json" else form or None


_Format = Annotated[
    fields.Schema | None,
    BeforeValidator(_schema_of, json_schema_input_type=Literal["", "json"] | fields.Schema),
]


class _Image(Picture):
    """A picture's file, in base64."""

    data: str

    def url(self) -> str:
        return data_url(self.data)


_Images = Annotated[
    list[
        Annotated[_Image, BeforeValidator(lambda data: {"data": data}, json_schema_input_type=str)]
    ],
    Field(max_length=MAX_PICTURES, fail_fast=True),
]


def _with_images(images: list[_Image] | None, text: str) -> str:
    return "".join(image.text for image in images or ()) + text


class _Options(fields.SamplingBody):
    """Sampling options, with Ollama's defaults. Of those for loading, only `num_ctx` is read."""

    temperature: fields.Temperature = 0.8
    top_k: fields.TokenCount = 40
    top_p: fields.Probability = 0.9
    num_predict: Annotated[int, Field(le=1 << 31)] = -1
    num_ctx: Annotated[int, Field(le=1 << 31)] = 0
    stop: fields.Stops = Field(default_factory=list)

    @property
    def context(self) -> int | None:
        return self.num_ctx if self.num_ctx > 0 else None


class _GenerationBody(KeepAliveBody, PictureBody):
    """The fields that chat and generate share."""

    stream: bool = True
    format: _Format = None
    think: bool | fields.Effort | None = None
    options: _Options = Field(default_factory=_Options)
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: fields.TopLogprobs = 0

    def truncates(self) -> bool:
        return self.truncate

    def _request(self, messages: tuple[Message, ...], **more: Any) -> ChatRequest:
        options = self.options
        generation = Generation(
            options.sampling(),
            options.num_predict if options.num_predict > 0 else None,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return ChatRequest(
            self.name,
            messages,
            generation,
            tuple(options.stop),
            schema=self.format,
            think=fields.think_of(self.think),
            pictures=self._files,
            truncate=self.truncate,
            unset=options.unset(),
            context=options.context,
            keep_alive_s=self.keep_alive_s,
            **more,
        )


class _CalledFunction(Body):
    """The function that a tool call names, and its arguments."""

    name: fields.Name
    arguments: dict[str, Any] = Field(default_factory=dict)


class _ToolCall(Body):
    """A tool call that the assistant made."""

    id: str = ""
    function: _CalledFunction

    def call(self, fallback_id: str) -> ToolCall:
        arguments = json.dumps(self.function.arguments, ensure_ascii=False)
        return ToolCall(self.id or fallback_id, self.function.name, arguments)


class _Message(Body):
    """One message of the conversation."""

    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    tool_calls: Annotated[list[_ToolCall], ITEMS] = Field(default_factory=list)
    tool_call_id: str | None = None
    tool_name: str | None = None
    images: _Images | None = None

    def message(self, index: int) -> Message:
        calls = tuple(c.call(f"{index:05}{i:04}") for i, c in enumerate(self.tool_calls))
        content = _with_images(self.images, self.content)
        return Message(self.role, content, self.thinking, calls, self.tool_call_id, self.tool_name)


class ChatBody(_GenerationBody):
    """A conversation to answer. With no messages, the model is only loaded or unloaded."""

    messages: Annotated[list[_Message], ITEMS] = Field(default_factory=list)
    tools: fields.FunctionTools = Field(default_factory=list)

    def parts(self) -> Iterable[object]:
        return (image for message in self.messages for image in message.images or ())

    def request(self) -> ChatRequest | None:
        if not self.messages:
            return None
        last = self.messages[-1]
        return self._request(
            tuple(message.message(index) for index, message in enumerate(self.messages)),
            tools=fields.tools_of(tool.function.tool() for tool in self.tools),
            continue_final_message=last.role == "assistant" and not last.tool_calls,
        )


class GenerateBody(_GenerationBody):
    """A prompt to answer. With none, the model is only loaded or unloaded."""

    prompt: str = ""
    system: str = ""
    raw: bool = False
    suffix: str | None = None
    images: _Images | None = None
    context: Annotated[None, unsupported("Use /api/chat")] = None
    template: Annotated[None, unsupported("Fill it in yourself, and set `raw`")] = None

    def parts(self) -> Iterable[object]:
        return self.images or ()

    def request(self) -> ChatRequest | None:
        if not (self.prompt or self.suffix or self.images):
            return None
        given = [name for name in ("raw", "suffix", "images") if getattr(self, name)]
        if len(given) > 1:
            raise InvalidRequestError(f"`{given[0]}` can't go with `{given[1]}`. Leave one out.")
        if self.raw or self.suffix:
            return self._request((), prompt=self.prompt, suffix=self.suffix or None)
        system = [Message("system", self.system)] if self.system else []
        return self._request((*system, Message("user", _with_images(self.images, self.prompt))))


def routes(backend: Backend) -> Routes:
    router = Routes("/api")

    @router.add("POST /chat", cancels=True, response=Json, lines=Json)
    async def chat(body: ChatBody, stats: RequestStats) -> Response:
        """Answers a conversation. An empty one loads the model, or with keep_alive 0 unloads it."""
        return await _Responder(backend, stats, body).response()

    @router.add("POST /generate", cancels=True, response=Json, lines=Json)
    async def generate(body: GenerateBody, stats: RequestStats) -> Response:
        """Answers a prompt. An empty one loads the model, or with keep_alive 0 unloads it."""
        return await _Responder(backend, stats, body).response()

    return router


class _Responder:
    """Runs one chat or generate request, and formats its output as Ollama's lines."""

    def __init__(
        self, backend: Backend, stats: RequestStats, body: ChatBody | GenerateBody
    ) -> None:
        self._backend = backend
        self._stats = stats
        self._body = body

    async def response(self) -> Response:
        request = self._body.request()
        lines = self._generate(request) if request else self._load()
        return await respond(lines, self._line(), stream=self._body.stream)

    async def _load(self) -> AsyncGenerator[Json]:
        self._stats.model = self._body.name
        await self._body.load_or_unload(self._backend, self._body.options.context)
        reason = "unload" if self._body.unloads else "load"
        yield self._line() | {"done": True, "done_reason": reason}

    async def _generate(self, request: ChatRequest) -> AsyncGenerator[Json]:
        output, events = ResponseBuilder(), self._stats.chat(self._backend, request)
        if not self._body.stream:
            await output.collect(events)
            calls = _calls(output, output.calls())
            line = self._line(output.text(), output.text("reasoning"), calls, output.logprobs)
            yield line | self._final_fields(output.done)
            return
        async with aclosing(output.stream(events)) as block_events:
            async for event in block_events:
                match event:
                    case BlockDelta(Block(kind="text"), text, logprobs):
                        yield self._line(text, logprobs=logprobs)
                    case BlockDelta(Block(kind="reasoning"), text):
                        yield self._line(thinking=text)
                    case BlockStop(Block(kind="call") as call):
                        yield self._line(calls=_calls(output, [call]))
                    case Done():
                        yield self._line() | self._final_fields(event)

    def _line(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[Json] = (),
        logprobs: Sequence[Logprob] = (),
    ) -> Json:
        line: Json = {"model": self._body.model, "created_at": datetime.now(UTC), "done": False}
        extras: Json = {"thinking": thinking, "tool_calls": calls}
        extras = {name: value for name, value in extras.items() if value}
        if logprobs:
            line["logprobs"] = logprobs_json(logprobs)
        if isinstance(self._body, ChatBody):
            return line | {"message": {"role": "assistant", "content": text} | extras}
        return line | {"response": text} | extras

    def _final_fields(self, done: Done) -> Json:
        total_s, accepted_s = self._stats.elapsed_s(), self._stats.accepted_s or 0
        first_s = self._stats.first_token_s or total_s
        return {
            "done": True,
            "done_reason": "length" if done.reason == "length" else "stop",
            "total_duration": _ns(total_s),
            "load_duration": _ns(accepted_s),
            "prompt_eval_count": done.usage.prompt_tokens,
            "prompt_eval_cached_count": done.usage.cached_tokens,
            "prompt_eval_duration": _ns(first_s - accepted_s),
            "eval_count": done.usage.completion_tokens,
            "eval_duration": _ns(total_s - first_s),
        }


def _calls(output: ResponseBuilder, blocks: Sequence[Block]) -> list[Json]:
    """Ollama sends a call whole, so a truncated one is left out."""
    positions = {call.index: position for position, call in enumerate(output.calls())}
    return [
        {
            "id": block.call_id,
            "function": {
                "index": positions[block.index],
                "name": block.name,
                "arguments": block.arguments(),
            },
        }
        for block in blocks
        if not block.truncated
    ]


def _ns(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # Clients divide by these.
