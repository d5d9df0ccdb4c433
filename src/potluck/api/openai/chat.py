"""OpenAI's chat completions, and `Choices`, which it shares with plain completions."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal

from fastapi import Response
from msgspec.structs import replace
from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field

from potluck.api import fields
from potluck.api.backend import Backend
from potluck.api.errors import error_body
from potluck.api.fields import (
    ANY_OBJECT,
    BY_TYPE,
    ITEMS,
    NONEMPTY_ITEMS,
    TOOLS,
    Body,
    ModelName,
    Name,
    SamplingBody,
    Stops,
    Unsupported,
    only,
    or_text,
    unsupported,
)
from potluck.api.middleware import RequestStats
from potluck.api.pictures import Picture, PictureBody
from potluck.api.routes import Routes
from potluck.api.streams import (
    EVENTS,
    SSE_COMMENT,
    Json,
    ResponseBuilder,
    StreamResponse,
    data_event,
    drain,
    json_response,
    logprobs_json,
)
from potluck.core.aliases import without_latest
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import (
    Begun,
    CallArguments,
    CallBegun,
    ChatEvent,
    ChatRequest,
    Done,
    Generation,
    Message,
    Reasoning,
    Text,
    ToolCall,
    Tools,
)

MAX_CHOICES = 128
MAX_BIASES = 1024
_MAX_CONCURRENT = 8  # One client mustn't fill a head's queue.
_RESERVED_VARIABLES = {"messages", "tools", "bos_token", "eos_token", "raise_exception"}
_SEED_STEP = 0x9E3779B97F4A7C15  # With a step of 1, seeds 1 and 2 would share choices.

_Token = Annotated[int, Field(ge=0, lt=1 << 31)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_IndexedEvent = tuple[int, ChatEvent]


def _not_zero(limit: int | None) -> int | None:
    if limit == 0:
        raise ValueError("Input should be at least 1, or -1 for no limit")
    return limit


Limit = Annotated[  # -1 and `n_predict` are llama.cpp's spellings.
    Annotated[int, Field(ge=-1, le=1 << 31)] | None,
    AfterValidator(_not_zero),
    Field(validation_alias=AliasChoices("max_tokens", "n_predict")),
]


def _as_biases(value: Any) -> Any:
    """llama.cpp's clients send a list of pairs."""
    with suppress(TypeError, ValueError):
        return dict(value[: MAX_BIASES + 1]) if isinstance(value, list) else value
    return value


class _StreamOptions(Body):
    """Whether a stream ends with a chunk that gives the token counts."""

    include_usage: bool = False


class _JsonSchema(Body):
    """A JSON Schema that the answer must match."""

    definition: fields.Schema = Field(ANY_OBJECT, alias="schema")


class _ResponseFormat(Body):
    """The answer's format: text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    definition: fields.Schema = Field(ANY_OBJECT, alias="schema")  # llama.cpp's, for json_object.


class ChoicesBody(SamplingBody):
    """The options that chat completions and completions share."""

    model: ModelName
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: Limit = None
    stop: Stops = Field(default_factory=list)
    logit_bias: Annotated[
        dict[_Token, _Bias], Field(max_length=MAX_BIASES), BeforeValidator(_as_biases)
    ] = Field(default_factory=dict)
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = None
    # It applies where neither the request nor the model has a temperature.
    default_temperature: fields.Temperature | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True
    trace: bool = False
    response_format: _ResponseFormat | None = None
    json_schema: fields.Schema | None = None  # These two are llama.cpp's.
    grammar: Annotated[None, unsupported("Use `json_schema`")] = None

    def answer_schema(self) -> dict[str, object] | None:
        form = self.response_format
        if form is None or form.type == "text":
            return self.json_schema
        if form.type == "json_object" and form.json_schema is None:
            return self.json_schema or form.definition
        if form.json_schema is None:
            raise InvalidRequestError("`response_format` has no schema. Add `json_schema` to it.")
        return form.json_schema.definition

    def generation(self, max_tokens: int | None, logprobs: int | None) -> Generation:
        sampling = replace(
            self.sampling(),
            logit_bias=tuple(self.logit_bias.items()),
            repeat_penalty=self.repetition_penalty or self.repeat_penalty,
        )
        if self.default_temperature is not None and "temperature" in self.unset():
            sampling = replace(sampling, temperature=self.default_temperature)
        limit = None if max_tokens == -1 else max_tokens
        return Generation(sampling, limit, self.ignore_eos, self.cache_prompt, self.trace, logprobs)

    def unset(self) -> tuple[str, ...]:
        given = ("repeat_penalty",) if self.repetition_penalty else ()
        return tuple(name for name in super().unset() if name not in given)


class _TextPart(Body):
    """Text in a message's content."""

    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _ImageUrl(Body):
    """A picture's URL, which is a `data:` URL unless the node may fetch others."""

    url: str


