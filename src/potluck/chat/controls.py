"""Keeps text that spells a control token from becoming that token, so that no turn can be forged.

`disguised` puts a mark inside each such spelling before the template sees it. Afterwards `fenced`
finds the template's own, and puts each marked stretch between marks, for the head to read as text.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from potluck.core.requests import PLAIN_TEXT_MARK as MARK


class ControlTokens:
    """The spellings of one vocabulary's control tokens. A search is linear in the text."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings = {each for each in spellings if len(each) > 1}
        self._lengths = sorted(set(map(len, self._spellings)), reverse=True)
        openings = {re.escape(each[:2]) for each in self._spellings}
        self._opening = re.compile(f"(?={'|'.join(openings) or '(?!)'})")

    def disguised(self, value: Any, but: Collection[str] = ()) -> Any:
        """Takes text, or JSON's lists and objects. The spellings in `but` are left as they are."""
        if isinstance(value, dict):
            return {self.disguised(key): self.disguised(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disguised(item) for item in value]
        if not isinstance(value, str):
            return value
        value = value.replace(MARK[0], "") if MARK in value else value
        cuts = [start + 1 for start, end in self._find(value) if value[start:end] not in but]
        return MARK.join(value[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def fenced(self, text: str) -> str:
        if MARK not in text:
            return text
        parts, done = list[str](), 0
        for start, end in [*self._find(text), (len(text), len(text))]:
            if start >= done:
                parts += _plain(text[done:start]), text[start:end]
                done = end
        return "".join(parts)

    def _find(self, text: str) -> Iterator[tuple[int, int]]:
        """The longest spelling that starts at each place. They may overlap."""
        for start in (match.start() for match in self._opening.finditer(text)):
            for length in self._lengths:
                if (found := text[start : start + length]) in self._spellings:
                    yield start, start + len(found)
                    break


def _plain(text: str) -> str:
    """libllama finds some <|...|> tokens even in plain text, so their halves are kept apart."""
    halves = (half.replace(MARK, "") for half in text.split(f"{MARK}|"))
    return MARK + f"{MARK}{MARK}|".join(halves) + MARK if MARK in text else text
