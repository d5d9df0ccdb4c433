"""Where a node keeps its files, and the small records that it keeps there."""

import contextlib
import hmac
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import filelock
import platformdirs

from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.disk import Record, writing

URL_VERSION = 1
OWNER_VERSION = 1


@dataclass(frozen=True)
class Home:
    """One node's folder and its config.toml. At most one node at a time holds its `claim`."""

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

    @property
    def background_lock(self) -> Path:
        return self.path / "background.lock"

    @property
    def background_stop(self) -> Path:
        return self.path / "background.stop"

    def owner_headers(self, url: str) -> dict[str, str]:
        """The proof to send to `url`, if that is this home's node. No other may learn it."""
        with contextlib.suppress(PotluckError, ValueError):
            # The token is read first, since a node deletes the old URL before it writes its token.
            token, own = self.owner_token.read(), self.url.read()
            if own and token and _endpoint(own) == _endpoint(url):
                return {"Potluck-Owner": token}
        return {}

    def proof_headers(self, url: str) -> dict[str, str]:
        """For a server that named this home itself. It might be lying, so it gets no token."""
        token = self.owner_headers(url).get("Potluck-Owner")
        return {"Potluck-Owner": owner_proof(token, urlsplit(url).port)} if token else {}

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """One node at a time uses a home. The system frees the lock however the node ends."""
        lock = filelock.FileLock(self.path / "node.lock", timeout=0, thread_local=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            with contextlib.suppress(filelock.Timeout):
                lock.acquire()
        if not lock.is_locked:
            raise InvalidRequestError(
                f"Another node is using {self.path}. If it is only starting, try again shortly. "
                "Otherwise stop it, or give this one its own POTLUCK_HOME and ports."
            )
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
