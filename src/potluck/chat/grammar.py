"""Builds the grammar that constrains an output to a schema or to tool calls."""

import re
from collections.abc import Sequence
from functools import partial

from llguidance import LLMatcher, LLParserLimits

from potluck.chat.formats import HARMONY_FINAL, HARMONY_MESSAGE, HARMONY_NEXT, ToolCallFormat
from potluck.chat.formats.markup import ID, NAME
from potluck.chat.lark import LarkBuilder, literal
from potluck.chat.protocol import ChatSyntax
from potluck.chat.schemas import Schema, closed, without_lookarounds
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import ChatRequest, Tool, Tools

MAX_FORCED_CALLS = 32  # Without a bound, a small model can repeat a call until the context is full.

_GAP = r"/[ \n]{1,2}/?"
_ID = "/[A-Za-z0-9]{1,9}/"
_HARMONY_HEADER = f"/[ <][^{{]{{0,63}}{re.escape(HARMONY_MESSAGE[1:])}/"
_BEFORE_BARE_NAME = r'\s*[,;]?\s*\{(\s*"\w*(type|id)":\s*"[^"]*",)*\s*"\w*name"\s*:\s*"'
_MAX_REASON_CHARS = 300
_EXCERPT = re.compile(r"\n *\d+ \| ")  # Errors quote the grammar, which the client hasn't seen.


def grammar_for(request: ChatRequest, syntax: ChatSyntax | None) -> str | None:
    """Returns None if the request allows any output. Reasoning is never constrained."""
    tools, lark = request.tools, LarkBuilder()
    if syntax and request.is_strict_only:
        return lark.source(_text_and_calls(lark, syntax, tools.offered))
    if tools.choice != "required" and request.schema is None:
        return None
    format = syntax.format if syntax else None
    options = []
    if request.schema is not None and tools.choice != "required":
        schema = closed(request.schema)
        _check(schema, "The response's JSON Schema", lenient=False)
        header = HARMONY_FINAL if format and format.is_harmony else ""
        options.append(f"{literal(header)} {lark.json(schema, lenient=False)}")
    if format and (allowed := _callable(tools)):
        several = tools.parallel and not tools.only
        calls = _calls(lark, format, format.before + format.head, allowed, several=several)
        calls += f" {literal(format.after)}"
        if _is_bare(format):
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


def _is_bare(format: ToolCallFormat) -> bool:
    return format.head.startswith("{") and not format.before


def _calls(
    lark: LarkBuilder, format: ToolCallFormat, first: str, tools: Sequence[Tool], *, several: bool
) -> str:
    """`first` is written in place of the first call's head."""
    arguments = {tool.name: lark.rule(format.notation.rule(lark, _schema(tool))) for tool in tools}

    def call(head: str) -> str:
        options = (f"{_layout(head, name)} {rule}" for name, rule in arguments.items())
        return lark.rule(f"{lark.rule(*options)} {_layout(format.tail, '')}")

    if not several or format.between is None:
        return call(first)
    more = f"({literal(format.between)} {call(format.head)}){{0,{MAX_FORCED_CALLS - 1}}}"
    return f"{call(first)} {more}"


def _schema(tool: Tool) -> Schema:
    schema = without_lookarounds(closed(tool.parameters)) | {"type": "object"}
    if not tool.parameters or tool.parameters.get("properties") == {}:
        schema.setdefault("additionalProperties", False)
    _check(schema, f"The schema of the tool {tool.name!r}", lenient=True)
    return schema


def _layout(text: str, name: str) -> str:
    return f" {_ID} ".join(literal(part.replace(NAME, name)) for part in text.split(ID))


def _text_and_calls(lark: LarkBuilder, syntax: ChatSyntax, offered: Sequence[Tool]) -> str:
    """Any text, in which each marker that the parser takes for an opener begins a valid call."""
    format, tags, tools = syntax.format, syntax.tags, list(map(_enforceable, offered))
    if format.is_harmony:  # The recipient comes before the channel or after it.
        options = (
            f"{literal(tool.name)} {_HARMONY_HEADER} {format.notation.rule(lark, _schema(tool))}"
            for tool in tools
        )
        openers, call = ["to=functions."], lark.rule(*options)
    else:
        openers = [each for each in format.openers if NAME not in each]
        call = _calls(lark, format, format.opened, tools, several=format.listed)
        call = lark.rule(f"{call} {literal(format.after) * format.listed}")
    reasons = tags if not format.is_harmony else None
    ends = [*openers, *([reasons.open] if reasons else [])]
    names = "|".join(_regex(tool.name) for tool in tools)
    bare_call = f'{_BEFORE_BARE_NAME}({names})"' if format.keys else None
    text = partial(lark.string, {}, ends=ends, unless=bare_call)
    pieces = [f"{text(opener)} {call}" for opener in openers]
    start = ""
    if _is_bare(format):  # One lexeme must outlast any text that could begin in the same way.
        lead, _, rest = format.head.partition(f'{NAME}"')
        calls = (
            f'/\\s*{_regex(lead + tool.name)}"/ {_calls(lark, format, rest, [tool], several=False)}'
            for tool in tools
        )
        start = f"{lark.rule(*calls)}?"
    if reasons:
        rest = lark.through(reasons.close)
        pieces.append(f"{text(reasons.open)} {rest} {start}")
        start = f"{rest} {start}" if syntax.start == "reasoning" else start
    # A control token is allowed only if the grammar names it.
    lark.mention(*format.markup, *(tags.wrappers if tags else ()))
    return f"{start} {lark.rule(*pieces)}* {text('')}"


def _regex(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _enforceable(tool: Tool) -> Tool:
    """A tool that isn't strict may have a schema that no grammar can be made of."""
    if not tool.strict:
        try:
            _schema(tool)
        except InvalidRequestError:
            return Tool(tool.name, tool.description, {"type": "object"})
    return tool


def _reasoning(lark: LarkBuilder, syntax: ChatSyntax, *, wanted: bool) -> str:
    if not (tags := syntax.tags):
        return ""
    lead = gap = _GAP
    if syntax.format.is_harmony:
        lead, gap = "", literal(HARMONY_NEXT)
    elif tags.wrappers:
        lead = gap = f"({_GAP} {lark.rule(*map(literal, tags.wrappers))}){{0,3}} {_GAP}"
    if syntax.start == "text" or (syntax.start == "fresh" and not wanted):
        return lead
    rest = f"{lark.through(tags.close)} {gap}"
    return rest if syntax.start == "reasoning" else f"{lead} ({literal(tags.open)} {rest})?"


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
