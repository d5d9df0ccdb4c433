"""Who this node is, and the secret that makes its cluster."""

import base64
import secrets
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from filelock import FileLock, Timeout
from msgspec import Meta

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.disk import unwritable
from potluck.mesh import storage

IDENTITY_FILE = "identity.json"
MEMBERS_FILE = "members.json"
MIN_SECRET_CHARACTERS = 8
MAX_SECRET_BYTES = 1024
RANDOM_SECRET_BYTES = 15
_KEPT_SECRETS = 16


@dataclass(frozen=True)
class Identity:
    node_id: str
    secret: str = field(repr=False)


class _Stored(storage.Versioned, frozen=True):
    node_id: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
    secret: Annotated[str, Meta(min_length=MIN_SECRET_CHARACTERS)]
    invited: bool = False
    previous_secrets: tuple[str, ...] = ()  # Newest first.

    def __repr__(self) -> str:
        return f"_Stored({self.node_id})"


def new_secret() -> str:
    return base64.b32encode(secrets.token_bytes(RANDOM_SECRET_BYTES)).decode().lower()


def load_identity(home: Path, secret: str | None) -> Identity:
    """The identity kept in `home`, made on first use. A given secret replaces the stored one."""
    given = None if secret is None else _clean(secret)
    path = home / IDENTITY_FILE
    stored = _read(path)
    if stored is None or stored != _updated(stored, given):
        try:
            home.mkdir(parents=True, exist_ok=True)
            # `up` and `invite` may both be first, and must agree on one secret.
            with FileLock(home / "identity.lock", timeout=10):
                stored = _updated(_read(path), given)
                storage.write(path, stored)
        except Timeout:
            raise UnavailableError(f"Another Potluck is writing {path}. Try again.") from None
        except OSError as error:
            raise unwritable(path, error) from error
    if sys.platform != "win32":
        with suppress(OSError):  # A copy or a restored backup may have lost its mode.
            if path.stat().st_mode & 0o077:
                path.chmod(0o600)
    return Identity(stored.node_id, stored.secret)


def belongs_to_cluster(home: Path) -> bool:
    """Whether this home has ever met another member, or was given a secret."""
    stored = _read(home / IDENTITY_FILE)
    return stored is not None and (stored.invited or (home / MEMBERS_FILE).exists())


def _read(path: Path) -> _Stored | None:
    remedy = "Restore it, or delete it and join again with the line from `potluck invite`."
    return storage.read(path, _Stored, remedy)


def _updated(stored: _Stored | None, given: str | None) -> _Stored:
    if stored is None:
        node_id = secrets.token_hex(8)
        return _Stored(storage.FORMAT, node_id, given or new_secret(), invited=given is not None)
    if given is None:
        return stored
    previous = tuple(old for old in (stored.secret, *stored.previous_secrets) if old != given)
    return _Stored(storage.FORMAT, stored.node_id, given, True, previous[:_KEPT_SECRETS])


def _clean(secret: str) -> str:
    # Systems compose accents differently, and a file saved on Windows may lead with a BOM.
    secret = unicodedata.normalize("NFC", secret.strip().removeprefix("\ufeff").strip())
    try:
        size = len(secret.encode())
    except UnicodeEncodeError:
        raise InvalidRequestError("The cluster secret isn't UTF-8 text. Choose another.") from None
    if len(secret) < MIN_SECRET_CHARACTERS or size > MAX_SECRET_BYTES:
        raise InvalidRequestError(
            f"The cluster secret must have at least {MIN_SECRET_CHARACTERS} characters and at "
            f"most {MAX_SECRET_BYTES} bytes. Change POTLUCK_SECRET, or unset it and use "
            "`potluck invite`."
        )
    return secret
