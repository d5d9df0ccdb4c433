"""Probes which parts of a conversation a chat template renders, and in which form."""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from potluck.chat import learning
from potluck.chat.formats import HERMES, ToolCallFormat, known_format
from potluck.chat.protocol import ReasoningTags, reasoning_tags_of
from potluck.chat.template import ChatTemplate
from potluck.core.errors import PotluckError
from potluck.core.requests import Tool

Entry = dict[str, Any]  # A message, as a template takes it.

_ANY_DAY = datetime(2000, 1, 1)
_USER = {"role": "user", "content": "probe-user"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_ONE = {"probe_one": "probe-first"}


@dataclass(frozen=True)
class Capabilities:
    """Which parts of a conversation a template renders. `prompt.py` writes the rest as text."""

    format: ToolCallFormat
    tags: ReasoningTags | None
    user_turn: str  # One, rendered. A marker that is in it can end a turn or begin one.
    system: bool  # It renders a system message that comes first.
    late_system: bool  # It renders one that comes later.
    needs_reasoning: bool  # It refuses an assistant's message that lacks the field.
    tools: bool = False
    calls: bool = False
    several_calls: bool = False  # It renders several calls in one message.
    results: bool = False
    text_arguments: bool = False  # It wants arguments as JSON text, not as an object.
    null_content: bool = False  # It wants no content beside calls.


def signature(tool: Tool) -> Entry:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def reasoning_fields(reasoning: str, *, beside_text_and_calls: bool = False) -> Entry:
    """Templates differ in what they call it. gpt-oss refuses `thinking` with text and calls."""
    names = ("reasoning_content", "reasoning", *["thinking"] * (not beside_text_and_calls))
    return dict.fromkeys(names, reasoning)


def capabilities_of(template: ChatTemplate) -> Capabilities:
    """Renders small conversations, and looks for each one's probe strings in the result."""
    tools = [signature(learning.TOOL)]

    def render(*messages: Entry, **variables: object) -> str:
        try:
            return template.render(list(messages), _ANY_DAY, **variables)
        except PotluckError:
            return ""

    def after_user(*messages: Entry) -> str:
        switches = dict.fromkeys(("enable_thinking", "thinking"), True)
        text = render(_USER, *messages, tools=tools, add_generation_prompt=not messages, **switches)
        return text.partition(_USER["content"])[2].partition("probe-next")[0]

    # A template that is only for tools may fail without them.
    needed = None if render(_USER) else tools
    reply = {"role": "assistant", "content": learning.TEXT}
    unreasoned = reply | {"reasoning_content": ""}
    needs_reasoning = not after_user(reply) and bool(after_user(unreasoned))
    reply = unreasoned if needs_reasoning else reply

    def calling(style: tuple[bool, bool], each: list[Entry], ids: str) -> Entry:
        """A style is whether arguments are given as text, and whether content is None."""
        calls = [
            {
                "id": ids.format(name=learning.TOOL.name, number=number),
                "type": "function",
                "function": {
                    "name": learning.TOOL.name,
                    "arguments": json.dumps(arguments) if style[0] else arguments,
                },
            }
            for number, arguments in enumerate(each)
        ]
        return reply | {"content": None if style[1] else "", "tool_calls": calls}

    def with_results(style: tuple[bool, bool], *each: Entry) -> str:
        turn = calling(style, list(each), learning.SHORT_IDS)
        result = {"role": "tool", "content": "probe-result", "name": learning.TOOL.name}
        results = (result | {"tool_call_id": call["id"]} for call in turn["tool_calls"])
        return render(_USER, turn, *results, tools=tools)

    styles = [(text, null) for text in (False, True) for null in (False, True)]
    tried = {style: with_results(style, _ONE) for style in styles}
    # A dict that is printed as Python prints it, or JSON that is quoted again, is the wrong style.
    wrong = (str(_ONE), '\\"probe-first')
    working = [
        style
        for style, text in tried.items()
        if "probe-first" in text and not any(each in text for each in wrong)
    ]
    # The wrong kind of content renders as "None", or as a second turn.
    style = min(working, key=lambda style: (style[0], len(tried[style])), default=styles[0])
    reasoning = reasoning_fields(learning.REASONING)
    turns = learning.Turns(
        prompt=after_user(),
        plain=after_user(reply),
        earlier=after_user(reply, {"role": "user", "content": "probe-next"}),
        reasoned=after_user(reply | reasoning),
        reasoned_call=after_user(calling(style, [_ONE], learning.SHORT_IDS) | reasoning),
        calls=lambda each, ids: after_user(calling(style, each, ids)),
    )
    listed = render(_USER, tools=tools)
    format = known_format(template.source + listed + tried[style])
    tags = None if format and format.is_harmony else learning.learn_reasoning(turns)
    tags = tags or reasoning_tags_of(template.source)
    format = format or (learning.learn_calls(turns, tags) if working else None)
    found = partial(
        Capabilities,
        tags=tags,
        user_turn=render(_USER, tools=needed, add_generation_prompt=False),
        system="probe-system" in render(_SYSTEM, _USER, tools=needed),
        late_system="probe-system" in render(_USER, reply, _SYSTEM, _USER, tools=needed),
        needs_reasoning=needs_reasoning,
    )
    lists_tools = learning.TOOL.description in listed
    if format is None and not (lists_tools and not working and "<tool_call>" in listed):
        return found(HERMES)
    return found(
        format or HERMES,
        tools=lists_tools,
        calls=bool(working),
        several_calls="probe-other" in with_results(style, _ONE, {"probe_one": "probe-other"}),
        results=(lists_tools or bool(working)) and "probe-result" in tried[style],
        text_arguments=style[0],
        null_content=style[1],
    )
