"""A chat completion request, and its translation into ours."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from potluck.api import fields
from potluck.api.fields import (
    ANY_OBJECT,
    BY_TYPE,
    MANY,
    SOME,
    TOOLS,
    Body,
    Name,
    Unsupported,
    only,
    or_text,
    unsupported,
)
from potluck.api.openai.choices import ChoicesBody
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import ChatRequest, Message, ToolCall, Tools


class _Part(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Parts = Annotated[list[Annotated[_Part, only("text", "refusal")]], MANY]
_UseTools = Annotated[None, unsupported("Use `tools`")]


class _Called(Body):
    name: Name
    arguments: str = ""


class _Call(Body):
    id: str
    function: _Called

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments or "{}")


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_Parts, or_text(str | _Parts)] = Field(default_factory=list)
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[Annotated[_Call, only("function")]], MANY] = Field(
        default_factory=list
    )
    tool_call_id: str | None = None
    name: str | None = None
    audio: Unsupported = None
    function_call: _UseTools = None

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content),
            self.reasoning,
            tuple(call.call() for call in self.tool_calls),
            self.tool_call_id,
            self.name if self.role == "tool" else None,
        )


class _Named(Body):
    name: Name


class _One(Body):
    type: Literal["function"]
    function: _Named


class _Allowed(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[_One, only("function")]], TOOLS]


class _Some(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class Mode(Body):
    type: Literal["auto", "none", "required"]


_Choice = Annotated[Mode | _One | _Some, BY_TYPE]


class _JsonSchema(Body):
    shape: fields.Schema = Field(ANY_OBJECT, alias="schema")


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _TemplateOptions(Body):
    enable_thinking: bool | None = None


class ChatBody(ChoicesBody):
    messages: Annotated[list[_Message], SOME]
    max_completion_tokens: fields.Count | None = None
    logprobs: bool = False
    top_logprobs: fields.Rivals = 0
    tools: fields.FunctionTools = Field(default_factory=list)
    tool_choice: Annotated[_Choice, fields.or_type(_Choice)] | None = None
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    reasoning_effort: fields.Effort | None = None
    enable_thinking: bool | None = None  # exo's spelling.
    chat_template_kwargs: _TemplateOptions | None = None  # vLLM's and llama.cpp's.
    modalities: Annotated[list[Literal["text"]], MANY] = Field(default_factory=list)
    functions: _UseTools = None
    audio: Unsupported = None
    moderation: Unsupported = None
    web_search_options: Unsupported = None

    def request(self) -> ChatRequest:
        rivals = self.top_logprobs if self.logprobs or self.top_logprobs else None
        inner = self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None
        switch = self.enable_thinking if inner is None else inner
        return ChatRequest(
            fields.plain_name(self.model),
            tuple(message.message() for message in self.messages),
            self.generation(self.max_completion_tokens or self.max_tokens, rivals),
            tuple(self.stop),
            self._tools(),
            self._schema(),
            fields.think_of(self.reasoning_effort or switch),
        )

    def _tools(self) -> Tools:
        offered = [tool.function.tool() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, _One):
            return fields.tools_of(offered, "required", [choice.function.name], parallel=False)
        if isinstance(choice, _Some):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return fields.tools_of(offered, choice.allowed_tools.mode, names, parallel=parallel)
        return fields.tools_of(offered, choice.type if choice else "auto", parallel=parallel)

    def _schema(self) -> dict[str, object] | None:
        form = self.response_format
        if form is None or form.type == "text":
            return None
        if form.type == "json_object":
            return ANY_OBJECT
        if form.json_schema is None:
            raise InvalidRequestError("`response_format` has no schema. Add `json_schema` to it.")
        return form.json_schema.shape
