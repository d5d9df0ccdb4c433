"""Secrets that know what they replace, so that an old one left in a script can't undo a rotation.

A rotated secret is a random one, a mark of the cluster's first secret, and a count of rotations.
"""

import base64
import hashlib
import re
import secrets

RANDOM_SECRET_BYTES = 15

_ROTATED = re.compile(r"[a-z2-7]{24}-([0-9a-f]{8})-([1-9][0-9]{0,8})")


def new_secret() -> str:
    return base64.b32encode(secrets.token_bytes(RANDOM_SECRET_BYTES)).decode().lower()


def successor(secret: str) -> str:
    family, count = _descent(secret)
    return f"{new_secret()}-{family}-{count + 1}"


def replaces(secret: str, other: str) -> bool:
    (family, count), (other_family, other_count) = _descent(secret), _descent(other)
    return family == other_family and count > other_count


def _descent(secret: str) -> tuple[str, int]:
    if match := _ROTATED.fullmatch(secret):
        return match[1], int(match[2])
    return hashlib.sha256(b"potluck family\0" + secret.encode()).hexdigest()[:8], 0
