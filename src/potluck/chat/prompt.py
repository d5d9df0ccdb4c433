"""Renders a chat request as the text that the model continues.

Templates differ in what they support, so the messages are first adapted: any tools, calls or system
messages that the template would drop are written into the turns that it does render.
"""

import dataclasses
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import chain, count, product, takewhile
from typing import Any, get_args

from msgspec import convert, to_builtins
from msgspec.structs import replace

from potluck.chat.capabilities import Capabilities, capabilities_of, reasoning_fields, signature
from potluck.chat.controls import ControlTokens
from potluck.chat.grammar import grammar_for
from potluck.chat.protocol import ChatSyntax, Prompt, RenderRequest
from potluck.chat.template import ChatTemplate
from potluck.core.errors import BadModelError, InvalidRequestError, PotluckError
from potluck.core.requests import ChatRequest, Effort, Message, Tool, ToolCall, Tools

# This is appended to a message that is to be continued, to find its end in the rendered text.
_END_OF_MESSAGE = "\ue000end of message\ue000"


def build_prompt(inputs: RenderRequest) -> Prompt:
    request = inputs.request
    if request.prompt is not None:
        return Prompt(request.prompt, None, grammar_for(request, None))
    if not request.messages:
        raise InvalidRequestError("There are no messages. Send at least one.")
    last = request.messages[-1]
    if (
        request.continue_final_message
        and not last.content
        and len(request.messages) > 1
        and not last.tool_calls
    ):
        request = replace(request, messages=request.messages[:-1], continue_final_message=False)
    template, caps = _template_for(inputs)
    tags = caps.tags
    controls = ControlTokens(inputs.templates.controls)
    shown = _disguised(request, controls, caps)
    if request.continue_final_message:
        begun = _continuation(shown, template, caps, inputs.now)
        return replace(begun, text=controls.fenced(str(begun.text)))
    text = _render(shown, template, caps, inputs.now)
    if request.think is True and tags and text.rstrip().endswith(tags.close):
        text = _render(replace(shown, think="high"), template, caps, inputs.now)  # Its only switch.
    syntax = ChatSyntax(caps.format, tags)
    if tags and text.rstrip().endswith(tags.open):
        if request.think is False:  # The template has no switch of its own.
            text, syntax = f"{text}{tags.close}\n\n", replace(syntax, start="text")
        else:
            syntax = replace(syntax, start="reasoning")
    elif tags and not caps.format.is_harmony and text.rstrip().endswith(tags.close):
        syntax = replace(syntax, start="text")
    return Prompt(controls.fenced(text), syntax, grammar_for(request, syntax))


def _disguised(request: ChatRequest, controls: ControlTokens, caps: Capabilities) -> ChatRequest:
    """An assistant's text keeps the markers of reasoning and calls, which templates look for."""
    format, tags = caps.format, (caps.tags.open, caps.tags.close) if caps.tags else ()
    own = [each for each in (*format.openers, *format.markup, *tags) if each not in caps.user_turn]
    messages = []
    for message in request.messages:
        fields = controls.disguised(to_builtins(message))
        if message.role == "assistant" and not format.is_harmony:  # Its markers end turns.
            fields["content"] = controls.disguised(message.content, but=own)
        for call, given in zip(fields["tool_calls"], message.tool_calls, strict=True):
            parsed = _arguments(given)  # JSON's escapes can spell a control token too.
            if (marked := controls.disguised(parsed)) != parsed:
                call["arguments"] = json.dumps(marked, ensure_ascii=False)
        messages.append(convert(fields, Message))
    tools = convert(controls.disguised(to_builtins(request.tools)), Tools)
    variables = controls.disguised(request.template_variables)
    return replace(request, messages=tuple(messages), tools=tools, template_variables=variables)


def render(inputs: RenderRequest) -> str:
    """Renders the template without parsing hints or a grammar, for training.

    With `continue_final_message`, the last message is closed and no generation prompt follows.
    """
    template, caps = _template_for(inputs)
    return _render(inputs.request, template, caps, inputs.now)


def _template_for(inputs: RenderRequest) -> tuple[ChatTemplate, Capabilities]:
    templates = inputs.templates
    source = (templates.tool_use if _shows_tools(inputs.request) else None) or templates.default
    return _compiled(source, templates.bos, templates.eos)


