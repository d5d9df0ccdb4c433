"""Progress bars for a node's long jobs."""

import contextlib
from collections.abc import Iterator, Mapping

from potluck.cli.output import err, note, printable
from potluck.client.client import OnProgress
from potluck.core.units import format_size
from potluck.core.views import Progress

_WORTH_A_LINE = ("downloading", "converting", "copying", "loading")


def shown() -> contextlib.AbstractContextManager[OnProgress]:
    """Gives what to pass as `on_progress`."""
    return _bars() if err.is_terminal else _lines()


@contextlib.contextmanager
def _bars() -> Iterator[OnProgress]:
    from rich import progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.TextColumn("{task.fields[phase]:<11}", style="cyan", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
        console=err,
        transient=True,
    )
    tasks: dict[str, progress.TaskID] = {}

    def show(parts: Mapping[str, Progress]) -> None:
        for label, part in parts.items():
            if label not in tasks:
                tasks[label] = bars.add_task(printable(label), total=None, phase=part.phase)
            total = part.total_bytes or bars.tasks[tasks[label]].total
            done = total if part.phase == "ready" else part.done_bytes
            bars.update(tasks[label], total=total, completed=done, phase=part.phase)

    with bars:
        yield show


@contextlib.contextmanager
def _lines() -> Iterator[OnProgress]:
    seen: set[tuple[str, str]] = set()

    def show(parts: Mapping[str, Progress]) -> None:
        for label, part in parts.items():
            if part.phase in _WORTH_A_LINE and (label, part.phase) not in seen:
                seen.add((label, part.phase))
                note(f"{label}: {part.phase} {format_size(part.total_bytes)}")

    yield show
