"""What the guard found out about the request in hand, for the checks further in."""

from contextvars import ContextVar
from typing import NamedTuple


class Caller(NamedTuple):
    local: bool = False  # On this machine, and neither a proxy nor another site's page.
    owner: bool = False  # It has shown that it can read the node's home.
    managing: bool = False  # It came by one of Potluck's own routes, and not by a dialect's.


_STRANGER = Caller()
CALLER: ContextVar[Caller] = ContextVar("caller", default=_STRANGER)
