"""`potluck pause` and `resume`."""

import shlex
import time
from typing import Annotated

import typer

from potluck.cli.arguments import Json
from potluck.cli.output import note, print_outcome
from potluck.cli.placements import is_stuck
from potluck.client import connection
from potluck.core.errors import InvalidRequestError
from potluck.core.pauses import LONGEST_PAUSE_S
from potluck.core.units import parse_duration
from potluck.core.views import ClusterView, NodeView

_PLANNING_S = 3.0  # How long it waits to learn whether the others can hold the models.
_NODE_HELP = "As `potluck status` names it. By default, this machine's."
_FOR_HELP = "Resume after this time, such as 45m or 3h."

_Node = Annotated[str | None, typer.Argument(metavar="NODE", help=_NODE_HELP)]
_Device = Annotated[str | None, typer.Option(metavar="D", help="Only this one, such as CUDA0.")]
_For = Annotated[str | None, typer.Option("--for", metavar="TIME", help=_FOR_HELP)]


def pause(
    node: _Node = None, device: _Device = None, length: _For = None, json: Json = False
) -> None:
    """Give a machine back to its owner. Its layers and jobs move to the others."""
    try:
        for_s = None if length is None else parse_duration(length)
    except InvalidRequestError as error:
        raise typer.BadParameter(str(error), param_hint="--for") from None
    if for_s and for_s > LONGEST_PAUSE_S:
        raise typer.BadParameter("Leave it out for more than a year.", param_hint="--for")
    if length and length.strip().isdigit():
        raise typer.BadParameter(f"Add a unit, as in {length}m or {length}h.", param_hint="--for")
    client = connection.running()
    stuck_before = client.status().stuck
    _show(client.pause(node, device=device, for_s=for_s), json=json)
    deadline = time.monotonic() + _PLANNING_S
    while _is_being_planned(cluster := client.status()) and time.monotonic() < deadline:
        time.sleep(0.1)
    if reasons := [why for model, why in cluster.stuck.items() if model not in stuck_before]:
        resuming = shlex.join(["potluck", "resume", *filter(None, [node])])
        note(" ".join([*reasons, f"`{resuming}` ends the pause."]))


def resume(node: _Node = None, device: _Device = None, json: Json = False) -> None:
    """End a pause. The machine's layers return to it."""
    _show(connection.running().resume(node, device=device), json=json)


def _is_being_planned(cluster: ClusterView) -> bool:
    return any(p.state == "failed" and not is_stuck(cluster, p) for p in cluster.placements)


def _show(node: NodeView, *, json: bool) -> None:
    print_outcome({"node": node}, node.paused or f"{node.name} is available.", as_json=json)
