"""What a template can show, found by giving it small conversations."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from potluck.chat.formats import HERMES, format_of
from potluck.chat.formats.format import Format
from potluck.chat.template import ChatTemplate
from potluck.core.errors import PotluckError

_ANY_DAY = datetime(2000, 1, 1)
_USER = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
_FUNCTION = {"name": "look", "description": "probe-tool", "parameters": _PARAMETERS}


@dataclass(frozen=True)
class Abilities:
    format: Format
    system: bool  # It shows a system message that comes first.
    late_system: bool  # And one that doesn't.
    tools: bool = False
    calls: bool = False
    several_calls: bool = False  # In one message.
    results: bool = False
    text_arguments: bool = False  # It wants arguments as JSON text, not as an object.
    null_content: bool = False  # It wants no content beside calls.


def abilities_of(template: ChatTemplate) -> Abilities:
    def show(*messages: dict[str, Any], tools: object = None) -> str:
        try:
            return template.render(list(messages), _ANY_DAY, tools=tools)
        except PotluckError:
            return ""

    def show_calls(count: int, text: bool, null: bool) -> str:
        return show(_USER, *_calls(count, text, null), tools=tools)

    def shows_arguments(shown: str) -> bool:
        return "probe-0" in shown and "'probe-0'" not in shown  # Not as Python prints them.

    tools = [{"type": "function", "function": _FUNCTION}]
    # A template that is only for tools may fail without them.
    needed = None if show(_USER) else tools
    system = "probe-system" in show(_SYSTEM, _USER, tools=needed)
    reply = {"role": "assistant", "content": "Hi"}
    late_system = "probe-system" in show(_USER, reply, _SYSTEM, _USER, tools=needed)

    ways = [(text, null) for text in (False, True) for null in (False, True)]
    tried = {way: show_calls(1, *way) for way in ways}
    working = [way for way in ways if shows_arguments(tried[way])]
    # The wrong kind of content shows as "None", or as a second turn.
    way = min(working, key=lambda way: (way[0], len(tried[way])), default=ways[0])
    listed = show(_USER, tools=tools)
    format = format_of(template.source + listed + tried[way])
    if format is None:
        return Abilities(HERMES, system, late_system)
    lists_tools = "probe-tool" in listed
    return Abilities(
        format,
        system,
        late_system,
        tools=lists_tools,
        calls=bool(working),
        several_calls="probe-1" in show_calls(2, *way),
        results=(lists_tools or bool(working)) and "probe-result" in tried[way],
        text_arguments=way[0],
        null_content=way[1],
    )


def _calls(count: int, text: bool, null: bool) -> list[dict[str, Any]]:
    calls, results = [], []
    for number in range(count):
        id, value = f"call{number:05}", f"probe-{number}"
        arguments = f'{{"key": "{value}"}}' if text else {"key": value}
        function = {"name": "look", "arguments": arguments}
        calls.append({"id": id, "type": "function", "function": function})
        results.append(
            {"role": "tool", "content": "probe-result", "tool_call_id": id, "name": "look"}
        )
    return [{"role": "assistant", "content": None if null else "", "tool_calls": calls}, *results]
