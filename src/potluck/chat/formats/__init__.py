"""A way to write tool calls, from which prompts, grammars and parsing all come.

Most are learnt from a model's template (`chat/learning.py`). Those here can't be.
"""

import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from potluck.chat.formats import json_calls
from potluck.chat.formats.gemma import GemmaNotation
from potluck.chat.formats.json_calls import JsonNotation
from potluck.chat.formats.markup import ID, KEY, NAME, markers, words
from potluck.chat.formats.tagged import PythonNotation, TagNotation
from potluck.chat.scanner import ParseState, Parsing, Scanner

# gpt-oss writes in the harmony format: messages, each with a header that names its channel.
HARMONY_MESSAGE = "<|message|>"
HARMONY_NEXT = "<|start|>assistant"
HARMONY_FINAL = "<|channel|>final<|message|>"
HARMONY_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", HARMONY_MESSAGE)
HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write this before a call that has no other opener.
_OBJECT = re.compile(rf'\{{[^{{]*"(\w+)":\s*"{NAME}",\s*"(\w+)":\s*$')

Notation = JsonNotation | TagNotation | PythonNotation | GemmaNotation


class ToolCallFormat(Struct, frozen=True, kw_only=True):
    """Calls are `before`, then `head`, the arguments and `tail` for each, then `after`."""

    notation: Notation
    head: str  # It holds NAME, and perhaps ID.
    tail: str
    before: str
    between: str | None  # None means that an output can hold only one call.
    after: str
    openers: tuple[str, ...]  # Each begins a call. In these and in `markup`, NAME is any tool's.
    markup: tuple[str, ...]  # These other markers are never text.
    opened: str  # What follows an opener, up to the first call's arguments.
    listed: bool  # Whether one opener begins all of the calls.
    keys: tuple[str, str] | None  # Of the name and the arguments, if a call is one JSON object.
    ids: str | None = None  # The template's own form of id, with {name} and {number}.

    @property
    def is_harmony(self) -> bool:
        return not self.openers

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = []
        for number, (name, arguments) in enumerate(calls):
            id = (self.ids or "{number}").format(name=name, number=number).rpartition(":")[2]
            head, tail = (part.replace(ID, id) for part in (self.head, self.tail))
            written.append(head.replace(NAME, name) + self.notation.write(arguments) + tail)
        return self.before + (self.between or "").join(written) + self.after

    def parse(self, state: ParseState) -> Parsing[bool]:
        """Parses what follows an opener, and returns False if that is no call."""
        scanner = state.scanner
        yield from scanner.space()
        # Models that should write a name first at times write objects, and the other way round.
        if (self.keys or not self.listed) and (yield from scanner.peek("{", "[")):
            called = yield from json_calls.parse_objects(state, self.keys)
        else:
            called = yield from self._parse_call(state, NAME if self.keys else self.opened)
            while called and self.listed and (yield from scanner.skip(",")):
                yield from scanner.space()
                if (yield from scanner.peek("]")):
                    break
                start = scanner.position
                if not (yield from self._parse_call(state, self.head)):
                    state.add_text(scanner.since(start), start)
        if called and self.listed:
            yield from _skip(scanner, (self.tail + self.after).removeprefix(self.tail))
        return called

    def _parse_call(self, state: ParseState, head: str) -> Parsing[bool]:
        scanner, (lead, _, rest) = state.scanner, head.rpartition(NAME)
        if ID in lead:
            yield from scanner.gather(lead.rpartition(ID)[2], "\n")
        else:
            yield from _skip(scanner, lead)
        yield from scanner.space()
        separator, _, closing = rest.rpartition(ID)
        ends = (*words(closing)[:1], "\n", self.notation.start, *words(self.tail)[:1])
        label, end = yield from scanner.gather(*ends)
        if end and label == "function" and label not in state.schemas and "<" in end:
            label, end = yield from scanner.gather(*ends)  # DeepSeek V3.1 may write as V3 does.
        scanner.put_back(end)
        label = label.rsplit(separator, 1)[0] if separator else label
        name = re.split(r"[<\[]", label)[0].strip()  # A marker of a sibling's format may follow.
        if not end or not state.is_tool_name(name) or (self.keys and name not in state.schemas):
            return False
        yield from _skip(scanner, closing)
        state.begin_call(name)
        yield from self.notation.parse(state, state.schemas.get(name, {}))
        yield from _skip(scanner, self.tail)
        return True


