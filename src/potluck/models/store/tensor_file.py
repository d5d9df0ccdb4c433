"""One tensor on disk, and one on its way there.

- A finished file is the tensor's bytes and then their digest. It appears by a rename.
- An unfinished one is NAME.part, and NAME.mark holds a length and the digest of that much.
  Whatever lies past the mark, or fails it, is fetched again.
- Nothing is trusted without its digest, so neither a kill nor a power cut can leave wrong bytes
  in use, and nothing needs an fsync.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from potluck.core.errors import PotluckError
from potluck.core.units import MIB
from potluck.disk import move, writing
from potluck.models.files import read_range, size_of

DIGEST_BYTES = 16
MARK_EVERY_BYTES = 4 * MIB

log = logging.getLogger(__name__)


class TensorFile:
    """The file of one finished tensor, which may or may not exist."""

    def __init__(self, path: Path, nbytes: int) -> None:
        self.path = path
        self.nbytes = nbytes

    def is_present(self) -> bool:
        return size_of(self.path) == self.nbytes + DIGEST_BYTES

    def digest(self) -> bytes:
        return b"".join(read_range(self.path, self.nbytes, DIGEST_BYTES))

    def verify(self) -> bool:
        """Whether the file is there and sound. A damaged one is deleted."""
        with suppress(PotluckError):
            if self.is_present() and _hash(self.path, self.nbytes).digest() == self.digest():
                return True
        if self.path.exists():
            log.warning("%s is damaged, so that tensor is fetched again.", self.path)
        self.discard()
        return False

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()


class PartialFile:
    """An unfinished file, continued from wherever it stopped. It has one writer at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path.with_name(f"{path.name}.part")
        self._mark_path = path.with_name(f"{path.name}.mark")
        self.length = 0
        self._hash = xxh3_128()
        with suppress(OSError, PotluckError):
            mark = self._mark_path.read_bytes()
            length = int.from_bytes(mark[:8], "little")
            found = _hash(self.path, length)
            if found.digest() == mark[8:]:
                self.length, self._hash = length, found

    def digest(self) -> bytes:
        return self._hash.digest()

    def extend(self, chunks: Iterable[bytes]) -> None:
        """Appends the chunks. If they fail or are cancelled, those that came are kept."""
        marked = self.length
        try:
            with writing(self.path), self.path.open("ab") as file:
                file.truncate(self.length)
                for chunk in chunks:
                    file.write(chunk)
                    file.flush()
                    self._hash.update(chunk)
                    self.length += len(chunk)
                    if self.length - marked >= MARK_EVERY_BYTES:
                        self.mark()
                        marked = self.length
        except BaseException:
            self.mark()
            raise

    def mark(self) -> None:
        # A mark that is lost or torn only costs a restart of this one tensor.
        with suppress(OSError):
            self._mark_path.write_bytes(self.length.to_bytes(8, "little") + self.digest())

    def finish(self, target: TensorFile) -> None:
        assert self.length == target.nbytes
        with writing(target.path):
            with self.path.open("ab") as file:
                file.write(self.digest())
            move(self.path, target.path)
        self.discard()

    def discard(self) -> None:
        self.length, self._hash = 0, xxh3_128()
        for path in (self._mark_path, self.path):
            with suppress(OSError):
                path.unlink()


def _hash(path: Path, length: int) -> xxh3_128:
    digest = xxh3_128()
    for chunk in read_range(path, 0, length):
        digest.update(chunk)
    return digest
