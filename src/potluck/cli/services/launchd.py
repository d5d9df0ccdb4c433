"""A node as a launchd agent or daemon."""

import plistlib
import re
import shlex
import time
from pathlib import Path

from potluck.cli.services import manager
from potluck.cli.services.definition import Service
from potluck.cli.services.manager import MARK, Manager, State, ask, tell
from potluck.core.errors import UnavailableError

_LABEL = "local.potluck"


class Launchd(Manager):
    @property
    def file(self) -> Path:
        if self.system:
            return manager.ROOT / "Library" / "LaunchDaemons" / f"{_LABEL}.plist"
        return Path.home() / "Library" / "LaunchAgents" / f"{_LABEL}.plist"

    @property
    def log_command(self) -> str:
        return shlex.join(["tail", str(self._log)])

    def render(self, service: Service) -> str:
        job = {
            "Label": _LABEL,
            "ProgramArguments": service.command,
            "EnvironmentVariables": service.environment,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": service.stop_timeout_s,
            "ProcessType": "Interactive",  # launchd throttles the CPU and disk of other kinds.
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        } | ({"UserName": self.user} if self.system else {})
        return plistlib.dumps(job).decode().replace("<plist", f"<!-- {MARK} -->\n<plist", 1)

    def check(self) -> None:
        if ask("launchctl", "print", self._domain) is None:
            raise UnavailableError(
                f"launchd has no desktop session of {self.user}. Log in on the Mac's own screen, "
                "or use sudo and --system."
            )

    def state(self) -> State:
        report = ask("launchctl", "print", self._target) or ""
        if re.search(r"^\s*pid = \d", report, re.MULTILINE):
            return "running"
        return "failed" if re.search(r"last exit code = [1-9]", report) else "stopped"

    def when_it_runs(self) -> str:
        if self.system:
            return f"It starts at boot, as {self.user}."
        return "It runs while you are logged in. With sudo and --system, it starts at boot."

    def _start(self) -> None:
        self._stop()
        tell("launchctl", "enable", self._target)
        tell("launchctl", "bootstrap", self._domain, str(self.file))

    def _remove(self) -> None:
        self._stop()
        self.file.unlink()

    def _stop(self) -> None:
        """`bootout` can return, or even fail, while the node drains. ExitTimeOut ends the wait."""
        if ask("launchctl", "print", self._target) is None:
            return
        try:
            tell("launchctl", "bootout", self._target)
        except UnavailableError as error:
            if "in progress" not in str(error):
                raise
        while ask("launchctl", "print", self._target) is not None:
            time.sleep(0.5)

    @property
    def _log(self) -> Path:
        return Path.home() / "Library" / "Logs" / "potluck.log"

    @property
    def _domain(self) -> str:
        return "system" if self.system else f"gui/{self.uid}"

    @property
    def _target(self) -> str:
        return f"{self._domain}/{_LABEL}"
