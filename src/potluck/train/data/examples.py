"""What a record means: a text, or a conversation.

Conversations may be written as OpenAI, Anthropic or ShareGPT write them, or as a prompt and a
completion. All become the messages that serving uses.
"""

import io
import json
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from potluck.core.requests import Message, Tool, ToolCall
from potluck.train.data import fields as names
from potluck.train.data import records
from potluck.train.data.choices import choices_text
from potluck.train.data.fields import (
    MAP_THEM,
    SHAPES,
    TEXT,
    Account,
    Fields,
    Joined,
    fields_of,
    is_message,
    listed,
)
from potluck.train.data.readers import Reading
from potluck.train.data.records import BadRow, Passage, Record, Unsupported, parsed, trimmed

_MAX_MESSAGES = 1000

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_BY_NAME = {name: role for role, names in _ROLES.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")
# Trainers' ways to say whether a message is learnt, each with the value that says it isn't.
_NOT_LEARNT = dict.fromkeys(
    ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"), False
) | {"mask": True, "masked": True}
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Chat(Struct, frozen=True):
    """A conversation, and which of its messages the model learns to write."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    answers: tuple[int, ...]  # The indexes of the messages to learn.

    def text(self) -> str:
        """Everything in it as JSON, to be measured, checked and hashed."""
        return json.dumps(msgspec.to_builtins(self), ensure_ascii=False)


def examples_of(record: Record, reading: Reading, account: Account) -> Iterator[Passage | Chat]:
    """Gives a chat, a text's passages, or nothing for an empty row. Raises BadRow."""
    value = record.value
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Passage):
        yield value
        return
    try:
        example = _meaning(value, reading, account)
        whole = example if isinstance(example, str) else example.text()
    except RecursionError:
        raise BadRow("it nests too deeply. Flatten it.") from None
    if len(whole) > records.MAX_ROW_CHARS:
        raise records.too_long(record.where)
    records.check_characters(whole)
    if isinstance(example, Chat):
        yield example
    else:
        yield from records.passages(io.StringIO(example), indented=not reading.as_released)


def _meaning(value: object, reading: Reading, account: Account) -> str | Chat:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        numbered = {str(index): cell for index, cell in enumerate(value)}
        value = numbered if reading.columns.numbered else {"messages": value}
    if not isinstance(value, dict):
        raise BadRow(f"it is {json.dumps(value)[:40]}, not an object with {SHAPES}.")
    row = Fields(value)
    row.join_lettered_choices(reading.columns)
    row.map(reading.columns)
    if reading.as_released:
        row.keep_released()
    halves = bool(_prompts(row)) + bool(row.first(*names.COMPLETIONS))
    if halves == 2 or row.first(*names.MESSAGES) or _are_messages(row.values.get("completion")):
        example: str | Chat = _chat_of(row, reading.as_released)
    elif TEXT in row:
        example = _text_of(row.take(TEXT, meaning=TEXT))
    elif all(name in row for name in names.PREFERENCES):
        is_whole = isinstance(row.values["chosen"], str) and not _prompts(row)
        raise _preference_data("text=chosen" if is_whole else "completion=chosen")
    elif len(row.values) > halves and not reading.columns.is_row(row.without_choices(value)):
        raise BadRow(f"it needs {SHAPES}, but has {listed(value)}. {MAP_THEM}")
    elif halves:
        lacking = "completion" if _prompts(row) else "prompt"
        raise BadRow(f"its {lacking} is empty or missing. Fill it in, or remove the row.")
    else:
        example = ""
    account.add(row)
    return example


def _preference_data(columns: str) -> Unsupported:
    return Unsupported(
        "it has `chosen` and `rejected`, so this is preference data, as for DPO, which Potluck "
        f"can't train on. To learn only the chosen answers, add --columns {columns}."
    )


def _prompts(row: Fields) -> list[str]:
    """The fields that make up the user's message, in order."""
    prompts = [name for name in names.PROMPTS if name in row]
    if not prompts and (last := row.first("input", *names.LAST_PROMPTS)):
        prompts = [last]
    contexts = [name for name in names.CONTEXTS if name in row and name not in prompts]
    return prompts + contexts if prompts else []


