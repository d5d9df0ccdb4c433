"""Where a node keeps its files, and the small records that it keeps there."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import filelock
import msgspec
import platformdirs
from msgspec import Struct

from potluck.core.errors import InvalidRequestError
from potluck.disk import replacing, unwritable

RECORD_VERSION = 1

T = TypeVar("T")


class _Versioned(Struct):
    version: int
    data: msgspec.Raw


@dataclass(frozen=True)
class Record(Generic[T]):
    """A versioned JSON file, replaced whole."""

    path: Path
    type: type[T]

    def read(self) -> T | None:
        """None if it is missing or damaged: every record can be made again."""
        try:
            outer = msgspec.json.decode(self.path.read_bytes(), type=_Versioned)
            if outer.version > RECORD_VERSION:
                raise InvalidRequestError(
                    f"{self.path} was written by a newer Potluck. Upgrade, or delete that file."
                )
            return msgspec.json.decode(outer.data, type=self.type)
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, value: T) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(msgspec.json.encode({"version": RECORD_VERSION, "data": value}))
        except OSError as error:
            raise unwritable(self.path, error) from error


@dataclass(frozen=True)
class Home:
    path: Path
    config: Path

    @classmethod
    def at(cls, path: Path) -> "Home":
        return cls(path, path / "config.toml")

    @classmethod
    def default(cls) -> "Home":
        if given := os.environ.get("POTLUCK_HOME"):
            return cls.at(Path(given).expanduser().absolute())
        return cls(
            platformdirs.user_data_path("potluck", appauthor=False),
            platformdirs.user_config_path("potluck", appauthor=False) / "config.toml",
        )

    @property
    def url(self) -> Record[str]:
        """Where this home's node listens, while one runs."""
        return Record(self.path / "url.json", str)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """One node at a time uses a home. The system frees the lock however the node ends."""
        lock = filelock.FileLock(self.path / "node.lock", timeout=0, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            lock.acquire()
        except filelock.Timeout:
            raise InvalidRequestError(
                f"Another node is using {self.path}. If it is only starting, try again shortly. "
                "Otherwise stop it, or give this one its own POTLUCK_HOME and ports."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            yield
        finally:
            self.url.path.unlink(missing_ok=True)
            lock.release()


def cache_folder() -> Path:
    """For what belongs to the machine and not to one node."""
    given = os.environ.get("POTLUCK_CACHE")
    return Path(given) if given else platformdirs.user_cache_path("potluck", appauthor=False)
