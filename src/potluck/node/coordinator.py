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

from potluck.cluster import health
from potluck.cluster.keeper import Chore, Keeper
from potluck.cluster.state import Cluster, Member, ModelRef, Order
from potluck.core.errors import PotluckError, UnavailableError
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.models.shape import shape_of
from potluck.node import mending, placing
from potluck.node.calls import Call
from potluck.node.gossip import Gossip
from potluck.node.placing import Candidate, Wish
from potluck.node.threads import in_thread

_LOOK_S = 1.0
_LOOK_IN_TROUBLE_S = 0.25
_HANDOVERS = 3

Q = TypeVar("Q")
A = TypeVar("A")

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self, mesh: Mesh, gossip: Gossip, library: Library, refresh_memory: Callable[[], None]
    ) -> None:
        self.keeper = Keeper(mesh.id)
        self._mesh = mesh
        self._rotations = 0
        self._library = library
        self._candidate = lru_cache(maxsize=32)(self._read_candidate)
        self._node_id = mesh.id
        self._gossip = gossip
        self._refresh_memory = refresh_memory
        self._turn = asyncio.Lock()
        self._offer = Call(mesh, "offer", (bool, Member), self._serve_offer, timeout_s=15)
        self._load = Call(mesh, "load", (Wish, tuple[Order, ...]), self._serve_load, timeout_s=120)
        self._unload = Call(mesh, "unload", (str, Order), self._serve_unload, timeout_s=120)

    async def load(self, wish: Wish) -> None:
        """Returns once the order stands, without waiting for its stages."""
        self._gossip.order(await self._ask(self._load, wish))

    async def unload(self, key: str) -> None:
        self._gossip.order([await self._ask(self._unload, key)])

    async def survey(self) -> Cluster:
        """The cluster, with each member's memory and orders as they are at this moment."""

        async def hear(member: str) -> None:
            with contextlib.suppress(PotluckError):  # Its last report will have to do.
                self._gossip.hear(await self._offer(member, True))

        await asyncio.gather(*map(hear, self._gossip.cluster.members))
        return self._gossip.cluster

    def watch(self, cluster: Cluster) -> None:
        if self._rotations != self._mesh.rotations:
            self._rotations = self._mesh.rotations
            self.keeper.wake(_now())
        self.keeper.watch(cluster, _now())

    async def keep(self) -> None:
        """Runs for as long as the node does, and acts while it is the coordinator."""
        while True:
            async with self._turn:
                cluster = self._gossip.cluster
                if chore := self.keeper.next_chore(cluster, _now()):
                    await self._do(cluster, chore)
                    continue
            troubled = any(health.failure_of(cluster, p) for _, p in cluster.placements())
            await self._gossip.change(_LOOK_IN_TROUBLE_S if troubled else _LOOK_S)

    async def _do(self, cluster: Cluster, chore: Chore) -> None:
        order, failure = chore.order, None

        def work() -> Order:
            draft = None
            if order.draft:
                with contextlib.suppress(PotluckError):  # Its node may be the one that has gone.
                    draft = self._candidate(order.draft)
            wish = Wish(self._candidate(order.model), draft, order.options, order.pinned)
            return mending.carry_out(cluster, chore, wish, self._node_id)

        try:
            order = await in_thread(work)
        except PotluckError as error:
            failure = UnavailableError(str(error)).failure()
        except Exception as error:
            log.exception("%s could not be placed", order.model.name)
            failure = PotluckError(f"Unexpected {error!r}. The log has the details.").failure()
        self.keeper.finish(chore, failure, _now())
        self._gossip.order([order])

    def _read_candidate(self, model: ModelRef) -> Candidate:
        return Candidate(model, shape_of(self._library.manifest(model.key).header))

    async def _ask(self, call: Call[Q, A], question: Q) -> A:
        """If the coordinator is lost meanwhile, the next one is asked."""
        for _ in range(_HANDOVERS):
            asked = self._gossip.cluster.coordinator
            try:
                return await call(asked, question)
            except UnavailableError:
                self._gossip.tell()
                if self._gossip.cluster.coordinator == asked:
                    raise
        return await call(self._gossip.cluster.coordinator, question)

    async def _serve_offer(self, _: bool) -> Member:
        await in_thread(self._refresh_memory)
        return self._gossip.tell()

    async def _serve_load(self, wish: Wish) -> tuple[Order, ...]:
        async with self._turn:
            cluster = await self.survey()
            if standing := placing.satisfied(cluster, wish):
                orders = [standing]
                if wish.pinned and not standing.pinned:
                    orders = [
                        replace(standing, pinned=True, stamp=cluster.next_stamp(self._node_id))
                    ]
            else:
                decision = await in_thread(lambda: placing.decide(cluster, wish))
                orders = placing.orders_for(cluster, wish, decision, self._node_id)
            self._gossip.order(orders)
            return tuple(orders)

    async def _serve_unload(self, key: str) -> Order:
        async with self._turn:
            cluster = self._gossip.cluster
            if key not in cluster.orders:
                cluster = await self.survey()
            order = placing.unloading(cluster.orders[key], cluster.next_stamp(self._node_id))
            self._gossip.order([order])
            return order


def _now() -> float:
    """The keeper tells sleep by a jump in this, but on Linux and macOS `monotonic` sleeps too."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    if sys.platform == "darwin":
        return time.clock_gettime(time.CLOCK_MONOTONIC)
    return time.monotonic()
