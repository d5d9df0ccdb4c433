"""Rendering a conversation with a model's own chat template, in a sandbox."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import Message

MAX_TEMPLATE_CHARS = 1 << 18
MAX_PROMPT_CHARS = 1 << 23

# A base model has no template; it is given a plain transcript to continue.
_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n"
    "{% endfor %}Assistant:"
)


class ChatTemplate:
    """Follows the conventions that templates are written for: those of transformers."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        if source and len(source) > MAX_TEMPLATE_CHARS:
            raise BadModelError(
                f"The model's chat template is over {MAX_TEMPLATE_CHARS:,} characters long. "
                "Use another copy of the model."
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Marker]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, bos_token=bos, eos_token=eos)
        try:
            self._template = environment.from_string(source or _TRANSCRIPT)
        except (jinja2.TemplateError, RecursionError) as error:
            raise _broken(error) from error

    def render(self, messages: Sequence[Message], now: datetime) -> str:
        parts, length = [], 0
        try:
            for part in self._template.generate(
                messages=[{"role": m.role, "content": m.content} for m in messages],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                strftime_now=now.strftime,
            ):
                parts.append(part)
                length += len(part)
                if length > MAX_PROMPT_CHARS:
                    raise InvalidRequestError(
                        f"The prompt is over {MAX_PROMPT_CHARS:,} characters long. Shorten it."
                    )
        except InvalidRequestError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _broken(error) from error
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
    raise InvalidRequestError(f"The model's chat template refuses these messages: {message}")


def _broken(error: Exception) -> BadModelError:
    return BadModelError(
        f"The model's chat template doesn't work ({error}). Use another copy of the model."
    )
