"""From a request and a model's templates to the text that the model continues."""

import dataclasses
from datetime import datetime
from functools import lru_cache

from msgspec.structs import replace

from potluck.chat.abilities import Abilities, abilities_of
from potluck.chat.conversation import for_template
from potluck.chat.formats import HARMONY
from potluck.chat.grammar import grammar_for
from potluck.chat.job import Prompt, RenderRequest
from potluck.chat.style import Style, Thinking, thinking_of
from potluck.chat.template import ChatTemplate
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import ChatRequest

# Put after a prefill, to find where it ends in what the template makes of it.
_END_OF_PREFILL = "\ue000end of prefill\ue000"


def compose(job: RenderRequest) -> Prompt:
    request = job.request
    if request.prompt is not None:
        return Prompt(request.prompt, None, grammar_for(request, None))
    if not request.messages:
        raise InvalidRequestError("There are no messages. Send at least one.")
    last = request.messages[-1]
    if request.prefill and not last.content and len(request.messages) > 1 and not last.tool_calls:
        request = replace(request, messages=request.messages[:-1], prefill=False)
    template, can, thinking = _chosen(job)
    if request.prefill:
        return _prefilled(request, template, can, thinking, job.now)
    text = _render(request, template, can, job.now)
    style = Style(can.format.name, thinking)
    if thinking and text.rstrip().endswith(thinking.open):
        if request.think is False:  # The template has no switch of its own.
            text, style = f"{text}{thinking.close}\n\n", replace(style, start="text")
        else:
            style = replace(style, start="reasoning")
    elif thinking and can.format is not HARMONY and text.rstrip().endswith(thinking.close):
        style = replace(style, start="text")
    return Prompt(text, style, grammar_for(request, style))


def render(job: RenderRequest) -> str:
    """The template's text alone. With `prefill`, the last message is closed and nothing follows."""
    template, can, _ = _chosen(job)
    return _render(job.request, template, can, job.now)


def _chosen(job: RenderRequest) -> tuple[ChatTemplate, Abilities, Thinking | None]:
    templates = job.templates
    source = (templates.tool_use if _shows_tools(job.request) else None) or templates.default
    return _prepared(source, templates.bos, templates.eos)


@lru_cache(maxsize=16)
def _prepared(
    source: str | None, bos: str, eos: str
) -> tuple[ChatTemplate, Abilities, Thinking | None]:
    template = ChatTemplate(source, bos, eos)
    return template, abilities_of(template), thinking_of(template.source)


def _prefilled(
    request: ChatRequest,
    template: ChatTemplate,
    can: Abilities,
    thinking: Thinking | None,
    now: datetime,
) -> Prompt:
    *earlier, last = request.messages
    if last.tool_calls or request.schema is not None or request.tools.choice == "required":
        raise InvalidRequestError(
            "An answer that is already begun can't hold tool calls, or be held to a schema or a "
            "tool. Leave out the last assistant message."
        )
    marked = replace(last, content=last.content + _END_OF_PREFILL)
    shown = _render(replace(request, messages=(*earlier, marked)), template, can, now)
    text, found, _ = shown.rpartition(_END_OF_PREFILL)
    if not found:
        raise InvalidRequestError(
            "The model's chat template doesn't show a last assistant message. Leave it out."
        )
    style = Style(can.format.name, thinking, "text")
    if thinking and last.content.rfind(thinking.open) > last.content.rfind(thinking.close):
        style = replace(style, start="reasoning")
    return Prompt(text, style, None)


def _shows_tools(request: ChatRequest) -> bool:
    return bool(request.tools.offered) and request.tools.choice != "none"


def _render(request: ChatRequest, template: ChatTemplate, can: Abilities, now: datetime) -> str:
    offered = request.tools.offered if _shows_tools(request) else ()
    messages, tools = for_template(request.messages, offered, can)
    variables: dict[str, object] = {"tools": tools, "add_generation_prompt": not request.prefill}
    if request.think is not None:
        variables |= dict.fromkeys(("enable_thinking", "thinking"), bool(request.think))
    if isinstance(request.think, str):
        variables["reasoning_effort"] = request.think
    elif request.think is False and can.format is HARMONY:  # It can't be turned off.
        variables["reasoning_effort"] = "low"
    try:
        text = template.render(messages, now, **variables)
    except BadModelError:
        if not tools:
            raise
        # Templates that turn schemas into signatures trip over many a valid one.
        return _render(request, template, dataclasses.replace(can, tools=False), now)
    return text.encode(errors="replace").decode()  # JSON can carry half of a surrogate pair.
