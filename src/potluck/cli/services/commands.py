"""`potluck service`."""

import contextlib
import getpass
import os
import shlex
import sys
import time
from typing import Annotated

import typer

from potluck.cli.arguments import Json
from potluck.cli.flags import given_flags
from potluck.cli.help import command_group
from potluck.cli.output import note, print_json, say
from potluck.cli.services.definition import define
from potluck.cli.services.managers import Launchd, Manager, Systemd
from potluck.cli.services.windows import RunKey
from potluck.cli.up import settings_from
from potluck.client.client import Client
from potluck.core.errors import InvalidRequestError, PotluckError, UnavailableError
from potluck.node.home import Home
from potluck.node.launch import ensure_engine, has_background_node

_START_S = 90  # A first start measures the devices.

System = Annotated[
    bool, typer.Option("--system", help="The machine's service, which needs no login.")
]


def install(
    context: typer.Context,
    system: System = False,
    run_as: Annotated[
        str | None, typer.Option(metavar="USER", help="With --system. Default: who ran sudo.")
    ] = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Show the service's file, and change nothing.")
    ] = False,
) -> None:
    """Start the node now, and at each login or boot.

    Takes every flag and variable of `potluck up`. Run it again to change them.
    """
    if run_as and not system:
        raise typer.BadParameter("--run-as needs --system.")
    root = context.find_root()
    assert isinstance(root.command, typer.core.TyperGroup)
    flags = given_flags(root.command.commands["up"].make_context("up", context.args, root).params)
    del flags["until_input_closes"]  # It is the one flag of `up` that isn't a setting.
    manager = find_manager(system=system, run_as=run_as, changing=not only_print)
    settings = settings_from(Home.default(), flags)
    service = define(settings, flags, manager.secrets_folder)
    if only_print:
        print(manager.render(service), end="")
        for path in service.secrets:
            note(f"Installing would also write {path}, for {manager.user} alone to read.")
        return
    manager.check()
    if manager.state() != "running" and (url := _answering()):
        raise InvalidRequestError(
            f"A node already runs at {url}, with the home that the service would use. Stop it "
            "first, or uninstall the other service."
        )
    ensure_engine()
    manager.install(service)
    say(f"Installed {manager.file}. {manager.when_it_runs()}")
    if (key := manager.secrets_folder / "api-key") in service.secrets:
        say(f"Commands need its key: set POTLUCK_API_KEY_FILE to {key}")
    say(f"The node is up at {_wait_until_up(manager)}. Its log: {manager.log_command}", "bold")


def uninstall(system: System = False) -> None:
    """Stop the node and remove the service. Its identity and its models stay."""
    manager = find_manager(system=system, changing=True)
    if not manager.file.exists():
        say(_absent(manager))
        return
    manager.check()
    manager.uninstall()
    say(f"Removed {manager.file}. The node's identity and models are kept.")


def status(system: System = False, json: Json = False) -> None:
    """Show whether the service runs. The exit status is 1 if it doesn't."""
    manager = find_manager(system=system, changing=False)
    state = "absent"
    if manager.file.exists():
        manager.check()
        state = manager.state()
    if json:
        print_json({"state": state, "file": str(manager.file), "log": manager.log_command})
    elif state == "absent":
        say(_absent(manager))
    else:
        say(f"The service {'has' if state == 'failed' else 'is'} {state}.", "bold")
        say(f"File: {manager.file}\nLog: {manager.log_command}")
    raise typer.Exit(int(state != "running"))


_HELP = "Keep this machine's node running, from each login or boot."
app = command_group("service", install, uninstall, status, help=_HELP, no_args_is_help=True)


def _absent(manager: Manager) -> str:
    other = "your own, leave out --system" if manager.system else "the machine's, add --system"
    return f"No service is installed at {manager.file}. For {other}."


def _answering() -> str | None:
    """A node that was started only for a job doesn't count: the service's takes over from it."""
    home = Home.default()
    with contextlib.suppress(PotluckError):
        if not has_background_node(home) and (url := home.url.read()):
            with Client(url, "", timeout_s=5) as client:
                return url if client.is_up() else None
    return None


def _wait_until_up(manager: Manager) -> str:
    deadline = time.monotonic() + _START_S
    while not (url := _answering()):
        if manager.state() == "failed" or time.monotonic() > deadline:
            raise UnavailableError(
                f"The service is installed, but its node hasn't come up. `{manager.log_command}` "
                "says why. Then install it again, or run `potluck service uninstall`."
            )
        time.sleep(0.5)
    return url


def find_manager(*, system: bool, run_as: str | None = None, changing: bool) -> Manager:
    """Under sudo, this process takes on the account's home, so that it reads the same settings."""
    if sys.platform == "win32":
        if system:
            raise InvalidRequestError(
                "On Windows the service is a user's own, and starts at log-on. Leave out --system."
            )
        return RunKey(False, getpass.getuser(), 0)
    else:  # noqa: RET505 (mypy follows only this form of the test.)
        import pwd

        if system and changing and os.geteuid() != 0:
            raise InvalidRequestError(
                "--system needs root. Put `sudo` and this in place of `potluck`: "
                f"{shlex.quote(sys.executable)} -m potluck"
            )
        name = run_as or (os.environ.get("SUDO_USER") if system else None)
        try:
            account = pwd.getpwnam(name) if name else pwd.getpwuid(os.geteuid())
        except (KeyError, ValueError):
            raise InvalidRequestError(
                f"This machine has no user {name or os.geteuid()}. Name one with --system --run-as."
            ) from None
        if account.pw_uid != os.geteuid():
            os.environ["HOME"] = account.pw_dir
        kind: type[Manager] = Launchd if sys.platform == "darwin" else Systemd
        return kind(system, account.pw_name, account.pw_uid)
