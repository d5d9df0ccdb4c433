"""The version of what nodes and their processes send each other."""

from msgspec import Struct

PROTOCOL = 4  # Raise it with any change here, to what members report, or to jobs' messages.


class WireMessage(Struct, frozen=True, tag=True, array_like=True):
    pass
