"""Each option is declared once, and everything that offers it agrees with the declaration."""

import json
from pathlib import Path
from typing import Annotated, Literal, get_args, get_type_hints

import pytest
import typer
from msgspec import Meta, Struct
from typer.testing import CliRunner

from docs import tables
from potluck.api import cluster
from potluck.cli.flags import with_flags
from potluck.cli.main import app
from potluck.client import options as keywords
from potluck.core.evolution import EvolveSettings
from potluck.core.options import Flag, from_options, options_of
from potluck.core.plan import Constraints, LoadOptions
from potluck.node.settings import parse_entry

ROOT = Path(__file__).parents[2]


class Soup(Struct):
    bowls: Annotated[int, Meta(ge=1), Flag("How many.")] = 2
    kind: Annotated[Literal["pea", "leek"], Flag("Which.", name="recipe")] = "pea"
    herb: Annotated[tuple[str, ...], Flag("What goes in.")] = ()
    simmer: Annotated[float, Flag("How long.", "TIME")] = 600
    salted: Annotated[bool, Flag("Leave the salt out.", spelling="salt")] = True


def cook(line, **how):
    received, kitchen = [], typer.Typer()

    @kitchen.command()
    @with_flags(options_of(Soup), **how)
    def soup(**values):
        received.append(values)

    status = CliRunner().invoke(kitchen, line.split(), catch_exceptions=False).exit_code
    return status or received[0]


def test_a_command_receives_only_the_flags_that_were_given():
    assert cook("") == {}
    given = cook("--recipe LEEK --herb dill --herb mint --simmer 1h30m --no-salt")
    assert from_options(Soup, given) == Soup(2, "leek", ["dill", "mint"], 5400, salted=False)


@pytest.mark.parametrize("line", ["--bowls 0", "--recipe stone", "--simmer soon", "--salt"])
def test_a_wrong_value_is_wrong_usage(line):
    assert cook(line) == 2


def test_the_manuals_tables_are_current():
    texts = {page.name: page.read_text(encoding="utf-8") for page in tables.PAGES}
    marked = [found[2] for text in texts.values() for found in tables.MARKED.finditer(text)]
    assert sorted(marked) == sorted(tables.TABLES)
    stale = [name for name, text in texts.items() if tables.with_current_tables(text) != text]
    assert stale == [], "Run `make docs`."


def test_a_stale_table_is_replaced():
    page = "Before\n<!-- make docs: load -->\n| `--gone` |\n<!-- end -->\nAfter"
    new = tables.with_current_tables(page)
    assert "--gone" not in new and "| `--replicas N` | `1` |" in new
    assert new.startswith("Before\n") and new.endswith("<!-- end -->\nAfter")


@pytest.mark.parametrize(
    ("typed", "declared"),
    [(keywords.LoadOptions, LoadOptions), (keywords.EvolveOptions, EvolveSettings)],
)
def test_the_clients_keywords_are_the_declared_options(typed, declared):
    hints = get_type_hints(typed)
    assert set(hints) == {option.name for option in options_of(declared)}
    for option in options_of(declared):
        assert option.is_tuple or option.kind in get_args(hints[option.name])


def test_the_charts_schema_has_every_load_option():
    schema = json.loads((ROOT / "deploy/helm/potluck/values.schema.json").read_text("utf-8"))
    offered = {name.lower() for name in schema["definitions"]["model"]["properties"]}
    assert offered - {"name"} == {each.key.replace("-", "") for each in options_of(LoadOptions)}


def test_flags_request_bodies_and_entries_of_up_give_the_same_load_options():
    wanted = LoadOptions(Constraints(64, "q8_0", ("a", "b"), 1, 9), "none", False, "bf16")
    pairs = ["context=64", "kv-cache=q8_0", "prompt-tokens=9", "draft=none", "activations=bf16"]
    assert parse_entry(" ".join(["o/m", *pairs, "split=a+b", "speculation=false"]))[1] == wanted

    words = ["o/m", *(f"--{pair}" for pair in pairs), "--split=a,b", "--no-speculation"]
    flags = typer.main.get_command(app).commands["load"].make_context("load", words).params
    del flags["json"]
    body = keywords.load_body(flags.pop("model"), flags, keywords.LoadOptions)
    read = cluster._LoadBody.model_validate_json(json.dumps(body))
    assert from_options(LoadOptions, dict(read)) == wanted
