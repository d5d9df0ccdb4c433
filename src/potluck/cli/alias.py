"""`potluck alias`."""

from contextlib import chdir
from json import detect_encoding
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from potluck.cli import progress
from potluck.cli.arguments import Json, stored_models
from potluck.cli.output import print_json, print_outcome, print_table, say
from potluck.client import connection
from potluck.client.client import Client
from potluck.client.options import absolute_name
from potluck.core.aliases import (
    MAX_MODELFILE_CHARS,
    Alias,
    Parameters,
    check_alias_name,
    parse_modelfile,
    without_latest,
)
from potluck.core.errors import InvalidRequestError, ModelNotFoundError

_SHOWN_SYSTEM_CHARS = 40
_Name = Annotated[str | None, typer.Argument(help="Alone, shows that alias. With none, lists all.")]
_Model = Annotated[
    str | None, typer.Argument(autocompletion=stored_models, help="A model or another alias.")
]
_File = Annotated[
    Path | None,
    typer.Option(help="A Modelfile's FROM, SYSTEM and PARAMETER."),
]


def alias(
    name: _Name = None,
    model: _Model = None,
    system: Annotated[str | None, typer.Option(help="For requests that have none.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep this much probability.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Drop tokens below this share of the best.")
    ] = None,
    repeat_penalty: Annotated[float | None, typer.Option(help="1 is none.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="Load it with this context.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Text that ends an answer.")] = None,
    file: _File = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias.")] = False,
    json: Json = False,
) -> None:
    """Name a model for the whole cluster, with defaults for its requests."""
    values = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repeat_penalty": repeat_penalty,
        "seed": seed,
        "num_ctx": context,
        "num_predict": max_tokens,
        "stop": stop or None,
    }
    system = system and system.encode(errors="replace").decode()
    wanted = Alias(name or "", model or "", system, Parameters.of(values))
    makes = bool(file) or wanted != Alias(wanted.name, "")
    if remove and (makes or not name):
        raise typer.BadParameter(
            "Give it an alias's name, and nothing else.", param_hint="--remove"
        )
    if makes and (not name or bool(model) == bool(file)):
        raise typer.BadParameter("Give a NAME, and then either a MODEL or --file.")
    if makes:
        check_alias_name(without_latest(wanted.name))
        wanted = wanted.over(_read(wanted.name, file)) if file else wanted
    with connection.connect() as client:
        if makes:
            made = _make(client, wanted)
            print_outcome(made, f"{made.name} now means {made.model}.", as_json=json)
        elif remove:
            client.remove_alias(wanted.name)
            print_outcome({"removed": name}, f"Removed the alias {name}.", as_json=json)
        elif name:
            found = _find(client, name)
            print_outcome(found, found.modelfile().rstrip(), as_json=json)
        else:
            _list(client.aliases(), as_json=json)


def _read(name: str, file: Path) -> Alias:
    """A relative path after FROM begins at the Modelfile's folder."""
    try:
        with file.open("rb") as opened:
            data = opened.read(4 * MAX_MODELFILE_CHARS + 4)
        described = parse_modelfile(name, data.decode(detect_encoding(data)))
        with chdir(file.absolute().parent):
            return replace(described, model=absolute_name(described.model))
    except OSError as error:
        raise InvalidRequestError(f"Can't read {file}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{file} isn't text. Give --file a Modelfile.") from None


def _make(client: Client, wanted: Alias) -> Alias:
    """A path that is new to the cluster is pulled first, under the node's rules on paths."""
    model, parameters = absolute_name(wanted.model), wanted.parameters.given()
    try:
        return client.alias(wanted.name, model, system=wanted.system, **parameters)
    except ModelNotFoundError:
        if not Path(model).is_absolute():
            raise
    with progress.shown() as show:
        client.pull(model, on_progress=show)
    return client.alias(wanted.name, model, system=wanted.system, **parameters)


def _find(client: Client, name: str) -> Alias:
    for each in client.aliases():
        if each.name.lower() == without_latest(name).lower():
            return each
    raise ModelNotFoundError(f"There is no alias {name!r}. Give a MODEL after it to make one.")


def _list(aliases: list[Alias], *, as_json: bool) -> None:
    if as_json:
        print_json({"aliases": aliases})
    elif not aliases:
        say("No aliases yet. `potluck alias NAME MODEL` makes one.")
    else:
        print_table(("Alias", "Model", "Parameters", "System prompt"), map(_row, aliases))


def _row(each: Alias) -> tuple[str, ...]:
    system = " ".join((each.system or "").split())
    shown = system[:_SHOWN_SYSTEM_CHARS] + "..." * (len(system) > _SHOWN_SYSTEM_CHARS)
    return each.name, each.model, ", ".join(each.parameters.lines()), shown
