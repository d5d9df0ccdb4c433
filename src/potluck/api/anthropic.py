"""Messages, and counting their tokens."""

import json
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from potluck.api import fields
from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.errors import error_body
from potluck.api.fields import (
    BY_TYPE,
    MANY,
    SOME,
    TOOLS,
    Body,
    Name,
    Unsupported,
    only,
    or_text,
    turns,
)
from potluck.api.middleware import stats_of
from potluck.api.openapi import documented
from potluck.api.streams import (
    EVENTS,
    Block,
    BlockDelta,
    BlockEvent,
    BlockStart,
    BlockStop,
    CancellableResponse,
    Json,
    ResponseBuilder,
    StreamResponse,
    arguments_of,
    json_response,
    named_event,
)
from potluck.core.requests import (
    Begun,
    ChatRequest,
    Done,
    Generation,
    Message,
    Tool,
    ToolCall,
    Tools,
    Usage,
)

# JOINED: A request for a message, and its translation into ours.

# Claude Code opens its system prompt with this. It changes, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class _Text(Body):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[Annotated[_Text, only("text")]], MANY]


class _Source(Body):
    type: Literal["text"]
    data: str


class _Document(Body):
    type: Literal["document"]
    source: Annotated[_Source, only("text")]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class _ToolReference(Body):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_Result = Annotated[
    _Text | _Document | _ToolReference, BY_TYPE, only("text", "document", "tool_reference")
]
_Results = Annotated[list[_Result], MANY]


class _ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Results, or_text(str | _Results)] = Field(default_factory=list)
    is_error: bool = False

    def message(self) -> Message:
        text = "\n".join(block.text for block in self.content)
        content = f"Error: {text}" if self.is_error else text
        return Message("tool", content, tool_call_id=self.tool_use_id)


class _ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: dict[str, Any]


class _Thought(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_Block = Annotated[
    _Text | _Document | _ToolUse | _ToolResult | _Thought,
    BY_TYPE,
    only("text", "document", "tool_use", "tool_result", "thinking", "redacted_thinking"),
]
_Blocks = Annotated[list[_Block], MANY]


class _Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, or_text(str | _Blocks)]

    def messages(self) -> Iterator[Message]:
        if not self.content:
            yield Message(self.role, "")
        for block in self.content:
            if isinstance(block, _ToolResult):
                yield block.message()
            elif isinstance(block, _ToolUse):
                call = ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                yield Message("assistant", "", tool_calls=(call,))
            elif isinstance(block, _Thought):
                yield Message("assistant", "", block.thinking)
            else:
                yield Message(self.role, block.text)


class _Tool(Body):
    name: Name
    description: str = ""
    input_schema: fields.Schema


class _Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class _Format(Body):
    type: Literal["json_schema"]
    shape: fields.Schema = Field(alias="schema")


class _Output(Body):
    effort: fields.Effort | None = None
    format: _Format | None = None


class CountBody(Body):
    model: fields.ModelName
    messages: Annotated[list[_Turn], SOME]
    system: Annotated[_Texts, or_text(str | _Texts)] = Field(default_factory=list)
    tools: Annotated[list[Annotated[_Tool, only("custom")]], TOOLS] = Field(default_factory=list)
    tool_choice: _Choice = Field(default_factory=_Choice)
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _Output = Field(default_factory=_Output)
    output_format: _Format | None = None  # The earlier place of output_config.format.
    container: Unsupported = None
    mcp_servers: Unsupported = None

    def request(self, generation: Generation, stop: tuple[str, ...] = ()) -> ChatRequest:
        system = [Message("system", b.text) for b in self.system if not _is_billing(b.text)]
        messages = turns([*system, *(m for turn in self.messages for m in turn.messages())])
        form = self.output_config.format or self.output_format
        thinks = self.thinking.type != "disabled"
        return ChatRequest(
            fields.plain_name(self.model),
            messages,
            generation,
            stop,
            self._tools(),
            form.shape if form else None,
            fields.think_of(thinks and (self.output_config.effort or True)),
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        )

    def _tools(self) -> Tools:
        offered = [Tool(tool.name, tool.description, tool.input_schema) for tool in self.tools]
        choice = self.tool_choice
        if choice.type == "tool":
            return fields.tools_of(offered, "required", [choice.name], parallel=False)
        parallel = not choice.disable_parallel_tool_use
        return fields.tools_of(
            offered, "required" if choice.type == "any" else choice.type, parallel=parallel
        )


