"""Small versioned JSON files that only their owner can read, written atomically."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from potluck.core.errors import DiskError, InvalidRequestError
from potluck.disk import replacing, unwritable

FORMAT = 1
MAX_FILE_BYTES = 1 << 20

T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True):
    version: int


def read(path: Path, kind: type[T], remedy: str) -> T | None:
    """The file's contents, or None if there is no file. `remedy` says what to do about damage."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DiskError(f"Can't read {path}: {error.strerror}. Check who owns it.") from error
    try:
        if msgspec.json.decode(text, type=Versioned).version > FORMAT:
            raise InvalidRequestError(f"{path} was written by a newer Potluck. Upgrade this one.")
        return msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise InvalidRequestError(f"{path} is damaged. {remedy}") from None


def write(path: Path, value: Versioned) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, mode=0o600) as file:
            _restrict_on_windows(Path(file.name))
            file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    except OSError as error:
        raise unwritable(path, error) from error


def _restrict_on_windows(path: Path) -> None:
    """Windows ignores modes. Where this fails (FAT has no access lists), the folder's apply."""
    if sys.platform == "win32":
        with suppress(OSError, subprocess.SubprocessError):
            grant = ["/inheritance:r", "/grant:r", f"{os.getlogin()}:F"]
            subprocess.run(["icacls", str(path), *grant], capture_output=True, timeout=10)
