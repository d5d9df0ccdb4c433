"""Builds the grammar that constrains an output to a schema or to tool calls."""

import re
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits

from potluck.chat.formats import FORMATS, HARMONY, HARMONY_FINAL, HARMONY_NEXT, ToolCallFormat
from potluck.chat.lark import LarkBuilder, literal
from potluck.chat.protocol import ChatSyntax
from potluck.chat.schemas import Schema, closed, without_lookarounds
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import ChatRequest, Tool, Tools

MAX_FORCED_CALLS = 32  # Without a bound, a small model can repeat a call until the context is full.

_GAP = r"/[ \n]{1,2}/?"
_MAX_REASON_CHARS = 300
_EXCERPT = re.compile(r"\n *\d+ \| ")  # Errors quote the grammar, which the client hasn't seen.


def grammar_for(request: ChatRequest, syntax: ChatSyntax | None) -> str | None:
    """Returns None if the request allows any output. Reasoning is never constrained."""
    tools, lark = request.tools, LarkBuilder()
    if tools.choice != "required" and request.schema is None:
        return None
    format = FORMATS[syntax.format] if syntax else None
    options = []
    if request.schema is not None and tools.choice != "required":
        schema = closed(request.schema)
        _check(schema, "The response's JSON Schema", lenient=False)
        header = HARMONY_FINAL if format is HARMONY else ""
        options.append(f"{literal(header)} {lark.json(schema, lenient=False)}")
    if format and (allowed := _callable(tools)):
        calls = _calls(lark, format, allowed, several=tools.parallel and not tools.only)
        if format.head.startswith("{") and not format.before:
            # Only the opener tells such a call from JSON text.
            calls = f"{literal(format.openers[0])}{'' if options else '?'} {calls}"
        options.append(calls)
    reasoning = _reasoning(lark, syntax, wanted=request.think is not False) if syntax else ""
    return lark.source(f"{reasoning} {lark.rule(*options)}")


def _callable(tools: Tools) -> list[Tool]:
    if tools.choice == "none":
        return []
    allowed = [tool for tool in tools.offered if tools.only in (None, tool.name)]
    if tools.choice == "required" and not allowed:
        missing = f"no tool is named {tools.only!r}" if tools.only else "there are no tools"
        raise InvalidRequestError(f"A tool call is required, but {missing}. Add it to `tools`.")
    return allowed


def _calls(
    lark: LarkBuilder, format: ToolCallFormat, tools: Sequence[Tool], *, several: bool
) -> str:
    options = []
    for tool in tools:
        schema = without_lookarounds(closed(tool.parameters)) | {"type": "object"}
        if not tool.parameters or tool.parameters.get("properties") == {}:
            schema.setdefault("additionalProperties", False)
        _check(schema, f"The schema of the tool {tool.name!r}", lenient=True)
        first, _, second = format.head.partition("{id}")
        head = literal(first.replace("{name}", tool.name))
        if second and format.ids:
            head += f" /{format.ids.pattern}/ {literal(second)}"
        options.append(f"{head} {format.notation.rule(lark, schema)}")
    call = lark.rule(f"{lark.rule(*options)} {literal(format.tail)}")
    more = ""
    if several and format.between is not None:
        more = f"({literal(format.between)} {call}){{0,{MAX_FORCED_CALLS - 1}}}"
    return f"{literal(format.before)} {call} {more} {literal(format.after)}"


def _reasoning(lark: LarkBuilder, syntax: ChatSyntax, *, wanted: bool) -> str:
    if not syntax.tags:
        return ""
    is_harmony = FORMATS[syntax.format] is HARMONY
    lead, gap = ("", literal(HARMONY_NEXT)) if is_harmony else (_GAP, _GAP)
    if syntax.start == "text" or (syntax.start == "fresh" and not wanted):
        return lead
    rest = f"{lark.through(syntax.tags.close)} {gap}"
    return rest if syntax.start == "reasoning" else f"{lead} ({literal(syntax.tags.open)} {rest})?"


def _check(schema: Schema, what: str, *, lenient: bool) -> None:
    lark = LarkBuilder()
    source = lark.source(lark.json(schema, lenient=lenient))
    limits = LLParserLimits(verbose_errors=False)
    failed, messages = LLMatcher.validate_grammar_with_warnings(source, limits=limits)
    if failed:
        reason = messages[0].rpartition("failed to compile JSON schema: ")[2]
        reason = " ".join(_EXCERPT.split(reason)[0].split())
        reason = reason.partition(". Enable '")[0]  # No client can set the options that follow.
        raise InvalidRequestError(
            f"{what} can't be enforced: {reason[:_MAX_REASON_CHARS]}. Correct or remove that part."
        )
