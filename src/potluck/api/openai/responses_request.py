"""A request for a response, and its translation into ours."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from pydantic import AliasChoices, BeforeValidator, Field

from potluck.api import fields
from potluck.api.bodies import BadBodyError
from potluck.api.fields import BY_TYPE, MANY, TOOLS, Body, Name, Unsupported, only, or_text, turns
from potluck.api.openai.chat import Mode
from potluck.api.streams import Json
from potluck.core.errors import Failure, InvalidRequestError
from potluck.core.requests import ChatRequest, Generation, Message, ToolCall, Tools
from potluck.core.units import MIB

# JOINED: The latest responses, in memory, for later requests to build on.

MAX_RESPONSES = 1000
MAX_BYTES = 64 * MIB


@dataclass(frozen=True)
class _Kept:
    response: bytes
    history: tuple[Message, ...]  # The whole conversation, ending with the response's items.
    items: dict[str, Message]
    size: int


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is kept."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """The one that was used longest ago goes first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._size = 0

    def keep(self, response: Json, asked: tuple[Message, ...], items: dict[str, Message]) -> None:
        data, history = msgspec.json.encode(response), (*asked, *items.values())
        kept = _Kept(data, history, items, len(data) + len(msgspec.json.encode(history)))
        if kept.size > MAX_BYTES:
            return
        self._kept[response["id"]] = kept
        self._size += kept.size
        while len(self._kept) > MAX_RESPONSES or self._size > MAX_BYTES:
            self.forget(next(iter(self._kept)))

    def forget(self, id: str) -> None:
        self._size -= self._find(id).size
        del self._kept[id]

    def response(self, id: str) -> msgspec.Raw:
        return msgspec.Raw(self._find(id).response)

    def history(self, id: str) -> tuple[Message, ...]:
        return self._find(id).history

    def item(self, id: str) -> Message:
        owner = self._kept.get("resp_" + id.partition("_")[2].partition("_")[0])
        if owner is None or id not in owner.items:
            raise _missing(id)
        return owner.items[id]

    def _find(self, id: str) -> _Kept:
        if id not in self._kept:
            raise _missing(id)
        self._kept.move_to_end(id)
        return self._kept[id]


def _missing(id: str) -> BadBodyError:
    message = (
        f"{id[:100]!r} is not here. A node keeps only its own latest responses, until it stops. "
        "Send the whole conversation as `input`."
    )
    return BadBodyError(Failure("not_found", message))


_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_ITEMS = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
_MAX_METADATA = 16


class _Part(Body):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Parts = Annotated[list[Annotated[_Part, only(*_TEXTS)]], MANY]
_Content = Annotated[_Parts, or_text(str | _Parts)]


def _joined(parts: list[_Part]) -> str:
    return "\n".join(part.text for part in parts)


class _Message(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, _joined(self.content))


class _Call(Body):
    type: Literal["function_call"]
    call_id: str
    name: Name
    arguments: str

    def message(self) -> Message:
        call = ToolCall(self.call_id, self.name, self.arguments or "{}")
        return Message("assistant", "", tool_calls=(call,))


class _Output(Body):
    type: Literal["function_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: _Content

    def message(self) -> Message:
        return Message("tool", _joined(self.output), tool_call_id=self.call_id, name=self.name)


class _Reasoning(Body):
    type: Literal["reasoning"]
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)

    def message(self) -> Message:
        return Message("assistant", "", _joined(self.content or self.summary))


class _Reference(Body):
    type: Literal["item_reference"]
    id: str


def _typed(item: object) -> object:
    """A reference may leave its type out, as a message may."""
    if isinstance(item, dict) and "id" in item and "role" not in item and not item.get("type"):
        return item | {"type": "item_reference"}
    return item


_Item = _Message | _Call | _Output | _Reasoning | _Reference
_Items = Annotated[list[Annotated[_Item, BY_TYPE, only(*_ITEMS), BeforeValidator(_typed)]], MANY]
_Input = Annotated[
    _Items,
    BeforeValidator(
        lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | _Items,
    ),
]


