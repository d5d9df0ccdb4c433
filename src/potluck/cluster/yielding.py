"""When a node with `--yield` pauses unasked, and when it returns.

Invariants:
- It yields only to a cause that has lasted, so a brief spike moves no model.
- It returns only after a quiet spell without such a cause. The spell doubles each time that it has
  to yield again soon after returning, so a cause that keeps coming back soon stops moving models.
- Its own use of memory is never a cause, and nor is the memory that it frees a reason to return.
"""

import math
from collections.abc import Collection, Mapping
from enum import Enum
from typing import NamedTuple

from potluck.core.units import MIB

LASTING_S = 4.0
LASTING_HEAT_S = 30.0  # A long prompt may heat a chip for a moment.
LONGEST_QUIET_S = 1800.0
SETTLED_S = 600.0  # After serving this long, the next quiet spell is the shortest again.
GROWTH_BYTES = 512 * MIB  # Browsers and editors come and go by less.


class Cause(Enum):
    """Why a machine's owner would want it back. Each value is a clause for users."""

    BATTERY = "it is on battery"
    GPU = "another program wants its GPU"
    MEMORY = "other programs want its memory"
    HEAT = "it is too hot"


class PoolUse(NamedTuple):
    """RAM or a GPU's memory, at one moment."""

    free_bytes: int
    own_bytes: int  # What this node's processes hold.
    low_bytes: int  # With less than this free, it is short.


class Signals(NamedTuple):
    """What a machine shows at one moment."""

    causes: Collection[Cause] = ()
    # Those that the node's stages or workers use, or did when it yielded.
    pools: Mapping[str, PoolUse] = {}
    changing: bool = False  # Its own processes are taking or freeing memory, so figures may lag.


class YieldPolicy:
    """Turns a machine's signals, taken every second or so, into a reason to be paused."""

    def __init__(self, quiet_s: float) -> None:
        self.cause: Cause | None = None  # Why it is yielding, if it is.
        self._shortest_s = self._quiet_s = quiet_s
        self._since: dict[Cause, float] = {}  # When each present cause began.
        self._overridden: set[Cause] = set()
        self._wanted_at = self._returned_at = -math.inf
        self._room: dict[str, int] = {}  # By pool: what others left when it was last not short.
        self._held: dict[str, int] = {}  # By pool: what this node had when it last served.

    def update(self, signals: Signals, now: float) -> None:
        causes = {*signals.causes, *[Cause.MEMORY] * self._is_squeezed(signals)}
        self._since = {cause: self._since.get(cause, now) for cause in Cause if cause in causes}
        lasting = [
            cause
            for cause, since in self._since.items()
            if now - since >= (LASTING_HEAT_S if cause is Cause.HEAT else LASTING_S)
        ]
        if lasting:
            self._wanted_at = now
        elif not causes and now - self._wanted_at >= self._quiet_s:
            self._overridden.clear()
            if self.cause:
                self.cause, self._returned_at = None, now
        if (new := [c for c in lasting if c not in self._overridden]) and self.cause not in new:
            if self.cause is None:
                doubled = max(self._shortest_s, min(2 * self._quiet_s, LONGEST_QUIET_S))
                self._quiet_s = doubled if now - self._returned_at < SETTLED_S else self._shortest_s
            self.cause = new[0]

    def override(self) -> None:
        """A user has resumed it. The present causes don't count again before a quiet spell."""
        if self.cause:
            self._overridden |= {self.cause, *self._since} - {Cause.MEMORY}
            self._since.pop(Cause.MEMORY, None)
            self._room.clear()  # What other programs have now is accepted.
            self.cause = None

    def _is_squeezed(self, signals: Signals) -> bool:
        """Whether other programs have grown into a pool that is short, or would be on returning.

        That a pool is short says nothing by itself, since a model may have been planned to fill it.
        """
        squeezed = False
        for name, (free, own, low) in signals.pools.items():
            room = free + own
            if not self.cause:
                self._held[name] = own
            is_short = room - self._held.get(name, 0) < low
            if not is_short or name not in self._room or (signals.changing and not self.cause):
                self._room[name] = room
            squeezed |= self._room[name] - room > GROWTH_BYTES
        self._room = {name: room for name, room in self._room.items() if name in signals.pools}
        return squeezed
