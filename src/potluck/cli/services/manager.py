"""What systemd and launchd have in common: one file to write, and a program to tell."""

import contextlib
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from potluck.cli.services.definition import SECRET_NAMES, Service
from potluck.core.errors import DiskError, InvalidRequestError, UnavailableError
from potluck.disk import replacing
from potluck.node.home import Home

ROOT = Path("/")
MARK = "Written by `potluck service install`, which replaces this file whole."

State = Literal["running", "stopped", "failed"]


@dataclass(frozen=True)
class Manager(ABC):
    system: bool  # The machine's manager, and not the user's own.
    user: str  # Whom the node runs as.
    uid: int

    @property
    @abstractmethod
    def file(self) -> Path: ...

    @property
    @abstractmethod
    def log_command(self) -> str: ...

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
        """Now, from the file as it is, and at each boot or login. One that runs stops first."""

    @abstractmethod
    def _remove(self) -> None:
        """Stops the service, and deletes its file."""

    @property
    def secrets_folder(self) -> Path:
        # Root doesn't write into a folder that another user could have filled with links.
        return (ROOT / "etc" / "potluck" if self.system else Home.default().path) / "service"

    def install(self, service: Service) -> None:
        text = self.render(service)
        self._refuse_a_strangers_file()
        try:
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
        except OSError as error:
            raise _unwritable(error) from error
        self._start()

    def uninstall(self) -> None:
        self._refuse_a_strangers_file()
        try:
            self._remove()
            for name in SECRET_NAMES:
                (self.secrets_folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise _unwritable(error) from error
        with contextlib.suppress(OSError):
            self.secrets_folder.rmdir()

    def _refuse_a_strangers_file(self) -> None:
        try:
            ours = MARK.encode() in self.file.read_bytes()
        except FileNotFoundError:
            return
        except OSError as error:
            raise _unwritable(error) from error
        if not ours:
            raise InvalidRequestError(
                f"{self.file} wasn't written by `potluck service install`, so it is left alone. "
                "Move it away first. On NixOS, use services.potluck instead."
            )


def ask(*command: str) -> str | None:
    """What it prints, or None if it fails."""
    try:
        return tell(*command)
    except UnavailableError:
        return None


def tell(*command: str) -> str:
    """With no time limit, since stopping a node lasts as long as its drain."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnavailableError(f"Can't run {command[0]}: {error.strerror}.") from None
    if done.returncode:
        why = done.stderr.strip() or f"status {done.returncode}"
        raise UnavailableError(f"`{shlex.join(command)}` failed: {why}")
    return done.stdout


def _write(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode=mode) as file:
        file.write(text.encode())


def _unwritable(error: OSError) -> DiskError:
    return DiskError(
        f"Can't change {error.filename or 'the service'}: {error.strerror}. Check who owns it, "
        "and the free space. `potluck service install --print` shows the file and writes nothing."
    )
