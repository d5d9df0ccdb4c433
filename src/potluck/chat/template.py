"""A model's own chat template, in a sandbox.

The sandbox keeps a template from Python's objects. It doesn't bound time or memory, which is why a
node renders templates in a child process.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from potluck.chat.formats import HERMES, format_of
from potluck.chat.formats.format import ToolCallFormat
from potluck.chat.protocol import check_prompt
from potluck.core.errors import BadModelError, InvalidRequestError, PotluckError

_MAX_MESSAGE_CHARS = 500
# A base model has no template; it is given a plain transcript to continue.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


class ChatTemplate:
    """Follows the conventions that templates are written for: those of transformers."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.source = source or _TRANSCRIPT
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Marker]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, bos_token=bos, eos_token=eos)
        with _blamed():
            self._template = environment.from_string(self.source)

    def render(self, messages: list[dict[str, Any]], now: datetime, **variables: object) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        parts, length = [], 0
        with _blamed():
            for part in self._template.generate(
                usual | variables, messages=messages, strftime_now=now.strftime
            ):
                parts.append(part)
                check_prompt(length := length + len(part))
        return "".join(parts)


class _Marker(Extension):
    """`{% generation %}` marks answers for training, and adds nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable.

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise InvalidRequestError(
        f"The model's chat template refuses these messages: {_brief(message)}"
    )


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except (InvalidRequestError, MemoryError):
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise BadModelError(
            f"The model's chat template doesn't work ({_brief(error)}). "
            "Use another copy of the model."
        ) from error


def _brief(message: object) -> str:
    return str(message)[:_MAX_MESSAGE_CHARS]


# JOINED: What a template can show, found by giving it small conversations.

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
class Capabilities:
    format: ToolCallFormat
    system: bool  # It shows a system message that comes first.
    late_system: bool  # And one that doesn't.
    tools: bool = False
    calls: bool = False
    several_calls: bool = False  # In one message.
    results: bool = False
    text_arguments: bool = False  # It wants arguments as JSON text, not as an object.
    null_content: bool = False  # It wants no content beside calls.


def capabilities_of(template: ChatTemplate) -> Capabilities:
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
        return Capabilities(HERMES, system, late_system)
    lists_tools = "probe-tool" in listed
    return Capabilities(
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
