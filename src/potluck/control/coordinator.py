"""Loading, unloading and recovery. One member writes all of these orders, taking them in turn."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from msgspec.structs import replace

from potluck.cluster import health, placement, recovery
from potluck.cluster.placement import LoadRequest, ModelInfo
from potluck.cluster.recovery_policy import RecoveryAction, RecoveryPolicy
from potluck.cluster.state import Cluster, Deployment, Member, ModelRef
from potluck.control.protocol import LOAD, POLL, UNLOAD
from potluck.control.state_sync import StateSync
from potluck.core.errors import PotluckError, UnavailableError
from potluck.core.protocol import Method
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.models.shape import shape_of
from potluck.threads import in_thread

_LOOK_S = 1.0
_LOOK_IN_TROUBLE_S = 0.25
_HANDOVERS = 3

Q = TypeVar("Q")
A = TypeVar("A")

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self, mesh: Mesh, sync: StateSync, library: Library, refresh_memory: Callable[[], None]
    ) -> None:
        self.keeper = RecoveryPolicy(mesh.id)
        self._mesh = mesh
        self._rotations = 0
        self._library = library
        self._candidate = lru_cache(maxsize=32)(self._read_candidate)
        self._node_id = mesh.id
        self._sync = sync
        self._refresh_memory = refresh_memory
        self._turn = asyncio.Lock()
        mesh.serve(POLL, self._serve_offer)
        mesh.serve(LOAD, self._serve_load)
        mesh.serve(UNLOAD, self._serve_unload)

    async def load(self, wish: LoadRequest) -> None:
        """Returns once the order stands, without waiting for its stages."""
        self._sync.order(await self._ask(LOAD, wish))

    async def unload(self, key: str) -> None:
        self._sync.order([await self._ask(UNLOAD, key)])

    async def survey(self) -> Cluster:
        """The cluster, with each member's memory and orders as they are at this moment."""

        async def hear(member: str) -> None:
            with contextlib.suppress(PotluckError):  # Its last report will have to do.
                self._sync.hear(await self._mesh.ask(member, POLL, None))

        await asyncio.gather(*map(hear, self._sync.cluster.members))
        return self._sync.cluster

    def watch(self, cluster: Cluster) -> None:
        if self._rotations != self._mesh.rotations:
            self._rotations = self._mesh.rotations
            self.keeper.wake(_now())
        self.keeper.watch(cluster, _now())

    async def keep(self) -> None:
        """Runs for as long as the node does, and acts while it is the coordinator."""
        while True:
            async with self._turn:
                cluster = self._sync.cluster
                if chore := self.keeper.next_chore(cluster, _now()):
                    await self._do(cluster, chore)
                    continue
            troubled = any(health.failure_of(cluster, p) for _, p in cluster.placements())
            await self._sync.change(_LOOK_IN_TROUBLE_S if troubled else _LOOK_S)

    async def _do(self, cluster: Cluster, chore: RecoveryAction) -> None:
        order, failure = chore.deployment, None

        def work() -> Deployment:
            draft = None
            if order.draft:
                with contextlib.suppress(PotluckError):  # Its node may be the one that has gone.
                    draft = self._candidate(order.draft)
            wish = LoadRequest(self._candidate(order.model), draft, order.options, order.pinned)
            return recovery.carry_out(cluster, chore, wish, self._node_id)

        try:
            order = await in_thread(work)
        except PotluckError as error:
            failure = UnavailableError(str(error)).failure()
        except Exception as error:
            log.exception("%s could not be placed", order.model.name)
            failure = PotluckError(f"Unexpected {error!r}. The log has the details.").failure()
        self.keeper.finish(chore, failure, _now())
        self._sync.order([order])

    def _read_candidate(self, model: ModelRef) -> ModelInfo:
        return ModelInfo(model, shape_of(self._library.manifest(model.key).header))

    async def _ask(self, method: Method[Q, A], question: Q) -> A:
        """If the coordinator is lost meanwhile, the next one is asked."""
        for _ in range(_HANDOVERS):
            asked = self._sync.cluster.coordinator
            try:
                return await self._mesh.ask(asked, method, question)
            except UnavailableError:
                self._sync.publish()
                if self._sync.cluster.coordinator == asked:
                    raise
        return await self._mesh.ask(self._sync.cluster.coordinator, method, question)

    async def _serve_offer(self, _: None) -> Member:
        await in_thread(self._refresh_memory)
        return self._sync.publish()

    async def _serve_load(self, wish: LoadRequest) -> tuple[Deployment, ...]:
        async with self._turn:
            cluster = await self.survey()
            if standing := placement.satisfied(cluster, wish):
                orders = [standing]
                if wish.pinned and not standing.pinned:
                    orders = [
                        replace(standing, pinned=True, version=cluster.next_version(self._node_id))
                    ]
            else:
                decision = await in_thread(lambda: placement.decide(cluster, wish))
                orders = placement.orders_for(cluster, wish, decision, self._node_id)
            self._sync.order(orders)
            return tuple(orders)

    async def _serve_unload(self, key: str) -> Deployment:
        async with self._turn:
            cluster = self._sync.cluster
            if key not in cluster.deployments:
                cluster = await self.survey()
            order = placement.unloading(
                cluster.deployments[key], cluster.next_version(self._node_id)
            )
            self._sync.order([order])
            return order


def _now() -> float:
    """The keeper tells sleep by a jump in this, but on Linux and macOS `monotonic` sleeps too."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    if sys.platform == "darwin":
        return time.clock_gettime(time.CLOCK_MONOTONIC)
    return time.monotonic()
