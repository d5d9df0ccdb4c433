"""Showing one answer as it comes."""

import sys
from collections.abc import Callable

from potluck.cli.output import err, printable
from potluck.client.answers import Answer, AnswerStream, OnText


def summary(answer: Answer) -> str:
    count = answer.usage.completion_tokens
    speed = f" at {answer.tokens_per_s:.1f} tokens/s" if answer.tokens_per_s else ""
    cut = ", stopped at the length limit" if answer.finish_reason == "length" else ""
    return f"{count} tokens{speed}, the first after {answer.first_token_s:.2f} s{cut}"


def show_answer(ask: Callable[[OnText], AnswerStream]) -> Answer:
    """The text goes to standard output, and reasoning to standard error.

    `ask` is given what to call with reasoning.
    """
    text, reasoning = _Lines(_write_text), _Lines(_write_reasoning)
    try:
        with ask(reasoning.write) as stream:
            for piece in stream:
                reasoning.end()
                text.write(piece)
            return stream.answer()
    finally:
        reasoning.end()
        text.end()


class _Lines:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._open = False

    def write(self, text: str) -> None:
        self._write(text)
        self._open = not text.endswith("\n")

    def end(self) -> None:
        if self._open:
            self.write("\n")


def _write_text(text: str) -> None:
    """A terminal is spared any control codes that the model writes."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _write_reasoning(text: str) -> None:
    err.out(printable(text), style="dim", end="")
