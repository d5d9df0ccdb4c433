"""What a node remembers of the cluster's orders across a restart."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct

from potluck.cluster.state import Cluster, Deployment, ModelRef
from potluck.core.errors import DiskError
from potluck.core.plan import LoadOptions
from potluck.disk import Record

CONTEXTS_VERSION = 1
ORDERS_VERSION = 1

log = logging.getLogger(__name__)


class _Kept(Struct, frozen=True):
    """An order without its placements, which no restart survives.

    Unloads are kept too: a member that was away at the time would bring the model back.
    """

    model: ModelRef
    stamp: tuple[int, str]
    options: LoadOptions
    wanted: bool
    pinned: bool
    draft: ModelRef | None


class DeploymentStore:
    def __init__(self, home: Path, *, restore: bool) -> None:
        self._restore = restore
        self._contexts = Record(home / "contexts.json", dict[str, int], CONTEXTS_VERSION)
        self._orders = Record(home / "orders.json", list[_Kept], ORDERS_VERSION)
        self.contexts = self._contexts.read() or {}  # What users have asked for, by model key.
        self._kept = (self._orders.read() or []) if restore else []

    def deployments(self) -> list[Deployment]:
        return [
            Deployment(k.model, k.stamp, k.options, k.wanted, k.pinned, k.draft) for k in self._kept
        ]

    def follow(self, cluster: Cluster) -> None:
        orders = cluster.deployments.values()
        asked = {o.model.key: size for o in orders if (size := o.options.constraints.context)}
        if not asked.items() <= self.contexts.items():
            self.contexts.update(asked)
            _save(partial(self._contexts.write, self.contexts))
        kept = [_Kept(o.model, o.version, o.options, o.wanted, o.pinned, o.draft) for o in orders]
        if self._restore and kept != self._kept:
            self._kept = kept
            _save(partial(self._orders.write, kept))


def _save(write: Callable[[], None]) -> None:
    try:
        write()
    except DiskError as error:
        log.warning("%s", error)
