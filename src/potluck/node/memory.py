"""How much memory a node's stages and workers may take from each of its pools."""

import contextlib
import logging
import sys
from collections.abc import Callable, Mapping

import psutil

from potluck.core.errors import PotluckError
from potluck.core.hardware import RAM, budget_pool
from potluck.core.memory import HELPER_BYTES, NODE_BYTES
from potluck.core.units import GIB, MIB, format_size
from potluck.engine.devices import MemoryPool
from potluck.engine.host import free_ram, release_freed_memory

_SPARE_RAM_BYTES = 400 * MIB  # Left free for the node's helpers and for the desktop.
# For a GPU's context, its kernels' own pools and the screen, as llama.cpp leaves. A small card
# leaves a quarter of its memory, but no less than a context takes.
_MOST_SPARE_BYTES, _LEAST_SPARE_BYTES = GIB, 400 * MIB
_SMALLEST_STAGE_BYTES = 64 * MIB

Pools = Mapping[str, MemoryPool]

log = logging.getLogger(__name__)


class MemoryBudget:
    """What is free in each pool, within `--memory` and less what the node's own processes take.

    Free RAM is read whenever it is asked for. Reading a GPU takes a process and perhaps seconds,
    so its figure is kept, with what our own stages held at that same moment already added.
    """

    def __init__(self, cap: int | None, pools: Pools, poll: Callable[[], Pools]) -> None:
        """`pools` were read before any stage started. `poll` reads them again, and blocks."""
        self._cap = cap or sys.maxsize
        self._poll = poll
        # A card that is too full to open gives 0 of 0, so its size is not known.
        self._totals = {name: pool.total_bytes or sys.maxsize for name, pool in pools.items()}
        self._gpus = {name: self._room(name, pools[name], 0) for name in pools if name != RAM}
        if self._cap < NODE_BYTES + HELPER_BYTES + _SMALLEST_STAGE_BYTES:
            log.warning(
                "--memory %s leaves no room for a model or a job here: the node's own processes "
                "take up to %s. Raise it, unless this node should only pass requests on.",
                format_size(self._cap),
                format_size(NODE_BYTES + HELPER_BYTES),
            )

    def set_cap(self, cap: int | None) -> None:
        """A higher one shows on the GPUs after the next `refresh`."""
        self._cap = cap or sys.maxsize
        self._gpus = {name: min(room, self._cap) for name, room in self._gpus.items()}

    def limits(self) -> dict[str, int]:
        """What stages and workers may never exceed."""
        limits = {name: min(total, self._cap) for name, total in self._totals.items()}
        return limits | {RAM: max(0, limits[RAM] - NODE_BYTES - HELPER_BYTES)}

    def own_bytes(self) -> int:
        """The RAM that is kept for the node's process, however it has grown, and its helpers."""
        resident = int(psutil.Process().memory_info().rss)
        return min(self._cap, max(NODE_BYTES, resident) + HELPER_BYTES)

    def available(self, held: Mapping[str, int], own_bytes: int) -> dict[str, int]:
        """What stages and workers may take, with what they already hold."""
        ram = max(0, free_ram() - _SPARE_RAM_BYTES) + held.get(RAM, 0)
        return {RAM: max(0, min(ram, min(self._totals[RAM], self._cap) - own_bytes)), **self._gpus}

    def lacking_bytes(self) -> int:
        """How far --memory would have to rise before a stage could have any."""
        return max(0, NODE_BYTES + HELPER_BYTES - self._cap)

    def refresh(self, held: Callable[[], Mapping[str, int] | None]) -> None:
        """Finds what other programs now take. Blocks. `held` gives None while it is changing."""
        release_freed_memory()
        if not self._gpus or (before := held()) is None:
            return
        with contextlib.suppress(PotluckError):  # A driver may fail on a full card.
            pools = self._poll()
            if held() == before:
                self._gpus = {
                    name: self._room(name, pools.get(name, MemoryPool(0, 0)), before.get(name, 0))
                    for name in self._gpus
                }

    def _room(self, name: str, pool: MemoryPool, held_bytes: int) -> int:
        total = self._totals[name]
        spare = max(_LEAST_SPARE_BYTES, min(_MOST_SPARE_BYTES, total // 4))
        if name.endswith(budget_pool("")):  # The system has already left itself a share.
            spare = 0
        # Some drivers' free figures don't show what our own stages hold.
        return max(0, min(total - spare, self._cap, max(0, pool.free_bytes - spare) + held_bytes))
