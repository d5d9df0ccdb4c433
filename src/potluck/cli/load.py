"""`potluck load`, `unload` and `plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from potluck.cli import progress
from potluck.cli.arguments import Json, LoadedModel, Model
from potluck.cli.flags import with_flags
from potluck.cli.output import print_error, print_json, print_outcome, print_table, say
from potluck.cli.placements import draft_of, show_placements, show_plan, speeds
from potluck.client import connection
from potluck.client.options import PlanOptions
from potluck.core.errors import DiskError, DoesNotFitError, InvalidRequestError, PotluckError
from potluck.core.options import options_of
from potluck.core.plan import LoadOptions
from potluck.core.units import format_size
from potluck.core.views import ProposalView

LOAD_OPTIONS = options_of(LoadOptions)
PLAN_OPTIONS = [option for option in LOAD_OPTIONS if option.name in PlanOptions.__annotations__]
_MOST_UNUSED_SHOWN = 12
_CLUSTER_HELP = "Plan for the machines that this file describes."
_ClusterFile = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help=_CLUSTER_HELP)]
_ADD_HELP = "Compare this cluster with itself plus the machines or GPUs that this file describes."
_AddedFile = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help=_ADD_HELP)]


@with_flags(LOAD_OPTIONS, fill_defaults=True)
def load(model: Model, *, json: Json = False, **options: Any) -> None:
    """Load a model on the cluster and keep it there. Returns when it is ready."""
    client = connection.running()
    with progress.shown() as show:
        placements = client.load(model, on_progress=show, **options)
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
        print_error(error)
        raise typer.Exit(1)


def unload(model: LoadedModel, json: Json = False) -> None:
    """Free a model's memory on every node. It stays in the store."""
    name = connection.running().unload(model)
    print_outcome({"unloaded": name}, f"Unloaded {name}.", as_json=json)


@with_flags(PLAN_OPTIONS, fill_defaults=True)
def plan(
    model: Model,
    cluster: _ClusterFile = None,
    add: _AddedFile = None,
    *,
    json: Json = False,
    **options: Any,
) -> None:
    """Show where a model would run and how fast, reading only its header."""
    with connection.connect() as client:
        proposal = client.plan(model, cluster=cluster, add=add, **options)
        now, failure = None, None
        try:
            now = client.plan(model, **options) if add else None
        except (DoesNotFitError, DiskError, InvalidRequestError) as error:
            failure = error.failure()  # A split or replicas may count on the added machines.
    if json:
        print_json({"now": now, "now_error": failure, "added": proposal} if add else proposal)
        return
    _show_proposal(proposal)
    if add:
        say("")
        _compare(now, proposal, add.name)
    if failure:
        say(f"Now: {failure.message}")


def _compare(now: ProposalView | None, added: ProposalView, file: str) -> None:
    rows = [
        ("Now", *_figures(now)) if now else ("Now", "can't run"),
        (f"With {file}", *_figures(added)),
    ]
    print_table(
        ("", "Nodes", "Context", "Tokens/s", "First token")[: 3 if added.embeds else 5], rows
    )
    if now and not added.embeds:
        before, after = (proposal.placements[0].predicted for proposal in (now, added))
        decode = after.tokens_per_s / before.tokens_per_s
        prefill = before.first_token_s / after.first_token_s
        say(f"That is {decode:.2f} times today's speed in decode, and {prefill:.2f} in prefill.")


def _figures(proposal: ProposalView) -> tuple[str, ...]:
    nodes = dict.fromkeys(stage.node for plan in proposal.placements for stage in plan.stages)
    plan = proposal.placements[0]
    speed = f"{plan.predicted.tokens_per_s:.1f}", f"{plan.predicted.first_token_s:.2f} s"
    return ", ".join(nodes), f"{plan.context:,}", *(() if proposal.embeds else speed)


def _show_proposal(proposal: ProposalView) -> None:
    size = format_size(proposal.weight_bytes)
    prompt = "" if proposal.embeds else f", for a prompt of {proposal.prompt_tokens:,} tokens"
    say(f"{proposal.model} ({size}){prompt}", "bold")
    for placement in proposal.placements:
        show_plan(placement, embeds=proposal.embeds)
    if proposal.draft:
        say(f"Draft model: {draft_of(proposal)}")
    if proposal.unused:
        say("\nUnused:")
    for unused in proposal.unused[:_MOST_UNUSED_SHOWN]:
        say(f"- {unused.node} {unused.device}: {unused.reason}")
    if (more := len(proposal.unused) - _MOST_UNUSED_SHOWN) > 0:
        say(f"- and {more} more, which --json lists")
    if proposal.embeds:  # An embedding model is always on one device.
        return
    if single := proposal.single:
        say(f"\nBest single machine: {single.stages[0].node}, {speeds(single.predicted)}.")
        say("Plans are compared by the time for the prompt and a response of 256 tokens together.")
    else:
        say("\nNo single machine can hold it.")
