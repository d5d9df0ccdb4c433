"""The word that `potluck invite` prints: the cluster's secret and where to find a member.

It is `pl`, a version digit, and base 32 of: the secret, each address, and a checksum.
"""

import base64
import hashlib
import ipaddress
import re
from dataclasses import dataclass, field
from io import BytesIO

from potluck.core.errors import InvalidRequestError
from potluck.mesh.addresses import Address
from potluck.mesh.lineage import RANDOM_SECRET_BYTES

_PREFIX = "pl1"
_CHECKSUM_BYTES = 4
_MAX_CHARACTERS = 16_384
_IPV4, _IPV6, _NAME = range(3)
_RANDOM_SECRET = re.compile(f"[a-z2-7]{{{RANDOM_SECRET_BYTES * 8 // 5}}}")
_AGAIN = "Run `potluck invite` on a member and copy the whole line."


@dataclass(frozen=True)
class Invitation:
    secret: str = field(repr=False)
    addresses: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "addresses", tuple(self.addresses))

    def code(self) -> str:
        if _RANDOM_SECRET.fullmatch(self.secret):
            body = bytes(2) + base64.b32decode(self.secret.upper())
        else:
            body = _counted(self.secret)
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
            raise InvalidRequestError(
                f"The invitation is cut short or mistyped. {_AGAIN}"
            ) from None

    @classmethod
    def _decode(cls, digits: str) -> "Invitation":
        raw = base64.b32decode(digits.upper() + "=" * (-len(digits) % 8))
        body = raw[:-_CHECKSUM_BYTES]
        if raw[-_CHECKSUM_BYTES:] != _checksum(body):
            raise ValueError("wrong checksum")
        source = BytesIO(body)
        secret = _take_counted(source)
        secret = secret or base64.b32encode(_take(source, RANDOM_SECRET_BYTES)).decode().lower()
        addresses = []
        while source.tell() < len(body):
            addresses.append(str(Address.parse(str(_unpack(source)), "--join")))
        return cls(secret, tuple(addresses))


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]


def _counted(text: str) -> bytes:
    return len(text.encode()).to_bytes(2) + text.encode()


def _pack(address: Address) -> bytes:
    ip = address.ip
    if ip is None or "%" in address.host:
        host = bytes([_NAME]) + _counted(address.host)
    else:
        host = bytes([_IPV4 if ip.version == 4 else _IPV6]) + ip.packed
    return host + address.port.to_bytes(2)


def _unpack(source: BytesIO) -> Address:
    kind = _take(source, 1)[0]
    if kind == _NAME:
        host = _take_counted(source)
    else:
        host = str(ipaddress.ip_address(_take(source, 4 if kind == _IPV4 else 16)))
    return Address(host, int.from_bytes(_take(source, 2)))


def _take_counted(source: BytesIO) -> str:
    return _take(source, int.from_bytes(_take(source, 2))).decode()


def _take(source: BytesIO, count: int) -> bytes:
    data = source.read(count)
    if len(data) < count:
        raise ValueError("cut short")
    return data
