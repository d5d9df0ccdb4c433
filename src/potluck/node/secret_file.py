"""A secret in a file of its own, as service managers and secret stores hand them over."""

import re
from pathlib import Path

from potluck.core.errors import InvalidRequestError
from potluck.core.units import encoding_of

_MAX_BYTES = 1 << 16
# A secret that Potluck made has no digit 1, so it is never taken for an invitation.
_INVITATION = re.compile(r"(potluck up --join\s|pl1[a-z2-7]{20})")


def read_secret(name: str, flag: str) -> str:
    """The file's one line. No message repeats what it holds."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        why = error.strerror if isinstance(error, OSError) else "No file can have that name"
        raise InvalidRequestError(
            f"Can't read {flag} {name}: {why}. Check the path, and who may read the file."
        ) from None
    text = data.decode(encoding_of(data), errors="replace").strip()
    if not text:
        raise InvalidRequestError(f"{flag} {name} is empty. Write the value into it.")
    if len(data) > _MAX_BYTES or "\ufffd" in text or not text.isprintable():
        raise InvalidRequestError(
            f"{flag} {name} isn't one line of UTF-8 text. Leave only the value in it."
        )
    return text


def is_invitation(text: str) -> bool:
    return _INVITATION.match(text) is not None
