"""A read-only set of model files, wherever it is: a folder, or one revision on the hub."""

from collections.abc import Iterator, Mapping
from typing import Protocol

POOLING_FILE = "1_Pooling/config.json"  # The one file in a subfolder that conversion reads.


class Files(Protocol):
    @property
    def label(self) -> str:
        """What to call these files in a message."""

    def sizes(self) -> Mapping[str, int]:
        """Each file's size in bytes, by its relative name with forward slashes."""

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        """Exactly `length` bytes in pieces of any size, or a PotluckError."""
