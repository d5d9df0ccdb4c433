"""A stage's check, before it loads, that the memory planned for it is enough on its back end."""

from collections import Counter
from contextlib import ExitStack

import psutil

from potluck.core.hardware import RAM
from potluck.core.units import MIB
from potluck.engine.sizing import sized
from potluck.stage import protocol

_MARGIN_BYTES = 4 * MIB  # The next process will not measure exactly the same.


def excess_of(setup: protocol.Setup) -> dict[str, int]:
    """By pool, what must be added to the stage's plan. Empty if it fits."""
    head, budget = setup.head, setup.budget or {}
    models = [(setup.file, setup.options)]
    models += [(head.draft.file, head.draft.options)] if head and head.draft else []
    needed, loading_bytes = Counter[str](), 0
    with ExitStack() as opened:
        for file, options in models:
            size = opened.enter_context(sized(file, options, pooled=bool(head and head.embeds)))
            loading_bytes = max(loading_bytes, needed[RAM] + size.loading_bytes)
            for device, nbytes in size.buffers.items():
                needed[device if device in budget else RAM] += nbytes  # Only a card has a pool.
        needed[RAM] = max(needed[RAM], loading_bytes) + psutil.Process().memory_info().rss
    return {
        pool: needed[pool] - most + _MARGIN_BYTES
        for pool, most in budget.items()
        if needed[pool] > most
    }