class _Tool(fields.Function):
    type: Literal["function"]
    strict: bool | None = None


class _One(Body):
    type: Literal["function"]
    name: Name


class _Some(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[_One, only("function")]], TOOLS]


_Choice = Annotated[Mode | _One | _Some, BY_TYPE]


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name = "answer"
    shape: fields.Schema = Field(fields.ANY_OBJECT, alias="schema")


class _Text(Body):
    format: _Format = Field(default_factory=lambda: _Format.model_validate({}))


class _Effort(Body):
    effort: fields.Effort | None = None


class ResponseBody(fields.SamplingBody):
    model: fields.ModelName
    input: _Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool = False
    store: bool = True
    max_output_tokens: fields.Count | None = None
    tools: Annotated[list[Annotated[_Tool, only("function")]], TOOLS] = Field(default_factory=list)
    tool_choice: Annotated[_Choice, fields.or_type(_Choice)] | None = None
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _Effort = Field(default_factory=_Effort)
    include: Annotated[list[str], MANY] = Field(default_factory=list)
    top_logprobs: fields.TopLogprobs = 0
    metadata: Annotated[dict[str, Any], Field(max_length=_MAX_METADATA)] = Field(
        default_factory=dict
    )
    truncation: Literal["auto", "disabled"] = "disabled"  # Either way, too much is refused.
    background: Unsupported = None
    conversation: Annotated[None, fields.unsupported("Use `previous_response_id`")] = None
    context_management: Unsupported = None
    moderation: Unsupported = None
    prompt: Unsupported = None

    def history(self, store: ResponseStore) -> tuple[Message, ...]:
        """Without the instructions, which a later response doesn't inherit."""
        earlier = store.history(self.previous_response_id) if self.previous_response_id else ()
        references = [item.id for item in self.input if isinstance(item, _Reference)]
        if len(set(references)) < len(references):  # Or a small request could grow without limit.
            raise InvalidRequestError("`input` refers to an item twice. Give each one once.")
        messages = [
            store.item(item.id) if isinstance(item, _Reference) else item.message()
            for item in self.input
        ]
        if len(earlier) + len(messages) > fields.MAX_ITEMS:
            raise InvalidRequestError(
                f"The conversation has over {fields.MAX_ITEMS:,} items. Start another."
            )
        return (*earlier, *messages)

    def request(self, history: Iterable[Message]) -> ChatRequest:
        system = [Message("system", self.instructions)] if self.instructions else []
        if not (messages := turns([*system, *history])):
            raise InvalidRequestError("There is nothing to answer. Give `input`.")
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        rivals = self.top_logprobs if with_logprobs else None
        return ChatRequest(
            fields.plain_name(self.model),
            messages,
            Generation(self.sampling(), self.max_output_tokens, logprobs=rivals),
            tools=self._tools(),
            schema=None if self.text.format.type == "text" else self.text.format.shape,
            think=fields.think_of(self.reasoning.effort),
        )

    def settings(self) -> Json:
        """What a response repeats of its request."""
        repeated = (
            "model instructions previous_response_id store max_output_tokens temperature top_p "
            "top_logprobs tools tool_choice parallel_tool_calls text reasoning metadata"
        )
        settings = self.model_dump(include=set(repeated.split()), by_alias=True)
        if not isinstance(self.tool_choice, _One | _Some):
            settings["tool_choice"] = self.tool_choice.type if self.tool_choice else "auto"
        if self.text.format.type != "json_schema":
            settings["text"] = {"format": {"type": self.text.format.type}}
        return settings | {"truncation": "disabled", "background": False}

    def _tools(self) -> Tools:
        offered = [tool.tool() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, _One):
            return fields.tools_of(offered, "required", [choice.name], parallel=False)
        if isinstance(choice, _Some):
            names = [tool.name for tool in choice.tools]
            return fields.tools_of(offered, choice.mode, names, parallel=parallel)
        return fields.tools_of(offered, choice.type if choice else "auto", parallel=parallel)
