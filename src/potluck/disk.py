"""Writing a file whole or not at all, and the small versioned JSON files of a node's home."""

import codecs
import contextlib
import errno
import logging
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

import msgspec
import platformdirs

from potluck.core.errors import DECODE_ERRORS, DiskError, InvalidRequestError

_MAX_JSON_BYTES = 16 << 20
_RENAME_DELAYS_S = (
    [0.02 * 2**n for n in range(9)] if sys.platform == "win32" else []
)  # 10 s in all.

T = TypeVar("T")
log = logging.getLogger(__name__)


class Versioned(msgspec.Struct, frozen=True):
    """A stored format. Each has a number of its own, beside the struct that describes it."""

    version: int


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` if the block ends well. Raises OSError.

    It waits for the disk, so it must not be used on the event loop. A file that isn't `durable`
    may be damaged by a power cut, so it needs a digest of its own.
    """
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def move(source: Path, target: Path) -> Path:
    """Renames, over any file at `target`. On Windows a virus scanner may briefly hold either."""
    for delay_s in _RENAME_DELAYS_S:
        try:
            return source.replace(target)
        except PermissionError:
            time.sleep(delay_s)
    return source.replace(target)


def read_versioned(path: Path, kind: type[T], version: int, remedy: str | None = None) -> T | None:
    """The file's value, or None if there is no file. A version above `version` is refused.

    An unreadable file gives None too, unless there is a `remedy` for the error to suggest.
    """
    try:
        return _read(path, kind, version)
    except OSError as error:
        if remedy:
            raise DiskError(f"Can't read {path}: {error.strerror}. Check who owns it.") from error
    except DECODE_ERRORS:
        if remedy:
            raise InvalidRequestError(f"{path} is damaged. {remedy}") from None
    return None


def _read(path: Path, kind: type[T], version: int) -> T | None:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if msgspec.json.decode(text, type=Versioned).version > version:
        raise InvalidRequestError(f"{path} was written by a newer Potluck. Upgrade this one.")
    return msgspec.json.decode(text, type=kind)


def write_versioned(path: Path, value: Versioned, *, private: bool = False) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, mode=0o600 if private else 0o666) as file:
            if private:
                _restrict_on_windows(Path(file.name))
            file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _restrict_on_windows(path: Path) -> None:
    """Windows ignores modes. Where this fails (FAT has no access lists), the folder's apply."""
    if sys.platform == "win32":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            grant = ["/inheritance:r", "/grant:r", f"{os.getlogin()}:F"]
            subprocess.run(["icacls", str(path), *grant], capture_output=True, timeout=10)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError in a node's home into a DiskError that names the next step."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "The disk is full. Free some space (`potluck rm` removes a model)"
        else:
            advice = f"{error.strerror}. Check the folder's permissions"
        raise DiskError(
            f"Can't write {path}. {advice}, or set POTLUCK_HOME to another folder."
        ) from error


class _Wrapped(Versioned, frozen=True):
    """How a `Record` is stored: its value beside its version."""

    data: msgspec.Raw


@dataclass(frozen=True)
class Record(Generic[T]):
    """A versioned JSON file, replaced whole."""

    path: Path
    type: type[T]
    version: int
    private: bool = False

    def read(self, *, keep_damaged: bool = False) -> T | None:
        """None if it is missing or unreadable.

        `keep_damaged` is for a record of the user's choices, which the next write would destroy:
        an unreadable file is renamed to NAME.damaged, and the reason is logged.
        """
        try:
            stored = _read(self.path, _Wrapped, self.version)
            return None if stored is None else msgspec.json.decode(stored.data, type=self.type)
        except (OSError, *DECODE_ERRORS) as error:
            if keep_damaged:
                self._keep_damaged(error)
            return None

    def write(self, value: T) -> None:
        stored = _Wrapped(self.version, msgspec.Raw(msgspec.json.encode(value)))
        write_versioned(self.path, stored, private=self.private)

    def _keep_damaged(self, reason: Exception) -> None:
        kept = self.path.with_name(f"{self.path.name}.damaged")
        try:
            move(self.path, kept)
            outcome = f"It is kept as {kept.name}: to use it, repair it and rename it back."
        except OSError as error:
            outcome = f"Nor can it be renamed: {error.strerror}."
        log.warning("%s can't be read (%s), so it counts as empty. %s", self.path, reason, outcome)


def cache_folder() -> Path:
    """The folder for what belongs to the machine and not to one node."""
    given = os.environ.get("POTLUCK_CACHE")
    return Path(given) if given else platformdirs.user_cache_path("potluck", appauthor=False)
