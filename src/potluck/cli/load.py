import enum
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import arguments as given
from potluck.cli import connection, progress
from potluck.cli.arguments import Json, LoadedModel
from potluck.cli.output import complain, print_json, say
from potluck.cli.placements import show_placements, show_plan, speeds
from potluck.core.errors import PotluckError
from potluck.core.plan import TYPICAL_PROMPT_TOKENS
from potluck.core.units import format_size
from potluck.core.views import ProposalView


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


def unload(model: LoadedModel, json: Json = False) -> None:
    """Free a model's memory on every node. It stays in the store."""
    name = connection.running().unload(model)
    if json:
        print_json({"unloaded": name})
    else:
        say(f"Unloaded {name}.")


_MOST_UNUSED_SHOWN = 12


def plan(
    model: given.Model,
    cluster: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="Plan for the machines that this file describes."
        ),
    ] = None,
    split: given.Split = None,
    replicas: given.Replicas = 1,
    context: given.Context = None,
    kv_cache: given.KvCacheOption = given.KvCache.f16,
    prompt_tokens: given.PromptTokens = TYPICAL_PROMPT_TOKENS,
    draft: given.Draft = None,
    json: given.Json = False,
) -> None:
    """Show where a model would run and how fast, reading only its header."""
    options = given.plan_options(split, replicas, context, kv_cache, prompt_tokens, draft)
    with connection.running_or_embedded() as client:
        proposal = client.plan(model, cluster=cluster, **options)
    if json:
        print_json(proposal)
    else:
        _show(proposal)


def _show(proposal: ProposalView) -> None:
    size = format_size(proposal.weight_bytes)
    prompt = "" if proposal.embeds else f", for a prompt of {proposal.prompt_tokens:,} tokens"
    say(f"{proposal.model} ({size}){prompt}", "bold")
    for placement in proposal.placements:
        show_plan(placement, embeds=proposal.embeds)
    if proposal.unused:
        say("\nUnused:")
    for unused in proposal.unused[:_MOST_UNUSED_SHOWN]:
        say(f"- {unused.node} {unused.device}: {unused.reason}")
    if (more := len(proposal.unused) - _MOST_UNUSED_SHOWN) > 0:
        say(f"- and {more} more, which --json lists")
    if proposal.embeds:  # It is always on one device.
        return
    if single := proposal.single:
        say(f"\nBest single machine: {single.stages[0].node}, {speeds(single.predicted)}.")
        say("Plans are compared by the time for the prompt and an answer of 256 tokens together.")
    else:
        say("\nNo single machine can hold it.")