def _pair(row: Fields, as_released: bool) -> list[Any]:
    """The messages of a row that has a prompt and a completion."""
    trim = str.strip if as_released else trimmed
    answer = row.take(*names.COMPLETIONS, meaning="completion")
    answered = [answer] if is_message(answer) else answer
    if not _are_messages(answered):
        answered = [{"role": "assistant", "content": trim(_text_of(answered))}]
    if not (prompts := _prompts(row)):
        return list(answered)
    if _are_messages(row.values[prompts[0]]):
        asked = row.take(prompts[0], meaning="prompt")
    else:
        parts = {name: row.take(name, meaning="prompt") for name in prompts}
        parts |= {name: choices_text(parts[name], answer) for name in names.CHOICES if name in row}
        texts = {name: trim(_prompt_text(part)) for name, part in parts.items()}
        # Some data sets keep the parts of a prompt beside the whole.
        whole = texts.get("prompt", "")
        kept = [
            text
            for name, text in texts.items()
            if name == "prompt" or name in names.CONTEXTS or text not in whole
        ]
        asked = [{"role": "user", "content": "\n\n".join(kept)}]
    if answered[:1] == asked[:1]:  # A chosen answer often comes with its prompt.
        return list(answered)
    return [*(turn | {"weight": 0} for turn in asked), *answered]


def _prompt_text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(choice, str) for choice in value):
        return "\n".join(value)
    if isinstance(value, Joined):
        return "\n\n".join(trimmed(_prompt_text(part)) for part in value)
    return _text_of(value)


def _history(row: Fields) -> Iterator[Any]:
    """Earlier messages, or pairs of a prompt and an answer as LLaMA-Factory has, and learns."""
    for turn in _listed(row, *names.HISTORIES):
        if isinstance(turn, list) and len(turn) == 2:
            yield {"role": "user", "content": turn[0]}
            yield {"role": "assistant", "content": turn[1]}
        else:
            yield turn


def _check_kind(row: Fields) -> None:
    if name := row.first(*names.MEDIA):
        raise Unsupported(
            f"it has `{name}`, and only text can be trained on. If the text makes sense alone, "
            f"add --columns {name}= to ignore that field."
        )
    for name in names.VERDICTS:
        if (good := _truth(row.values.get(name))) is False:
            raise BadRow(
                f"its `{name}` is {str(row.values[name]).lower()}, which marks a bad answer in "
                "preference data, as for KTO. Add --skip-bad-rows to learn only the good ones, or "
                f"--columns {name}= if it means something else."
            )
        if good:
            row.take(name, meaning="label")


def _truth(value: object) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def _are_messages(value: object) -> bool:
    return isinstance(value, list) and all(map(is_message, value))


def _listed(row: Fields, *choices: str) -> list[Any]:
    """The list in the first of these fields, which a table's cell holds as JSON."""
    value, name = row.take(*choices, meaning=choices[0]) or [], row.first(*choices)
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except ValueError as error:
            raise BadRow(f"its `{name}` isn't JSON ({error}). Write it as a JSON list.") from None
    if not isinstance(value, list):
        raise BadRow(f"its `{name}` isn't a list. Put it in square brackets.")
    return value


