"""What a record means: a text, or a conversation.

Conversations may be written as OpenAI, Anthropic or ShareGPT write them, or as a prompt and a
completion. All become the messages that serving uses.
"""

import io
import json
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from potluck.core.requests import Message, Tool, ToolCall
from potluck.train.data import records
from potluck.train.data.records import SHAPES, TEXT, BadRow, Passage, Record, fields_of

_MAX_MESSAGES = 1000

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_BY_NAME = {name: role for role, names in _ROLES.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")


class Chat(Struct, frozen=True):
    """A conversation, and which of its messages the model learns to write."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    answers: tuple[int, ...]  # The indexes of the messages to learn.

    def text(self) -> str:
        """Everything in it as JSON, to be measured, checked and hashed."""
        return json.dumps(msgspec.to_builtins(self), ensure_ascii=False)


def examples_of(record: Record) -> Iterator[Passage | Chat]:
    """Gives a chat, a text's passages, or nothing for an empty row. Raises BadRow."""
    value = record.value
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Passage):
        yield value
        return
    try:
        example = _meaning(value)
        whole = example if isinstance(example, str) else example.text()
    except RecursionError:
        raise BadRow("it nests too deeply. Flatten it.") from None
    if len(whole) > records.MAX_ROW_CHARS:
        raise records.too_long(record.where)
    records.check_characters(whole)
    if isinstance(example, Chat):
        yield example
    else:
        yield from records.passages(io.StringIO(example))


def _meaning(value: object) -> str | Chat:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return _chat_of(value, [])
    if not isinstance(value, dict):
        raise BadRow(f"it is {json.dumps(value)[:40]}, not an object with {SHAPES}.")
    row = fields_of(value)
    opening = [{"role": "system", "content": row["system"]}] if "system" in row else []
    messages, prompt, completion = (
        next((name for name in choices if name in row), None)
        for choices in (records.MESSAGES, records.PROMPTS, records.COMPLETIONS)
    )
    if messages:
        turns = _listed(row, messages)
    elif prompt and completion:
        asked = row[prompt]
        if not _are_messages(asked):
            more = [row[name] for name in records.CONTEXTS if name in row and name != prompt]
            text = "\n\n".join(_text_of(part).strip() for part in (asked, *more))
            asked = [{"role": "user", "content": text}]
        answered = row[completion]
        if not _are_messages(answered):
            answered = [{"role": "assistant", "content": _text_of(answered).strip()}]
        turns = [*(turn | {"weight": 0} for turn in asked), *answered]
    elif TEXT in row:
        return _text_of(row[TEXT])
    elif prompt or completion:
        lacking = "completion" if prompt else "prompt"
        raise BadRow(f"its {lacking} is empty or missing. Fill it in, or remove the row.")
    elif row and not records.is_row(value):
        raise BadRow(f"it needs {SHAPES}, but has {', '.join(row)[:200]}. Rename them.")
    else:
        return ""
    return _chat_of([*opening, *turns], _listed(row, "tools") if "tools" in row else [])


def _are_messages(value: object) -> bool:
    return isinstance(value, list) and all(map(records.is_message, value))


def _listed(row: dict[str, Any], name: str) -> list[Any]:
    """The list in this field, which a table's cell holds as JSON."""
    value = row[name]
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except ValueError as error:
            raise BadRow(f"its `{name}` isn't JSON ({error}). Write it as a JSON list.") from None
    if not isinstance(value, list):
        raise BadRow(f"its `{name}` isn't a list. Put it in square brackets.")
    return value


