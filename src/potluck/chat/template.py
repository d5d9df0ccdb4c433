"""Runs a model's chat template in a sandbox, and probes what it supports.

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

from potluck.chat.formats import HERMES, ToolCallFormat, format_of
from potluck.chat.protocol import check_prompt
from potluck.core.errors import BadModelError, InvalidRequestError, PotluckError

_MAX_MESSAGE_CHARS = 500
# A base model has no template; it is given a plain transcript to continue.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

# The probes are made of these.
_ANY_DAY = datetime(2000, 1, 1)
_USER = {"role": "user", "content": "Hello"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key"}},
    "required": ["key"],
}
_FUNCTION = {"name": "look", "description": "probe-tool", "parameters": _PARAMETERS}


class ChatTemplate:
    """A compiled Jinja template, with the variables and filters that transformers gives one."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.source = source or _TRANSCRIPT
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, bos_token=bos, eos_token=eos)
        with _template_errors():
            self._template = environment.from_string(self.source)

    def render(self, messages: list[dict[str, Any]], now: datetime, /, **variables: object) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        parts, length = [], 0
        with _template_errors():
            for part in self._template.generate(
                defaults | variables, messages=messages, strftime_now=now.strftime
            ):
                parts.append(part)
                check_prompt(length := length + len(part))
        return "".join(parts)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks text for training and adds nothing to a prompt."""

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
def _template_errors() -> Iterator[None]:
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


@dataclass(frozen=True)
class Capabilities:
    """Which parts of a conversation a template renders. `prompt.py` writes the rest as text."""

    format: ToolCallFormat
    system: bool  # It renders a system message that comes first.
    late_system: bool  # It renders one that comes later.
    tools: bool = False
    calls: bool = False
    several_calls: bool = False  # It renders several calls in one message.
    results: bool = False
    text_arguments: bool = False  # It wants arguments as JSON text, not as an object.
    null_content: bool = False  # It wants no content beside calls.


def capabilities_of(template: ChatTemplate) -> Capabilities:
    """Renders small conversations, and looks for each one's probe strings in the result."""

    def render(*messages: dict[str, Any], tools: object = None) -> str:
        try:
            return template.render(list(messages), _ANY_DAY, tools=tools)
        except PotluckError:
            return ""

    def render_calls(count: int, text: bool, null: bool) -> str:
        return render(_USER, *_probe_calls(count, text, null), tools=tools)

    def shows_arguments(text: str) -> bool:
        return "probe-0" in text and "'probe-0'" not in text  # Python's repr isn't JSON.

    tools = [{"type": "function", "function": _FUNCTION}]
    # A template that is only for tools may fail without them.
    needed = None if render(_USER) else tools
    system = "probe-system" in render(_SYSTEM, _USER, tools=needed)
    reply = {"role": "assistant", "content": "Hi"}
    late_system = "probe-system" in render(_USER, reply, _SYSTEM, _USER, tools=needed)

    # A style is whether arguments are given as text, and whether content is None beside calls.
    styles = [(text, null) for text in (False, True) for null in (False, True)]
    tried = {style: render_calls(1, *style) for style in styles}
    working = [style for style in styles if shows_arguments(tried[style])]
    # The wrong kind of content renders as "None", or as a second turn.
    style = min(working, key=lambda style: (style[0], len(tried[style])), default=styles[0])
    listed = render(_USER, tools=tools)
    format = format_of(template.source + listed + tried[style])
    if format is None:
        return Capabilities(HERMES, system, late_system)
    lists_tools = "probe-tool" in listed
    return Capabilities(
        format,
        system,
        late_system,
        tools=lists_tools,
        calls=bool(working),
        several_calls="probe-1" in render_calls(2, *style),
        results=(lists_tools or bool(working)) and "probe-result" in tried[style],
        text_arguments=style[0],
        null_content=style[1],
    )


def _probe_calls(count: int, text: bool, null: bool) -> list[dict[str, Any]]:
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
