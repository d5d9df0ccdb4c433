import enum
from typing import Annotated

import typer

from potluck.cli import arguments as given
from potluck.cli import connection, progress
from potluck.cli.output import complain, print_json
from potluck.cli.placements import show_placements
from potluck.core.errors import PotluckError
from potluck.core.plan import TYPICAL_PROMPT_TOKENS


class Activations(enum.StrEnum):
    f32 = "f32"
    bf16 = "bf16"


def load(
    model: given.Model,
    split: given.Split = None,
    replicas: given.Replicas = 1,
    context: given.Context = None,
    kv_cache: given.KvCacheOption = given.KvCache.f16,
    prompt_tokens: given.PromptTokens = TYPICAL_PROMPT_TOKENS,
    draft: given.Draft = None,
    no_speculation: Annotated[
        bool, typer.Option("--no-speculation", help="Never guess ahead, even from the text.")
    ] = False,
    activations: Annotated[
        Activations, typer.Option(help="bf16 halves the traffic, and is no longer exact.")
    ] = Activations.f32,
    json: given.Json = False,
) -> None:
    """Load a model on the cluster and keep it there. Returns when it is ready."""
    options = given.plan_options(split, replicas, context, kv_cache, prompt_tokens, draft)
    client = connection.running()
    with progress.shown() as show:
        placements = client.load(
            model,
            speculate=not no_speculation,
            activations=activations.value,
            on_progress=show,
            **options,
        )
    report: dict[str, object] = {"placements": placements}
    failed = [placement.error for placement in placements if placement.error]
    if failed:
        error = PotluckError(f"{len(failed)} of {len(placements)} replicas failed. {failed[0]}")
        report["error"] = error.failure()
    if json:
        print_json(report)
    else:
        show_placements(placements)
    if failed:
        complain(error)
        raise typer.Exit(1)
