"""A request's messages as a template takes them. What it can't show itself is written out."""

import json
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import Any

from msgspec.structs import replace

from potluck.chat.abilities import Abilities
from potluck.core.requests import Message, Tool, ToolCall


def for_template(
    messages: Sequence[Message], tools: Sequence[Tool], can: Abilities
) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
    """The template's `messages` and `tools`."""
    turns = list(_linked(messages, can))
    if can.calls and not can.several_calls:
        turns = list(_one_call_each(turns))
    if tools and not can.tools:
        turns = _with_instructions(turns, _describe(tools, can))
    entries = [_entry(turn, can) for turn in _in_known_roles(turns, can)]
    return entries, [_signature(tool) for tool in tools] if tools and can.tools else None


def _linked(messages: Sequence[Message], can: Abilities) -> Iterator[Message]:
    """Gives every result the id and the name of its call. A dialect may have only one, or none."""
    numbers = count()
    waiting: list[tuple[str, ToolCall]] = []  # With the id that the client knows.
    for message in messages:
        if message.tool_calls:
            waiting = []
            for call in message.tool_calls:
                number, ids = next(numbers), can.format.ids
                id = ids.convert(call.name, number) if ids else call.id or f"call_{number}"
                waiting.append((call.id, replace(call, id=id)))
            message = replace(message, tool_calls=tuple(call for _, call in waiting))
        elif message.role == "tool" and waiting:
            ranks = [(id != message.tool_call_id, c.name != message.name) for id, c in waiting]
            _, call = waiting.pop(ranks.index(min(ranks)))
            message = replace(message, tool_call_id=call.id, name=call.name)
        yield message


def _one_call_each(turns: list[Message]) -> Iterator[Message]:
    """Several calls become a turn each, followed by its result."""
    index = 0
    while index < len(turns):
        turn, first = turns[index], index + 1
        index = first
        if len(turn.tool_calls) < 2:
            yield turn
            continue
        while index < len(turns) and turns[index].role == "tool":
            index += 1
        results = turns[first:index]
        for call in turn.tool_calls:
            yield replace(turn, tool_calls=(call,))
            turn = Message("assistant", "")
            if result := next((one for one in results if one.tool_call_id == call.id), None):
                results.remove(result)
                yield result
        yield from results


def _with_instructions(turns: list[Message], text: str) -> list[Message]:
    if turns[0].role != "system":
        return [Message("system", text), *turns]
    return [Message("system", f"{turns[0].content}\n\n{text}"), *turns[1:]]


def _describe(tools: Sequence[Tool], can: Abilities) -> str:
    listed = "\n".join(json.dumps(_signature(t)["function"], ensure_ascii=False) for t in tools)
    example = can.format.write([("tool_name", {"parameter_name": "value"})])
    return (
        f"You can use these tools:\n{listed}\n\n"
        f"To use one, write a call in exactly this form, and then wait for its result:\n{example}\n"
        "If you need no tool, answer as usual."
    )


def _in_known_roles(turns: list[Message], can: Abilities) -> Iterator[Message]:
    """What has no role of its own joins the user's turn, so that turns still alternate."""
    opening = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    if can.system and opening and not can.late_system:
        yield Message("system", "\n\n".join(opening))
        turns = turns[len(opening) :]
    run: list[Message] = []
    for turn in turns:
        is_result = turn.role == "tool" and not can.results
        if is_result or turn.role == "user" or (turn.role == "system" and not can.late_system):
            run.append(turn)
        else:
            yield from _as_user(run)
            run = []
            yield turn
    yield from _as_user(run)


def _as_user(run: list[Message]) -> list[Message]:
    if all(turn.role == "user" for turn in run):
        return run
    texts = (
        f"<tool_response>\n{turn.content}\n</tool_response>"
        if turn.role == "tool"
        else turn.content
        for turn in run
    )
    return [Message("user", "\n\n".join(texts))]


def _entry(turn: Message, can: Abilities) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.role == "tool":
        entry |= {"tool_call_id": turn.tool_call_id or "", "name": turn.name or ""}
    if turn.reasoning:
        entry["reasoning_content"] = turn.reasoning
        if not (turn.content and turn.tool_calls):  # gpt-oss refuses all three together.
            entry["thinking"] = turn.reasoning
    if turn.tool_calls and can.calls:
        entry["tool_calls"] = [_call(call, can) for call in turn.tool_calls]
        entry["content"] = None if can.null_content else turn.content
    elif turn.tool_calls:
        written = can.format.write([(call.name, _arguments(call)) for call in turn.tool_calls])
        entry["content"] = f"{turn.content}\n{written}" if turn.content else written
    return entry


def _call(call: ToolCall, can: Abilities) -> dict[str, Any]:
    arguments = (call.arguments or "{}") if can.text_arguments else _arguments(call)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _arguments(call: ToolCall) -> dict[str, Any]:
    """A call that was cut short comes back in the history, and mustn't end the conversation."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}


def _signature(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
