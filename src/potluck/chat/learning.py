"""Learns how a model writes reasoning and tool calls, by rendering probes and comparing them.

A probe's names and values are words that no template has. Whatever surrounds them is the format.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from potluck.chat.formats import Notation, ToolCallFormat, describe
from potluck.chat.formats.json_calls import JsonNotation
from potluck.chat.formats.markup import ID, KEY, NAME, common_end, common_start, markers, words
from potluck.chat.formats.tagged import PythonNotation, TagNotation
from potluck.chat.output_processor import OutputProcessor
from potluck.chat.protocol import ChatSyntax, ReasoningTags
from potluck.core.requests import CallArguments, CallBegun, ChatRequest, Generation, Tool, Tools

_ARGUMENTS = {"probe_one": "probe-first", "probe_two": "probe-second"}
_PROPERTIES = {key: {"type": "string", "description": "A key"} for key in _ARGUMENTS}
TOOL = Tool(
    "probe_call",
    "probe-tool",
    {"type": "object", "properties": _PROPERTIES, "required": ["probe_one"]},
)
TEXT, REASONING = "probe-text", "probe-thought"
# Mistral's templates take only the first form of id. Kimi's has the name nowhere else.
SHORT_IDS, NAMED_IDS = "call{number:05}", "functions.{name}:{number}"

_SLOT = "\ue004"  # This stands for a call's arguments.
_SAMPLES: dict[str, object] = {
    "integer": 7351,
    "number": 73.51,
    "boolean": True,
    "null": None,
    "array": ["probe-item"],
    "object": {"probe_inner": 7351},
}
_JSON = re.compile(r'\{\s*"probe_one":\s*"probe-first",\s*"probe_two":\s*"probe-second"\s*\}')
_PYTHON = re.compile(r"""(?<=\()probe_one=(["'])probe-first\1, ?probe_two=\1probe-second\1""")
_TAGS = re.compile(
    f"{TOOL.name}((?:(?!{TOOL.name}).)*?)probe_one(.*?)probe-first(.*?)probe_two", re.S
)


@dataclass(frozen=True)
class Turns:
    """What a template writes after a user's words. Each is empty if it refuses."""

    prompt: str  # The generation prompt.
    plain: str  # An assistant's last turn, with TEXT.
    earlier: str  # The same turn, when another follows.
    reasoned: str  # With REASONING and TEXT.
    reasoned_call: str  # With REASONING and a call.
    calls: Callable[[list[dict[str, Any]], str], str]  # With these arguments, and ids in that form.


def learn_reasoning(turns: Turns) -> ReasoningTags | None:
    shown = turns.reasoned if REASONING in turns.reasoned else turns.reasoned_call
    before, found, after = shown.partition(REASONING)
    between, has_text, ending = after.partition(TEXT)
    if not found or not before.strip() or not markers(between):
        return None
    close = markers(between)[0]
    # The prompt may have words that a turn in the history lacks, or the other way round.
    only_prompted = turns.prompt.removeprefix(before) if turns.prompt.startswith(before) else ""
    if not only_prompted.strip() or close in only_prompted:
        only_prompted = before.removeprefix(turns.prompt).strip() or before
    wrappers = markers(between)[1:] if has_text else []
    if wrappers:
        header = [word for word in words(turns.prompt)[-1:] if word in between]
        unreasoned = turns.plain.partition(TEXT)[0].removeprefix(turns.prompt)
        own = markers(unreasoned) if turns.plain.startswith(turns.prompt) else []
        wrappers += [*header, *own, *markers(ending)]
    open = words(only_prompted)[-1]
    others = dict.fromkeys(each for each in wrappers if each not in (open, close))
    return ReasoningTags(open, close, tuple(others)) if open != close else None


def learn_calls(turns: Turns, tags: ReasoningTags | None) -> ToolCallFormat | None:
    """None unless the format reads the template's own calls back."""
    ids = SHORT_IDS if TOOL.name in turns.calls([_ARGUMENTS], SHORT_IDS) else NAMED_IDS
    one, two = (_calls_alone(turns, tags, turns.calls([_ARGUMENTS] * n, ids)) for n in (1, 2))
    notation, arguments = _notation(one, lambda value: turns.calls([{"probe_one": value}], ids))
    if not notation:
        return None
    # The first has what lies round one call, and the second also what lies between two.
    single, double = (_with_slots(text, arguments).split(_SLOT) for text in (one, two))
    if len(single) != 2 or NAME not in single[0]:
        return None
    head, tail = single
    before, between, after = "", None, ""
    if len(double) == 3:
        start, middle, end = double
        head = start if middle.endswith(start) else common_end(start, middle)
        tail = common_start(middle.removesuffix(head), end)
        before, after = start.removesuffix(head), end.removeprefix(tail)
        between = middle.removesuffix(head).removeprefix(tail)
    if NAME not in head or not (format := describe(notation, head, tail, before, between, after)):
        return None
    if f"functions.{NAME}:{ID}" in head:
        format = replace(format, ids=NAMED_IDS)
    elif SHORT_IDS.format(number=0) in one or not turns.calls([_ARGUMENTS], "call_{number:024}"):
        format = replace(format, ids=SHORT_IDS)
    return format if _reads_back(format, two if len(double) == 3 else one) else None


def _calls_alone(turns: Turns, tags: ReasoningTags | None, turn: str) -> str:
    """Without the turn's header, any empty reasoning, and the token that ends the output."""
    empty = (tags.open, tags.close, *tags.wrappers) if tags else ()
    header = turns.prompt.rstrip() or turns.plain.partition(TEXT)[0].rstrip()
    while marker := next((each for each in empty[:2] if header.endswith(each)), None):
        header = header.removesuffix(marker).rstrip()
    if not turn.startswith(header):
        header = common_start(header, turn)
    turn = turn.removeprefix(header)
    while marker := next((each for each in empty if turn.lstrip().startswith(each)), None):
        turn = turn.lstrip().removeprefix(marker)
    calls, value, rest = turn.lstrip("\n").rpartition("probe-second")
    ending, later = (each.partition(TEXT)[2] for each in (turns.plain, turns.earlier))
    ends = (word for word in words(ending) + words(later)[:1] if len(word) > 2)
    if places := [rest.index(word) for word in ends if word in rest]:
        rest = rest[: min(places)]
    elif ending.strip() and markers(rest):  # A turn with calls has an end token of its own.
        rest = rest[: rest.rindex("<")]
    return calls + value + rest.rstrip()


def _notation(calls: str, render: Callable[[object], str]) -> tuple[Notation | None, str]:
    """How arguments are written, and a pattern that matches the probe's."""
    if _JSON.search(calls):
        return JsonNotation(), _JSON.pattern
    if _PYTHON.search(calls):
        return PythonNotation(), _PYTHON.pattern
    if not (found := _TAGS.search(calls)):
        return None, ""
    first, key_end, between = found.groups()
    open = common_end(first, between).lstrip()
    ending = between.removesuffix(open).replace("probe_one", KEY)
    close = ending.rstrip()
    last = words(calls.partition("probe-second" + close.replace(KEY, "probe_two"))[2])
    if not (markers(open) and key_end.strip() and close and last):
        return None, ""

    def written(value: object) -> str:
        """From the key's end to the value's."""
        text = render(value).rpartition(open + "probe_one")[2]
        return text.partition(close.replace(KEY, "probe_one"))[0]

    key_ends = {"string": key_end}
    for kind, value in _SAMPLES.items():
        text = written(value)
        forms = (json.dumps(value), json.dumps(value, separators=(",", ":")), str(value))
        own = next((text.removesuffix(form) for form in forms if text.endswith(form)), "")
        key_ends[kind] = own if own.strip() else key_end
    nested = re.search(
        f"{re.escape(open)}(\\w+){re.escape(key_end)}probe-item", written(["probe-item"])
    )
    quotes = tuple(written("probe<\nvalue").removeprefix(key_end).split("probe<\nvalue"))
    notation = TagNotation(
        open,
        key_ends,
        close,
        gap=ending.removeprefix(close),
        last=last[0],
        item=nested[1] if nested else None,
        quotes=quotes if len(quotes) == 2 and all(quotes) else (),
    )
    whole = notation.write(_ARGUMENTS).removesuffix(notation.gap)
    return notation, f"{re.escape(whole)}(?:{re.escape(notation.gap)})?"


def _with_slots(calls: str, arguments: str) -> str:
    calls = re.sub(arguments, _SLOT, calls).replace(TOOL.name, NAME)
    return re.sub(r'call\d{5}|(?<=[:"])\d(?!\w)', ID, calls)


def _reads_back(format: ToolCallFormat, calls: str) -> bool:
    request = ChatRequest("", (), Generation(), tools=Tools((TOOL,)))
    output = OutputProcessor(request, ChatSyntax(format, None), str)
    *events, _ = output.feed(calls.encode(), False, None) + output.finish("stop", 0, 0, None)
    expected = [CallBegun("", TOOL.name), CallArguments(json.dumps(_ARGUMENTS))]
    found = [
        CallArguments(json.dumps(_ARGUMENTS))
        if isinstance(each, CallArguments) and _JSON.fullmatch(each.text)
        else each
        for each in events
    ]
    return found == expected * calls.count("probe-second")
