"""Printing. Names and messages are shown as text, never read as markup or terminal codes."""

import sys
from collections.abc import Callable, Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from potluck.client.answers import Answer, AnswerStream, OnText
from potluck.core.units import printable

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str, style: str = "", console: Console = out) -> None:
    """The line isn't wrapped, so that a command in it can be copied."""
    console.print(Text(printable(text), style), soft_wrap=True)


def note(text: str) -> None:
    say(text, "dim", err)


def print_error(error: Exception) -> None:
    err.print(Text.assemble(("Error: ", "bold red"), printable(str(error))), soft_wrap=True)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def print_outcome(value: object, sentence: str, *, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        say(sentence)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        # The first column holds names, which have to be copied whole.
        table.add_column(heading, overflow="fold", no_wrap=not table.columns)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A console never prints wider than itself, and a script wants each row on one line.
    (out if out.is_terminal else Console(width=1000)).print(table, crop=False)


def summary(answer: Answer) -> str:
    count = answer.usage.completion_tokens
    speed = f" at {answer.tokens_per_s:.1f} tokens/s" if answer.tokens_per_s else ""
    cut = ", stopped at the length limit" if answer.finish_reason == "length" else ""
    return f"{count} tokens{speed}, the first after {answer.first_token_s:.2f} s{cut}"


def show_answer(ask: Callable[[OnText], AnswerStream]) -> Answer:
    """Streams the text to standard output, and reasoning to standard error.

    `ask` starts the request, and is given the callback for reasoning.
    """
    text, reasoning = _LineWriter(_write_text), _LineWriter(_write_reasoning)
    try:
        with ask(reasoning.write) as stream:
            for delta in stream:
                reasoning.end()
                text.write(delta)
            return stream.answer()
    finally:
        reasoning.end()
        text.end()


class _LineWriter:
    """Writes streamed text, and can end its last line if that is still open."""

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
