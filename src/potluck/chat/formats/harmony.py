"""gpt-oss's answers: messages, each with a header that names its channel and perhaps a tool."""

import re

from potluck.chat.formats.json_calls import read_arguments
from potluck.chat.scanner import ParseState, Parsing

MESSAGE = "<|message|>"
NEXT = "<|start|>assistant"
FINAL = "<|channel|>final<|message|>"
STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", MESSAGE)
ENDS = ("<|end|>", "<|call|>", "<|return|>")

_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HEADER_WORDS = re.compile(r"<[\w|]*>?\w*|\bto\b=?(?:functions\.?)?")


def _read_harmony(reading: ParseState, *, in_text: bool, constrained: bool) -> Parsing[None]:
    scanner = reading.scanner
    more = in_text or (yield from _read_header(reading))
    while more:
        if reading.thinking_since is not None:
            markers = ENDS[:1] if constrained else STARTS + ENDS
            marker = yield from scanner.until(reading.think, *markers)
        else:
            marker = yield from scanner.until(reading.say, *(() if constrained else STARTS + ENDS))
        if marker in STARTS:
            scanner.unread(marker)
        reading.end_thought()
        more = bool(marker) and (yield from _read_header(reading))


def _read_header(reading: ParseState) -> Parsing[bool]:
    """And a call's arguments, if it begins one. False at the end of the answer."""
    scanner = reading.scanner
    start = scanner.position
    yield from scanner.space()
    if not (yield from scanner.peek(*STARTS, "to=")):
        return True
    reading.saw_markup()
    header, marker = yield from scanner.gather(MESSAGE)
    if not marker:
        reading.say(_HEADER_WORDS.sub("", header).strip(), scanner.position)
        return False
    recipient = _RECIPIENT.search(header)
    called = recipient and (yield from read_arguments(reading, recipient[1]))
    if not called and _ANALYSIS.search(header):
        reading.thinking_since = start
    return True
