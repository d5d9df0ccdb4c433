"""Who this node is, the secret that makes its cluster, and the invitation that passes it on."""

import base64
import hashlib
import ipaddress
import logging
import re
import secrets
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Annotated

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from filelock import FileLock, Timeout
from msgspec import Meta
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.disk import Versioned, read_versioned, write_versioned, writing
from potluck.mesh.addresses import MEMBERS_FILE, Address

IDENTITY_FILE = "identity.json"
IDENTITY_VERSION = 1
MIN_SECRET_CHARACTERS = 8
MAX_SECRET_BYTES = 1024
_RANDOM_SECRET_BYTES = 15
_KEPT_SECRETS = 16  # Earlier secrets stay in the file, in case one was replaced by mistake.
_ROTATED = re.compile(r"[a-z2-7]{24}-([0-9a-f]{8})-([1-9][0-9]{0,8})")

_PREFIX = "pl1"
_CHECKSUM_BYTES = 4
_MAX_CHARACTERS = 16_384
_IPV4, _IPV6, _NAME = range(3)
_RANDOM_SECRET = re.compile(f"[a-z2-7]{{{_RANDOM_SECRET_BYTES * 8 // 5}}}")
_AGAIN = "Run `potluck invite` on a member and copy the whole line."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Identity:
    """What a node needs to be a member. Its `repr` shows nothing secret."""

    node_id: str
    secret: str = field(repr=False)
    key: bytes = field(repr=False)  # This node's private key, from which its id is derived.


class _StoredIdentity(Versioned, frozen=True):
    """What identity.json holds."""

    node_id: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
    secret: Annotated[str, Meta(min_length=MIN_SECRET_CHARACTERS)]
    invited: bool = False  # The secret was given, and not made here.
    previous_secrets: tuple[str, ...] = ()  # Newest first.
    key: Annotated[bytes, Meta(min_length=32, max_length=32)] | None = None

    def __repr__(self) -> str:
        return f"_StoredIdentity({self.node_id})"


