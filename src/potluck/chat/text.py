"""Turning token pieces into text that is safe to show: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence


class AnswerText:
    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = [text for text in stop if text]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, piece: bytes, *, last: bool = False) -> str:
        """The text that can be released. What may begin a stop string is held back."""
        text = self._held + self._decoder.decode(piece, final=last)
        found = [index for stop in self._stop if (index := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)]
        keep = len(text) if last else self._first_possible_stop(text)
        self._held = text[keep:]
        return text[:keep]

    def _first_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