class _ImagePart(Picture):
    """A picture in a message's content."""

    type: Literal["image_url"]
    image_url: Annotated[
        _ImageUrl,
        BeforeValidator(
            lambda value: {"url": value} if isinstance(value, str) else value,
            json_schema_input_type=str | _ImageUrl,
        ),
    ]

    def url(self) -> str:
        return self.image_url.url


_PART_TYPES = ("text", "refusal", "image_url")
_ContentParts = Annotated[
    list[Annotated[_TextPart | _ImagePart, BY_TYPE, only(*_PART_TYPES)]],
    ITEMS,
    fields.blocks_of(*_PART_TYPES),
]
_UseTools = Annotated[None, unsupported("Use `tools`")]


class _CalledFunction(Body):
    """The function that a tool call names, and its arguments as JSON text."""

    name: Name
    arguments: str = ""


class _ToolCall(Body):
    """A tool call that the assistant made."""

    id: str
    function: _CalledFunction

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments or "{}")


class _Message(Body):
    """One message of the conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_ContentParts, or_text(str | _ContentParts)] = Field(default_factory=list)
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[Annotated[_ToolCall, only("function")]], ITEMS] = Field(
        default_factory=list
    )
    tool_call_id: str | None = None
    name: str | None = None
    audio: Unsupported = None
    function_call: _UseTools = None

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            fields.join_parts(part.text for part in self.content),
            self.reasoning,
            tuple(call.call() for call in self.tool_calls),
            self.tool_call_id,
            self.name if self.role == "tool" else None,
        )


class _FunctionName(Body):
    """The name of a function in `tools`."""

    name: Name


class _FunctionChoice(Body):
    """One function. As `tool_choice`, it makes the model call that function."""

    type: Literal["function"]
    function: _FunctionName


class _AllowedTools(Body):
    """The tools that the model may call, and whether it must call one."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[_FunctionChoice, only("function")]], TOOLS]


