"""Where a node keeps its files, and the small records that it keeps there."""

import contextlib
import hmac
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import urlsplit

import filelock
import msgspec
import platformdirs

from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.disk import Versioned, read_versioned, unwritable, write_versioned

URL_VERSION = 1
OWNER_VERSION = 1

T = TypeVar("T")


class _Wrapped(Versioned, frozen=True):
    data: msgspec.Raw


@dataclass(frozen=True)
class Record(Generic[T]):
    """A versioned JSON file, replaced whole."""

    path: Path
    type: type[T]
    version: int
    private: bool = False

    def read(self) -> T | None:
        """None if it is missing or damaged: every record can be made again."""
        stored = read_versioned(self.path, _Wrapped, self.version)
        try:
            return None if stored is None else msgspec.json.decode(stored.data, type=self.type)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None

    def write(self, value: T) -> None:
        stored = _Wrapped(self.version, msgspec.Raw(msgspec.json.encode(value)))
        write_versioned(self.path, stored, private=self.private)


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
        return Record(self.path / "url.json", str, URL_VERSION)

    @property
    def owner_token(self) -> Record[str]:
        """Whoever can read this owns the running node."""
        return Record(self.path / "owner.json", str, OWNER_VERSION, private=True)

    def owner_headers(self, url: str) -> dict[str, str]:
        """The proof to send to `url`, if that is this home's node. No other may learn it."""
        with contextlib.suppress(PotluckError, ValueError):
            # In this order: a node deletes its forerunner's URL before it writes its token.
            token, own = self.owner_token.read(), self.url.read()
            if own and token and _endpoint(own) == _endpoint(url):
                return {"Potluck-Owner": token}
        return {}

    def proof_headers(self, url: str) -> dict[str, str]:
        """For a `url` that itself named this home, and might have named any folder."""
        token = self.owner_headers(url).get("Potluck-Owner")
        return {"Potluck-Owner": owner_proof(token, urlsplit(url).port)} if token else {}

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
            self.url.path.unlink(missing_ok=True)  # A killed node's port may be anyone's by now.
            yield
        finally:
            self.url.path.unlink(missing_ok=True)
            self.owner_token.path.unlink(missing_ok=True)
            lock.release()


def owner_proof(token: str, port: int | None) -> str:
    """Shows the token to the node on that port, and is of no use to a server on another."""
    return hmac.new(token.encode(), f"port {port}".encode(), "sha256").hexdigest()


def _endpoint(url: str) -> tuple[str | None, int | None]:
    """Another user can listen on the same port of any other loopback address."""
    parts = urlsplit(url)
    return parts.hostname, parts.port


def cache_folder() -> Path:
    """For what belongs to the machine and not to one node."""
    given = os.environ.get("POTLUCK_CACHE")
    return Path(given) if given else platformdirs.user_cache_path("potluck", appauthor=False)
