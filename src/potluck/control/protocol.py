"""What members send and ask each other about deployments, stores and aliases."""

from typing import Generic, TypeVar

from msgspec import Struct

from potluck.cluster.placement import LoadRequest
from potluck.cluster.state import Deployment, Member, ModelRef, Version
from potluck.core.aliases import Alias
from potluck.core.protocol import Method

REPORT_CHANNEL = "member"  # Each message on it is a Member.
ALIAS_CHANNEL = "aliases"  # Each message on it is AliasEntries.
KEEP_ALIVE_CHANNEL = "keep-alive"  # Each message on it is IdleLimitEntries.

T = TypeVar("T")


class MapEntry(Struct, Generic[T], frozen=True):
    """One key's value in a `SharedMap`, or None if it was removed. It is stored as it is."""

    version: Version  # The counter is in milliseconds since 1970.
    value: T | None


class IdleLimit(Struct, frozen=True):
    """How long a model may be idle before it is unloaded."""

    deployment: Version  # The limit ends with this version of the model's deployment.
    seconds: float  # Infinite if a request has said that there is none.
    node: str  # The id of the member that was given it.
    is_default: bool = False  # It comes from that member's settings, and not from a request.


class PauseRequest(Struct, frozen=True):
    """Asks a member to pause or resume one of its devices, or all of them."""

    device: str | None
    by: str | None  # The asking node's name, or None to resume.
    for_s: float | None


class Copy(Struct, frozen=True):
    """The tensors that one member has of a model."""

    stored: dict[str, int]  # With their sizes.
    in_place: frozenset[str]  # In files that are not the store's.
    needed: frozenset[str]  # By its stages and standby plans, whether or not it has them.


class Trim(Struct, frozen=True):
    """Asks a member to delete those of these tensors that it doesn't need."""

    key: str
    tensors: frozenset[str]


AliasEntries = dict[str, MapEntry[Alias]]  # By name, in lower case.
IdleLimitEntries = dict[str, MapEntry[IdleLimit]]  # By model key.

_Written = tuple[Deployment, ...]  # The deployments that the coordinator wrote for a command.

POLL = Method[None, Member]("poll", None, Member, timeout_s=15)
LOAD = Method[LoadRequest, _Written]("load", LoadRequest, _Written, timeout_s=120)
UNLOAD = Method[str, _Written]("unload", str, _Written, timeout_s=120)
PAUSE = Method[PauseRequest, Member]("pause", PauseRequest, Member, timeout_s=60)
REMOVE = Method[str, int]("remove", str, int, timeout_s=60)
REMOVE_HERE = Method[str, int]("remove-here", str, int, timeout_s=60)  # Absent members keep theirs.
COPY = Method[str, Copy]("copy", str, Copy, timeout_s=60, bulk=True)
TRIM = Method[Trim, int]("trim", Trim, int, timeout_s=60)
# The room in a member's store, the model's tensors that need none, and those that need no spooling.
DiskFacts = tuple[int, frozenset[str], frozenset[str]]
DISK = Method[ModelRef, DiskFacts]("disk", ModelRef, DiskFacts, timeout_s=30, bulk=True)