@lru_cache(maxsize=16)
def _compiled(source: str | None, bos: str, eos: str) -> tuple[ChatTemplate, Capabilities]:
    template = ChatTemplate(source, bos, eos)
    return template, capabilities_of(template)


def _continuation(
    request: ChatRequest,
    template: ChatTemplate,
    caps: Capabilities,
    now: datetime,
) -> Prompt:
    tags = caps.tags
    *earlier, last = request.messages
    if last.tool_calls or request.schema is not None or request.tools.choice == "required":
        raise InvalidRequestError(
            "An answer that is already begun can't hold tool calls, or be held to a schema or a "
            "tool. Leave out the last assistant message."
        )
    marked = replace(last, content=last.content + _END_OF_MESSAGE)
    rendered = _render(replace(request, messages=(*earlier, marked)), template, caps, now)
    text, found, _ = rendered.rpartition(_END_OF_MESSAGE)
    if not found:
        raise InvalidRequestError(
            "The model's chat template doesn't show a last assistant message. Leave it out."
        )
    syntax = ChatSyntax(caps.format, tags, "text")
    if tags and last.content.rfind(tags.open) > last.content.rfind(tags.close):
        syntax = replace(syntax, start="reasoning")
    return Prompt(text, syntax, None)


def _shows_tools(request: ChatRequest) -> bool:
    return bool(request.tools.offered) and request.tools.choice != "none"


def _render(request: ChatRequest, template: ChatTemplate, caps: Capabilities, now: datetime) -> str:
    offered = request.tools.offered if _shows_tools(request) else ()
    messages, tools = _template_inputs(request.messages, offered, caps)
    variables = request.template_variables | {"tools": tools}
    if request.continue_final_message:
        variables["add_generation_prompt"] = False
    if request.think is not None:
        variables |= dict.fromkeys(("enable_thinking", "thinking"), bool(request.think))
    if isinstance(request.think, str):
        variables["reasoning_effort"] = _nearest_effort(request.think, template, now)
    elif request.think is False and caps.format.is_harmony:  # It can't be turned off.
        variables["reasoning_effort"] = "low"
    try:
        text = template.render(messages, now, **variables)
    except BadModelError as error:
        if not tools and request.template_variables.keys() - {"add_generation_prompt"}:
            cause = str(error.__cause__)[:200]
            raise InvalidRequestError(
                f"The chat template failed ({cause}). Check `chat_template_kwargs`."
            ) from error
        if not tools:
            raise
        # Templates that turn schemas into signatures fail on many valid ones. Describe those.
        return _render(request, template, dataclasses.replace(caps, tools=False), now)
    return text.encode(errors="replace").decode()  # JSON can carry half of a surrogate pair.


def _nearest_effort(asked: Effort, template: ChatTemplate, now: datetime) -> Effort:
    """Of those that the template doesn't refuse. It must also name any but the usual three."""
    levels: tuple[Effort, ...] = get_args(Effort)
    at = levels.index(asked) + 0.1  # Of two that are equally near, the higher wins.
    for level in sorted(levels, key=lambda each: abs(levels.index(each) - at)):
        if level in ("low", "medium", "high") or re.search(f"['\"]{level}['\"]", template.source):
            with suppress(PotluckError):
                template.render([{"role": "user", "content": "Hi"}], now, reasoning_effort=level)
                return level
    return asked


def _template_inputs(
    messages: Sequence[Message], tools: Sequence[Tool], caps: Capabilities
) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
    """Returns the template's `messages` and `tools` variables."""
    turns = list(_link_results(messages, caps))
    if caps.calls and not caps.several_calls:
        turns = list(_one_call_each(turns))
    if tools and not caps.tools:
        turns = _with_instructions(turns, _describe(tools, caps))
    entries = [_entry(turn, caps) for turn in _in_known_roles(turns, caps)]
    return entries, [signature(tool) for tool in tools] if tools and caps.tools else None