class _AllowedToolsChoice(Body):
    """Limits the model to some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class ModeChoice(Body):
    """Whether the model may, must not or must call a tool."""

    type: Literal["auto", "none", "required"]


_ToolChoice = Annotated[ModeChoice | _FunctionChoice | _AllowedToolsChoice, BY_TYPE]


class _TemplateOptions(Body):
    """Variables for the chat template."""

    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None


class _ReasoningOptions(Body):
    """How much the model reasons, in OpenRouter's words or in Anthropic's."""

    effort: fields.Effort | None = None
    enabled: bool | None = None
    type: str | None = None
    budget_tokens: int = Field(0, validation_alias=AliasChoices("max_tokens", "budget_tokens"))

    def think(self) -> fields.Effort | bool | None:
        if self.enabled is False or self.type == "disabled":
            return False
        is_on = self.enabled or (self.type and True) or None
        return self.effort or fields.effort_for(self.budget_tokens) or is_on


def _as_options(value: object) -> object:
    return {bool: {"enabled": value}, str: {"effort": value}}.get(type(value), value)


class ChatBody(ChoicesBody, PictureBody):
    """A conversation to answer."""

    messages: Annotated[list[_Message], NONEMPTY_ITEMS]
    max_completion_tokens: fields.Count | None = None
    logprobs: bool = False
    top_logprobs: fields.TopLogprobs = 0
    tools: fields.FunctionTools = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, fields.or_type(_ToolChoice)] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: fields.Effort | None = None
    enable_thinking: bool | None = None  # This is exo's spelling.
    reasoning: Annotated[
        _ReasoningOptions,
        BeforeValidator(
            _as_options, json_schema_input_type=bool | fields.Effort | _ReasoningOptions
        ),
    ] = Field(
        default_factory=lambda: _ReasoningOptions.model_validate({}),
        validation_alias=AliasChoices("reasoning", "thinking", "think"),
    )
    # These two are vLLM's and llama.cpp's.
    chat_template_kwargs: _TemplateOptions | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # This is vLLM's.
    truncation: fields.Truncation = "disabled"  # This is from the Responses API.
    modalities: Annotated[list[Literal["text"]], ITEMS] = Field(default_factory=list)
    functions: _UseTools = None
    audio: Unsupported = None
    moderation: Unsupported = None
    web_search_options: Unsupported = None

    def truncates(self) -> bool:
        return self.truncation == "auto"

    def parts(self) -> Iterable[object]:
        return (part for message in self.messages for part in message.content)

    def request(self) -> ChatRequest:
        top_logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        options = self.chat_template_kwargs or _TemplateOptions()
        if taken := _RESERVED_VARIABLES.intersection(options.model_extra or ()):
            raise InvalidRequestError(
                f"`chat_template_kwargs` can't set {min(taken)}. Leave it out."
            )
        switches = options.enable_thinking, self.enable_thinking, self.reasoning.think()
        switch = next((each for each in switches if each is not None), None)
        variables = {
            "add_generation_prompt": self.add_generation_prompt,
            **(options.model_extra or {}),
        }
        return ChatRequest(
            without_latest(self.model),
            tuple(message.message() for message in self.messages),
            self.generation(self.max_completion_tokens or self.max_tokens, top_logprobs),
            tuple(self.stop),
            self._tools(),
            self.answer_schema(),
            fields.think_of(self.reasoning_effort or switch),
            self.continue_final_message,
            template_variables=variables,
            pictures=self._files,
            truncate=self.truncates(),
            unset=self.unset(),
        )

    def _tools(self) -> Tools:
        offered = [tool.function.tool() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, _FunctionChoice):
            return fields.tools_of(offered, "required", [choice.function.name], parallel=False)
        if isinstance(choice, _AllowedToolsChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return fields.tools_of(offered, choice.allowed_tools.mode, names, parallel=parallel)
        return fields.tools_of(offered, choice.type if choice else "auto", parallel=parallel)


def routes(backend: Backend) -> Routes:
    router = Routes("/v1")

    @router.add("POST /chat/completions", cancels=True, events=True)
    async def chat_completions(body: ChatBody, stats: RequestStats) -> Response:
        """Answers a conversation."""
        request = body.request()
        choices = Choices(backend, stats, body, [request])
        outputs, with_logprobs = choices.outputs, request.generation.logprobs is not None
        if body.stream:
            return choices.streamed(
                "chatcmpl", "chat.completion.chunk", lambda i, event: _chunk(outputs[i], event)
            )
        return await choices.whole(
            "chatcmpl", "chat.completion", lambda i: _choice(outputs[i], with_logprobs)
        )

    @router.add("POST /chat/completions/input_tokens", cancels=True)
    async def chat_input_tokens(body: ChatBody) -> Json:
        """Counts a request's tokens."""
        tokens = await backend.count_tokens(body.request())
        return {"object": "response.input_tokens", "input_tokens": tokens}

    return router


def _choice(output: ResponseBuilder, with_logprobs: bool) -> Json:
    calls = [_call(block.call_id, block.name, block.text) for block in output.calls()]
    content = output.text() or (None if calls else "")
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if reasoning := output.text("reasoning"):
        message |= _reasoning(reasoning)
    if calls:
        message["tool_calls"] = calls
    logprobs = {"content": logprobs_json(output.logprobs), "refusal": None}
    return {
        "message": message,
        "logprobs": logprobs if with_logprobs else None,
        "finish_reason": output.done.reason,
    }


def _chunk(output: ResponseBuilder, event: ChatEvent) -> Json:
    choice: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
    match event:
        case Begun():
            choice["delta"] = {"role": "assistant", "content": ""}
        case Reasoning():
            choice["delta"] = _reasoning(event.text)
        case Text():
            choice["delta"] = {"content": event.text}
            if event.logprobs:
                choice["logprobs"] = {"content": logprobs_json(event.logprobs), "refusal": None}
        case CallBegun():
            call = _call(event.id, event.name, "")
            choice["delta"] = {"tool_calls": [{"index": len(output.calls()) - 1} | call]}
        case CallArguments():
            call = {"function": {"arguments": event.text}}
            choice["delta"] = {"tool_calls": [{"index": len(output.calls()) - 1} | call]}
        case Done():
            choice["finish_reason"] = event.reason
    return choice


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _reasoning(text: str) -> Json:
    """OpenAI has no such field, and other servers' clients look for one of these."""
    return {"reasoning_content": text, "reasoning": text}


