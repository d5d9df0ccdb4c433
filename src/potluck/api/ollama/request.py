"""Ollama's requests, and their translation into ours."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from potluck.api import fields
from potluck.api.fields import MANY, Body, Unsupported, unsupported
from potluck.core.requests import ChatRequest, Generation, Message, ToolCall

_NO_TIME = re.compile(r"[-+]?(0+(\.0+)?(ns|us|µs|ms|s|m|h)?){1,3}")


def _schema_of(form: object) -> object:
    return fields.ANY_OBJECT if form == "json" else form or None


_Format = Annotated[
    fields.Schema | None,
    BeforeValidator(_schema_of, json_schema_input_type=Literal["", "json"] | fields.Schema),
]


class ModelBody(Body):
    model: fields.ModelName

    @property
    def name(self) -> str:
        return fields.plain_name(self.model)


class NamedBody(ModelBody):
    """For the routes that once took `name`."""

    @model_validator(mode="before")
    @classmethod
    def _renamed(cls, body: Any) -> Any:
        old = isinstance(body, dict) and not body.get("model") and body.get("name")
        return body | {"model": old} if old else body


class KeptBody(ModelBody):
    keep_alive: float | Annotated[str, Field(max_length=64)] | None = None

    @property
    def unloads(self) -> bool:
        return bool(_NO_TIME.fullmatch(str(self.keep_alive)))


class _Options(fields.Sampled):
    """With Ollama's defaults. Options of a load, such as `num_ctx`, belong to `potluck load`."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 0.8
    top_k: Annotated[int, Field(ge=-1, le=1 << 31)] = 40
    top_p: fields.Share = 0.9
    num_predict: Annotated[int, Field(le=1 << 31)] = -1
    stop: fields.Stops = Field(default_factory=list)


class _AskBody(KeptBody):
    """One with nothing to answer asks for a load or an unload, and its `request` is None."""

    stream: bool = True
    format: _Format = None
    think: bool | fields.Effort | None = None
    options: _Options = Field(default_factory=_Options)
    logprobs: bool = False
    top_logprobs: fields.Rivals = 0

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
            **more,
        )


class _Called(Body):
    name: fields.Name
    arguments: dict[str, Any] = Field(default_factory=dict)


class _Call(Body):
    id: str = ""
    function: _Called

    def call(self, fallback_id: str) -> ToolCall:
        arguments = json.dumps(self.function.arguments, ensure_ascii=False)
        return ToolCall(self.id or fallback_id, self.function.name, arguments)


class _Message(Body):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    tool_calls: Annotated[list[_Call], MANY] = Field(default_factory=list)
    tool_call_id: str | None = None
    tool_name: str | None = None
    images: Unsupported = None

    def message(self, index: int) -> Message:
        calls = tuple(c.call(f"{index:05}{i:04}") for i, c in enumerate(self.tool_calls))
        return Message(
            self.role, self.content, self.thinking, calls, self.tool_call_id, self.tool_name
        )


class ChatBody(_AskBody):
    messages: Annotated[list[_Message], MANY] = Field(default_factory=list)
    tools: fields.FunctionTools = Field(default_factory=list)

    def request(self) -> ChatRequest | None:
        if not self.messages:
            return None
        last = self.messages[-1]
        return self._request(
            tuple(message.message(index) for index, message in enumerate(self.messages)),
            tools=fields.tools_of(tool.function.tool() for tool in self.tools),
            prefill=last.role == "assistant" and not last.tool_calls,
        )


class GenerateBody(_AskBody):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    images: Unsupported = None
    context: Annotated[None, unsupported("Use /api/chat")] = None
    template: Annotated[None, unsupported("Fill it in yourself, and set `raw`")] = None
    suffix: Annotated[None, unsupported("Write the model's fill-in tokens, and set `raw`")] = None

    def request(self) -> ChatRequest | None:
        if not self.prompt:
            return None
        if self.raw:
            return self._request((), prompt=self.prompt)
        system = [Message("system", self.system)] if self.system else []
        return self._request((*system, Message("user", self.prompt)))
