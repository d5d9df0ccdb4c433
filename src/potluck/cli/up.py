import contextlib
import gc
import logging
import os
import signal
import threading
from collections.abc import Mapping
from typing import IO, Annotated

import typer

from potluck.cli import background
from potluck.cli.logs import start_logging
from potluck.cli.output import say
from potluck.client.client import Client
from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.core.units import format_size
from potluck.node.home import Home
from potluck.node.settings import Settings, load_settings
from potluck.process.child import take_standard_input

log = logging.getLogger(__name__)


def _text(help: str, metavar: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=help, metavar=metavar)
    return option


def up(
    context: typer.Context,
    join: Annotated[str | None, _text("The code from `potluck invite`.", "CODE")] = None,
    name: Annotated[str | None, _text("Default: the host name.", "NAME")] = None,
    memory: Annotated[
        str | None, _text("The most that stages take of each device, such as 6G.", "SIZE")
    ] = None,
    disk: Annotated[
        str | None, _text("The most that the model store takes, such as 200G.", "SIZE")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: one a core.")] = None,
    device: Annotated[
        list[str] | None, _text("Offer only this device, such as cpu or CUDA0. Repeatable.", "D")
    ] = None,
    load: Annotated[
        list[str] | None,
        _text("A model to keep loaded, as 'org/repo replicas=2'. Repeatable.", "MODEL"),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For HTTP. Default: 8373.")
    ] = None,
    host: Annotated[
        str | None, _text("For HTTP. Default: 127.0.0.1; others need --api-key.", "ADDR")
    ] = None,
    api_key: Annotated[str | None, _text("The key that HTTP clients must send.", "KEY")] = None,
    api_key_file: Annotated[str | None, _text("A file that holds that key.", "FILE")] = None,
    secret_file: Annotated[
        str | None, _text("A file that holds the cluster's secret, or an invitation.", "FILE")
    ] = None,
    model_dir: Annotated[
        list[str] | None, _text("A folder whose models API callers may load. Repeatable.", "FOLDER")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        _text("A web page that may use the API, as http://localhost:3000. Repeatable.", "ORIGIN"),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        _text("Without a key, also answer requests for this host name. Repeatable.", "NAME"),
    ] = None,
    mesh_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="For other nodes. Default: 8374.")
    ] = None,
    bind: Annotated[str | None, _text("For other nodes. Default: every address.", "ADDR")] = None,
    peer: Annotated[
        list[str] | None, _text("A member to dial. Repeatable.", "HOST:MESH_PORT")
    ] = None,
    advertise: Annotated[
        str | None, _text("Where others reach this node, if it is behind NAT.", "HOST:PORT")
    ] = None,
    no_discovery: Annotated[bool, typer.Option("--no-discovery", help="Don't use mDNS.")] = False,
    remeasure: Annotated[
        bool, typer.Option("--remeasure", help="Measure the devices' speed again.")
    ] = False,
    no_standby: Annotated[
        bool, typer.Option("--no-standby", help="Keep no layers ready for another node's loss.")
    ] = False,
    no_restore: Annotated[
        bool, typer.Option("--no-restore", help="Don't bring back earlier models and jobs.")
    ] = False,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Run the task files of other members' jobs.")
    ] = False,
    patience: Annotated[
        str | None, _text("How long requests wait for a lost node. Default: 30.", "SECONDS")
    ] = None,
    drain: Annotated[
        str | None, _text("How long SIGTERM lets answers finish. Default: 25.", "SECONDS")
    ] = None,
    log_format: Annotated[
        str | None, _text("json gives one object a line. Default: text.", "text|json")
    ] = None,
    until_input_closes: Annotated[bool, typer.Option("--until-input-closes", hidden=True)] = False,
) -> None:
    """Run this machine's node until Ctrl-C.

    Each flag is also a variable, such as POTLUCK_MEMORY, and a key in config.toml.
    """
    home = Home.default()
    settings = settings_from(home, given_flags(context.params))
    start_logging(as_json=settings.log_format == "json")
    if until_input_closes:
        threading.Thread(target=_end_with, args=(take_standard_input(),), daemon=True).start()
    try:
        _serve(settings, home)
    except PotluckError as error:
        if settings.log_format != "json":
            raise
        log.error("%s", error, extra={"code": error.code})
        raise typer.Exit(1) from None


def given_flags(parameters: Mapping[str, object]) -> dict[str, object]:
    return {k: v for k, v in parameters.items() if v is not False and v not in (None, (), [])}


def settings_from(home: Home, flags: Mapping[str, object]) -> Settings:
    try:
        return load_settings(home.config, flags)
    except InvalidRequestError as error:
        load_settings(home.config, {})  # If that is wrong by itself, the flags aren't to blame.
        raise typer.BadParameter(str(error)) from None


def _serve(settings: Settings, home: Home) -> None:
    # Modules are never garbage, so collecting during and after their import only takes time.
    gc.disable()
    from potluck.node.server import running_node, wait_for

    gc.freeze()
    gc.enable()

    background.take_over(home)
    with (
        contextlib.suppress(KeyboardInterrupt, SystemExit),
        running_node(settings, home) as (url, ended),
    ):
        _announce(url, settings)
        wait_for(ended)


def _announce(url: str, settings: Settings) -> None:
    with Client(url, settings.api_key or "") as client:
        cluster = client.status()
    if settings.log_format == "json":
        fields = {"api": f"{url}/v1", "dashboard": f"{url}/", "mesh": cluster.addresses}
        log.info("%s is up.", cluster.node, extra=fields)
        return
    say(f"{cluster.node} is up. API: {url}/v1  Mesh: {', '.join(cluster.addresses)}", "bold")
    say(f"Dashboard: {url}/", "bold")
    for offered in next(node for node in cluster.nodes if node.name == cluster.node).devices:
        say(f"  {offered.name}: {offered.description}, {format_size(offered.memory_bytes)}")
    say("In another terminal: `potluck invite` adds a machine; `potluck run MODEL` chats.")


def _end_with(pipe: IO[bytes]) -> None:
    """So that a node that a program started can't outlive it."""
    while os.read(pipe.fileno(), 1024):
        pass
    signal.raise_signal(signal.SIGTERM)
