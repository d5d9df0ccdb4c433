"""What members ask each other about settings and logs. No request can claim to be an owner's."""

from typing import Annotated

from msgspec import Meta, Struct

from potluck.core.administration import MAX_LOG_LINES, ConfigView, LogView, Value
from potluck.core.protocol import Method


class Change(Struct, frozen=True):
    """A new value for one setting, or None to forget it."""

    key: str
    value: Value


class LogQuery(Struct, frozen=True):
    """Asks for the last lines after a place in the log."""

    after_us: Annotated[int, Meta(ge=0, lt=1 << 62)] = 0
    lines: Annotated[int, Meta(ge=1, le=MAX_LOG_LINES)] = 100


# It waits for a look at the GPUs. With None, it only reads.
CONFIG = Method[Change | None, ConfigView]("config", Change | None, ConfigView, timeout_s=60)
LOGS = Method[LogQuery, LogView]("logs", LogQuery, LogView, timeout_s=15, bulk=True)
