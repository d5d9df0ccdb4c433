"""Progress on standard error: bars on a terminal, and otherwise a line now and then."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta

from potluck.cli.output import err, note
from potluck.client.client import OnProgress, OnStatus
from potluck.core.jobs import JobView, Status
from potluck.core.units import format_size, printable
from potluck.core.views import Progress

_WORTH_A_LINE = ("downloading", "converting", "copying", "loading")
_LINE_EVERY_S = 10.0


def shown() -> contextlib.AbstractContextManager[OnProgress]:
    """Shows a load or a download. Gives what to pass as `on_progress`."""
    return _bars() if err.is_terminal else contextlib.nullcontext(_lines())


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


def _lines() -> OnProgress:
    seen: set[tuple[str, str]] = set()

    def show(parts: Mapping[str, Progress]) -> None:
        for label, part in parts.items():
            if part.phase in _WORTH_A_LINE and (label, part.phase) not in seen:
                seen.add((label, part.phase))
                note(f"{label}: {part.phase} {format_size(part.total_bytes)}")

    return show


@contextlib.contextmanager
def shown_for_job() -> Iterator[OnStatus]:
    """Gives what to pass as `on_status`. Each of the job's notes is printed once."""
    seen: set[str] = set()
    with _job_bar() if err.is_terminal else contextlib.nullcontext(_job_lines()) as draw:

        def show(view: JobView) -> None:
            for text in view.status.notes:
                if text not in seen:
                    seen.add(text)
                    note(text)
            draw(view)

        yield show


def steps(status: Status) -> str:
    return f"{status.step}/{status.steps}" if status.steps else str(status.step or "")


def latest(status: Status) -> list[str]:
    """Such as `loss 2.31`, for each curve."""
    return [f"{name} {points[-1][1]:.4g}" for name, points in status.curves.items() if points]


def pace(view: JobView) -> list[str]:
    """Such as `1,250 tokens/s` and `0:04:10 left`."""
    status, parts = view.status, []
    if view.state == "running":
        if status.rate:
            parts.append(f"{status.rate:{',.0f' if status.rate >= 100 else '.3g'}} {status.unit}/s")
        if status.left_s is not None:
            parts.append(f"{timedelta(seconds=round(min(status.left_s, 1e9)))} left")
    return parts


@contextlib.contextmanager
def _job_bar() -> Iterator[Callable[[JobView], None]]:
    from rich.console import Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def draw(view: JobView) -> None:
        status, line = view.status, Table.grid(padding=(0, 1), expand=True)
        for ratio in (None, 1, None):
            line.add_column(ratio=ratio)
        line.add_row(
            Text(printable(status.phase), "cyan"),
            ProgressBar(status.steps or None, status.step),
            Text(printable(", ".join(filter(None, [steps(status), *pace(view)])))),
        )
        live.update(Group(line, Text(printable(", ".join(latest(status))))), refresh=True)

    with Live(console=err, transient=True, auto_refresh=False) as live:
        yield draw


def _job_lines() -> Callable[[JobView], None]:
    phase, line, printed_at = "", "", 0.0

    def draw(view: JobView) -> None:
        nonlocal phase, line, printed_at
        status, now = view.status, time.monotonic()
        figures = ", ".join(latest(status) + pace(view))
        new = "  ".join(filter(None, (status.phase, steps(status), figures)))
        words = re.sub(r"[\d.,]", "", status.phase)  # A count within a phase isn't a new phase.
        if new != line and (words != phase or now - printed_at > _LINE_EVERY_S):
            phase, line, printed_at = words, new, now
            note(line)

    return draw
