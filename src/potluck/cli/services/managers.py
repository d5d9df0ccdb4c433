"""What service managers share, and those of Linux and macOS: systemd and launchd."""

import contextlib
import plistlib
import re
import shlex
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import platformdirs

from potluck.cli.services.definition import SECRET_NAMES, Service
from potluck.core.errors import DiskError, InvalidRequestError, UnavailableError
from potluck.disk import replacing
from potluck.node.home import Home

ROOT = Path("/")
MARK = "Written by `potluck service install`, which replaces this file whole."

State = Literal["running", "stopped", "failed"]

_UNIT = "potluck.service"
_STATES: dict[str, State] = {"running": "running", "dead": "stopped", "stop-sigterm": "running"}
_LABEL = "local.potluck"
_IN_PROGRESS = 36  # launchctl exits with macOS's EINPROGRESS while a job is still stopping.


class Manager(ABC):
    """Installs and removes a service, but never touches a file that Potluck didn't write."""

    file: Path
    log_command: str

    def __init__(self, system: bool, user: str, uid: int) -> None:
        self.system = system  # The machine's manager, and not the user's own.
        self.user = user  # Whom the node runs as.
        self.uid = uid
        # Root doesn't write into a folder that another user could have filled with links.
        self.secrets_folder = (ROOT / "etc/potluck" if system else Home.default().path) / "service"

    @abstractmethod
    def render(self, service: Service) -> str: ...

    @abstractmethod
    def check(self) -> None:
        """Raises if this manager can't be reached."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def when_it_runs(self) -> str: ...

    @abstractmethod
    def _start(self) -> None:
        """Starts or restarts the service from its file, and enables it at each boot or login."""

    @abstractmethod
    def _remove(self) -> None:
        """Stops the service, and deletes its file."""

    def install(self, service: Service) -> None:
        text = self.render(service)
        with self._changing():
            if not self.system:
                Home.default().path.mkdir(parents=True, exist_ok=True, mode=0o700)
            for path, secret in service.secrets.items():
                _write(path, f"{secret}\n", 0o600)
                if self.system:
                    shutil.chown(path, self.uid)
                    for folder in path.parents[:2]:  # Whatever root's umask is.
                        folder.chmod(folder.stat().st_mode | 0o011)
            _write(self.file, text, 0o644)
            for name in SECRET_NAMES:
                if not service.names(path := self.secrets_folder / name):
                    path.unlink(missing_ok=True)
        self._start()

    def uninstall(self) -> None:
        with self._changing():
            self._remove()
            for name in SECRET_NAMES:
                (self.secrets_folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.secrets_folder.rmdir()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Refuses a service's file that isn't Potluck's, and explains a failure to write."""
        try:
            with contextlib.suppress(FileNotFoundError):
                if MARK.encode() not in self.file.read_bytes():
                    raise InvalidRequestError(
                        f"{self.file} wasn't written by `potluck service install`, so it is left "
                        "alone. Move it away first. On NixOS, use services.potluck instead."
                    )
            yield
        except OSError as error:
            raise DiskError(
                f"Can't change {error.filename or 'the service'}: {error.strerror}. Check who owns "
                "it, and the free space. `potluck service install --print` shows the file and "
                "writes nothing."
            ) from error


def _try_run(*command: str) -> str | None:
    """What it prints, or None if it fails."""
    try:
        return _run(*command)
    except UnavailableError:
        return None


