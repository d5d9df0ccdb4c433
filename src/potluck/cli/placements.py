"""Showing who holds which layers."""

from collections.abc import Sequence

from potluck.cli.output import print_table, say
from potluck.core.units import format_size
from potluck.core.views import (
    ClusterView,
    PlacementView,
    PlanView,
    Prediction,
    ProposalView,
    StageView,
)

STATE_STYLES = {
    "ready": "bold green",
    "loading": "bold yellow",
    "recovering": "bold yellow",
    "failed": "bold red",
}


def show_placements(placements: Sequence[PlacementView]) -> None:
    for placement in placements:
        copies = [p.id for p in placements if p.model == placement.model and p.state == "ready"]
        copy = ""
        if len(copies) > 1 and placement.id in copies:
            copy = f" (replica {copies.index(placement.id) + 1} of {len(copies)})"
        state = state_of(placement)
        say(f"\n{placement.model}{copy}: {state}", STATE_STYLES[state])
        if placement.error:
            say(placement.error)
        show_plan(placement, embeds=placement.embeds)
        if placement.context_remembered:
            say("This context is remembered for the model. Loading with --context auto forgets it.")
        if measured := placement.activity.measured_tokens_per_s:
            say(f"Measured: {measured:.1f} tokens/s.")
        if placement.draft:
            say(f"Draft model: {draft_of(placement)}")


def draft_of(placement: PlacementView | ProposalView) -> str | None:
    return "itself" if placement.draft == placement.model else placement.draft


def show_plan(plan: PlanView, *, embeds: bool) -> None:
    rows = []
    for stage in plan.stages:
        size = format_size(stage.memory_bytes)
        notes = stage_notes(stage, head=stage is plan.stages[-1])
        rows.append((stage.node, stage.device, layer_range(stage), size, notes))
    print_table(("Node", "Device", "Layers", "Memory", ""), rows)
    cache = "" if plan.kv_cache == "f16" else f" ({plan.kv_cache} cache)"
    if embeds:
        say(f"For embeddings, of up to {plan.context:,} tokens each{cache}.")
    else:
        say(f"Context: {plan.context:,} tokens{cache}. Predicted: {speeds(plan.predicted)}.")


def speeds(predicted: Prediction) -> str:
    return f"{predicted.tokens_per_s:.1f} tokens/s, first token in {predicted.first_token_s:.2f} s"


def state_of(placement: PlacementView) -> str:
    recovering = placement.recovering and placement.state == "loading"
    return "recovering" if recovering else placement.state


def is_stuck(cluster: ClusterView, placement: PlacementView) -> bool:
    """Such a placement isn't shown, since its model's entry says what was lost."""
    return placement.state == "failed" and placement.model in cluster.stuck


def layer_range(stage: StageView) -> str:
    return f"{stage.layers[0]}-{stage.layers[1] - 1}"


def link_to(cluster: ClusterView, node: str, *, brief: bool = False) -> str:
    """The link to `node` from the node that gave this view."""
    for link in cluster.links:
        if (link.sender, link.receiver) == (cluster.node, node):
            speed = "" if brief else f", {link.bytes_per_s / 125e3:,.0f} Mbit/s"
            return f"{link.latency_ms:.1f} ms{speed}"
    return "this node" if node == cluster.node else "none"


def stage_notes(stage: StageView, *, head: bool) -> str:
    notes = ["head"] * head
    if stage.experts_in_ram:
        in_ram = stage.layers[1] - stage.layers[0] - stage.kept_experts
        notes.append(
            f"experts of {in_ram} layers in RAM" if stage.kept_experts else "experts in RAM"
        )
    if stage.prompt_gpu:
        notes.append(f"prefill on {stage.prompt_gpu}")
    if stage.draft_device:
        notes.append(f"drafts on {stage.draft_device}")
    if progress := stage.progress:
        share = progress.done_bytes / (progress.total_bytes or 1)
        notes.append(f"{progress.phase} {share:.0%}")
    return ", ".join(notes)