def _chat_of(turns: list[Any], tools: list[Any]) -> Chat:
    if len(turns) > _MAX_MESSAGES:
        raise BadRow(f"it has over {_MAX_MESSAGES:,} messages. Split it into rows.")
    messages: list[Message] = []
    answers = []
    for number, turn in enumerate(turns, 1):
        try:
            fields = _object(turn, "it")
            messages += _messages(fields)
        except BadRow as error:
            raise BadRow(f"in message {number}, {error}") from None
        # A greeting that opens the conversation answers nothing.
        if messages[-1].role == "assistant" and fields.get("weight") != 0 and len(messages) > 1:
            if not (messages[-1].content or messages[-1].tool_calls):
                raise BadRow(f"message {number} is an empty answer. Fill it in, or remove it.")
            answers.append(len(messages) - 1)
    if not answers:
        raise BadRow("it has no answer to learn. Add an assistant's message after the user's.")
    return Chat(tuple(messages), tuple(map(_tool, tools)), tuple(answers))


def _text_of(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | date | time) and value == value:  # Not NaN.
        return str(value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "\n".join(map(_part_text, value))
    raise BadRow(f"{str(value)[:40]} stands where text should. Make it one string.")


def _part_text(part: dict[str, Any]) -> str:
    fields = fields_of(part)
    if fields.get("type", "text") not in _TEXT_PARTS or not fields.keys() & {"type", "text"}:
        kind = str(fields.get("type", "an object"))[:40]
        raise BadRow(f"a part is {kind}, and only text can be trained on. Remove it.")
    return _text_of(fields.get("text", ""))


def _messages(fields: dict[str, Any]) -> Iterator[Message]:
    """Gives one message, after one more for each tool result among its parts."""
    named = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if (role := _ROLE_BY_NAME.get(named)) is None:
        raise BadRow(f"the role is {named[:40]!r}. Use system, user, assistant or tool.")
    content = _first(fields, "content", "value", "text", "parts")
    reasoning = _text_of(_first(fields, "reasoning_content", "reasoning", "thinking"))
    calls = _first(fields, "tool_calls", "function_call")
    if named == "function_call":
        content, calls = "", content
    calls = _parsed(calls) if calls else []
    calls = list(calls) if isinstance(calls, list) else [calls]
    if isinstance(content, list):
        texts, results = [], 0
        for part in content:
            part = {"text": part} if isinstance(part, str) else _object(part, "a part")
            match part.get("type"):
                case "tool_use":
                    calls.append(part)
                case "thinking":
                    reasoning += _text_of(part.get("thinking", ""))
                case "tool_result":
                    results += 1
                    id = _optional(part, "tool_use_id")
                    yield Message("tool", _text_of(part.get("content", "")), tool_call_id=id)
                case _:
                    texts.append(part)
        if results == len(content):
            return
        content = texts
    elif isinstance(content, dict) and role == "tool":
        content = _json(content)
    text = _text_of(content)
    if role == "user" and not text:
        raise BadRow("the content is empty or missing. Fill it in, or remove the message.")
    if role == "tool":
        id, name = _optional(fields, "tool_call_id"), _optional(fields, "name")
        yield Message(role, text, tool_call_id=id, name=name)
    else:
        yield Message(role, text, reasoning, tuple(map(_call, calls)))


def _call(value: object) -> ToolCall:
    function = _function(value, "a tool call")
    arguments = _parsed(_first(function, "arguments", "input") or {})
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments aren't a JSON object. Correct them.")
    return ToolCall(str(function.get("id", "")), function["name"], _json(arguments))


def _tool(value: object) -> Tool:
    function = _function(value, "a tool")
    parameters = _parsed(_first(function, "parameters", "input_schema") or {})
    if not isinstance(parameters, dict):
        raise BadRow("a tool's parameters aren't a JSON Schema. Correct them.")
    return Tool(function["name"], _text_of(function.get("description", "")), parameters)


def _function(value: object, what: str) -> dict[str, Any]:
    outer = _object(_parsed(value), what)
    function = outer | _object(outer.get("function", {}), what)
    if not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has no name. Give it one.")
    return function


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {str(value)[:40]!r}, not an object. Correct it.")
    return fields_of(value)


def _parsed(value: object) -> object:
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        return value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), "")


def _optional(fields: dict[str, Any], name: str) -> str | None:
    return str(fields[name]) if name in fields else None
