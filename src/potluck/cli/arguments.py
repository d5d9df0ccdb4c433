"""Arguments that several commands share."""

import enum
import re
from collections.abc import Callable, Iterable
from typing import Annotated

import typer
from typer.completion import shell_complete

from potluck.client.client import Client
from potluck.client.options import PlanOptions
from potluck.core.errors import PotluckError

# JOINED: Shell completion: its script, and the names that it offers.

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


_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)\s*([dhms]|$)\s*")


def seconds(text: str) -> float:
    text = text.strip().lower()
    total = sum(float(count) * _UNIT_S[unit or "s"] for count, unit in _DURATION.findall(text))
    if _DURATION.sub("", text) or not total:
        raise typer.BadParameter("Write a time such as 45s, 10m, 8h or 1h30m.")
    return total


def _named(model: str | None) -> str | None:
    if model is not None and not model.strip():
        raise typer.BadParameter("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    return model


class KvCache(enum.StrEnum):
    f16 = "f16"
    q8_0 = "q8_0"
    q4_0 = "q4_0"


Model = Annotated[
    str,
    typer.Argument(
        callback=_named,
        autocompletion=stored_models,
        metavar="MODEL",
        help="A GGUF file, or a folder or org/repo of a model or adapter, perhaps with :QUANT.",
    ),
]
LoadedModel = Annotated[
    str,
    typer.Argument(
        callback=_named,
        autocompletion=loaded_models,
        metavar="MODEL",
        help="As `potluck status` names it.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON, for an error too.")]
Split = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,C",
        help="Nodes in layer order; the last is the head. Each is NODE[:DEVICE][=LAYERS].",
    ),
]
Replicas = Annotated[int, typer.Option(min=1, help="Separate copies of the model.")]
Context = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Tokens that all requests share. Default: the last given for this model, "
        "or else the most that fits.",
    ),
]
KvCacheOption = Annotated[
    KvCache, typer.Option(case_sensitive=False, help="Quantise the cache to save memory.")
]
PromptTokens = Annotated[int, typer.Option(min=1, help="The length of a typical prompt.")]
Draft = Annotated[
    str | None,
    typer.Option(
        callback=_named,
        autocompletion=stored_models,
        metavar="MODEL|none",
        help="A small model that guesses ahead. Default: the family's usual one, if it fits.",
    ),
]


def plan_options(
    split: str | None,
    replicas: int,
    context: int | None,
    kv_cache: KvCache,
    prompt_tokens: int,
    draft: str | None,
) -> PlanOptions:
    return {
        "split": split,
        "replicas": replicas,
        "context": context,
        "kv_cache": kv_cache.value,
        "prompt_tokens": prompt_tokens,
        "draft": draft,
    }
