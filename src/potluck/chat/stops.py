"""Ending an answer's text at a stop string."""

from collections.abc import Sequence


class Stops:
    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = [text for text in stop if text]
        self._longest = max(map(len, self._stop), default=0)
        self._held = ""
        self.found: str | None = None

    def feed(self, more: str, *, last: bool = False) -> str:
        """The text that can be released. What may begin a stop string is held back."""
        text, self._held = self._held + more, ""
        # The first to be complete wins, so that it doesn't matter how the text was divided.
        found = [(at + len(stop), at, stop) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.found = min(found)
            return text[:start]
        keep = len(text) if last else self._first_possible_stop(text)
        self._held = text[keep:]
        return text[:keep]

    def _first_possible_stop(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