def _skip(scanner: Scanner, layout: str) -> Parsing[None]:
    """A model may leave out any word of it."""
    for word in words(layout):
        yield from scanner.skip(word)


def describe(
    notation: Notation,
    head: str,
    tail: str = "",
    before: str = "",
    between: str | None = "",
    after: str = "",
) -> ToolCallFormat | None:
    """Finds the marker that opens a call. Without one, only a JSON object can be told from text."""
    whole, found = before + head, _OBJECT.search(head)
    if found:
        lead = (before + head[: found.start()]).rstrip("[ \n")
    else:
        lead = whole[: whole.rindex(NAME)].partition(ID)[0]
    opener = re.sub(r"(?<=[>\]])([\w.:\[]+|\w+<[^<>]+>)$", "", next(reversed(markers(lead)), ""))
    if found and not opener:
        opener = lead.strip()
    elif not opener:
        return None
    end = lead.rindex(opener) + len(opener)
    openers = dict.fromkeys((opener.replace(NAME, "") or _PYTHON_TAG, opener or _PYTHON_TAG))
    # Tags such as <param name="x"> occur in prose too, unlike those with a bar.
    inner = (each for each in notation.markup if re.search("[|｜]", each))
    layouts = (whole, tail + after, tail + (between or ""), *inner)
    pieces = (piece for word in markers(*layouts) for piece in re.split(f"[{ID}{KEY}]", word))
    # A name is markup only where it comes before the opener, and so is written again.
    named = [word for word in markers(lead) if NAME in word]
    others = markers(*(part for piece in pieces for part in piece.split(NAME)))
    others += re.findall("<[|｜][^<>]+>", whole[end : len(lead)])
    return ToolCallFormat(
        notation=notation,
        head=head,
        tail=tail,
        before=before,
        between=between,
        after=after,
        openers=tuple(openers),
        markup=tuple(
            dict.fromkeys(each for each in (*named, *others) if not each.startswith(tuple(openers)))
        ),
        opened=whole[end:],
        listed=0 < end <= len(before),
        keys=(found[1], found[2]) if found else None,
    )


def _known(notation: Notation, head: str, **layout: Any) -> ToolCallFormat:
    format = describe(notation, head, **layout)
    assert format
    return format


_CALL = f'{{"name": "{NAME}", "arguments": '
# This is also the default, for a template that has no format.
HERMES = _known(JsonNotation(), f"<tool_call>\n{_CALL}", tail="}\n</tool_call>", between="\n")
HARMONY = replace(
    HERMES,
    head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json{HARMONY_MESSAGE}",
    tail="",
    between=None,
    openers=(),  # A message's header begins a call, and `_Parser` reads those itself.
    markup=HARMONY_STARTS + HARMONY_ENDS,
    keys=None,
)
_GEMMA_4 = _known(GemmaNotation(), f"<|tool_call>call:{NAME}", tail="<tool_call|>")
# Its template renders no calls, and Granite 3.1 often spells the opener as Hermes does.
_GRANITE_3 = replace(
    _known(JsonNotation(), _CALL, tail="}", before="<|tool_call|>[", between=", ", after="]"),
    openers=("<|tool_call|>", "<tool_call>"),
    markup=("</tool_call>",),
)
# A template that has all of a row's cues has that format.
_BY_CUES = (
    (("<|channel|>analysis", "<|call|>"), HARMONY),
    (("<|tool_call>call:",), _GEMMA_4),
    (("<|start_of_role|>", "<|tool_call|>"), _GRANITE_3),
)


def known_format(template: str) -> ToolCallFormat | None:
    return next((each for cues, each in _BY_CUES if all(cue in template for cue in cues)), None)
