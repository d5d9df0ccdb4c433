"""`potluck up`."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import typer

from potluck.cli.flags import with_flags
from potluck.cli.output import note, say
from potluck.client.client import Client
from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.core.units import format_size
from potluck.node.configuration import Configuration, value_text
from potluck.node.home import Home
from potluck.node.launch import run_node
from potluck.node.settings import SETTINGS, Settings

log = logging.getLogger(__name__)


@with_flags(list(SETTINGS.values()))
def up(
    *,
    until_input_closes: Annotated[bool, typer.Option("--until-input-closes", hidden=True)] = False,
    **flags: Any,
) -> None:
    """Run this machine's node until Ctrl-C.

    Each flag is also a variable, such as POTLUCK_MEMORY, and a key in config.toml.
    The name and the caps are remembered, until `potluck config KEY --unset`.
    """
    home = Home.default()
    settings = settings_from(home, flags)
    remembered = _remembered(home, flags)
    announce = partial(_announce, settings=settings, remembered=remembered)
    try:
        run_node(
            settings, home, "up", flags=flags, on_up=announce, until_input_closes=until_input_closes
        )
    except PotluckError as error:
        if settings.log_format != "json":
            if remembered:  # One of them may be the cause.
                note(remembered)
            raise
        log.error("%s", error, extra={"code": error.code})
        raise typer.Exit(1) from None


def settings_from(home: Home, flags: Mapping[str, object]) -> Settings:
    try:
        return Configuration(home, flags).load()
    except InvalidRequestError as error:
        Configuration(home).load()  # If that is wrong by itself, the flags aren't to blame.
        raise typer.BadParameter(str(error)) from None


def _remembered(home: Home, flags: Mapping[str, object]) -> str:
    views = Configuration(home, flags).views(None, owner=True).items()
    kept = [f"{key} {value_text(key, v)}" for key, v in views if v.source in ("owner", "others")]
    sentence = f"Remembered: {', '.join(kept)}. `potluck config KEY --unset` forgets one."
    return sentence if kept else ""


def _announce(url: str, settings: Settings, remembered: str) -> None:
    with Client(url, settings.api_key or "") as client:
        cluster = client.status()
    if settings.log_format == "json":
        fields = {"api": f"{url}/v1", "dashboard": f"{url}/", "mesh": cluster.addresses}
        log.info("%s is up.", cluster.node, extra=fields)
        return
    say(f"{cluster.node} is up. API: {url}/v1  Mesh: {', '.join(cluster.addresses)}", "bold")
    say(f"Dashboard: {url}/", "bold")
    for device in next(node for node in cluster.nodes if node.name == cluster.node).devices:
        say(f"  {device.name}: {device.description}, {format_size(device.memory_bytes)}")
    if remembered:
        say(remembered)
    say("In another terminal: `potluck invite` adds a machine; `potluck run MODEL` chats.")
