"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from potluck.core.errors import DiskError


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` if the block ends well. Raises OSError.

    Without `durable`, it isn't waited for to reach the disk.
    """
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def unwritable(path: Path, error: OSError) -> DiskError:
    """For a file in a node's home."""
    return DiskError(
        f"Can't write {path}: {error.strerror}. "
        "Free some space, or set POTLUCK_HOME to a folder that you can write."
    )
