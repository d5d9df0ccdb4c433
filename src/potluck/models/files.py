"""A read-only set of model files, wherever it is: a folder, or one revision on the hub."""

import errno
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from potluck.core.errors import BadModelError, DiskError, ModelNotFoundError
from potluck.core.units import GIB, MIB, format_size

POOLING_FILE = "1_Pooling/config.json"  # The one file in a subfolder that conversion reads.


class Files(Protocol):
    @property
    def label(self) -> str:
        """What to call these files in a message."""

    def sizes(self) -> Mapping[str, int]:
        """Each file's size in bytes, by its relative name with forward slashes."""

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        """Exactly `length` bytes in pieces of any size, or a PotluckError."""


# JOINED: Model files in a folder on this machine. Nothing here writes.

PIECE_BYTES = MIB


class Folder:
    """The files directly in `path`. Links are followed: the Hugging Face cache is made of them."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def label(self) -> str:
        return str(self.path)

    def sizes(self) -> Mapping[str, int]:
        try:
            entries = [*sorted(self.path.iterdir()), self.path / POOLING_FILE]
        except OSError as error:
            raise ModelNotFoundError(
                f"Can't list {self.path}: {error.strerror}. Check the path and its permissions."
            ) from error
        sizes = {}
        for entry in entries:
            try:
                status = entry.stat()
            except OSError:
                continue  # A dangling link, or a file that went meanwhile.
            if stat.S_ISREG(status.st_mode):
                sizes[entry.relative_to(self.path).as_posix()] = status.st_size
        return sizes

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        return read_range(self.path / name, start, length)


def read_range(path: Path, start: int, length: int) -> Iterator[bytes]:
    """Exactly `length` bytes of a file, in pieces."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            while length > 0:
                piece = file.read(min(length, PIECE_BYTES))
                if not piece:
                    raise BadModelError(
                        f"{path} is truncated: it ends {length:,} bytes early or more. "
                        "Download or copy it again."
                    )
                length -= len(piece)
                yield piece
    except OSError as error:
        raise ModelNotFoundError(
            f"Can't read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


# JOINED: How much more the store may write: within its owner's cap, and never the disk's last space.

RESERVE_BYTES = GIB  # Or a twentieth of a small disk.
SPARE_RESERVE_BYTES = 20 * GIB  # Or a fifth. For tensors that nothing needs yet.


def require_free(folder: Path, name: str, nbytes: int, *, spare: bool = False) -> None:
    with writing(folder):
        disk = shutil.disk_usage(folder)
    most, share = (SPARE_RESERVE_BYTES, 5) if spare else (RESERVE_BYTES, 20)
    reserve = min(most, disk.total // share)
    if nbytes + reserve > disk.free:
        raise DiskError(
            f"{name} needs {format_size(nbytes)} more in {folder}, but the disk has "
            f"{format_size(disk.free)} free, and {format_size(reserve)} must stay so. Free some "
            "space (`potluck rm` removes a model), or set POTLUCK_HOME to a larger disk."
        )


def require_under_cap(name: str, nbytes: int, taken_bytes: int, cap_bytes: int) -> None:
    if taken_bytes + nbytes > cap_bytes:
        raise DiskError(
            f"{name} needs {format_size(nbytes)} more, but the store has "
            f"{format_size(taken_bytes)} of the {format_size(cap_bytes)} that --disk allows. "
            "Remove a model with `potluck rm`, or raise --disk."
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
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


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
