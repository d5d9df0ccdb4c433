"""Divides what a template writes round tool calls and reasoning into markers.

A vocabulary can't do that, since many markers are several ordinary tokens.
"""

import re

# In a format, these stand for a tool's name, a call's id and an argument's key.
NAME, ID, KEY = "\ue001", "\ue002", "\ue003"

# Line breaks, the edges between tags, and JSON's brackets. A part may itself be `]<]name[>[<tag>`.
_BOUNDARY = re.compile(
    rf"(\s*\n\s*| +(?=<))|(?<=>)(?=\]?<)|(?<=`)(?=<)|(?=\{{|\[[\s{{{NAME}])"
    rf"|(?<=[}})])|(?<=[\s}})]\])(?!<\])|(?:(?<=\[)|(?<=, ))(?={NAME})"
)
_TAG = re.compile(r"<|\[[A-Z_ ]{3,}\]")


def parts(text: str) -> list[str]:
    """They add up to the text."""
    return [part for part in _BOUNDARY.split(text) if part]


def words(text: str) -> list[str]:
    return [word for part in parts(text) if (word := part.strip())]


def markers(*texts: str) -> list[str]:
    """The words that can be nothing but markup, unlike `">` or a bracket."""
    return [word for text in texts for word in words(text) if _TAG.search(word)]


def common_start(first: str, second: str) -> str:
    return "".join(_shared(parts(first), parts(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_shared(parts(first)[::-1], parts(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))]
