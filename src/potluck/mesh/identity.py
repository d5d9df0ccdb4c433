"""Who this node is, and the secret that makes its cluster."""

import hashlib
import logging
import secrets
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from filelock import FileLock, Timeout
from msgspec import Meta
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.disk import Versioned, read_versioned, unwritable, write_versioned
from potluck.mesh import lineage

IDENTITY_FILE = "identity.json"
IDENTITY_VERSION = 1
MEMBERS_FILE = "members.json"
MIN_SECRET_CHARACTERS = 8
MAX_SECRET_BYTES = 1024
_KEPT_SECRETS = 16
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Identity:
    node_id: str
    secret: str = field(repr=False)
    key: bytes = field(repr=False)  # This node's alone. Its id is derived from it.


class _Stored(Versioned, frozen=True):
    node_id: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
    secret: Annotated[str, Meta(min_length=MIN_SECRET_CHARACTERS)]
    invited: bool = False
    previous_secrets: tuple[str, ...] = ()  # Newest first.
    key: Annotated[bytes, Meta(min_length=32, max_length=32)] | None = None

    def __repr__(self) -> str:
        return f"_Stored({self.node_id})"


def load_identity(home: Path, secret: str | None) -> Identity:
    """The identity kept in `home`, made on first use.

    A given secret replaces the stored one, unless a rotation has replaced it.
    """
    given = None if secret is None else clean_secret(secret)
    path = home / IDENTITY_FILE
    stored = _read(path)
    if stored is None or stored != _updated(stored, given):
        try:
            home.mkdir(parents=True, exist_ok=True)
            # `up` and `invite` may both be first, and must agree on one secret.
            with FileLock(home / "identity.lock", timeout=10):
                stored = _updated(_read(path), given)
                write_versioned(path, stored, private=True)
        except Timeout:
            raise UnavailableError(f"Another Potluck is writing {path}. Try again.") from None
        except OSError as error:
            raise unwritable(path, error) from error
    if sys.platform != "win32":
        with suppress(OSError):  # A copy or a restored backup may have lost its mode.
            if path.stat().st_mode & 0o077:
                path.chmod(0o600)
    if given and given != stored.secret:
        _log.warning(
            "The secret in POTLUCK_SECRET, --secret-file or --join is from before `potluck invite "
            "--rotate`, so this node keeps the newer one. Remove the old one, or delete %s to go "
            "back to it.",
            path,
        )
    assert stored.key is not None
    return Identity(stored.node_id, stored.secret, stored.key)


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def id_of(public: bytes) -> str:
    """A node's id is a digest of its public key, so no member can answer for another."""
    return hashlib.sha256(public).hexdigest()[:16]


def belongs_to_cluster(home: Path) -> bool:
    """Whether this home has ever met another member, or was given a secret."""
    stored = _read(home / IDENTITY_FILE)
    return stored is not None and (stored.invited or (home / MEMBERS_FILE).exists())


def _read(path: Path) -> _Stored | None:
    remedy = "Restore it, or delete it and join again with the line from `potluck invite`."
    return read_versioned(path, _Stored, IDENTITY_VERSION, remedy)


def _updated(stored: _Stored | None, given: str | None) -> _Stored:
    stored = stored or _Stored(IDENTITY_VERSION, "", given or lineage.new_secret())
    if stored.key is None:  # Also in a file from before nodes had keys.
        key = secrets.token_bytes(32)
        stored = replace(stored, key=key, node_id=id_of(public_key(key)))
    if given is None or lineage.replaces(stored.secret, given):
        return stored
    previous = tuple(old for old in (stored.secret, *stored.previous_secrets) if old != given)
    return replace(stored, secret=given, invited=True, previous_secrets=previous[:_KEPT_SECRETS])


def clean_secret(secret: str) -> str:
    # Systems compose accents differently, and a file saved on Windows may lead with a BOM.
    secret = unicodedata.normalize("NFC", secret.strip().removeprefix("\ufeff").strip())
    try:
        size = len(secret.encode())
    except UnicodeEncodeError:
        raise InvalidRequestError("The cluster secret isn't UTF-8 text. Choose another.") from None
    if len(secret) < MIN_SECRET_CHARACTERS or size > MAX_SECRET_BYTES:
        raise InvalidRequestError(
            f"The cluster secret must have at least {MIN_SECRET_CHARACTERS} characters and at "
            f"most {MAX_SECRET_BYTES} bytes. Change POTLUCK_SECRET or --secret-file, or use "
            "`potluck invite` instead."
        )
    return secret
