"""What the dialects' request bodies have in common, and their limits."""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from potluck.core import requests
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Message, Sampling, Tool, Tools
from potluck.core.units import MIB

MAX_ITEMS = 10_000  # This bounds both the messages and the parts of one message.
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = MIB
MAX_INPUTS = 2048
MAX_PROMPT_TOKENS = 1 << 21
MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_TOP_LOGPROBS = 20

ITEMS = Field(max_length=MAX_ITEMS, fail_fast=True)
NONEMPTY_ITEMS = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)
TOOLS = Field(max_length=MAX_TOOLS, fail_fast=True)
BY_TYPE = Field(discriminator="type")


class Body(BaseModel):
    """A JSON object whose unknown fields are ignored, and in which null means the default."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        return {name: value for name, value in fields.items() if value is not None}


def only(*types: str) -> BeforeValidator:
    """Refuses an object of any other `type`. One that names none is of the first."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        kind = value.get("type") or types[0]
        if kind not in types:
            raise ValueError(f"`{str(kind)[:50]}` isn't supported, only {', '.join(types)}")
        return value | {"type": kind}

    return BeforeValidator(check)


def or_text(accepted: object) -> BeforeValidator:
    """Accepts a string in place of a list with one text part."""
    return BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=accepted,
    )


def or_type(accepted: Any) -> BeforeValidator:
    """Accepts a string as `tool_choice`, in place of an object of that type."""
    return BeforeValidator(
        lambda value: {"type": value} if isinstance(value, str) else value,
        json_schema_input_type=Literal["auto", "none", "required"] | accepted,
    )


def unsupported(advice: str = "Leave it out") -> BeforeValidator:
    """Refuses a field that can't be ignored, because the response would silently be wrong."""

    def refuse(value: Any) -> None:
        if value not in ("", [], False):
            raise ValueError(f"this isn't supported. {advice}")

    return BeforeValidator(refuse)


def _within_size(schema: dict[str, Any]) -> dict[str, Any]:
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"a schema may take at most {MAX_SCHEMA_BYTES // MIB} MiB")
    return schema


def _as_list(value: Any) -> Any:
    """Wraps a single string, or a single list of token ids, in a list."""
    tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if tokens or isinstance(value, str) else value


Unsupported = Annotated[None, unsupported()]
ModelName = Annotated[str, Field(min_length=1, max_length=4096)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1, le=1 << 31)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Schema = Annotated[dict[str, Any], AfterValidator(_within_size)]
Effort = Literal["none", requests.Effort]

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARS)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
Stops = Annotated[_Stops, BeforeValidator(_as_list, json_schema_input_type=_Stop | _Stops)]

_Token = Annotated[StrictInt, Field(ge=0, lt=1 << 31)]
_Tokens = Annotated[
    tuple[_Token, ...], Field(min_length=1, max_length=MAX_PROMPT_TOKENS, fail_fast=True)
]
_Inputs = Annotated[list[str | _Tokens], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]
Inputs = Annotated[
    _Inputs, BeforeValidator(_as_list, json_schema_input_type=str | _Tokens | _Inputs)
]

ANY_OBJECT: dict[str, Any] = {"type": "object"}


class SamplingBody(Body):
    """The sampling options that every dialect takes."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=1 << 31)] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repeat_penalty: Annotated[float, Field(ge=0.01, le=10)] = 1.0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] = -1  # -1 picks a random seed.

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repeat_penalty=self.repeat_penalty,
            seed=secrets.randbits(63) if self.seed == -1 else self.seed,
        )


class Function(Body):
    """A function that the model may call. `parameters` is a JSON Schema."""

    name: Name
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}}

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters)


class _FunctionTool(Body):
    """A tool. Only functions are supported."""

    type: Literal["function"]
    function: Function


FunctionTools = Annotated[list[Annotated[_FunctionTool, only("function")]], TOOLS]


def tools_of(
    offered: Iterable[Tool],
    choice: Literal["auto", "none", "required"] = "auto",
    among: list[str] | None = None,
    *,
    parallel: bool = True,
) -> Tools:
    """Checks a request's tools and its choice. `among` narrows the choice to those names."""
    by_name = {tool.name: tool for tool in offered}
    among = among and list(dict.fromkeys(among))  # A repeated name would repeat its schema.
    for name in among or ():
        if name not in by_name:
            raise InvalidRequestError(f"`tool_choice` names {name!r}. Add that to `tools`.")
    if among and len(among) == 1 and choice == "required":
        return Tools(tuple(by_name.values()), choice, among[0], parallel)
    tools = tuple(by_name.values() if among is None else map(by_name.__getitem__, among))
    if choice == "required" and not tools:
        raise InvalidRequestError("`tool_choice` asks for a call. Give `tools` too.")
    return Tools(tools, choice, None, parallel)


def think_of(effort: Effort | bool | None) -> bool | requests.Effort | None:
    return False if effort == "none" else effort


def plain_name(model: str) -> str:
    """Strips Ollama's `hf.co/` and `:latest`, which its users bring to every dialect."""
    return re.sub(r"^(https://)?(hf|huggingface)\.co/|:latest$", "", model, flags=re.IGNORECASE)


def merge_turns(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Joins consecutive messages of one role, for dialects that give a turn as several items."""
    joined: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        if role == "tool":
            joined += group
            continue
        run = list(group)
        content = "\n\n".join(message.content for message in run if message.content)
        reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
        calls = tuple(call for message in run for call in message.tool_calls)
        joined.append(Message(role, content, reasoning, calls))
    return tuple(joined)