def _link_results(messages: Sequence[Message], caps: Capabilities) -> Iterator[Message]:
    """Gives every result the id and the name of its call. A dialect may have only one, or none."""
    numbers = count()
    waiting: dict[int, ToolCall] = {}  # By number.
    # The numbers of the last turn's calls, by the client's id and name, by either, and all.
    index = defaultdict[tuple[str | None, str | None], deque[int]](deque)
    for message in messages:
        if message.tool_calls:
            waiting.clear()
            index.clear()
            for call in message.tool_calls:
                number, ids = next(numbers), caps.format.ids
                own = ids and ids.format(name=call.name, number=number)
                id = own or call.id or f"call_{number}"
                waiting[number] = replace(call, id=id)
                for key in product((call.id, None), (call.name, None)):
                    index[key].append(number)
            message = replace(message, tool_calls=tuple(waiting.values()))
        elif message.role == "tool" and waiting:
            keys = product((message.tool_call_id, None), (message.name, None))
            queues = [index[key] for key in sorted(keys, key=lambda k: (k[0] is None, not k[1]))]
            found = (queue.popleft() for queue in queues for _ in range(len(queue)))
            call = waiting.pop(next(number for number in found if number in waiting))
            message = replace(message, tool_call_id=call.id, name=call.name)
        yield message


def _one_call_each(turns: list[Message]) -> Iterator[Message]:
    """Splits a turn with several calls into a turn for each, followed by its result."""
    index = 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        if len(turn.tool_calls) < 2:
            yield turn
            continue
        results = defaultdict[str | None, deque[Message]](deque)
        while index < len(turns) and turns[index].role == "tool":
            results[turns[index].tool_call_id].append(turns[index])
            index += 1
        for call in turn.tool_calls:
            yield replace(turn, tool_calls=(call,))
            turn = Message("assistant", "")
            if results[call.id]:
                yield results[call.id].popleft()
        yield from chain.from_iterable(results.values())


def _with_instructions(turns: list[Message], text: str) -> list[Message]:
    if turns[0].role != "system":
        return [Message("system", text), *turns]
    return [Message("system", f"{turns[0].content}\n\n{text}"), *turns[1:]]


def _describe(tools: Sequence[Tool], caps: Capabilities) -> str:
    listed = "\n".join(json.dumps(signature(t)["function"], ensure_ascii=False) for t in tools)
    example = caps.format.write([("tool_name", {"parameter_name": "value"})])
    return (
        f"You can use these tools:\n{listed}\n\n"
        f"To use one, write a call in exactly this form, and then wait for its result:\n{example}\n"
        "If you need no tool, answer as usual."
    )


def _in_known_roles(turns: list[Message], caps: Capabilities) -> Iterator[Message]:
    """Merges messages of unsupported roles into the user's turn, so that turns still alternate."""
    opening = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    if caps.system and opening and not caps.late_system:
        yield Message("system", "\n\n".join(opening))
        turns = turns[len(opening) :]
    run: list[Message] = []
    for turn in turns:
        is_result = turn.role == "tool" and not caps.results
        if is_result or turn.role == "user" or (turn.role == "system" and not caps.late_system):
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


def _entry(turn: Message, caps: Capabilities) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.role == "tool":
        entry |= {"tool_call_id": turn.tool_call_id or "", "name": turn.name or ""}
    if turn.reasoning:
        has_both = bool(turn.content and turn.tool_calls)
        entry |= reasoning_fields(turn.reasoning, beside_text_and_calls=has_both)
    elif turn.role == "assistant" and caps.needs_reasoning:
        entry["reasoning_content"] = ""
    if turn.tool_calls and caps.calls:
        entry["tool_calls"] = [_call(call, caps) for call in turn.tool_calls]
        entry["content"] = None if caps.null_content else turn.content
    elif turn.tool_calls:
        written = caps.format.write([(call.name, _arguments(call)) for call in turn.tool_calls])
        entry["content"] = f"{turn.content}\n{written}" if turn.content else written
    return entry


def _call(call: ToolCall, caps: Capabilities) -> dict[str, Any]:
    arguments = (call.arguments or "{}") if caps.text_arguments else _arguments(call)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _arguments(call: ToolCall) -> dict[str, Any]:
    """Tolerates invalid JSON, since a truncated call comes back in the client's history."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}
