"""Feeds text to an `OutputProcessor` as tokens, and collects its events as a client would."""

import itertools
import json
from dataclasses import dataclass, field

from potluck.chat.output_processor import OutputProcessor
from potluck.core.requests import (
    CallArguments,
    CallBegun,
    ChatRequest,
    Done,
    Generation,
    Logprob,
    Message,
    Reasoning,
    Text,
    Tool,
    Tools,
)

WEATHER = Tool(
    "weather",
    "The forecast",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "exact": {"type": "boolean"},
            "more": {"type": "object"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
        "required": ["city"],
    },
)
CLOCK = Tool("clock", "The time", {})
TOOLS = Tools((WEATHER, CLOCK))


def request(*messages, grammar=None, **options):
    messages = messages or (Message("user", "hi"),)
    return ChatRequest("model", messages, Generation(grammar=grammar), **options)


@dataclass
class Output:
    text: str = ""
    reasoning: str = ""
    raw_calls: list = field(default_factory=list)
    logprobs: list = field(default_factory=list, compare=False)
    done: Done | None = field(default=None, compare=False)

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.raw_calls]


def split(text, cuts):
    data = text.encode()
    ends = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in itertools.pairwise(ends)]


def process(pieces, syntax, reason="stop", controls=(), **options):
    """`pieces` may be a string, which is then read a byte at a time."""
    if isinstance(pieces, str):
        pieces = [bytes([byte]) for byte in pieces.encode()]
    processor = OutputProcessor(request(**options), syntax, map(str, itertools.count()).__next__)
    events = []
    for piece in pieces:
        if not processor.finished:
            events += processor.feed(piece, piece in controls, Logprob(piece, -1.0))
    *events, done = events + processor.finish(reason, 1, 0, None)
    output, latest = Output(done=done), None
    for event in events:
        if isinstance(event, Text):
            output.text += event.text
            output.logprobs += [logprob.piece for logprob in event.logprobs]
        elif isinstance(event, Reasoning):
            output.reasoning += event.text
        elif isinstance(event, CallBegun):
            output.raw_calls.append([event.name, ""])
        else:
            assert isinstance(latest, CallBegun | CallArguments)
            output.raw_calls[-1][1] += event.text
        latest = event
    return output
