"""Showing who holds which layers."""

from collections.abc import Sequence

from potluck.cli.output import print_table, say
from potluck.core.units import format_size
from potluck.core.views import PlacementView, PlanView, Prediction, StageView

_STYLES = {"ready": "bold green", "loading": "bold yellow", "failed": "bold red"}


def show_placements(placements: Sequence[PlacementView]) -> None:
    for placement in placements:
        copies = [other.id for other in placements if other.model == placement.model]
        copy = f" (replica {copies.index(placement.id) + 1} of {len(copies)})" * (len(copies) > 1)
        say(f"\n{placement.model}{copy}: {placement.state}", _STYLES[placement.state])
        if placement.error:
            say(placement.error)
        show_plan(placement)
        if placement.draft:
            say(f"Draft model: {placement.draft}")


def show_plan(plan: PlanView) -> None:
    rows = [
        (
            stage.node,
            stage.device,
            f"{stage.layers[0]}-{stage.layers[1] - 1}",
            format_size(stage.memory_bytes),
            _notes(stage, head=stage is plan.stages[-1]),
        )
        for stage in plan.stages
    ]
    print_table(("Node", "Device", "Layers", "Memory", ""), rows)
    cache = "" if plan.kv_cache == "f16" else f" ({plan.kv_cache} cache)"
    say(f"Context: {plan.context:,} tokens{cache}. Predicted: {speeds(plan.predicted)}.")


def speeds(predicted: Prediction) -> str:
    return f"{predicted.tokens_per_s:.1f} tokens/s, first token in {predicted.first_token_s:.2f} s"


def _notes(stage: StageView, *, head: bool) -> str:
    notes = ["head"] * head + ["experts in RAM"] * stage.experts_in_ram
    if stage.prompt_gpu:
        notes.append(f"reads prompts on {stage.prompt_gpu}")
    if progress := stage.progress:
        share = progress.done_bytes / (progress.total_bytes or 1)
        notes.append(f"{progress.phase} {share:.0%}")
    return ", ".join(notes)
