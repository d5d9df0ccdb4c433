import time
from typing import Annotated

import typer

from potluck.cli import connection
from potluck.cli.arguments import Json
from potluck.cli.output import print_json, print_table, say
from potluck.cli.placements import link_to, show_placements
from potluck.core.units import format_size
from potluck.core.views import ClusterView

_RECENT_S = 3600
_SHOWN = 4


def status(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Show each model's ring, live, until Ctrl-C.")
    ] = False,
    json: Json = False,
) -> None:
    """Show the nodes, and who holds which layers."""
    if watch:
        from potluck.cli.watch import keep_watching

        keep_watching(json=json)
        return
    cluster = connection.running().status()
    if json:
        print_json(cluster)
        return
    _show_nodes(cluster)
    show_placements(cluster.placements)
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
    if recent := [event for event in losses if time.time() - event.at < _RECENT_S][-_SHOWN:]:
        say("\nIn the last hour", "bold")
        for event in recent:
            say(f"{time.strftime('%H:%M:%S', time.localtime(event.at))} {event.text}")


def _show_nodes(cluster: ClusterView) -> None:
    rows = [
        (
            node.name + " (leaving)" * node.leaving,
            f"{device.name} ({device.description})",
            f"{format_size(device.used_bytes)} of {format_size(device.memory_bytes)}",
            link_to(cluster, node.name),
        )
        for node in cluster.nodes
        for device in node.devices
    ]
    print_table(("Node", "Device", "Memory used", "Link"), rows)
