"""Printing. Names and messages are shown as text, never read as markup or terminal codes."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from potluck.client.answers import Answer, AnswerStream, OnText
from potluck.core.units import printable

_DRAWING_SHARE = 0.1  # Of the time. The model may be computing on the same cores.

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str, style: str = "", console: Console = out) -> None:
    """The line isn't wrapped, so that a command in it can be copied."""
    console.print(Text(printable(text), style), soft_wrap=True)


def note(text: str) -> None:
    with _screen.lock:
        _screen.draw([], [])  # An answer that is streaming is drawn again below the note.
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


def valid_text(text: str | None) -> str:
    """Bytes that weren't text in the terminal's encoding can't go into JSON."""
    return (text or "").encode(errors="replace").decode()


def show_answer(ask: Callable[[OnText], AnswerStream], on_text: OnText | None = None) -> Answer:
    """Streams the text to standard output, and reasoning to standard error.

    A terminal gets the text as rendered Markdown. `ask` starts the request, and is given the
    callback for reasoning.
    """
    redraws = sys.stdout.isatty() and not (out.is_dumb_terminal or out.legacy_windows)
    text = MarkdownWriter(_screen) if redraws else _LineWriter(_write_text)
    reasoning = _LineWriter(_write_reasoning)

    def show_reasoning(delta: str) -> None:
        if redraws:
            text.end()
        reasoning.write(delta)

    with _without_echo() if redraws else contextlib.nullcontext():
        try:
            with ask(show_reasoning) as stream:
                for delta in stream:
                    if on_text:
                        on_text(delta)
                    reasoning.end()
                    text.write(delta)
                return stream.answer()
        finally:
            reasoning.end()
            text.end()


@contextlib.contextmanager
def _without_echo() -> Iterator[None]:
    """An echoed Enter would move the cursor under lines that are being redrawn."""
    with contextlib.ExitStack() as restore:
        if sys.platform != "win32":  # Windows echoes only while a program reads.
            import termios

            with contextlib.suppress(OSError, termios.error):
                # A job in the background would be stopped for changing the terminal.
                if os.tcgetpgrp(terminal := sys.stdout.fileno()) == os.getpgrp():
                    modes = termios.tcgetattr(terminal)
                    quiet = [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]]
                    termios.tcsetattr(terminal, termios.TCSANOW, quiet)
                    restore.callback(termios.tcsetattr, terminal, termios.TCSANOW, modes)
        yield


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


class Screen:
    """The end of a terminal's output, where the last lines can still be replaced.

    Those lines always fit the window, since the cursor can't reach one that has scrolled away.
    """

    def __init__(self, console: Console) -> None:
        self.console = console
        self.lock = threading.RLock()  # Another thread may print a note.
        self._replaceable: list[str] = []

    def draw(self, final: Sequence[str], unfinished: Sequence[str]) -> None:
        """Replaces the last call's `unfinished` lines. Only what differs is written, at once."""
        with self.lock:
            old = self._replaceable
            kept = list(unfinished[-max(1, self.console.height - 2) :])
            new = [*final, *kept]
            same = 0
            while same < min(len(old), len(new)) and old[same] == new[same]:
                same += 1
            up = f"\x1b[{len(old) - same}A" if len(old) > same else ""
            lines = "".join(f"\x1b[2K{line}\n" for line in new[same:])
            self._replaceable = kept
            if up or lines:
                self.console.file.write(f"\r{up}{lines}\x1b[J")
                self.console.file.flush()


_screen = Screen(out)


class MarkdownWriter:
    """Renders streamed Markdown. A block is printed for good once the next has begun.

    Until then its end is redrawn in place, because later text can change its whole layout.
    """

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._unfinished = ""
        self._gap: list[str] = []  # An empty line, once a block has been printed.
        self._next_draw = 0.0
        self._markdown = _markdown()

    def write(self, text: str) -> None:
        self._unfinished += printable(text)
        if (began := time.monotonic()) >= self._next_draw:
            # Half a line can look like the start of a block that it isn't.
            *lines, _ = self._unfinished.split("\n")
            tokens = self._markdown.parser.parse("\n".join(lines))
            starts = [token.map[0] for token in tokens if token.map and token.level == 0]
            self._draw(sum(len(line) + 1 for line in lines[: max(starts, default=0)]))
            self._next_draw = began + (time.monotonic() - began) / _DRAWING_SHARE

    def end(self) -> None:
        self._draw(len(self._unfinished))

    def _draw(self, final_chars: int) -> None:
        final = self._lines(self._unfinished[:final_chars], self._gap)
        gap, rest = [""] if final else self._gap, self._unfinished[final_chars:]
        unfinished = self._lines(rest, gap)
        self._gap, self._unfinished = gap, rest
        self._screen.draw(final, unfinished)

    def _lines(self, text: str, gap: list[str]) -> list[str]:
        if not text.strip():
            return []
        console = self._screen.console
        blocks, lines = self._markdown(text), []
        # Each level of a list or a quote takes up to four columns, and rich drops what can't fit.
        if any(4 * token.level >= console.width for token in blocks.parsed):
            blocks = Text(text)
        for segments in console.render_lines(blocks, pad=False):
            # An entity such as &#13; has only now become a control code.
            line = Text.assemble(*((printable(s.text), s.style or "") for s in segments))
            line.rstrip()
            lines.append(line)
        with console.capture() as captured:
            console.print(Text("\n").join(lines), soft_wrap=True)
        return [*gap, *captured.get().strip("\n").split("\n")]


@functools.cache
def _markdown() -> Any:
    """rich's Markdown, changed to lose none of a model's text. It is slow to import."""
    from markdown_it import MarkdownIt
    from rich import markdown
    from rich.syntax import Syntax

    class Code(markdown.CodeBlock):
        """Without a margin, so that it can be copied."""

        def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
            yield Syntax(
                str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True
            )

    class FoldedTable(markdown.TableElement):
        """A word that is wider than its column is folded, and not cut off."""

        def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
            for table in super().__rich_console__(console, options):
                for column in table.columns if isinstance(table, Table) else ():
                    column.overflow = "fold"
                yield table

    class Whole(markdown.Markdown):
        """HTML, such as `List<String>`, stays text. So do line breaks and the targets of links."""

        parser = MarkdownIt("js-default").disable(["image", "reference"])
        elements = markdown.Markdown.elements | {
            "fence": Code,
            "code_block": Code,
            "table_open": FoldedTable,
        }

        def __init__(self, text: str) -> None:
            super().__init__("", hyperlinks=False)
            for token in self.parser.parse(text):
                if token.type == "list_item_close" and self.parsed[-1].type == "list_item_open":
                    # rich omits an empty item, and the answer "42." is one.
                    self.parsed += self.parser.parse("&#32;")
                self.parsed.append(token)
            for token in (child for block in self.parsed for child in block.children or ()):
                if token.type == "softbreak":
                    token.type = "hardbreak"

    return Whole
