"""Anthropic's dialect: the Messages API, and counting a request's tokens."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from fastapi import Response
from msgspec.structs import replace
from pydantic import Field

from potluck.api import fields, streams
from potluck.api.backend import Backend
from potluck.api.errors import error_body
from potluck.api.middleware import RequestStats
from potluck.api.pictures import Picture, PictureBody, data_url
from potluck.api.routes import Routes
from potluck.core.aliases import without_latest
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

# Claude Code opens its system prompt with this. It changes, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_PING = streams.named_event({"type": "ping"})
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Text(fields.Body):
    """A block of text."""

    type: Literal["text"]
    text: str


_Texts = Annotated[
    list[Annotated[_Text, fields.only("text")]], fields.ITEMS, fields.blocks_of("text")
]


class _Source(fields.Body):
    """A document's content. Only plain text is supported."""

    type: Literal["text"]
    data: str


class _Document(fields.Body):
    """A document, which the model sees as text."""

    type: Literal["document"]
    source: Annotated[_Source, fields.only("text")]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class _Base64Source(fields.Body):
    """A picture's file."""

    type: Literal["base64"]
    data: str


class _UrlSource(fields.Body):
    """A picture's URL, for a node that may fetch it."""

    type: Literal["url"]
    url: str


class _Image(Picture):
    """A picture."""

    type: Literal["image"]
    source: Annotated[_Base64Source | _UrlSource, fields.BY_TYPE, fields.only("base64", "url")]

    def url(self) -> str:
        return self.source.url if self.source.type == "url" else data_url(self.source.data)


class _ToolReference(fields.Body):
    """A tool named in a result. The model sees its name."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_RESULT_TYPES = ("text", "image", "document", "tool_reference")
_Result = Annotated[
    _Text | _Image | _Document | _ToolReference, fields.BY_TYPE, fields.only(*_RESULT_TYPES)
]
_Results = Annotated[list[_Result], fields.ITEMS, fields.blocks_of(*_RESULT_TYPES)]


class _ToolResult(fields.Body):
    """The result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Results, fields.or_text(str | _Results)] = Field(default_factory=list)
    is_error: bool = False

    def message(self) -> Message:
        text = fields.join_parts(block.text for block in self.content)
        content = f"Error: {text}" if self.is_error else text
        return Message("tool", content, tool_call_id=self.tool_use_id)


class _ToolUse(fields.Body):
    """A tool call that the assistant made."""

    type: Literal["tool_use"]
    id: str
    name: fields.Name
    input: dict[str, Any]


class _ThinkingBlock(fields.Body):
    """The assistant's earlier reasoning."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_BLOCK_TYPES = (
    "text",
    "image",
    "document",
    "tool_use",
    "tool_result",
    "thinking",
    "redacted_thinking",
)
_ContentBlock = Annotated[
    _Text | _Image | _Document | _ToolUse | _ToolResult | _ThinkingBlock,
    fields.BY_TYPE,
    fields.only(*_BLOCK_TYPES),
]
_ContentBlocks = Annotated[list[_ContentBlock], fields.ITEMS, fields.blocks_of(*_BLOCK_TYPES)]


class _Turn(fields.Body):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[_ContentBlocks, fields.or_text(str | _ContentBlocks)]

    def messages(self) -> Iterator[Message]:
        if not self.content:
            yield Message(self.role, "")
        for block in self.content:
            if isinstance(block, _ToolResult):
                yield block.message()
            elif isinstance(block, _ToolUse):
                call = ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                yield Message("assistant", "", tool_calls=(call,))
            elif isinstance(block, _ThinkingBlock):
                yield Message("assistant", "", block.thinking)
            else:
                yield Message(self.role, block.text)


class _Tool(fields.Body):
    """A tool that the model may call."""

    name: fields.Name
    strict: bool | None = None
    description: str = ""
    input_schema: fields.Schema


_Tools = Annotated[list[Annotated[_Tool, fields.only("custom")]], fields.TOOLS, fields.CLIENT_TOOLS]


class _ToolChoice(fields.Body):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(fields.Body):
    """Whether the model reasons before it answers."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int = 0


class _Format(fields.Body):
    """A JSON Schema that the answer must match."""

    type: Literal["json_schema"]
    json_schema: fields.Schema = Field(alias="schema")


class _OutputConfig(fields.Body):
    """The reasoning effort, and the answer's format."""

    effort: fields.Effort | None = None
    format: _Format | None = None


