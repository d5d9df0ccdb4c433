"""Streaming one answer, and timing it."""

import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from potluck.cli.output import printable
from potluck.core.errors import UnavailableError
from potluck.core.requests import Done, Text


class Answer(NamedTuple):
    text: str
    done: Done
    first_token_s: float
    tokens_per_s: float | None  # After the first token; None if there were no more.

    def summary(self) -> str:
        count = self.done.usage.completion_tokens
        speed = f" at {self.tokens_per_s:.1f} tokens/s" if self.tokens_per_s else ""
        cut = ", stopped at the length limit" if self.done.reason == "length" else ""
        return f"{count} tokens{speed}, the first after {self.first_token_s:.2f} s{cut}"


def collect(events: Iterable[Text | Done], show: Callable[[str], None] | None = None) -> Answer:
    asked_at = first_at = last_at = time.perf_counter()
    parts: list[str] = []
    for event in events:
        if isinstance(event, Done):
            later = event.usage.completion_tokens - 1
            speed = later / (last_at - first_at) if len(parts) > 1 and last_at > first_at else None
            return Answer("".join(parts), event, first_at - asked_at, speed)
        last_at = time.perf_counter()
        first_at = first_at if parts else last_at
        parts.append(event.text)
        if show:
            show(event.text)
    raise UnavailableError("The node stopped in the middle of the answer. Start it, and ask again.")


def stream(events: Iterable[Text | Done]) -> Answer:
    """To standard output. A terminal is spared any control codes that the model writes."""
    line_is_open = False

    def show(text: str) -> None:
        nonlocal line_is_open
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        line_is_open = not text.endswith("\n")

    try:
        return collect(events, show)
    finally:
        if line_is_open:
            print(flush=True)
