"""`potluck status`, once or with --watch until Ctrl-C."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from packaging.version import InvalidVersion, Version
from rich.live import Live
from rich.text import Text

from potluck.cli.arguments import Json
from potluck.cli.output import out, print_json, print_table, say
from potluck.cli.placements import is_stuck, link_to, show_placements
from potluck.cli.ring import picture, wrapped
from potluck.client import connection
from potluck.client.client import Client
from potluck.core.errors import BusyError, PotluckError, UnavailableError
from potluck.core.units import format_size
from potluck.core.views import ClusterView, NodeView

_RECENT_S = 3600
_LOSSES_SHOWN = 4
_SCREEN_EVERY_S = 0.5
_PIPE_EVERY_S = 1.0
_PIPE_COLUMNS = 160
_TIMEOUT_S = 5.0

_Sample = ClusterView | PotluckError


def status(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show each model's ring, live, until Ctrl-C.")
    ] = False,
    json: Json = False,
) -> None:
    """Show the nodes, and who holds which layers."""
    if watch:
        _watch(json=json)
        return
    cluster = connection.running().status()
    if json:
        print_json(cluster)
        return
    _show_nodes(cluster)
    show_placements([p for p in cluster.placements if not is_stuck(cluster, p)])
    for model, reason in cluster.stuck.items():
        say(f"\n{model}: stuck", "bold red")
        say(reason)
    _show_losses(cluster)
    if not cluster.placements and not cluster.stuck:
        say("\nNo model is loaded. Try `potluck run HuggingFaceTB/SmolLM2-360M-Instruct`.")
    if cluster.advice:
        say("\nThis node is alone." if len(cluster.nodes) == 1 else "", "bold")
        for line in cluster.advice:
            say(f"- {line}")


def _show_losses(cluster: ClusterView) -> None:
    losses = [event for event in cluster.events if event.kind in ("left", "lost")]
    if recent := [event for event in losses if time.time() - event.at < _RECENT_S]:
        say("\nIn the last hour", "bold")
        for event in recent[-_LOSSES_SHOWN:]:
            say(f"{time.strftime('%H:%M:%S', time.localtime(event.at))} {event.text}")


def _show_nodes(cluster: ClusterView) -> None:
    rows = [
        (
            node.name + " (leaving)" * node.leaving,
            f"{device.name} ({device.description})",
            f"{format_size(device.used_bytes)} of {format_size(device.memory_bytes)}",
            "paused" if device.pause else format_size(device.free_bytes),
            link_to(cluster, node.name),
        )
        for node in cluster.nodes
        for device in node.devices
    ]
    print_table(("Node", "Device", "Memory used", "Room", "Link"), rows)
    for paused in filter(None, (node.paused for node in cluster.nodes)):
        say(paused, "yellow")
    say("")
    print_table(("Node", "Version", "Models", "Caches", "Disk room"), map(_disk, cluster.nodes))
    if advice := upgrade_advice(cluster.nodes):
        say(f"\n{advice}", "bold")


def _disk(node: NodeView) -> tuple[str, ...]:
    sizes = node.store_bytes, node.cache_bytes, node.disk_free_bytes
    return node.name, node.version, *map(format_size, sizes)


def upgrade_advice(nodes: Sequence[NodeView]) -> str | None:
    with contextlib.suppress(InvalidVersion):
        newest = max(nodes, key=lambda node: Version(node.version))
        if older := [
            node.name for node in nodes if Version(node.version) < Version(newest.version)
        ]:
            return (
                f"Upgrade {', '.join(older)} to Potluck {newest.version}, which {newest.name} runs."
            )
    return None


def _watch(*, json: bool) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        if out.is_terminal and not out.is_dumb_terminal and not json:
            _watch_on_screen()
        else:
            _watch_into_pipe(json=json)


def _watch_on_screen() -> None:
    last: ClusterView | None = None
    with Live(console=out, screen=True, auto_refresh=False) as screen:
        for sample in _poll(_SCREEN_EVERY_S):
            last = sample if isinstance(sample, ClusterView) else last
            width, height = out.size
            heading = _heading(sample, width)
            lines = picture(last, width, max(0, height - len(heading))) if last else []
            if sample is not last:  # The last known state stays, greyed out.
                lines = [Text(line.plain, "dim") for line in lines]
            screen.update(Text("\n").join(heading + lines), refresh=True)


def _watch_into_pipe(*, json: bool) -> None:
    width = out.width if out.is_terminal else _PIPE_COLUMNS
    try:
        for sample in _poll(_PIPE_EVERY_S):
            if json:
                print_json(
                    sample if isinstance(sample, ClusterView) else {"error": sample.failure()}
                )
            else:
                lines = picture(sample, width) if isinstance(sample, ClusterView) else []
                print(*(line.plain for line in _heading(sample, width) + lines), "", sep="\n")
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has closed the pipe. Python would otherwise fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _poll(every_s: float) -> Iterator[_Sample]:
    while True:
        # Each failure gets a new client, since the node may come back on another port.
        with Client(timeout_s=_TIMEOUT_S) as client:
            try:
                while True:
                    yield client.status()
                    time.sleep(every_s)
            except (UnavailableError, BusyError) as error:
                yield error
        time.sleep(every_s)


def _heading(sample: _Sample, width: int) -> list[Text]:
    now = time.strftime("%H:%M:%S")
    if isinstance(sample, PotluckError):
        return wrapped(f"{now} {sample} Still trying.", width, "bold red")
    count = len(sample.nodes)
    return wrapped(
        f"{now} {count} node{'s' * (count != 1)}, seen from {sample.node}", width, "bold"
    )
