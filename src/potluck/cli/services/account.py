"""Whose service it is, and so which manager runs it."""

import os
import shlex
import sys

from potluck.cli.services.launchd import Launchd
from potluck.cli.services.manager import Manager
from potluck.cli.services.systemd import Systemd
from potluck.core.errors import InvalidRequestError, UnavailableError


def find_manager(*, system: bool, run_as: str | None = None, changing: bool) -> Manager:
    """Under sudo, this process takes on the account's home, so that it reads the same settings."""
    if sys.platform != "win32":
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
    raise UnavailableError(
        "`potluck service` needs systemd or launchd. On Windows, have Task Scheduler run "
        f'`"{sys.executable}" -m potluck up` at log-on, with its settings in config.toml.'
    )
