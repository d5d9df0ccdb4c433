"""Loading the models that `up --load` names."""

import asyncio
import logging

from potluck.cluster.recovery_policy import SETTLE_S
from potluck.control.model_manager import ModelManager
from potluck.core.errors import PotluckError
from potluck.node.settings import parse_entry

_LONGEST_WAIT_S = 120.0

log = logging.getLogger(__name__)


async def load_at_start(loader: ModelManager, entry: str) -> None:
    """Keeps trying, since the hub, or the member that has the file, may come up later."""
    model, options = parse_entry(entry)
    wait_s = SETTLE_S  # The other members may know of the model, or run it already.
    while True:
        await asyncio.sleep(wait_s)
        try:
            return await loader.declare(model, options)
        except PotluckError as error:
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
            log.warning("%s isn't loaded, and is tried again in %d s. %s", model, wait_s, error)
