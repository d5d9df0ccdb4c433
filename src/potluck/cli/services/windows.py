"""A node that starts at log-on on Windows, with no administrator and no window.

Windows's own services need an administrator, and Task Scheduler passes no variables. So the user's
Run key starts this module, which runs the node, logs it, and starts it again if it ends.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import filelock
import msgspec
import platformdirs

from potluck.cli.services.definition import Service
from potluck.cli.services.managers import MARK, Manager, State
from potluck.core.errors import InvalidRequestError
from potluck.disk import Versioned, read_versioned

SERVICE_VERSION = 1
_RUN_KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"
_MOST_RUN_CHARS = 260
_RESTART_S = 5
_POLL_S = 0.25
_WRONG_SETTINGS = 2
_DETACHED = 0x208  # DETACHED_PROCESS and CREATE_NEW_PROCESS_GROUP: it outlives the terminal.


class _Stored(Versioned, frozen=True):
    """What service.json holds."""

    note: str
    command: tuple[str, ...]
    environment: dict[str, str]
    stop_timeout_s: int


class RunKey(Manager):
    """Beside its file, `.lock` is held while it runs, `.stop` ends it, and `.failed` says so."""

    def __init__(self, system: bool, user: str, uid: int) -> None:
        super().__init__(system, user, uid)
        self.file = platformdirs.user_config_path("potluck", appauthor=False) / "service.json"
        self.log_command = f'type "{self.file.with_suffix(".log")}"'
        windowless = str(Path(sys.executable).with_name("pythonw.exe"))
        self._command = [windowless, "-P", "-m", __name__, str(self.file)]

    def render(self, service: Service) -> str:
        fields = service.command, service.environment, service.stop_timeout_s
        text = msgspec.json.format(msgspec.json.encode(_Stored(SERVICE_VERSION, MARK, *fields)))
        return f"{text.decode()}\n"

    def check(self) -> None:
        if len(subprocess.list2cmdline(self._command)) > _MOST_RUN_CHARS:
            raise InvalidRequestError(
                f"Windows runs no command of over {_MOST_RUN_CHARS} characters at log-on. Install "
                "Potluck in a folder with a shorter path."
            )

    def state(self) -> State:
        if self.file.with_suffix(".failed").exists():
            return "failed"
        return "running" if self._is_running() else "stopped"

    def when_it_runs(self) -> str:
        return "It runs while you are logged on, and is in Task Manager's Startup apps."

    def _start(self) -> None:
        self._stop()
        _set_run_value(subprocess.list2cmdline(self._command))
        nothing = subprocess.DEVNULL
        subprocess.Popen(
            self._command, stdin=nothing, stdout=nothing, stderr=nothing, creationflags=_DETACHED
        )

    def _remove(self) -> None:
        _set_run_value(None)
        self._stop()
        self.file.unlink()

    def _stop(self) -> None:
        while self._is_running():
            self.file.with_suffix(".stop").touch()
            time.sleep(_POLL_S)
        self.file.with_suffix(".failed").unlink(missing_ok=True)

    def _is_running(self) -> bool:
        with contextlib.suppress(filelock.Timeout), _lock(self.file, 0):
            return False
        return True


def _lock(file: Path, timeout_s: float) -> filelock.BaseFileLock:
    return filelock.FileLock(file.with_suffix(".lock"), timeout=timeout_s)


def _set_run_value(command: str | None) -> None:
    if sys.platform == "win32":
        import winreg

        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, _RUN_KEY) as key:
            if command:
                winreg.SetValueEx(key, "Potluck", 0, winreg.REG_SZ, command)
            else:
                with contextlib.suppress(FileNotFoundError):
                    winreg.DeleteValue(key, "Potluck")


def _supervise(file: Path) -> None:
    stop, failed, log_path = map(file.with_suffix, (".stop", ".failed", ".log"))
    stop.unlink(missing_ok=True)
    log_path.write_bytes(b"")
    while (service := read_versioned(file, _Stored, SERVICE_VERSION)) and not stop.exists():
        failed.unlink(missing_ok=True)
        with (
            log_path.open("ab") as log,
            subprocess.Popen(
                [*service.command, "--until-input-closes"],
                env=os.environ | service.environment,
                cwd=file.parent,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            ) as node,
        ):
            while node.poll() is None and not stop.exists():
                time.sleep(_POLL_S)
            try:
                node.communicate(timeout=service.stop_timeout_s)  # Closing its input drains it.
            except subprocess.TimeoutExpired:
                node.kill()
        if stop.exists():
            return
        failed.touch()
        if node.returncode == _WRONG_SETTINGS:
            return
        time.sleep(_RESTART_S)


if __name__ == "__main__":
    with contextlib.suppress(filelock.Timeout), _lock(Path(sys.argv[1]), 2):
        _supervise(Path(sys.argv[1]))
