"""`potluck bench`: where one request's time goes, beside its prediction and as a timeline."""

import os
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from potluck.cli import progress
from potluck.cli.arguments import Json, Model
from potluck.cli.output import note, print_json, print_table, say, summary
from potluck.cli.placements import layer_range
from potluck.client import connection
from potluck.client.options import ChatOptions
from potluck.core.errors import DiskError, UnavailableError
from potluck.core.timing import RoundTrip, StageCost, Trace
from potluck.core.views import ClusterView, PlacementView, StageView
from potluck.disk import replacing

_QUESTION = "Ignore the list above. Explain how a refrigerator keeps food cold."
_FILLER = ("bread", "soup", "rice", "salad", "pie", "beans", "cake", "fish", "tea", "cheese")
_ELSEWHERE = "Choose another --trace."
_DECODE_ROWS = 8  # A larger batch is counted as prefill.
_PREFILL_ROWS = 32  # The smallest batch that the prediction for prefill holds for.
_PREDICTED_TOKENS = 1024  # Predictions are for short texts. Attention makes longer ones slower.
# A part is slow if it takes this many times its prediction, and the excess is worth acting on.
_SLOW_FACTOR, _LEAST_LOST_SHARE, _LEAST_LOST_MS = 1.5, 0.1, 1.5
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
    """Time one request, and show where a token's time goes and what is slow."""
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
    if placement.cost is None:
        raise UnavailableError(f"{cluster.node} runs an older Potluck. Upgrade and restart it.")
    comparison = Comparison(traced, placement, cluster)
    is_short = usage.prompt_tokens + usage.completion_tokens // 2 <= _PREDICTED_TOKENS
    parts = comparison.parts()
    slow = [*(comparison.slow_stages() if is_short else ()), *comparison.slow_links()]
    report: dict[str, Any] = {
        "model": placement.model,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "first_token_s": answer.first_token_s,
        "tokens_per_s": answer.tokens_per_s,
        "guesses_sent": traced.guesses_sent,
        "guesses_accepted": traced.guesses_accepted,
        "drafting_ms_per_token": 1e3 * traced.drafting_s / usage.completion_tokens,
        "lap_ms": {label: part.ms for label, part in parts.items()},
        "predicted_ms": {label: part.predicted_ms for label, part in parts.items()},
        "slow": slow,
    }
    if trace:
        _write(trace, _timeline(traced, placement))
    if json:
        print_json(report)
        return
    say(f"{placement.model}: a prompt of {usage.prompt_tokens} tokens, then {summary(answer)}.\n")
    rows = ((label, f"{part.ms:.2f}", f"{part.predicted_ms:.2f}") for label, part in parts.items())
    print_table(("One round trip", "ms", "Predicted"), rows)
    say("")
    for line in slow:
        say(line, "yellow")
    if not is_short:
        say(f"Predictions hold up to {_PREDICTED_TOKENS:,} tokens, so the stages aren't judged.")
    elif not slow:
        say("Nothing is much slower than predicted.")
    if traced.guesses_sent:
        say(f"{traced.guesses_accepted} of {traced.guesses_sent} draft tokens were accepted.")


class Part(NamedTuple):
    """One stage's or link's time for a batch."""

    ms: float
    predicted_ms: float

    def is_slow(self, whole_ms: float) -> bool:
        lost_ms = self.ms - self.predicted_ms
        return self.ms > _SLOW_FACTOR * self.predicted_ms and _matters(lost_ms, whole_ms)

    def __str__(self) -> str:
        return f"{self.ms:.1f} ms where {self.predicted_ms:.1f} were predicted"


