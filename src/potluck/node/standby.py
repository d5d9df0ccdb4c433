"""Copying onto this node's disk the layers that it would take over if another node were lost."""

import logging
import time
from collections.abc import Callable
from functools import partial

from potluck.cluster.state import ModelRef
from potluck.core.errors import CancelledError, PotluckError
from potluck.core.progress import Progress
from potluck.models.library import Library
from potluck.models.slicing import slice_model
from potluck.node.gossip import Gossip
from potluck.node.threads import in_thread

_AGAIN_S = 600.0

_Part = tuple[ModelRef, int, int]

log = logging.getLogger(__name__)


class Stockist:
    def __init__(
        self, node: str, library: Library, gossip: Gossip, fetched: Callable[[], None]
    ) -> None:
        self._node = node
        self._library = library
        self._gossip = gossip
        self._fetched = fetched

    async def keep(self) -> None:
        """Runs for as long as the node does."""
        tried_at: dict[_Part, float] = {}
        while True:
            wanted, now = self._wanted(), time.monotonic()
            tried_at = {p: at for p, at in tried_at.items() if p in wanted and now - at < _AGAIN_S}
            if part := next((part for part in wanted if part not in tried_at), None):
                tried_at[part] = now
                await in_thread(partial(self._fetch, part))
                self._gossip.tell()
            else:
                await self._gossip.change(timeout_s=5)

    def _wanted(self) -> list[_Part]:
        return [
            (order.model, stage.first, stage.end)
            for order in self._gossip.cluster.orders.values()
            for placement in order.standby.placements
            for stage in placement.plan.stages
            if stage.node == self._node
        ]

    def _fetch(self, part: _Part) -> None:
        model, first, end = part

        def report(_: Progress) -> None:
            if part not in self._wanted():
                raise CancelledError("The plan has changed.")

        try:
            manifest = self._library.manifest(model.key)
            needs = set(slice_model(manifest.header, first, end).needs)
            if missing := sorted(needs - self._library.held(manifest)):
                self._library.fetch(manifest, missing, report, spare=True)
        except CancelledError:
            pass
        except PotluckError as error:
            log.info(
                "%s: layers %d-%d aren't kept in reserve: %s", model.name, first, end - 1, error
            )
        except Exception:  # It would end the node, for the sake of a precaution.
            log.exception("%s: layers could not be kept in reserve", model.name)
        finally:
            self._fetched()