class CountBody(PictureBody):
    """A conversation whose tokens are to be counted."""

    model: fields.ModelName
    messages: Annotated[list[_Turn], fields.NONEMPTY_ITEMS]
    system: Annotated[_Texts, fields.or_text(str | _Texts)] = Field(default_factory=list)
    tools: _Tools = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # Older clients send `output_config.format` here.
    container: fields.Unsupported = None
    mcp_servers: fields.Unsupported = None

    def parts(self) -> Iterable[object]:
        for turn in self.messages:
            for block in turn.content:
                yield from block.content if isinstance(block, _ToolResult) else [block]

    def request(self, generation: Generation, stop: tuple[str, ...] = ()) -> ChatRequest:
        system = [Message("system", b.text) for b in self.system if not _is_billing(b.text)]
        turns = [message for turn in self.messages for message in turn.messages()]
        messages = fields.merge_turns(system + turns)
        form = self.output_config.format or self.output_format
        thinks = self.thinking.type != "disabled"
        return ChatRequest(
            without_latest(self.model),
            messages,
            generation,
            stop,
            self._tools(),
            form.json_schema if form else None,
            fields.think_of(
                thinks
                and (
                    self.output_config.effort
                    or fields.effort_for(self.thinking.budget_tokens)
                    or True
                )
            ),
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            pictures=self._files,
        )

    def _tools(self) -> Tools:
        offered = [Tool(t.name, t.description, t.input_schema, bool(t.strict)) for t in self.tools]
        choice = self.tool_choice
        if choice.type == "tool":
            return fields.tools_of(offered, "required", [choice.name], parallel=False)
        parallel = not choice.disable_parallel_tool_use
        return fields.tools_of(
            offered, "required" if choice.type == "any" else choice.type, parallel=parallel
        )


class MessageBody(CountBody, fields.SamplingBody):
    """A conversation to answer."""

    max_tokens: fields.Count
    stop_sequences: fields.Stops = Field(default_factory=list)
    stream: bool = False


def _is_billing(text: str) -> bool:
    return text.startswith(_BILLING_HEADER) and "\n" not in text


def routes(backend: Backend) -> Routes:
    router = Routes("/v1/messages")

    @router.add("POST", cancels=True, events=True)
    async def messages(body: MessageBody, stats: RequestStats) -> Response:
        """Answers a conversation, or continues its last message if that is the assistant's."""
        generation = Generation(body.sampling(), body.max_tokens)
        request = body.request(generation, tuple(body.stop_sequences))
        events = stats.chat(backend, replace(request, unset=body.unset()))
        if not body.stream:
            output = await streams.ResponseBuilder().collect(events)
            message = _message(body, list(map(_block, output.blocks)), output.done.usage)
            return streams.json_response(message | _stop_fields(body, output.done))

        def encode(event: streams.BlockEvent) -> bytes:
            return b"".join(map(streams.named_event, _events(body, event)))

        chunks = streams.encoded(streams.ResponseBuilder().stream(events), encode)
        return streams.StreamResponse(
            chunks,
            streams.EVENTS,
            _PING,
            lambda failure: streams.named_event(error_body("anthropic", failure)),
        )

    @router.add("POST /count_tokens", cancels=True)
    async def count_tokens(body: CountBody) -> streams.Json:
        """Counts a request's tokens."""
        return {"input_tokens": await backend.count_tokens(body.request(Generation()))}

    return router


def _events(body: MessageBody, event: streams.BlockEvent) -> list[streams.Json]:
    match event:
        case Begun():
            message = _message(body, [], Usage(event.prompt_tokens, 0, 0))
            return [{"type": "message_start", "message": message}]
        case streams.BlockStart(block):
            empty = _block(streams.Block(block.index, block.kind, block.call_id, block.name))
            return [{"type": "content_block_start", "index": block.index, "content_block": empty}]
        case streams.BlockDelta(block, text):
            kind, field = _DELTAS[block.kind]
            return [_delta(block, {"type": kind, field: text})]
        case streams.BlockStop(block):
            signature = _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
            stop = {"type": "content_block_stop", "index": block.index}
            return [signature, stop] if block.kind == "reasoning" else [stop]
        case Done():
            ending = {"delta": _stop_fields(body, event), "usage": _usage(event.usage)}
            return [{"type": "message_delta", **ending}, {"type": "message_stop"}]


def _delta(block: streams.Block, delta: streams.Json) -> streams.Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _message(body: MessageBody, content: list[streams.Json], usage: Usage) -> streams.Json:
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


def _block(block: streams.Block) -> streams.Json:
    if block.kind == "call":
        call = {"id": block.call_id, "name": block.name, "input": block.arguments()}
        return {"type": "tool_use"} | call
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.deltas else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _stop_fields(body: MessageBody, done: Done) -> streams.Json:
    if done.reason == "tool_calls":
        reason = "tool_use"
    elif done.reason == "stop":
        reason = "stop_sequence" if done.stop else "end_turn"
    elif done.usage.completion_tokens < body.max_tokens:
        reason = "model_context_window_exceeded"
    else:
        reason = "max_tokens"
    return {"stop_reason": reason, "stop_sequence": done.stop if done.reason == "stop" else None}


def _usage(usage: Usage) -> streams.Json:
    """In this dialect, `input_tokens` excludes the tokens that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