class Choices:
    """Runs `n` generations for each request, and sends them as one response or one stream.

    Choice `i` belongs to request `i // n`, and has a seed of its own. The route supplies the
    function that formats a choice.
    """

    def __init__(
        self,
        backend: Backend,
        stats: RequestStats,
        body: ChoicesBody,
        requests: Sequence[ChatRequest],
    ) -> None:
        if len(requests) * body.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"Prompts times `n` is over {MAX_CHOICES}. Send them in several requests."
            )
        self._body = body
        self._sources = [
            stats.chat(backend, _reseeded(request, i))
            for request in requests
            for i in range(body.n)
        ]
        self.outputs = [ResponseBuilder() for _ in self._sources]
        self._common = {"created": int(time.time()), "model": body.model}

    async def whole(self, prefix: str, kind: str, choice: Callable[[int], Json]) -> Response:
        await drain(self._events())
        choices = [{"index": i} | choice(i) for i in range(len(self.outputs))]
        return json_response(self._envelope(prefix, kind) | {"choices": choices} | self._totals())

    def streamed(
        self, prefix: str, kind: str, choice: Callable[[int, ChatEvent], Json | None]
    ) -> Response:
        options = self._body.stream_options
        with_usage = options and options.include_usage
        envelope = self._envelope(prefix, kind) | ({"usage": None} if with_usage else {})

        async def chunks() -> AsyncGenerator[bytes]:
            async with aclosing(self._events()) as events:
                async for index, event in events:
                    if fields := choice(index, event):
                        yield data_event(envelope | {"choices": [{"index": index} | fields]})
            if with_usage:
                yield data_event(envelope | {"choices": []} | self._totals())
            yield b"data: [DONE]\n\n"

        return StreamResponse(
            chunks(), EVENTS, SSE_COMMENT, lambda f: data_event(error_body("openai", f))
        )

    def _envelope(self, prefix: str, kind: str) -> Json:
        return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind} | self._common

    async def _events(self) -> AsyncGenerator[_IndexedEvent]:
        sources = self._sources
        indexed = _merged(sources) if len(sources) > 1 else _single(sources[0])
        async with aclosing(indexed) as events:
            async for index, event in events:
                self.outputs[index].add(event)
                yield index, event

    def _totals(self) -> Json:
        usages = [output.done.usage for output in self.outputs]
        prompts = usages[:: self._body.n]  # A prompt counts once, however many choices it has.
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(u.reasoning_tokens for u in usages)
            },
        }
        trace = self.outputs[0].done.trace
        return {"usage": usage, "trace": trace} if trace else {"usage": usage}


def _reseeded(request: ChatRequest, index: int) -> ChatRequest:
    sampling = request.generation.sampling
    sampling = replace(sampling, seed=(sampling.seed + index * _SEED_STEP) % (1 << 63))
    # A model's own seed would make every choice the same.
    unset = tuple(name for name in request.unset if name != "seed" or index == 0)
    return replace(request, generation=replace(request.generation, sampling=sampling), unset=unset)


async def _single(source: AsyncGenerator[ChatEvent]) -> AsyncGenerator[_IndexedEvent]:
    async with aclosing(source):
        async for event in source:
            yield 0, event


async def _merged(sources: Sequence[AsyncGenerator[ChatEvent]]) -> AsyncGenerator[_IndexedEvent]:
    """Interleaves the sources' events as they come. The first error ends every source."""
    waiting = enumerate(sources)  # The tasks share it, so each source is taken once.
    inbox: asyncio.Queue[_IndexedEvent | Exception | None] = asyncio.Queue(_MAX_CONCURRENT)

    async def forward() -> None:
        try:
            for index, source in waiting:
                async with aclosing(source):
                    async for event in source:
                        await inbox.put((index, event))
        except Exception as error:
            await inbox.put(error)
        else:
            await inbox.put(None)

    tasks = [asyncio.create_task(forward()) for _ in sources[:_MAX_CONCURRENT]]
    try:
        for _ in tasks:
            while (item := await inbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
