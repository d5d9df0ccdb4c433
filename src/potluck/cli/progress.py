"""Progress bars for a node's long jobs."""

import contextlib
from collections.abc import Iterator, Mapping

from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from potluck.cli.client import Client
from potluck.cli.output import err, note, printable
from potluck.core.errors import UnavailableError
from potluck.core.units import format_size
from potluck.core.views import JobEvent, Loaded, Pulled, Working

_WORTH_A_LINE = ("downloading", "converting", "copying", "loading")


def load(client: Client, model: str, options: Mapping[str, object]) -> Loaded:
    result = _follow(client.job("/v1/cluster/load", {"model": model, **options}))
    assert isinstance(result, Loaded)
    return result


def pull(client: Client, model: str) -> Pulled:
    result = _follow(client.job("/v1/cluster/pull", {"model": model}))
    assert isinstance(result, Pulled)
    return result


def _follow(events: Iterator[JobEvent]) -> JobEvent:
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        TextColumn("{task.fields[phase]:<11}", style="cyan", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TimeRemainingColumn(),
        console=err,
        transient=True,
    )
    tasks: dict[str, TaskID] = {}
    seen: set[tuple[str, str]] = set()
    with bars if err.is_terminal else contextlib.nullcontext():
        for event in events:
            if not isinstance(event, Working):
                return event
            for label, part in event.parts.items():
                if label not in tasks:
                    tasks[label] = bars.add_task(printable(label), total=None, phase=part.phase)
                total = part.total_bytes or bars.tasks[tasks[label]].total
                done = total if part.phase == "ready" else part.done_bytes
                bars.update(tasks[label], total=total, completed=done, phase=part.phase)
                if not err.is_terminal and part.phase in _WORTH_A_LINE:
                    if (label, part.phase) not in seen:
                        note(f"{label}: {part.phase} {format_size(part.total_bytes)}")
                    seen.add((label, part.phase))
    raise UnavailableError("The node stopped before it had finished. Start it, and try again.")
