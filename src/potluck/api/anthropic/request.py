"""A request for a message, and its translation into ours."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from potluck.api import fields
from potluck.api.fields import BY_TYPE, MANY, SOME, TOOLS, Body, Name, Unsupported, only, or_text
from potluck.api.parts import turns
from potluck.core.requests import ChatRequest, Generation, Message, Tool, ToolCall, Tools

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
            prefill=messages[-1].role == "assistant" and not messages[-1].tool_calls,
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


class MessageBody(CountBody, fields.Sampled):
    max_tokens: fields.Count
    stop_sequences: fields.Stops = Field(default_factory=list)
    stream: bool = False


def _is_billing(text: str) -> bool:
    return text.startswith(_BILLING) and "\n" not in text
