"""How far a long job has come."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

Phase = Literal["waiting", "downloading", "converting", "copying", "loading", "ready"]


class Progress(Struct, frozen=True):
    phase: Phase
    done_bytes: int = 0
    total_bytes: int = 0


# Called often. It raises CancelledError to stop the job, which must then lose no finished work.
Report = Callable[[Progress], None]