def _run(*command: str, tolerated: int = 0) -> str:
    """There is no time limit, since stopping a node lasts as long as its drain."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnavailableError(f"Can't run {command[0]}: {error.strerror}.") from None
    if done.returncode not in (0, tolerated):
        why = done.stderr.strip() or f"status {done.returncode}"
        raise UnavailableError(f"`{shlex.join(command)}` failed: {why}")
    return done.stdout


def _write(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode=mode) as file:
        file.write(text.encode())


class Systemd(Manager):
    """Runs a node as a systemd unit."""

    def __init__(self, system: bool, user: str, uid: int) -> None:
        super().__init__(system, user, uid)
        scope = "system" if system else "user"
        config = ROOT / "etc" if system else platformdirs.user_config_path()
        self.file = config / "systemd" / scope / _UNIT
        self.log_command = f"journalctl {'--unit' if system else '--user-unit'} potluck"
        self._systemctl = ("systemctl", f"--{scope}")

    def render(self, service: Service) -> str:
        program, *arguments = service.command
        if set(program) & set("\"'\\"):
            raise InvalidRequestError(
                f"systemd won't run {program}, since its path has a quote or a backslash. Install "
                "Potluck in another folder."
            )
        online = ["Wants=network-online.target", "After=network-online.target"]
        lines = [
            f"# {MARK}",
            "[Unit]",
            "Description=Potluck node",
            *(online if self.system else []),
            "",
            "[Service]",
            "Type=exec",
            *([f"User={self.user}"] if self.system else []),
            *(f"Environment={_quoted(f'{k}={v}')}" for k, v in service.environment.items()),
            "# The colon keeps each $ as it is.",
            f"ExecStart=:{' '.join(map(_quoted, [program, *arguments]))}",
            "Restart=on-failure",
            "RestartSec=5",
            "# Wrong settings.",
            "RestartPreventExitStatus=2",
            "# Stages have to outlive SIGTERM, to finish their requests.",
            "KillMode=mixed",
            f"TimeoutStopSec={service.stop_timeout_s}",
            "# The node recovers from the loss of a stage.",
            "OOMPolicy=continue",
            "",
            "[Install]",
            f"WantedBy={'multi-user' if self.system else 'default'}.target",
        ]
        return "\n".join([*lines, ""])

    def check(self) -> None:
        if _try_run(*self._systemctl, "show", "--property=Version") is not None:
            return
        if self.system or not (ROOT / "run" / "systemd" / "system").exists():
            raise UnavailableError(
                "systemd doesn't run this machine. Have your init system or container run "
                "`potluck up`; `potluck service install --print` shows the command and its "
                "variables. In WSL2, set systemd=true under [boot] in /etc/wsl.conf."
            )
        raise UnavailableError(
            f"{self.user} has no systemd of their own here, as happens under su and sudo. Log in "
            "as that user, or use sudo and --system."
        )

    def state(self) -> State:
        sub_state = _run(*self._systemctl, "show", "--property=SubState", "--value", _UNIT)
        return _STATES.get(sub_state.strip(), "failed")

    def when_it_runs(self) -> str:
        if self.system or (ROOT / "var/lib/systemd/linger" / self.user).exists():
            return f"It starts at boot, as {self.user}."
        return "It runs while you are logged in. After `loginctl enable-linger`, it starts at boot."

    def _start(self) -> None:
        _run(*self._systemctl, "daemon-reload")
        _run(*self._systemctl, "enable", _UNIT)
        _run(*self._systemctl, "restart", _UNIT)

    def _remove(self) -> None:
        _run(*self._systemctl, "disable", "--now", _UNIT)
        self.file.unlink()
        _run(*self._systemctl, "daemon-reload")


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


class Launchd(Manager):
    """Runs a node as a launchd agent or daemon."""

    def __init__(self, system: bool, user: str, uid: int) -> None:
        super().__init__(system, user, uid)
        library = Path.home() / "Library"
        folder = ROOT / "Library" / "LaunchDaemons" if system else library / "LaunchAgents"
        self.file = folder / f"{_LABEL}.plist"
        self._log = library / "Logs" / "potluck.log"
        self.log_command = shlex.join(["tail", str(self._log)])
        self._domain = "system" if system else f"gui/{uid}"
        self._target = f"{self._domain}/{_LABEL}"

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
        if _try_run("launchctl", "print", self._domain) is None:
            raise UnavailableError(
                f"launchd has no desktop session of {self.user}. Log in on the Mac's own screen, "
                "or use sudo and --system."
            )

    def state(self) -> State:
        report = _try_run("launchctl", "print", self._target) or ""
        if re.search(r"^\s*pid = \d", report, re.MULTILINE):
            return "running"
        return "failed" if re.search(r"last exit code = [1-9]", report) else "stopped"

    def when_it_runs(self) -> str:
        if self.system:
            return f"It starts at boot, as {self.user}."
        return "It runs while you are logged in. With sudo and --system, it starts at boot."

    def _start(self) -> None:
        self._stop()
        _run("launchctl", "enable", self._target)
        _run("launchctl", "bootstrap", self._domain, str(self.file))

    def _remove(self) -> None:
        self._stop()
        self.file.unlink()

    def _stop(self) -> None:
        """`bootout` can return, or even fail, while the node drains. ExitTimeOut ends the wait."""
        if _try_run("launchctl", "print", self._target) is None:
            return
        _run("launchctl", "bootout", self._target, tolerated=_IN_PROGRESS)
        while _try_run("launchctl", "print", self._target) is not None:
            time.sleep(0.5)
