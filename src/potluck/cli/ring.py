"""The cluster as lines of text that fit a terminal: rings, machines and recent events."""

import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from potluck.cli.output import out
from potluck.cli.placements import (
    STATE_STYLES,
    draft_of,
    is_stuck,
    layer_range,
    link_to,
    stage_notes,
    state_of,
)
from potluck.core.units import format_size, printable
from potluck.core.views import ClusterView, PlacementView, StageView

_BAR_CELLS = 12
_WIDE = 78  # A terminal with fewer columns gets no bars.
_NARROW = 56  # One with fewer than this gets only the chief figures.
_EVENTS_SHOWN = range(2, 9)  # As many as there is room for.
_EVENT_STYLES = {
    "left": "red",
    "lost": "red",
    "stuck": "red",
    "recovering": "yellow",
    "joined": "green",
    "ready": "green",
}


def picture(cluster: ClusterView, width: int, height: int | None = None) -> list[Text]:
    """No line is over `width` cells, and there are at most `height` lines."""
    lines: list[Text] = []
    for model, reason in cluster.stuck.items():
        lines += [Text(), _name(model, ": stuck", width, "bold red"), *wrapped(reason, width)]
    for placement in cluster.placements:
        if not is_stuck(cluster, placement):
            lines += [Text(), *_ring(cluster, placement, width)]
    if not lines:
        lines += [Text(), *wrapped("No model is loaded. Try `potluck run MODEL`.", width)]
    lines += [Text(), *_machines(cluster, width)]
    for advice in cluster.advice:
        lines += wrapped(f"- {advice}", width, "dim")

    room = _EVENTS_SHOWN[-1] if height is None else height - len(lines) - 1
    events = _events(cluster, min(max(room, _EVENTS_SHOWN[0]), _EVENTS_SHOWN[-1]))
    if height is not None and len(lines) + len(events) > height:
        kept = max(0, height - len(events) - 1)
        lines[kept:] = [Text(f"… {len(lines) - kept} more lines need a taller window", "dim")]
    lines = (lines + events)[:height]
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return lines


def wrapped(text: str, width: int, style: str = "") -> list[Text]:
    return list(Text(printable(text), style).wrap(out, width, overflow="fold"))


def _ring(cluster: ClusterView, placement: PlacementView, width: int) -> Iterator[Text]:
    state, stages, activity = state_of(placement), placement.stages, placement.activity
    yield _name(placement.model, f": {state}", width, STATE_STYLES[state])
    if placement.error:
        yield from wrapped(placement.error, width, "red")
    elif state == "ready":
        yield from wrapped(_workload(placement), width, "dim")

    times_s = activity.stages_s if len(activity.stages_s) == len(stages) else (0.0,) * len(stages)
    compute_s = sum(times_s)
    round_trip_s = compute_s + activity.links_s + activity.queued_s
    rows = [
        [
            _cell(f"{stage.node} {stage.device}", "bold", width // 3),
            Text("layers " * (width >= _NARROW) + layer_range(stage)),
            Text(format_size(stage.memory_bytes) * (width >= _NARROW)),
            _bar(time_s / round_trip_s, "cyan") if time_s and width >= _WIDE else Text(),
            Text(_ms(time_s) if time_s else ""),
            _remark(cluster, stage, head=stage is stages[-1]),
        ]
        for stage, time_s in zip(stages, times_s, strict=True)
    ]
    for index, row in enumerate(_aligned(rows)):
        yield Text.assemble(("│   " if index else "╭─► ", "dim"), row)
        way = "│   ▼" if index + 1 < len(stages) else "╰───╯"
        hop = _hop(cluster, stages[index], stages[(index + 1) % len(stages)])
        yield Text(f"{way} {hop}", "dim")
    if round_trip_s:
        parts = {"computing": compute_s, "on links": activity.links_s, "queued": activity.queued_s}
        shares = ", ".join(f"{part_s / round_trip_s:.0%} {name}" for name, part_s in parts.items())
        yield from wrapped(f"A round trip takes {_ms(round_trip_s)}: {shares}", width)


def _workload(placement: PlacementView) -> str:
    activity, count = placement.activity, placement.requests
    parts = [f"{count} request{'s' * (count > 1)}" if count else "idle"]
    if activity.waiting:
        parts.append(f"{activity.waiting} waiting")
    if activity.tokens_per_s:
        parts.append(f"{activity.tokens_per_s:.1f} tokens/s")
    parts.append(f"context {activity.held_tokens:,} of {placement.context:,}")
    if placement.draft:
        parts.append(f"draft {draft_of(placement)}")
    return " · ".join(parts)


def _remark(cluster: ClusterView, stage: StageView, *, head: bool) -> Text:
    node = next((node for node in cluster.nodes if node.name == stage.node), None)
    if node is None or stage.state == "failed":
        return Text("failed" if node else "lost", "bold red")
    if node.leaving:
        return Text("leaving", "yellow")
    return _cell(stage_notes(stage, head=head), "yellow" if stage.state == "loading" else "dim")


def _hop(cluster: ClusterView, sender: StageView, receiver: StageView) -> str:
    if sender.node == receiver.node:
        return "same machine"
    for link in cluster.links:
        if (link.sender, link.receiver) == (sender.node, receiver.node):
            return _ms(link.latency_ms / 1e3)
    return "no link"


def _machines(cluster: ClusterView, width: int) -> list[Text]:
    rows = []
    for node in cluster.nodes:
        for device in node.devices:
            used, whole = device.used_bytes, device.memory_bytes
            link = link_to(cluster, node.name, brief=width < _WIDE) * (device is node.devices[0])
            name = _cell(f"{node.name} {device.name}", "bold", width // 3)
            bar = _bar(used / (whole or 1), "magenta") if width >= _WIDE else Text()
            remark = Text("leaving", "yellow") if node.leaving else Text(link, "dim")
            remark = Text("paused", "yellow") if device.pause else remark
            rows.append([name, bar, Text(f"{format_size(used)} of {format_size(whole)}"), remark])
    return _aligned(rows)


def _events(cluster: ClusterView, count: int) -> list[Text]:
    lines = []
    for event in cluster.events[-count:]:
        at = time.strftime("%H:%M:%S ", time.localtime(event.at))
        text = _cell(event.text, _EVENT_STYLES.get(event.kind, ""))
        lines.append(Text.assemble((at, "dim"), text))
    return [Text(), *lines] if lines else []


def _name(model: str, suffix: str, width: int, style: str) -> Text:
    """A long name loses its start, since paths differ at their ends."""
    name, room = _cell(model).plain, max(1, width - len(suffix))
    if cell_len(name) > room:
        name = name[-room:]
        while cell_len(name) >= room:
            name = name[1:]
        name = f"…{name}"
    return Text(name + suffix, style)


def _cell(text: str, style: str = "", width: int | None = None) -> Text:
    cell = Text(" ".join(printable(text).split()), style)
    if width is not None:
        cell.truncate(max(width, 1), overflow="ellipsis")
    return cell


def _aligned(rows: Sequence[Sequence[Text]]) -> list[Text]:
    """Columns that are empty throughout are left out."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    padded = (
        [cell + " " * (w - cell.cell_len) for cell, w in zip(row, widths, strict=True) if w]
        for row in rows
    )
    return list(map(Text("  ").join, padded))


def _bar(share: float, style: str) -> Text:
    full = min(_BAR_CELLS, round(share * _BAR_CELLS))
    return Text.assemble(("█" * full, style), ("░" * (_BAR_CELLS - full), "dim"))


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.1f} ms"
