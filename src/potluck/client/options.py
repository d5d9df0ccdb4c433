"""The keywords that the client's methods take, and the bodies that they become."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from potluck.client.defaults import ModelName, whole_name
from potluck.core.plan import Activations
from potluck.core.requests import Message
from potluck.core.shape import KvType

Messages = str | Sequence[Message | Mapping[str, Any]]


class PlanOptions(TypedDict, total=False):
    """The flags of `potluck plan`. None is the same as leaving one out."""

    split: str | Sequence[str] | None
    replicas: int | None
    context: int | None
    kv_cache: KvType | None
    prompt_tokens: int | None
    draft: ModelName | None


class LoadOptions(PlanOptions, total=False):
    speculate: bool | None
    activations: Activations | None


class ChatOptions(TypedDict, total=False):
    """Fields of /v1/chat/completions, with the same meanings and defaults."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    reasoning_effort: str | None
    ignore_eos: bool | None
    cache_prompt: bool | None
    trace: bool | None


def placing_body(model: ModelName, options: PlanOptions, kind: type[PlanOptions]) -> dict[str, Any]:
    body = _body(model, options, kind)
    if isinstance(split := body.get("split"), str):
        body["split"] = [name.strip() for name in split.split(",") if name.strip()]
    if body.get("draft", "none") != "none":
        body["draft"] = whole_name(body["draft"])
    return body


def chat_body(
    model: ModelName, messages: Messages, system: str | None, options: ChatOptions
) -> dict[str, Any]:
    start = [Message("system", system)] if system else []
    given = [Message("user", messages)] if isinstance(messages, str) else messages
    return _body(model, options, ChatOptions) | {
        "messages": [_message(m) if isinstance(m, Message) else m for m in (*start, *given)],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _body(model: ModelName, options: Mapping[str, object], kind: type) -> dict[str, Any]:
    # The node ignores a chat's unknown fields, which would hide a misspelling.
    known = kind.__annotations__
    if unknown := sorted(options.keys() - known.keys()):
        raise TypeError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
    return {"model": whole_name(model)} | {k: v for k, v in options.items() if v is not None}


def _message(message: Message) -> dict[str, object]:
    extras = {
        "reasoning_content": message.reasoning,
        "tool_calls": [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    given = {key: value for key, value in extras.items() if value}
    return {"role": message.role, "content": message.content, **given}
