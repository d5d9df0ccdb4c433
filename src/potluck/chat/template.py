"""Runs a model's chat template in a sandbox.

The sandbox keeps a template from Python's objects. It doesn't bound time or memory, which is why a
node renders templates in a child process.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from potluck.chat.protocol import check_prompt
from potluck.core.errors import BadModelError, InvalidRequestError, PotluckError

_MAX_MESSAGE_CHARS = 500
# A base model has no template; it is given a plain transcript to continue.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


class ChatTemplate:
    """A compiled Jinja template, with the variables and filters that transformers gives one."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.source = source or _TRANSCRIPT
        environment = SandboxedEnvironment(  # Templates written for llama.cpp change lists.
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, bos_token=bos, eos_token=eos)
        with _template_errors():
            self._template = environment.from_string(self.source)
        # Some vision models' templates show only content that is a list of parts.
        self._takes_parts = False
        if not self._shows_content():
            self._takes_parts = True
            self._takes_parts = self._shows_content()

    def _shows_content(self) -> bool:
        with suppress(PotluckError):
            return "probe" in self.render([{"role": "user", "content": "probe"}], datetime.now())
        return False

    def render(self, messages: list[dict[str, Any]], now: datetime, /, **variables: object) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        parts, length = [], 0
        with _template_errors():
            given: dict[str, Any] = deepcopy(defaults | variables | {"messages": messages})
            for message in given["messages"] if self._takes_parts else ():
                message["content"] = [{"type": "text", "text": message["content"] or ""}]
            for part in self._template.generate(given, strftime_now=now.strftime):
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
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **layout)


def _listed(value: object) -> list[object]:
    """In llama.cpp, the filters `map` and `select` give lists."""
    if not isinstance(value, Iterator):
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return list(value)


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
