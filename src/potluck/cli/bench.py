"""`potluck bench`: where one request's time goes, as a table and as a timeline."""

import os
import random
import statistics
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from potluck.cli import progress
from potluck.cli.arguments import Json, Model
from potluck.cli.output import note, print_json, print_table, say, summary
from potluck.cli.placements import layer_range
from potluck.client import connection
from potluck.client.options import ChatOptions
from potluck.core.errors import DiskError, UnavailableError
from potluck.core.timing import Trace
from potluck.core.views import ClusterView, PlacementView
from potluck.disk import replacing

_QUESTION = "Ignore the list above. Explain how a refrigerator keeps food cold."
_FILLER = ("bread", "soup", "rice", "salad", "pie", "beans", "cake", "fish", "tea", "cheese")
_ELSEWHERE = "Choose another --trace."
_DECODE_ROWS = 8  # A larger batch is counted as prefill.
_TIMED = ChatOptions(temperature=0, ignore_eos=True, cache_prompt=False, trace=True)


def bench(
    model: Model,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="Roughly; the question and template take about 45.")
    ] = 256,
    max_tokens: Annotated[int, typer.Option(min=2, help="The answer's length.")] = 128,
    trace: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write a timeline that Perfetto opens.")
    ] = None,
    json: Json = False,
) -> None:
    """Time one request, and show where a token's time goes."""
    if trace and not (trace.parent.is_dir() and os.access(trace.parent, os.W_OK)):
        raise DiskError(f"{trace.parent} isn't a folder that you can write to. {_ELSEWHERE}")
    filler = " ".join(random.Random(0).choices(_FILLER, k=max(0, prompt_tokens - 40)))
    with connection.connect() as client:
        with progress.shown() as show:
            client.prepare(model, on_progress=show)
        prompt = f"{filler}\n\n{_QUESTION}"
        answer = client.chat(model, prompt, **_TIMED | {"max_tokens": max_tokens})
        cluster = client.status()
    traced, usage = answer.trace, answer.usage
    assert traced is not None
    placement = next((p for p in cluster.placements if p.id == traced.placement), None)
    if placement is None:
        raise UnavailableError("The model was moved or unloaded as it was timed. Try again.")
    report: dict[str, Any] = {
        "model": placement.model,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "first_token_s": answer.first_token_s,
        "tokens_per_s": answer.tokens_per_s,
        "guesses_sent": traced.guesses_sent,
        "guesses_accepted": traced.guesses_accepted,
        "drafting_ms_per_token": 1e3 * traced.drafting_s / usage.completion_tokens,
        "lap_ms": _round_trip_ms(traced, placement, cluster),
    }
    if trace:
        _write(trace, _timeline(traced, placement))
    if json:
        print_json(report)
        return
    say(f"{placement.model}: a prompt of {usage.prompt_tokens} tokens, then {summary(answer)}.\n")
    print_table(("One round trip", "ms"), ((k, f"{v:.2f}") for k, v in report["lap_ms"].items()))
    if traced.guesses_sent:
        say(f"\n{traced.guesses_accepted} of {traced.guesses_sent} draft tokens were accepted.")


def _round_trip_ms(
    trace: Trace, placement: PlacementView, cluster: ClusterView
) -> dict[str, float]:
    """Each part's median. The links are timed together, and share that by their latencies."""
    stages = placement.stages
    whole = [trip for trip in trace.laps if len(trip.visits) == len(stages)]
    trips = [trip for trip in whole if trip.rows <= _DECODE_ROWS] or whole
    latency = {(link.sender, link.receiver): link.latency_ms for link in cluster.links}
    hops = [(stages[index - 1].node, stage.node) for index, stage in enumerate(stages)]
    latencies = [latency.get(hop, 0.0) + 0.1 for hop in hops]
    links_ms = 1e3 * statistics.median(trip.links_s for trip in trips)
    parts = {}
    for index, stage in enumerate(stages):
        if len(stages) > 1:
            label = f"link {index + 1}: {hops[index][0]} to {stage.node}"
            parts[label] = links_ms * latencies[index] / sum(latencies)
        label = f"layers {layer_range(stage)} on {stage.node} {stage.device}"
        parts[label] = 1e3 * statistics.median(trip.visits[index].compute_s for trip in trips)
    waits = (sum(timing.queued_s for timing in trip.visits) for trip in trips)
    return parts | {"waiting at stages": 1e3 * statistics.median(waits)}


def _write(path: Path, events: object) -> None:
    try:
        with replacing(path) as file:
            file.write(msgspec.json.encode(events))
    except OSError as error:
        raise DiskError(f"Can't write {path}: {error.strerror}. {_ELSEWHERE}") from error
    note(f"Wrote {path}; open it at ui.perfetto.dev.")


def _timeline(trace: Trace, placement: PlacementView) -> dict[str, object]:
    """A request's batches in the Trace Event format, with a track for each stage.

    Only the head's clock is used, so a round trip's time on the links is spread evenly over them.
    """
    events: list[dict[str, object]] = []

    def add(phase: str, name: str, stage_index: int, **more: object) -> None:
        events.append({"ph": phase, "name": name, "pid": 1, "tid": stage_index + 1, **more})

    for index, stage in enumerate(placement.stages):
        track = f"{stage.node} {stage.device}, layers {layer_range(stage)}"
        add("M", "thread_name", index, args={"name": track})
    count = len(placement.stages)
    origin_s = trace.laps[0].sent_s if trace.laps else 0.0
    hops_s = [trip.links_s / count for trip in trace.laps if len(trip.visits) == count]
    free_at_s = [0.0] * count
    for number, trip in enumerate(trace.laps):
        cancelled = len(trip.visits) < count
        hop_s = min(hops_s, default=0.0) if cancelled else trip.links_s / count
        name = "cancelled" if cancelled else f"{trip.rows} rows"
        at_s = trip.sent_s - origin_s
        for index, timing in enumerate(trip.visits):
            at_s = max(at_s + hop_s + timing.queued_s, free_at_s[index])
            args = {"batch": number, "queued_ms": 1e3 * timing.queued_s}
            start_us, duration_us = round(1e6 * at_s), int(1e6 * timing.compute_s) - 1
            add("X", name, index, ts=start_us, dur=duration_us, args=args)
            at_s = free_at_s[index] = at_s + timing.compute_s
    return {"traceEvents": events, "displayTimeUnit": "ms"}
