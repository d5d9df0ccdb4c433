"""Arguments that several commands share, and their completion in a shell."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Literal

import typer
from typer.completion import shell_complete

from potluck.client.client import Client
from potluck.core.errors import PotluckError

_COMPLETION_TIMEOUT_S = 2.0
# Shells put a completion on the command line as it is, and other members choose these names.
_NEEDS_NO_QUOTES = re.compile(r"[\w/][\w./:@+-]*")

_Shell = Literal["bash", "zsh", "fish", "powershell"]


def completion(
    context: typer.Context,
    shell: Annotated[_Shell, typer.Argument(case_sensitive=False, help="The shell.")],
) -> None:
    """Print the script that completes commands, flags and models' names in a shell."""
    root = context.find_root().command
    shell_complete(root, {}, "potluck", "_POTLUCK_COMPLETE", f"source_{shell}")


def stored_models() -> list[str]:
    def names(client: Client) -> list[str]:
        return [*(model.name for model in client.models()), *(a.name for a in client.aliases())]

    return _completions(names)


def loaded_models() -> list[str]:
    def names(client: Client) -> list[str]:
        cluster = client.status()
        return [*(placement.model for placement in cluster.placements), *cluster.stuck]

    return _completions(names)


def _completions(names: Callable[[Client], Iterable[str]]) -> list[str]:
    """If there are none, the shell completes the names of files."""
    try:
        with Client(timeout_s=_COMPLETION_TIMEOUT_S) as client:
            return sorted(set(filter(_NEEDS_NO_QUOTES.fullmatch, names(client))))
    except PotluckError:
        return []


def refuse_blank_model(model: str | None) -> str | None:
    if model is not None and not model.strip():
        raise typer.BadParameter("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    return model


_model = partial(typer.Argument, callback=refuse_blank_model, metavar="MODEL")
_MODEL_HELP = "A short name, alias, GGUF file, folder or org/repo, perhaps with :QUANT."
_LOADED_HELP = "As `potluck status` names it."

Model = Annotated[str, _model(autocompletion=stored_models, help=_MODEL_HELP)]
LoadedModel = Annotated[str, _model(autocompletion=loaded_models, help=_LOADED_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON, for an error too.")]