def _chat_of(row: Fields, as_released: bool) -> Chat:
    _check_kind(row)
    system = row.take(*names.SYSTEMS, meaning="system")
    turns = [*([{"role": "system", "content": system}] if system else []), *_history(row)]
    turns += (
        _listed(row, *names.MESSAGES) if row.first(*names.MESSAGES) else _pair(row, as_released)
    )
    if len(turns) > _MAX_MESSAGES:
        raise BadRow(f"it has over {_MAX_MESSAGES:,} messages. Split it into rows.")
    messages: list[Message] = []
    answers = []
    for number, turn in enumerate(turns, 1):
        try:
            row.inner.append(fields := Fields(_object(turn, "it"), "a message's "))
            messages += _messages(fields)
        except BadRow as error:
            raise BadRow(f"in message {number}, {error}") from None
        marks = [name for name in _NOT_LEARNT if _truth(fields.values.get(name)) is not None]
        marks = [name for name in marks if name == "weight" or not as_released]
        unlearnt = [name for name in marks if _truth(fields.take(name)) == _NOT_LEARNT[name]]
        # A greeting that opens the conversation answers nothing.
        if messages[-1].role == "assistant" and not unlearnt and len(messages) > 1:
            if not (messages[-1].content or messages[-1].tool_calls):
                raise BadRow(f"message {number} is an empty answer. Fill it in, or remove it.")
            answers.append(len(messages) - 1)
    # The conversation is only the prompt, as LLaMA-Factory writes preference data.
    asking = len(messages) - 1 not in answers and row.first(*names.MESSAGES)
    if asking and all(name in row for name in names.PREFERENCES):
        raise _preference_data(f"prompt={asking},completion=chosen")
    if not answers:
        raise BadRow("it has no answer to learn. Add an assistant's message after the user's.")
    # Some data sets have a switch of that name, and some repeat what the answer holds.
    reasons = [name for name in names.REASONINGS if _is_prose(row.values.get(name))]
    if reasons and not (last := messages[answers[-1]]).reasoning:
        reasoning = row.take(*reasons, meaning="reasoning").strip()
        if reasoning not in last.content:
            messages[answers[-1]] = msgspec.structs.replace(last, reasoning=reasoning)
    return Chat(tuple(messages), tuple(map(_tool, _listed(row, "tools"))), tuple(answers))


def _is_prose(value: object) -> bool:
    return isinstance(value, str) and value.lower() not in ("on", "off", "true", "false")


def _text_of(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | date | time | timedelta) and value == value:
        return str(value)  # It isn't NaN, which is unequal to itself.
    if isinstance(value, Joined):
        return "\n\n".join(trimmed(_text_of(part)) for part in value)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "\n".join(map(_part_text, value))
    raise BadRow(
        f"{str(value)[:40]} stands where text should. Make it one string, or name a part of it, "
        "as in --columns completion=answers.text.0."
    )


def _part_text(part: dict[str, Any]) -> str:
    fields = fields_of(part)
    if fields.get("type", "text") not in _TEXT_PARTS or not fields.keys() & {"type", "text"}:
        kind = str(fields.get("type", "an object"))[:40]
        raise BadRow(f"a part is {kind}, and only text can be trained on. Remove it.")
    return _text_of(fields.get("text", ""))


def _messages(fields: Fields) -> Iterator[Message]:
    """Gives one message, after one more for each tool result among its parts."""
    named = str(fields.take("role", "from")).strip().lower()
    if (role := _ROLE_BY_NAME.get(named)) is None:
        raise BadRow(f"the role is {named[:40]!r}. Use system, user, assistant or tool.")
    content = fields.take("content", "value", "text", "parts")
    reasoning = _text_of(fields.take("reasoning_content", "reasoning", "thinking"))
    calls = fields.take("tool_calls", "function_call")
    if named == "function_call":
        content, calls = "", content
    calls = parsed(calls) if calls else []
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
                    id = str(_first(part, "tool_use_id")) or None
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
        id, name = (str(fields.take(name)) or None for name in ("tool_call_id", "name"))
        yield Message(role, text, tool_call_id=id, name=name)
    else:
        yield Message(role, text, reasoning, tuple(map(_call, calls)))


def _call(value: object) -> ToolCall:
    function = _function(value, "a tool call")
    arguments = parsed(_first(function, "arguments", "input") or {})
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments aren't a JSON object. Correct them.")
    return ToolCall(str(function.get("id", "")), function["name"], _json(arguments))


def _tool(value: object) -> Tool:
    function = _function(value, "a tool")
    parameters = parsed(_first(function, "parameters", "input_schema") or {})
    if not isinstance(parameters, dict):
        raise BadRow("a tool's parameters aren't a JSON Schema. Correct them.")
    return Tool(function["name"], _text_of(function.get("description", "")), parameters)


def _function(value: object, what: str) -> dict[str, Any]:
    outer = _object(parsed(value), what)
    function = outer | _object(outer.get("function", {}), what)
    if not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has no name. Give it one.")
    return function


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {str(value)[:40]!r}, not an object. Correct it.")
    return fields_of(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), "")
