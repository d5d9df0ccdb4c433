"""Model files in a folder on this machine. Nothing here writes."""

import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from potluck.core.errors import BadModelError, ModelNotFoundError
from potluck.core.units import MIB
from potluck.models.files import POOLING_FILE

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
