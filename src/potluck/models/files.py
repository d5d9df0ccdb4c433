"""Reading a model's files wherever they are, and the checks that go with writing to disk."""

import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from potluck.core.errors import BadModelError, DiskError, ModelNotFoundError
from potluck.core.units import GIB, MIB, format_size
from potluck.disk import writing

POOLING_FILE = "1_Pooling/config.json"  # The one file in a subfolder that conversion reads.

_READ_BYTES = MIB
_RESERVE_BYTES = GIB  # This much of the disk stays free, or a twentieth of a small one.
_PREFETCH_RESERVE_BYTES = 20 * GIB  # A prefetch leaves this much free, or a fifth.


class Files(Protocol):
    """A read-only set of model files: a folder, or one revision on the hub."""

    @property
    def label(self) -> str:
        """What to call these files in a message."""

    def sizes(self) -> Mapping[str, int]:
        """Each file's size in bytes, by its relative name with forward slashes."""

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        """Exactly `length` bytes in chunks of any size, or a PotluckError."""


class Folder:
    """The files directly in `path`. Links are followed: the Hugging Face cache is made of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)

    def sizes(self) -> Mapping[str, int]:
        try:
            entries = [*sorted(self.path.iterdir()), self.path / POOLING_FILE]
        except OSError as error:
            raise ModelNotFoundError(
                f"Can't list {self.path}: {error.strerror}. Check the path and its permissions."
            ) from error
        return regular_files(self.path, entries)

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        return read_range(self.path / name, start, length)


def regular_files(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    """The size of each path that is a regular file, by its name within `folder`."""
    sizes = {}
    for path in paths:
        # It may be a dangling link, or a file that was deleted meanwhile.
        with suppress(OSError):
            if stat.S_ISREG((status := path.stat()).st_mode):
                sizes[path.relative_to(folder).as_posix()] = status.st_size
    return sizes


def read_range(path: Path, start: int, length: int) -> Iterator[bytes]:
    """Exactly `length` bytes of a file, in chunks."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            while length > 0:
                chunk = file.read(min(length, _READ_BYTES))
                if not chunk:
                    raise BadModelError(
                        f"{path} is truncated: it ends {length:,} bytes early or more. "
                        "Download or copy it again."
                    )
                length -= len(chunk)
                yield chunk
    except OSError as error:
        raise ModelNotFoundError(
            f"Can't read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


def free_and_reserved(folder: Path, *, prefetch: bool = False) -> tuple[int, int]:
    """The free bytes of the folder's disk, and how many of them must stay so."""
    with writing(folder):
        disk = shutil.disk_usage(folder)
    most, divisor = (_PREFETCH_RESERVE_BYTES, 5) if prefetch else (_RESERVE_BYTES, 20)
    return disk.free, min(most, disk.total // divisor)


def require_free(folder: Path, name: str, nbytes: int, *, prefetch: bool = False) -> None:
    free, reserve = free_and_reserved(folder, prefetch=prefetch)
    if nbytes + reserve > free:
        raise DiskError(
            f"{name} needs {format_size(nbytes)} more in {folder}, but the disk has "
            f"{format_size(free)} free, and {format_size(reserve)} must stay so. Free some "
            "space (`potluck rm` removes a model), or set POTLUCK_HOME to a larger disk."
        )


def size_under(folder: Path) -> int:
    return sum(size_of(path) for path in folder.rglob("*") if path.is_file())


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
