"""Streamed Markdown, as a terminal shows it."""

import io
import math
import re

import pytest
from rich.console import Console

from potluck.cli import output
from tests.support.terminal import shown

HEIGHT = 8
LONG = "\n\n".join(
    [
        "## Title\nSome **bold** text\n#hashtag",
        "\n\n".join(f"{n}. item{n} is long enough to be wrapped" for n in range(1, 12)),
        "```python\n" + "\n\n".join(f"code{n} = {n}" for n in range(9)) + "\n```",
        "| a | b |\n|-|-|\n" + "\n".join(f"| row{n} | {'x' * n} |" for n in range(12)),
        " ".join(f"word{n}" for n in range(70)),
    ]
)


@pytest.fixture
def writer(monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True, width=40, height=HEIGHT)
    monkeypatch.setattr(output, "_DRAWING_SHARE", math.inf)
    monkeypatch.setattr(output, "_screen", output.Screen(console))
    monkeypatch.setattr(output, "err", console)
    writer = output.MarkdownWriter(output._screen)
    writer.written = console.file.getvalue
    return writer


def streamed(writer, text, step):
    before = len(writer.written())
    for start in range(0, len(text), step):
        writer.write(text[start : start + step])
    writer.end()
    return shown(writer.written()[before:], HEIGHT)


def test_blocks_taller_than_the_window_are_shown_once_however_they_arrive(writer):
    whole = streamed(writer, LONG, len(LONG))
    assert streamed(writer, LONG, 7).strip() == whole.strip()
    names = r"(?:item|code|row|word)\d+"
    assert re.findall(names, whole) == re.findall(names, LONG)
    assert "Some bold text\n#hashtag" in whole and "\ncode1 = 1\n" in whole and "```" not in whole


def test_text_shows_as_it_comes_and_unchanged_lines_are_not_written_again(writer):
    for piece in ("First\n", "second ", "**line**", " goes on"):
        writer.write(piece)
    assert shown(writer.written()) == "First\nsecond line goes on"
    assert writer.written().count("First") == 1


def test_a_note_in_the_middle_repeats_nothing(writer):
    writer.write("One\ntwo")
    output.note("Recovering.")
    writer.write(" three")
    assert shown(writer.written()) == "Recovering.\nOne\ntwo three"


def test_escape_codes_stay_text(writer):
    text = "\x1b]0;title\x07 \x9b2J &#27;[5m a&#13;b [bold]c[/] :smile: [d](http://e/\x1b[5m)"
    screen = streamed(writer, text, 3)
    assert "]0;title" in screen and "ab" in screen and "[bold]c[/]" in screen
    assert ":smile:" in screen and not re.search("\x1b]|\x1b\\[5m|[\x07\x9b]", writer.written())


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("Use List<String> here", "List<String>"),
        ("<div>\nhello\n</div>", "<div>hello</div>"),
        ("[1]: http://a/b", "http://a/b"),
        ("[a](http://b/c) ![d](http://e/f)", "a(http://b/c)!d(http://e/f)"),
        ("| a |\n|-|\n| " + "x" * 60 + "y |", "x" * 60 + "y"),
        ("```\n" + "x" * 60 + "y", "x" * 60 + "y"),
        ("42.", "42"),
        (">" * 20 + " deep", "deep"),
    ],
)
def test_no_text_is_lost(writer, text, kept):
    assert kept in "".join(streamed(writer, text, 5).split())
