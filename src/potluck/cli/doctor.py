"""`potluck doctor`."""

import socket
from typing import Annotated

import typer

from potluck.cli.arguments import Json
from potluck.cli.output import print_json, print_outcome, say
from potluck.client import connection
from potluck.core.errors import PotluckError
from potluck.core.views import Check
from potluck.node.configuration import Configuration
from potluck.node.home import Home

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def doctor(
    report: Annotated[
        bool, typer.Option("--report", help="Print a summary to send us, with no name or address.")
    ] = False,
    json: Json = False,
) -> None:
    """Check this machine's engine, devices and ports, and its links to the other members."""
    if report:
        from potluck.node.report import machine_report  # It is slow to import.

        lines = machine_report()
        print_outcome({"report": lines}, "\n".join(lines), as_json=json)
        return
    checks = _check_ports()
    try:
        with connection.connect() as client:
            checks += client.doctor()
    except PotluckError as error:
        checks.append(Check("node", "problem", str(error)))
    if json:
        print_json({"checks": checks})
    else:
        for check in checks:
            detail = check.detail.replace("\n", "\n" + " " * 9)
            say(f"{check.status:<8} {check.subject}: {detail}", _STYLES[check.status])
    if any(check.status == "problem" for check in checks):
        raise typer.Exit(1)


def _check_ports() -> list[Check]:
    try:
        return [Check("HTTP port", "ok", f"A node answers at {connection.running().url}.")]
    except PotluckError:
        settings = Configuration(Home.default()).load()
    return [_check_free("--port", settings.port), _check_free("--mesh-port", settings.mesh_port)]


def _check_free(flag: str, port: int) -> Check:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        detail = f"Another program holds it. Stop that, or give `potluck up` another {flag}."
        return Check(f"port {port}", "problem", detail)
    detail = "Free for `potluck up`. A node was started for these checks."
    return Check(f"port {port}", "ok", detail)
