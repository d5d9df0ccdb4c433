"""A request to the Responses API, and the store of earlier responses that it can refer to."""

import json
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from potluck.api import fields
from potluck.api.bodies import BadBodyError
from potluck.api.openai.chat import ModeChoice
from potluck.api.pictures import Picture, PictureBody
from potluck.api.streams import Json
from potluck.core.aliases import without_latest
from potluck.core.errors import Failure, InvalidRequestError
from potluck.core.requests import ChatRequest, Generation, Message, Tool, ToolCall, Tools
from potluck.core.units import MIB

MAX_RESPONSES = 1000
MAX_BYTES = 64 * MIB
_MAX_METADATA = 16
_TextType = Literal[
    "input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"
]
_TEXT_TYPES = get_args(_TextType)
_PART_TYPES = (*_TEXT_TYPES, "input_image")
_CALL_TYPES = (
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_ITEM_TYPES = ("message", *_CALL_TYPES, "reasoning", "item_reference")


@dataclass(frozen=True)
class History:
    """A conversation, and the files of the pictures in it."""

    messages: tuple[Message, ...] = ()
    pictures: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class _StoredResponse:
    """A response as JSON, with what a later request needs to continue from it."""

    response: bytes
    history: History  # The whole conversation, ending with the response's items.
    items: dict[str, Message]
    size: int  # This leaves out the pictures.


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id. It contains its response's id, by which the store finds it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """This node's latest responses, in memory. The least recently used is evicted first."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, _StoredResponse] = OrderedDict()
        self._size = 0
        # A conversation's responses share its pictures, so each object is counted only once.
        self._picture_uses: Counter[int] = Counter()

    def add(self, response: Json, inputs: History, items: dict[str, Message]) -> None:
        data, messages = msgspec.json.encode(response), (*inputs.messages, *items.values())
        size = len(data) + len(msgspec.json.encode(messages))
        stored = _StoredResponse(data, History(messages, inputs.pictures), items, size)
        if size + sum(map(len, inputs.pictures)) > MAX_BYTES:
            return
        self._stored[response["id"]] = stored
        self._size += size + self._unused_bytes(inputs.pictures)
        self._picture_uses += Counter(map(id, inputs.pictures))
        while len(self._stored) > MAX_RESPONSES or self._size > MAX_BYTES:
            self.delete(next(iter(self._stored)))

    def delete(self, response_id: str) -> None:
        stored = self._find(response_id)
        self._picture_uses -= Counter(map(id, stored.history.pictures))
        self._size -= stored.size + self._unused_bytes(stored.history.pictures)
        del self._stored[response_id]

    def response(self, id: str) -> msgspec.Raw:
        return msgspec.Raw(self._find(id).response)

    def history(self, id: str) -> History:
        return self._find(id).history

    def item(self, id: str) -> Message:
        owner = self._stored.get("resp_" + id.partition("_")[2].partition("_")[0])
        if owner is None or id not in owner.items:
            raise _missing(id)
        return owner.items[id]

    def _unused_bytes(self, pictures: Iterable[bytes]) -> int:
        return sum(len(file) for file in pictures if id(file) not in self._picture_uses)

    def _find(self, id: str) -> _StoredResponse:
        if id not in self._stored:
            raise _missing(id)
        self._stored.move_to_end(id)
        return self._stored[id]


def _missing(id: str) -> BadBodyError:
    message = (
        f"{id[:100]!r} is not here. A node keeps only its own latest responses, until it stops. "
        "Send the whole conversation as `input`."
    )
    return BadBodyError(Failure("not_found", message))


class _TextPart(fields.Body):
    """Text in an item's content."""

    type: _TextType = "input_text"
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _ImagePart(Picture):
    """A picture in an item's content, as a `data:` URL unless the node may fetch others."""

    type: Literal["input_image"]
    file_id: Annotated[None, fields.unsupported("Use `image_url`")] = None
    image_url: str

    def url(self) -> str:
        return self.image_url


_TextParts = Annotated[
    list[Annotated[_TextPart, fields.only(*_TEXT_TYPES)]],
    fields.ITEMS,
    fields.blocks_of(*_TEXT_TYPES),
]
_ContentParts = Annotated[
    list[Annotated[_TextPart | _ImagePart, fields.BY_TYPE, fields.only(*_PART_TYPES)]],
    fields.ITEMS,
    fields.blocks_of(*_PART_TYPES),
]
_Content = Annotated[_ContentParts, fields.or_text(str | _ContentParts)]


def _joined(parts: Iterable[_TextPart | _ImagePart]) -> str:
    return fields.join_parts(part.text for part in parts)


class _Message(fields.Body):
    """One message of the conversation."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, _joined(self.content))


def model_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool, since templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class _FunctionCall(fields.Body):
    """A tool call that the assistant made. A custom tool's has `input` in place of `arguments`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: fields.Name
    namespace: fields.Name | None = None
    arguments: str = Field(validation_alias=AliasChoices("arguments", "input"))

    def message(self) -> Message:
        arguments = self.arguments or "{}"
        if self.type == "custom_tool_call":
            arguments = json.dumps({"input": self.arguments}, ensure_ascii=False)
        call = ToolCall(self.call_id, model_name(self.namespace, self.name), arguments)
        return Message("assistant", "", tool_calls=(call,))


class _FunctionOutput(fields.Body):
    """The result of a tool call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: _Content

    def message(self) -> Message:
        return Message("tool", _joined(self.output), tool_call_id=self.call_id, name=self.name)


class _Reasoning(fields.Body):
    """The assistant's earlier reasoning."""

    type: Literal["reasoning"]
    content: _TextParts = Field(default_factory=list)
    summary: _TextParts = Field(default_factory=list)

    def message(self) -> Message:
        return Message("assistant", "", _joined(self.content or self.summary))


class _Reference(fields.Body):
    """An output item of a response that this node still stores."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    """A reference may leave its type out, as a message may."""
    if isinstance(item, dict) and "id" in item and "role" not in item and not item.get("type"):
        return item | {"type": "item_reference"}
    return item


_Item = _Message | _FunctionCall | _FunctionOutput | _Reasoning | _Reference
_Items = Annotated[
    list[Annotated[_Item, fields.BY_TYPE, fields.only(*_ITEM_TYPES), BeforeValidator(_with_type)]],
    fields.ITEMS,
    fields.blocks_of(*_ITEM_TYPES),
]
_Input = Annotated[
    _Items,
    BeforeValidator(
        lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | _Items,
    ),
]


class ClientTool(fields.Function):
    """A tool that the client runs. A custom one takes free text, as the model's one argument."""

    type: Literal["function", "custom"]
    namespace: fields.Name | None = Field(None, exclude=True)
    format: dict[str, Any] = Field(default_factory=dict, exclude=True)

    def tool(self) -> Tool:
        about, parameters = self.description, self.parameters
        if self.type == "custom":
            grammar = self.format.get("definition")
            about += f"\nThe input follows this grammar:\n{grammar}" if grammar else ""
            text = {"input": {"type": "string"}}
            parameters = {"type": "object", "properties": text, "required": ["input"]}
        return Tool(model_name(self.namespace, self.name), about, parameters, bool(self.strict))


def _client_tools(tools: Any) -> Any:
    """Takes namespaces' tools out of them, and leaves out those that a server would run."""
    if (
        not isinstance(tools, list)
        or len(tools) > fields.MAX_ITEMS
        or not all(isinstance(tool, dict) for tool in tools)
    ):
        return tools
    flat = []
    for tool in tools:
        if tool.get("type") == "namespace" and isinstance(inner := tool.get("tools"), list):
            named = {"namespace": tool.get("name")}
            flat += [each | named if isinstance(each, dict) else each for each in inner]
        else:
            flat.append(tool)
    return fields.without_server_tools(flat, strict=False)


_Tool = Annotated[ClientTool, fields.only("function", "custom")]
_Tools = Annotated[list[_Tool], fields.TOOLS, BeforeValidator(_client_tools)]


class _FunctionChoice(fields.Body):
    """One function. As `tool_choice`, it makes the model call that function."""

    type: Literal["function", "custom"]
    name: fields.Name
    namespace: fields.Name | None = Field(None, exclude=True)


class _AllowedToolsChoice(fields.Body):
    """Limits the model to some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[
        list[Annotated[_FunctionChoice, fields.only("function", "custom")]], fields.TOOLS
    ]


_ToolChoice = Annotated[ModeChoice | _FunctionChoice | _AllowedToolsChoice, fields.BY_TYPE]


class _Format(fields.Body):
    """The answer's format: text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: fields.Name = "answer"
    definition: fields.Schema = Field(fields.ANY_OBJECT, alias="schema")


class _TextConfig(fields.Body):
    """Options for the answer's text."""

    format: _Format = Field(default_factory=lambda: _Format.model_validate({}))


class _ReasoningConfig(fields.Body):
    """How much the model reasons before it answers."""

    effort: fields.Effort | None = None


class ResponseBody(fields.SamplingBody, PictureBody):
    """A conversation to answer, which may continue from an earlier response."""

    model: fields.ModelName
    input: _Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool = False
    store: bool = True
    max_output_tokens: fields.Count | None = Field(
        None, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    tools: _Tools = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, fields.or_type(_ToolChoice)] | None = None
    parallel_tool_calls: bool = True
    text: _TextConfig = Field(default_factory=_TextConfig)
    reasoning: _ReasoningConfig = Field(default_factory=_ReasoningConfig)
    include: Annotated[list[str], fields.ITEMS] = Field(default_factory=list)
    top_logprobs: fields.TopLogprobs = 0
    metadata: Annotated[dict[str, Any], Field(max_length=_MAX_METADATA)] = Field(
        default_factory=dict
    )
    truncation: fields.Truncation = "disabled"
    background: fields.Unsupported = None
    conversation: Annotated[None, fields.unsupported("Use `previous_response_id`")] = None
    context_management: fields.Unsupported = None
    moderation: fields.Unsupported = None
    prompt: fields.Unsupported = None

    @model_validator(mode="before")
    @classmethod
    def _with_added_tools(cls, body: Any) -> Any:
        """Codex gives some models their tools as an item of the input."""
        items = body.get("input") if isinstance(body, dict) else None
        if not isinstance(items, list) or len(items) > fields.MAX_ITEMS:
            return body
        rest, lists = [], [body.get("tools") or []]
        for item in items:
            if isinstance(item, dict) and item.get("type") == "additional_tools":
                lists.append(item.get("tools"))
            else:
                rest.append(item)
        if len(lists) == 1 or not all(isinstance(tools, list) for tools in lists):
            return body
        return body | {"input": rest, "tools": [tool for tools in lists for tool in tools]}

    def truncates(self) -> bool:
        return self.truncation == "auto"

    def parts(self) -> Iterable[object]:
        for item in self.input:
            if isinstance(item, _Message):
                yield from item.content
            elif isinstance(item, _FunctionOutput):
                yield from item.output

    def history(self, store: ResponseStore) -> History:
        """The conversation so far. It omits the instructions, which aren't inherited."""
        previous = self.previous_response_id
        earlier = store.history(previous) if previous else History()
        references = [item.id for item in self.input if isinstance(item, _Reference)]
        if len(set(references)) < len(references):  # Repeats could inflate a small request.
            raise InvalidRequestError("`input` refers to an item twice. Give each one once.")
        messages = [
            store.item(item.id) if isinstance(item, _Reference) else item.message()
            for item in self.input
        ]
        if len(earlier.messages) + len(messages) > fields.MAX_ITEMS:
            raise InvalidRequestError(
                f"The conversation has over {fields.MAX_ITEMS:,} items. Start another."
            )
        return History((*earlier.messages, *messages), self.files_after(earlier.pictures))

    def request(self, history: History) -> ChatRequest:
        system = [Message("system", self.instructions)] if self.instructions else []
        if not (messages := fields.merge_turns([*system, *history.messages])):
            raise InvalidRequestError("There is nothing to answer. Give `input`.")
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        top_logprobs = self.top_logprobs if with_logprobs else None
        return ChatRequest(
            without_latest(self.model),
            messages,
            Generation(self.sampling(), self.max_output_tokens, logprobs=top_logprobs),
            tools=self._tools(),
            schema=None if self.text.format.type == "text" else self.text.format.definition,
            think=fields.think_of(self.reasoning.effort),
            pictures=history.pictures,
            truncate=self.truncates(),
            unset=self.unset(),
        )

    def settings(self) -> Json:
        """The request's fields that a response repeats."""
        repeated = (
            "model instructions previous_response_id store max_output_tokens temperature top_p "
            "top_logprobs tools tool_choice parallel_tool_calls text reasoning metadata truncation"
        )
        settings = self.model_dump(include=set(repeated.split()), by_alias=True)
        if not isinstance(self.tool_choice, _FunctionChoice | _AllowedToolsChoice):
            settings["tool_choice"] = self.tool_choice.type if self.tool_choice else "auto"
        if self.text.format.type != "json_schema":
            settings["text"] = {"format": {"type": self.text.format.type}}
        return settings | {"background": False}

    def _tools(self) -> Tools:
        offered = [tool.tool() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, _FunctionChoice):
            names = [model_name(choice.namespace, choice.name)]
            return fields.tools_of(offered, "required", names, parallel=False)
        if isinstance(choice, _AllowedToolsChoice):
            names = [model_name(tool.namespace, tool.name) for tool in choice.tools]
            return fields.tools_of(offered, choice.mode, names, parallel=parallel)
        return fields.tools_of(offered, choice.type if choice else "auto", parallel=parallel)
