"""Text as people write and read it: sizes, durations and hosts.

K, M, G and T are powers of 1,024.
"""

import ipaddress
import re

from potluck.core.errors import InvalidRequestError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,6})?)\s*(?:([KMGT])I?)?B?", re.IGNORECASE)
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)\s*([dhms]|$)\s*")
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise InvalidRequestError(f"{text!r} is not a size. Write it like 6G, 1.5G or 800M.")
    power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
    return int(float(match[1]) * (1 << 10 * power))


def parse_duration(text: str) -> float:
    """In seconds, which is also what a bare number means."""
    plain = text.strip().lower()
    total = sum(float(count) * _UNIT_S[unit or "s"] for count, unit in _DURATION.findall(plain))
    if _DURATION.sub("", plain) or not total:
        raise InvalidRequestError(f"{text!r} is not a duration. Write it like 90s, 30m or 1h30m.")
    return total


def format_size(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:.1f} GiB"
    if size >= MIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / KIB:.0f} KiB"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def printable(text: str) -> str:
    """Without the control codes that a terminal would act on. Tabs and newlines stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
