"""What the dialects' request bodies have in common, and their limits."""

import logging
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

from potluck.core import aliases, pictures, requests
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

_MARK_CHARS = len(pictures.mark(b""))
_MEDIA = re.compile(r"(^|_)(image|audio|video|file|document)(_url)?$")
_CONTENT_FIELD = re.compile(r"text|.*content|source|data|ur[il]|output|file_id|call_id")
# What a server's own tools did, and reasoning in a form that no template could be given.
_SERVERS_OWN = re.compile(r"(server|mcp)_tool_use|.+_tool_result|.+_search_call|reasoning|thinking")
# The client runs these, and expects the server to know their schemas.
_BUILT_IN = ("bash", "text_editor", "computer", "memory")
# Options that change the answer, with the values that mean "off". Routes without them refuse.
_UNSUPPORTED_OPTIONS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z", "n_cmpl", "length_penalty", "repetition_penalty"), (1,)),
    "top_n_sigma": (0, -1),
    **dict.fromkeys(
        (  # noqa: SIM905
            "mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range top_a min_tokens "
            "n_probs n_indent return_tokens use_beam_search no_repeat_ngram_size guided_json "
            "guided_regex guided_choice guided_grammar structured_outputs stop_token_ids bad_words "
            "allowed_token_ids truncate_prompt_tokens include_stop_str_in_output lora "
            "chat_template documents samplers echo chat_template_kwargs logit_bias grammar "
            "json_schema response_format stop ignore_eos thinking_budget_tokens"
        ).split(),
        (0, "", [], {}),
    ),
}

log = logging.getLogger(__name__)


class Body(BaseModel):
    """A JSON object whose unknown fields are ignored, and in which null means the default."""

    # Cached values would outlast a large request, and keep its memory from being given back.
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True, cache_strings="keys")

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


def blocks_of(*types: str) -> BeforeValidator:
    """For a list of blocks, of which clients add new types every month.

    One of an unknown type counts as text if it has some, and is left for `only` to refuse if it
    has other content. The rest are passed over, as is what a server's own tools did.
    """

    def known(block: Any) -> list[Any]:
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str) or kind in ("", *types) or _MEDIA.search(kind):
            return [block]
        if _SERVERS_OWN.fullmatch(kind):
            return []
        if "text" in types and isinstance(block.get("text"), str):
            return [{"type": "text", "text": block["text"]}]
        given = ((name, value) for name, value in block.items() if name != "cache_control")
        contents = (type(v) in (dict, list) or _CONTENT_FIELD.fullmatch(k) for k, v in given if v)
        return [block] * any(contents)

    def check(blocks: Any) -> Any:
        if not isinstance(blocks, list) or len(blocks) > MAX_ITEMS:
            return blocks
        return [block for each in blocks for block in known(each)]

    return BeforeValidator(check)


def without_server_tools(tools: Any, *, strict: bool = True) -> Any:
    """If `strict`, a built-in tool is left for `only` to refuse, and so is a request's only one."""

    def is_kept(tool: Any) -> bool:
        kind = tool.get("type") or None if isinstance(tool, dict) else None
        return kind in (None, "function", "custom") or (strict and str(kind).startswith(_BUILT_IN))

    is_short = isinstance(tools, list) and len(tools) <= MAX_TOOLS
    kept = list(filter(is_kept, tools)) if is_short else tools
    if not is_short or len(kept) == len(tools) or (strict and not kept):
        return tools
    log.info("%d of a request's tools, such as web search, were left out.", len(tools) - len(kept))
    return kept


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


def _within(bounds: msgspec.Meta) -> Any:
    return Field(ge=bounds.ge, le=bounds.le)


CLIENT_TOOLS = BeforeValidator(without_server_tools)
Unsupported = Annotated[None, unsupported()]
ModelName = Annotated[str, Field(min_length=1, max_length=4096)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1, le=1 << 31)]
Temperature = Annotated[float, _within(aliases.TEMPERATURE)]
Probability = Annotated[float, _within(aliases.PROBABILITY)]
Penalty = Annotated[float, _within(aliases.PENALTY)]
TokenCount = Annotated[int, _within(aliases.TOKEN_COUNT)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Schema = Annotated[dict[str, Any], AfterValidator(_within_size)]
Effort = Literal["none", requests.Effort]
Truncation = Literal["auto", "disabled"]

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARS)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
Stops = Annotated[_Stops, BeforeValidator(_as_list, json_schema_input_type=_Stop | _Stops)]

Token = Annotated[StrictInt, Field(ge=0, lt=1 << 31)]
_Tokens = Annotated[
    tuple[Token, ...], Field(min_length=1, max_length=MAX_PROMPT_TOKENS, fail_fast=True)
]
_Inputs = Annotated[list[str | _Tokens], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]
Inputs = Annotated[
    _Inputs, BeforeValidator(_as_list, json_schema_input_type=str | _Tokens | _Inputs)
]

ANY_OBJECT: dict[str, Any] = {"type": "object"}


class SamplingBody(Body):
    """The sampling options that every dialect takes."""

    temperature: Temperature = 1.0
    top_k: TokenCount = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repeat_penalty: Annotated[float, _within(aliases.REPEAT_PENALTY)] = 1.0
    repeat_last_n: TokenCount = 64
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] = -1  # -1 picks a random seed.

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        for name in _UNSUPPORTED_OPTIONS.keys() & given.keys() if isinstance(given, dict) else ():
            if name not in cls.model_fields and given[name] not in (
                None,
                *_UNSUPPORTED_OPTIONS[name],
            ):
                raise InvalidRequestError(f"`{name}` isn't supported here. Leave it out.")
        return given

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repeat_penalty=self.repeat_penalty,
            repeat_last_n=self.repeat_last_n,
            seed=secrets.randbits(63) if self.seed == -1 else self.seed,
        )

    def unset(self) -> tuple[str, ...]:
        """The options that the client left out, for which the model's own settings apply."""
        given = self.model_fields_set
        return tuple(name for name in SamplingBody.model_fields if name not in given)


class Function(Body):
    """A function that the model may call. `parameters` is a JSON Schema."""

    name: Name
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}}
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class _FunctionTool(Body):
    """A tool. Only functions are supported."""

    type: Literal["function"]
    function: Function


FunctionTools = Annotated[list[Annotated[_FunctionTool, only("function")]], TOOLS, CLIENT_TOOLS]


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


def effort_for(budget_tokens: int) -> requests.Effort | None:
    """A budget for reasoning is a target and not a limit, so the nearest level stands for it."""
    if budget_tokens <= 0:
        return None
    return "low" if budget_tokens < 4096 else "medium" if budget_tokens < 16384 else "high"


def join_parts(texts: Iterable[str], separator: str = "\n") -> str:
    """Nothing is put beside a picture, since models are trained without it."""
    joined: list[str] = []
    for text in texts:
        if joined and not (
            pictures.MARK.match(text) or pictures.MARK.match(joined[-1][-_MARK_CHARS:])
        ):
            joined.append(separator)
        joined.append(text)
    return "".join(joined)


def merge_turns(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Joins consecutive messages of one role, for dialects that give a turn as several items."""
    joined: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        if role == "tool":
            joined += group
            continue
        run = list(group)
        content = join_parts((message.content for message in run if message.content), "\n\n")
        reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
        calls = tuple(call for message in run for call in message.tool_calls)
        joined.append(Message(role, content, reasoning, calls))
    return tuple(joined)
