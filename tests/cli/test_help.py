"""The commands' help, and what importing the package costs."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import potluck
from potluck.cli.main import app
from tests.engine.child import run

ROOT = Path(__file__).parents[2]
GROUP = typer.main.get_command(app)


@pytest.mark.parametrize("command", ["", *GROUP.commands])
def test_every_help_ends_with_examples_that_parse(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    shown = CliRunner().invoke(app, [*command.split(), "--help"], env={"COLUMNS": "80"}).output
    _, examples = re.split(r"Examples?:", re.sub(r"\x1b\[[\d;]*m", "", shown))
    lines = examples.strip().splitlines()
    assert lines
    for line in lines:
        words = shlex.split(line.rpartition("|")[2].partition(" >")[0])
        assert words[0] == "potluck" and command in ("", words[1])
        GROUP.commands[words[1]].make_context(words[1], words[2:])


@pytest.mark.parametrize("command", ["", *GROUP.commands, "service install"])
def test_no_switch_looks_as_if_it_took_a_value(command):
    shown = CliRunner().invoke(app, [*command.split(), "--help"]).output
    assert "Show this message" in shown and "<bool>" not in shown


def test_only_help_goes_through_the_switches(monkeypatch):
    seen = []
    monkeypatch.setattr("potluck.cli.help._show_switches_bare", seen.append)
    assert CliRunner().invoke(app, ["--version"]).exit_code == 0 and not seen
    assert CliRunner().invoke(app, ["load", "--help"]).exit_code == 0 and len(seen) == 1


@pytest.mark.parametrize(
    "typed, suggested",
    [
        ("--learning-rate", "--lr"),
        ("--learning_rate", "--lr"),
        ("--from_scratch", "--from-scratch"),
    ],
)
def test_an_unknown_flag_leads_to_the_one_that_is_described_or_spelt_so(typed, suggested):
    with pytest.raises(typer.TyperException) as refusal:
        GROUP.commands["train"].make_context("train", ["model", typed, "1"])
    assert suggested in refusal.value.format_message()


def test_bench_refuses_a_trace_that_it_could_not_write_before_it_starts(tmp_path):
    words = ["bench", "no-such-model.gguf", "--trace", str(tmp_path / "missing" / "trace.json")]
    result = CliRunner().invoke(app, words, env={"POTLUCK_HOME": str(tmp_path)})
    assert "Choose another --trace" in str(result.exception)


def test_the_manual_names_every_command_and_every_flag_of_up():
    manual = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    flags = [flag for p in GROUP.commands["up"].params if not p.hidden for flag in p.opts]
    assert [name for name in (*GROUP.commands, *flags) if f"`{name}" not in manual] == []


def test_importing_the_package_imports_nothing_else_of_ours():
    loaded = run("import potluck; result = list(sys.modules)")
    assert [name for name in loaded if name.startswith(("potluck.", "httpx", "msgspec"))] == []


def test_a_command_that_only_asks_a_node_imports_no_server():
    loaded = run("import potluck.cli.main; result = list(sys.modules)")
    assert {"asyncio", "fastapi", "numpy", "zenoh"}.isdisjoint(loaded)


def test_every_public_name_exists_and_is_in_the_manual():
    manual = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    for name in potluck.__all__:
        assert getattr(potluck, name).__name__ == name and name in manual
    assert not hasattr(potluck, "Transport")
