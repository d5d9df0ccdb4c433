"""`potluck invite`, which can also change the cluster's secret."""

import sys
from typing import Annotated

import typer
from rich.prompt import Confirm
from rich.text import Text

from potluck.cli.arguments import Json
from potluck.cli.output import err, note, print_json, say
from potluck.client import connection
from potluck.client.client import Client
from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.units import printable
from potluck.core.views import ClusterView
from potluck.node.home import Home


def invite(
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Change the secret first, to shut a machine out.")
    ] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Shut this member out, and keep the rest. Repeatable."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep this member, and shut the rest out. Repeatable."),
    ] = None,
    json: Json = False,
) -> None:
    """Print the line that joins another machine to this cluster.

    With --rotate, the members that stay move to the new secret by themselves. A terminal asks
    which those are, unless --without or --keep says; a script that says neither keeps none.
    """
    from potluck.install.release import install_lines  # It is slow to import.

    if (without or keep) and not rotate:
        raise typer.BadParameter("--without and --keep need --rotate.")
    if without and keep:
        raise typer.BadParameter("Give --without or --keep, not both.")
    client = connection.running()
    cluster = client.status()
    report: dict[str, object] = {}
    failed: dict[str, str] = {}
    if rotate:
        ids = {node.name: node.id for node in cluster.nodes if node.name != cluster.node}
        staying = _staying(cluster, without or [], keep or [], ask=sys.stdin.isatty() and not json)
        body = {"keep": [ids[name] for name in staying]}
        reply = client.request("POST", "/v1/cluster/rotate", body, dict[str, dict[str, str]])
        failed = {name: why for name in staying if (why := reply["failed"].get(ids[name]))}
        moved = [name for name in staying if name not in failed]
        shut_out = [name for name in ids if name not in staying]
        report = {"moved": moved, "shut_out": shut_out, "failed": failed}
        if not json:
            note(f"The secret has changed on {', '.join([cluster.node, *moved])}.")
            note(f"Shut out: {', '.join([*shut_out, 'every machine that is away now'])}.")
        cluster = client.status()  # This home's own node may be one of those shut out.
    code = _code(client, cluster)
    line = f"potluck up --join {code}"
    installing = install_lines(code)
    if json:
        facts = {"code": code, "addresses": cluster.addresses, "install": installing}
        print_json({"command": line, **facts, **report})
    else:
        which = "each machine that should come back" if rotate else "the other machine"
        note(f"Run this on {which}. It holds the cluster's secret, so keep it private.")
        print(line, flush=True)
        if not rotate:
            note("\nIf Potluck isn't there yet, one of these installs it and joins.")
            for system, command in installing.items():
                note(f"{system}:")
                say(f"  {command}", console=err)
    if failed:
        reasons = " ".join(f"{name}: {why}" for name, why in failed.items())
        raise UnavailableError(f"Not every member came along. {reasons} Run the line there.")


def _staying(cluster: ClusterView, without: list[str], keep: list[str], *, ask: bool) -> list[str]:
    others = [node.name for node in cluster.nodes if node.name != cluster.node]
    if cluster.node in without:
        raise InvalidRequestError(
            f"{cluster.node} is this node, and would know the new secret. Run this on another."
        )
    # A misspelt name must not give the secret to the very machine that should lose it.
    for name in [*without, *keep]:
        if name not in (*others, cluster.node):
            raise InvalidRequestError(
                f"No member called {name} is here, so nothing was changed. Those here are "
                f"{', '.join([cluster.node, *others])}. To shut out a machine that is away, name "
                "the ones that stay with --keep."
            )
    if without:
        return [name for name in others if name not in without]
    if ask and not keep:
        # A question that is a plain string would be read as markup.
        return [n for n in others if Confirm.ask(Text(printable(f"Keep {n}?")), console=err)]
    return [name for name in others if name in keep]


def _code(client: Client, cluster: ClusterView) -> str:
    from potluck.mesh.identity import IDENTITY_FILE, Invitation, load_identity

    # The disk comes first, since the API gives the secret only to callers on its own machine.
    home = Home.default().path
    identity = load_identity(home, None) if (home / IDENTITY_FILE).exists() else None
    if identity and identity.node_id in {node.id for node in cluster.nodes}:
        return Invitation(identity.secret, cluster.addresses).code()
    reply = client.request("POST", "/v1/cluster/invitation", {}, dict[str, str])
    return reply["command"].split()[-1]