class MessageBody(CountBody, fields.SamplingBody):
    max_tokens: fields.Count
    stop_sequences: fields.Stops = Field(default_factory=list)
    stream: bool = False


def _is_billing(text: str) -> bool:
    return text.startswith(_BILLING) and "\n" not in text


_PING = named_event({"type": "ping"})
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @router.post("", openapi_extra=documented(MessageBody, events=True))
    async def messages(http: Request) -> Response:
        """Answers a conversation, or continues its last message if that is the assistant's."""
        body = await read_body(http, MessageBody)
        generation = Generation(body.sampling(), body.max_tokens)
        request = body.request(generation, tuple(body.stop_sequences))
        events = stats_of(http.scope).chat(backend, request)

        async def whole() -> Response:
            answer = await ResponseBuilder().gather(events)
            message = _message(body, list(map(_block, answer.parts)), answer.done.usage)
            return json_response(message | _ending(body, answer.done))

        async def chunks() -> AsyncGenerator[bytes]:
            async with aclosing(ResponseBuilder().steps(events)) as steps:
                async for step in steps:
                    yield b"".join(map(named_event, _events(body, step)))

        if not body.stream:
            return CancellableResponse(whole)
        return StreamResponse(
            chunks(), EVENTS, _PING, lambda f: named_event(error_body("anthropic", f))
        )

    @router.post("/count_tokens", openapi_extra=documented(CountBody))
    async def count_tokens(http: Request) -> Response:
        """Counts a request's tokens."""
        request = (await read_body(http, CountBody)).request(Generation())

        async def count() -> Response:
            return json_response({"input_tokens": await backend.count_tokens(request)})

        return CancellableResponse(count)

    return router


def _events(body: MessageBody, step: BlockEvent) -> list[Json]:
    match step:
        case Begun():
            message = _message(body, [], Usage(step.prompt_tokens, 0, 0))
            return [{"type": "message_start", "message": message}]
        case BlockStart(part):
            block = _block(Block(part.index, part.kind, part.call_id, part.name))
            return [{"type": "content_block_start", "index": part.index, "content_block": block}]
        case BlockDelta(part, text):
            kind, field = _DELTAS[part.kind]
            return [_delta(part, {"type": kind, field: text})]
        case BlockStop(part):
            signature = _delta(part, {"type": "signature_delta", "signature": _SIGNATURE})
            stop = {"type": "content_block_stop", "index": part.index}
            return [signature, stop] if part.kind == "reasoning" else [stop]
        case Done():
            ending = {"delta": _ending(body, step), "usage": _usage(step.usage)}
            return [{"type": "message_delta", **ending}, {"type": "message_stop"}]


def _delta(part: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


def _message(body: MessageBody, content: list[Json], usage: Usage) -> Json:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": body.model,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(usage),
    }


def _block(part: Block) -> Json:
    if part.kind == "call":
        call = {"id": part.call_id, "name": part.name, "input": arguments_of(part)}
        return {"type": "tool_use"} | call
    if part.kind == "reasoning":
        signature = _SIGNATURE if part.pieces else ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part.text}


def _ending(body: MessageBody, done: Done) -> Json:
    if done.reason == "tool_calls":
        reason = "tool_use"
    elif done.reason == "stop":
        reason = "stop_sequence" if done.stop else "end_turn"
    elif done.usage.completion_tokens < body.max_tokens:
        reason = "model_context_window_exceeded"
    else:
        reason = "max_tokens"
    return {"stop_reason": reason, "stop_sequence": done.stop if done.reason == "stop" else None}


def _usage(usage: Usage) -> Json:
    """Here the input is only what wasn't cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