def load_identity(home: Path, secret: str | None) -> Identity:
    """The identity kept in `home`, made on first use.

    A given secret replaces the stored one, unless a rotation has replaced it.
    """
    given = None if secret is None else clean_secret(secret)
    path = home / IDENTITY_FILE
    stored = _read(path)
    if stored is None or stored != _updated(stored, given):
        with writing(path):
            home.mkdir(parents=True, exist_ok=True)
            try:  # `up` and `invite` may both be first, and must agree on one secret.
                with FileLock(home / "identity.lock", timeout=10):
                    stored = _updated(_read(path), given)
                    write_versioned(path, stored, private=True)
            except Timeout:
                raise UnavailableError(f"Another Potluck is writing {path}. Try again.") from None
    if sys.platform != "win32":
        with suppress(OSError):  # A copy or a restored backup may have lost its mode.
            if path.stat().st_mode & 0o077:
                path.chmod(0o600)
    if given and given != stored.secret:
        log.warning(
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


def _read(path: Path) -> _StoredIdentity | None:
    remedy = "Restore it, or delete it and join again with the line from `potluck invite`."
    return read_versioned(path, _StoredIdentity, IDENTITY_VERSION, remedy)


def _updated(stored: _StoredIdentity | None, given: str | None) -> _StoredIdentity:
    stored = stored or _StoredIdentity(IDENTITY_VERSION, "", given or new_secret())
    if stored.key is None:  # The identity is new, or its file is from before nodes had keys.
        key = secrets.token_bytes(32)
        stored = replace(stored, key=key, node_id=id_of(public_key(key)))
    if given is None or supersedes(stored.secret, given):
        return stored
    previous = tuple(old for old in (stored.secret, *stored.previous_secrets) if old != given)
    return replace(stored, secret=given, invited=True, previous_secrets=previous[:_KEPT_SECRETS])


# Secrets.


def new_secret() -> str:
    return base64.b32encode(secrets.token_bytes(_RANDOM_SECRET_BYTES)).decode().lower()


def next_secret(secret: str) -> str:
    """A rotated secret: a random one, a digest of the cluster's first, and a count of rotations.

    It shows what it replaces, so an old secret left in a script can't undo the rotation.
    """
    family, count = _lineage(secret)
    return f"{new_secret()}-{family}-{count + 1}"


def supersedes(secret: str, other: str) -> bool:
    (family, count), (other_family, other_count) = _lineage(secret), _lineage(other)
    return family == other_family and count > other_count


def _lineage(secret: str) -> tuple[str, int]:
    """The digest of the cluster's first secret, and the number of rotations since."""
    if match := _ROTATED.fullmatch(secret):
        return match[1], int(match[2])
    return hashlib.sha256(b"potluck family\0" + secret.encode()).hexdigest()[:8], 0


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


# Invitations.


@dataclass(frozen=True)
class Invitation:
    """The word that `potluck invite` prints: the cluster's secret and where to find a member.

    It is `pl`, a version digit, and base 32 of the secret, each address and a checksum. A random
    secret is packed as bytes after a length of zero, which keeps the usual code short.
    """

    secret: str = field(repr=False)
    addresses: tuple[str, ...]

    def code(self) -> str:
        if _RANDOM_SECRET.fullmatch(self.secret):
            body = bytes(2) + base64.b32decode(self.secret.upper())
        else:
            body = _pack_text(self.secret)
        body += b"".join(_pack(Address.parse(text, "--advertise")) for text in self.addresses)
        return _PREFIX + base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()

    @classmethod
    def parse(cls, code: str) -> "Invitation":
        word = re.sub(r"[\s\\'\"`\u2018\u2019\u201c\u201d\ufeff\u200b]", "", code).lower()
        word = word.rpartition("--join")[2].removeprefix("=")  # The whole line was pasted.
        if len(word) > _MAX_CHARACTERS or not re.match(r"pl[1-9]", word):
            raise InvalidRequestError(f"That isn't an invitation: they start {_PREFIX}. {_AGAIN}")
        if not word.startswith(_PREFIX):
            raise InvalidRequestError("That invitation is from a newer Potluck. Upgrade this one.")
        try:
            return cls._decode(word.removeprefix(_PREFIX))
        except (ValueError, InvalidRequestError):
            problem = "The invitation is cut short or mistyped."
            raise InvalidRequestError(f"{problem} {_AGAIN}") from None

    @classmethod
    def _decode(cls, digits: str) -> "Invitation":
        raw = base64.b32decode(digits.upper() + "=" * (-len(digits) % 8))
        body = raw[:-_CHECKSUM_BYTES]
        if raw[-_CHECKSUM_BYTES:] != _checksum(body):
            raise ValueError("wrong checksum")
        source = BytesIO(body)
        secret = _take_text(source)
        secret = secret or base64.b32encode(_take(source, _RANDOM_SECRET_BYTES)).decode().lower()
        addresses = []
        while source.tell() < len(body):
            addresses.append(str(Address.parse(str(_unpack(source)), "--join")))
        return cls(secret, tuple(addresses))


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]


def _pack_text(text: str) -> bytes:
    return len(text.encode()).to_bytes(2) + text.encode()


def _pack(address: Address) -> bytes:
    ip = address.ip
    if ip is None or "%" in address.host:
        host = bytes([_NAME]) + _pack_text(address.host)
    else:
        host = bytes([_IPV4 if ip.version == 4 else _IPV6]) + ip.packed
    return host + address.port.to_bytes(2)


def _unpack(source: BytesIO) -> Address:
    kind = _take(source, 1)[0]
    if kind == _NAME:
        host = _take_text(source)
    else:
        host = str(ipaddress.ip_address(_take(source, 4 if kind == _IPV4 else 16)))
    return Address(host, int.from_bytes(_take(source, 2)))


def _take_text(source: BytesIO) -> str:
    return _take(source, int.from_bytes(_take(source, 2))).decode()


def _take(source: BytesIO, count: int) -> bytes:
    if len(data := source.read(count)) < count:
        raise ValueError("cut short")
    return data
