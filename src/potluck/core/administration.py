"""What a node reports of its settings, its log and what it has pruned."""

from typing import Literal

from msgspec import Struct

MAX_LOG_LINES = 2000

Value = str | int | float | bool | tuple[str, ...] | None
# "owner" and "others" are what the node remembers, by who set it.
Source = Literal["default", "file", "variable", "service", "owner", "others", "flag"]


class SettingView(Struct, frozen=True):
    """One setting of a node."""

    value: Value
    source: Source
    hidden: bool = False  # It is set, but its value is not for this caller.
    pending: bool = False  # It takes effect when the node next starts.


class ConfigView(Struct, frozen=True):
    """A node's settings, by key."""

    node: str
    settings: dict[str, SettingView]


class LogLine(Struct, frozen=True):
    """One record of a node's log."""

    at_us: int  # Microseconds since 1970. No two are equal, so it also marks a place in the log.
    level: str
    text: str


class LogView(Struct, frozen=True):
    """A part of a node's log, oldest first."""

    id: str  # The node's. Unlike its name, it never changes.
    lines: tuple[LogLine, ...]
    skipped: bool = False  # Lines after the given place are left out before these.


class PrunedCopy(Struct, frozen=True):
    """What one node's store holds of a model, and no plan needs."""

    node: str
    model: str
    size_bytes: int
    last: bool  # No other member that is here keeps all of it.


class PruneView(Struct, frozen=True):
    """What a prune deleted, or would delete, and the last copies that it kept."""

    removed: tuple[PrunedCopy, ...]
    kept: tuple[PrunedCopy, ...]
    freed_bytes: int
    skipped: dict[str, str] = {}  # The models that were left alone, and why.
