"""What every wire format builds on: the version, the base of tagged messages, and RPC methods."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec import Struct

# Members whose numbers differ refuse each other. Raise it with any change to a `protocol.py`, or
# to a type that one of them carries; tests/released fails until that is done.
PROTOCOL = 8

Q = TypeVar("Q")
A = TypeVar("A")


class WireMessage(Struct, frozen=True, tag=True, array_like=True):
    """A message that is encoded as its class's name followed by its fields, in order."""


@dataclass(frozen=True)
class Method(Generic[Q, A]):
    """One remote procedure, which takes a Q and gives an A. The mesh serves and calls it.

    `request` and `response` are those two types as values, for msgspec to decode with.
    """

    name: str
    request: Any
    response: Any
    timeout_s: float
    bulk: bool = False  # It takes the connection and the threads that are kept for transfers.
