"""A stage's check, before it loads, that the memory planned for it is enough on its back end."""

from collections import Counter
from contextlib import ExitStack

import psutil

from potluck.core.hardware import RAM, budget_pool
from potluck.core.units import MIB
from potluck.engine.sizing import sized
from potluck.stage import protocol

_MARGIN_BYTES = 4 * MIB  # The next process will not measure exactly the same.


def excess_of(check: protocol.SizeCheck) -> dict[str, int]:
    """By pool, what must be added to the stage's plan. Empty if it fits."""
    needed, loading_bytes, resident_bytes = Counter[str](), 0, 0
    with ExitStack() as opened:
        for file, options in check.models:
            size = opened.enter_context(sized(file, options, pooled=check.pooled))
            loading_bytes = max(loading_bytes, needed[RAM] + size.loading_bytes)
            resident_bytes -= size.surplus_bytes
            for device, nbytes in size.buffers.items():
                # A card has a pool of its own. A GPU with unified memory has a budget within RAM.
                needed[device if device in check.budget else RAM] += nbytes
                needed[budget_pool(device)] += nbytes
        resident_bytes += psutil.Process().memory_info().rss
    needed[RAM] = max(needed[RAM], loading_bytes) + resident_bytes
    return {
        pool: needed[pool] - most + _MARGIN_BYTES
        for pool, most in check.budget.items()
        if needed[pool] > most
    }
