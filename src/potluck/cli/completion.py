"""Shell completion: its script, and the names that it offers."""

import enum
import re
from collections.abc import Callable, Iterable
from typing import Annotated

import typer
from typer.completion import shell_complete

from potluck.client.client import Client
from potluck.core.errors import PotluckError

_WAIT_S = 2.0
# Shells put a completion on the command line as it is, and other members choose these names.
_NEEDS_NO_QUOTES = re.compile(r"[\w/][\w./:@+-]*")


class Shell(enum.StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"
    powershell = "powershell"


def completion(
    context: typer.Context,
    shell: Annotated[Shell, typer.Argument(case_sensitive=False, help="The shell.")],
) -> None:
    """Print the script that completes commands, flags and models' names in a shell."""
    root = context.find_root().command
    shell_complete(root, {}, "potluck", "_POTLUCK_COMPLETE", f"source_{shell}")


def stored_models() -> list[str]:
    return _offer(lambda client: [model.name for model in client.models()])


def loaded_models() -> list[str]:
    def names(client: Client) -> list[str]:
        cluster = client.status()
        return [*(placement.model for placement in cluster.placements), *cluster.stuck]

    return _offer(names)


def _offer(names: Callable[[Client], Iterable[str]]) -> list[str]:
    """With none to offer, the shell completes files."""
    try:
        with Client(timeout_s=_WAIT_S) as client:
            return sorted(set(filter(_NEEDS_NO_QUOTES.fullmatch, names(client))))
    except PotluckError:
        return []