class Comparison:
    """A traced request beside its placement's predicted times."""

    def __init__(self, trace: Trace, placement: PlacementView, cluster: ClusterView) -> None:
        self._stages = stages = placement.stages
        whole = [trip for trip in trace.laps if len(trip.visits) == len(stages)]
        small = [trip for trip in whole if trip.rows <= _DECODE_ROWS]
        # Predictions are for single rows, and for large batches.
        self._trips = trips = [trip for trip in small if trip.rows == 1] or small or whole
        large = [trip for trip in whole if trip.rows >= _PREFILL_ROWS]
        large = large if len(large) > 2 else []  # A GPU compiles its kernels in the first.
        assert placement.cost is not None
        self._cost = cost = placement.cost
        self._decode = [_stage_part(trips, *each) for each in enumerate(cost.stages)]
        self._prefill = [_stage_part(large, *each) for each in enumerate(cost.stages) if large]
        # The links are timed together, and share that time by their present latencies.
        links = {(link.sender, link.receiver): link for link in cluster.links}
        self._hops = [(stages[n - 1].node, stages[n].node) for n in range(len(cost.hops_s))]
        self._links = [links.get(hop) for hop in self._hops]
        shares = [(link.latency_ms if link else 0.0) + 0.1 for link in self._links]
        self._links_ms = 1e3 * statistics.median(trip.links_s for trip in trips)
        self._hop_parts = [
            Part(self._links_ms * share / sum(shares), 1e3 * hop_s)
            for share, hop_s in zip(shares, cost.hops_s, strict=True)
        ]
        self._whole_ms = sum(part.ms for part in self.parts().values())

    def parts(self) -> dict[str, Part]:
        """The median round trip of a token, in order."""
        parts = {}
        for index, stage in enumerate(self._stages):
            if self._hops:
                label = f"link {index + 1}: {self._hops[index][0]} to {stage.node}"
                parts[label] = self._hop_parts[index]
            parts[_label(stage)] = self._decode[index]
        waits = (sum(timing.queued_s for timing in trip.visits) for trip in self._trips)
        return parts | {"waiting at stages": Part(1e3 * statistics.median(waits), 0.0)}

    def slow_stages(self) -> Iterator[str]:
        prefill_ms = sum(part.ms for part in self._prefill)
        resources = [cost.resource for cost in self._cost.stages]
        for index, stage in enumerate(self._stages):
            # Stages on the same cores slow each other in a prefill, which is no fault.
            is_alone = resources.count(resources[index]) == 1
            if self._decode[index].is_slow(self._whole_ms):
                took = f"{self._decode[index]} for a token"
            elif is_alone and self._prefill and self._prefill[index].is_slow(prefill_ms):
                took = f"{self._prefill[index]} for a batch of the prompt"
            else:
                continue
            yield (
                f"{stage.node} is slow: {_label(stage)} took {took}. See whether another program "
                "is using that machine, or it is hot, on battery or short of memory."
            )

    def slow_links(self) -> Iterator[str]:
        """A link's own latency is its best ping, which a busy machine doesn't raise."""
        named = set()
        slowest = min(filter(None, self._links), key=lambda link: link.bytes_per_s, default=None)
        for hop, link, part in zip(self._hops, self._links, self._hop_parts, strict=True):
            if link and frozenset(hop) not in named and _matters(link.latency_ms, self._whole_ms):
                named.add(frozenset(hop))
                is_worse = link.latency_ms > _SLOW_FACTOR * part.predicted_ms
                yield (
                    f"The link between {hop[0]} and {hop[1]} is slow: it has {link.latency_ms:.1f} "
                    f"ms of latency, and took {part}. Use a cable"
                    + (", or load the model again for a new plan." if is_worse else ".")
                )
        row_s = max(stage.prefill_row_s for stage in self._cost.stages)
        if slowest and self._prefill and self._cost.link_row_s > _SLOW_FACTOR * row_s:
            yield (
                f"Prompts wait for the link from {slowest.sender} to {slowest.receiver}, which "
                f"carries {slowest.bytes_per_s / 125e3:,.0f} Mbit/s. Use a faster one, or load "
                "with --activations bf16."
            )
        # Lost packets hold up only some round trips, so the median wouldn't show them.
        mean_ms = 1e3 * statistics.fmean(trip.links_s for trip in self._trips)
        pings_ms = sum(link.latency_ms for link in self._links if link)
        hops = Part(mean_ms, max(pings_ms, 1e3 * self._cost.links_s))
        if any(self._links) and hops.is_slow(self._whole_ms):
            yield (
                f"The hops together took {hops}, which latency doesn't explain. A link is losing "
                "packets or is full, or a machine is too busy to pass them on."
            )


def _matters(lost_ms: float, whole_ms: float) -> bool:
    return lost_ms > max(_LEAST_LOST_MS, _LEAST_LOST_SHARE * whole_ms)


def _stage_part(trips: Sequence[RoundTrip], index: int, cost: StageCost) -> Part:
    rows = statistics.median(trip.rows for trip in trips)
    predicted_s = max(
        cost.decode_s, rows * cost.prefill_row_s + cost.copy_s * (rows >= _PREFILL_ROWS)
    )
    return Part(
        1e3 * statistics.median(t.visits[index].compute_s for t in trips), 1e3 * predicted_s
    )


def _label(stage: StageView) -> str:
    return f"layers {layer_range(stage)} on {stage.node} {stage.device}"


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
