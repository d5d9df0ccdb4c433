"""`potluck config` and `potluck logs`, for any member."""

import os
import sys
import time
from typing import Annotated

import typer
from msgspec.structs import replace

from potluck.cli.arguments import Json
from potluck.cli.output import note, print_json, print_table, say
from potluck.client import connection
from potluck.client.client import Client
from potluck.client.transport import named_url
from potluck.core.administration import MAX_LOG_LINES, ConfigView, LogLine, SettingView
from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.units import format_size, parse_size
from potluck.node.configuration import Configuration, setting_key, value_text
from potluck.node.home import Home
from potluck.node.settings import SETTINGS

_FOLLOW_EVERY_S = 0.5
_SOURCES = {
    "default": "",
    "file": "config.toml",
    "variable": "a variable",
    "service": "the service's flags",
    "owner": "remembered",
    "others": "remembered, not from its owner",
    "flag": "a flag",
}


def config(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NODE] [KEY [VALUE]]", help="A KEY is a flag of `potluck up`."),
    ] = None,
    unset: Annotated[bool, typer.Option("--unset", help="Forget the remembered value.")] = False,
    json: Json = False,
) -> None:
    """Show or change a node's settings. Its name and caps change without a restart.

    Only its owner, on that machine, can change the others, or raise a cap that the owner set.
    """
    own = Configuration(Home.default())
    try:
        own.load()
    except InvalidRequestError:  # A client needs them, so only the file can be corrected.
        if named_url():
            raise
        client = None
    else:
        client = connection.find()
    node, key, value = _parts(words or [], client)
    if unset and (key is None or value is not None):
        raise typer.BadParameter("--unset takes a KEY, and no VALUE.")
    changed = key if unset or value is not None else None
    if client or node:
        client = client or connection.running()
        view = client.configure(changed, value, node=node) if changed else client.config(node)
    else:
        if changed:
            own.change(changed, value, owner=True)
        view = ConfigView(own.load().name, own.views(None, owner=True))
    if json:
        print_json(ConfigView(view.node, {key: view.settings[key]}) if key else view)
    elif key is None:
        rows = ((key, value_text(key, each), _origin(each)) for key, each in view.settings.items())
        print_table((f"Settings of {view.node}", "Value", "From"), rows)
    elif changed:
        setting = view.settings[key]
        when = " from its next start" if setting.pending or not client else " now"
        say(f"{view.node} has {key} = {value_text(key, setting)}{when}.")
        if client and key == "disk" and setting.value:
            _note_excess(client, view.node, parse_size(str(setting.value)))
    else:
        say(value_text(key, view.settings[key]))


def _parts(words: list[str], client: Client | None) -> tuple[str | None, str | None, str | None]:
    """The node, the key and the value. Where the words could be read either way, a key is first."""
    if len(words) > 3:
        raise typer.BadParameter("Give at most NODE KEY VALUE. Quote a value that has spaces.")
    keys = [word.lower().replace("_", "-") in SETTINGS for word in words]
    has_node = len(words) == 3 or keys == [False, True]
    if client and keys and not (has_node or keys[0]):
        names = [node.name for node in client.status().nodes]
        has_node = words[0].casefold() in map(str.casefold, names)
        if not has_node and len(words) == 1:
            note(f"The members that are here are {', '.join(names)}.")
    node, key, value = [*([] if has_node else [None]), *words, None, None][:3]
    return node, None if key is None else setting_key(key), value


def _origin(setting: SettingView) -> str:
    return (_SOURCES[setting.source] + ", from the next start" * setting.pending).lstrip(", ")


def _note_excess(client: Client, name: str, cap_bytes: int) -> None:
    for node in client.status().nodes:
        if node.name == name and node.store_bytes > cap_bytes:
            held = format_size(node.store_bytes)
            note(f"Its store holds {held}, so it takes no more. `potluck prune` makes room.")


def logs(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", help="Default: this one.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Show new lines too, until Ctrl-C.")
    ] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=1, max=MAX_LOG_LINES, help="How many of the last.")
    ] = 100,
    json: Annotated[bool, typer.Option("--json", help="Print one object a line.")] = False,
) -> None:
    """Show what a member has logged since it started."""
    client = connection.running()
    view, after_us, is_away = client.logs(node, lines=lines), 0, False
    try:
        while True:
            for line in view.lines:
                print_json(line) if json else _show(line)
                after_us = line.at_us
            if not follow:
                return
            time.sleep(_FOLLOW_EVERY_S)
            try:
                view = client.logs(view.id, after_us=after_us, lines=MAX_LOG_LINES)
                is_away = False
                if view.skipped:
                    note("Some lines came too fast, and are left out.")
            except (UnavailableError, InvalidRequestError):
                if not is_away:
                    note("The node is out of reach. Still trying.")
                view, is_away = replace(view, lines=()), True
    except BrokenPipeError:
        # The reader has closed the pipe. Python would otherwise fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show(line: LogLine) -> None:
    """Further lines are indented, so that no message can pass for the start of another."""
    at = time.strftime("%b %d %H:%M:%S ", time.localtime(line.at_us // 10**6))
    level = "" if line.level == "info" else f"{line.level.capitalize()}: "
    say(at + f"{level}{line.text}".replace("\n", "\n" + " " * len(at)))
