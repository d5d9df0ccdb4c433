"""Loading and unloading. Every member passes these to one of them, which takes them in turn."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from potluck.cluster.state import Cluster, Member, Order
from potluck.core.errors import PotluckError
from potluck.mesh.mesh import Mesh
from potluck.node import placing
from potluck.node.calls import Call
from potluck.node.gossip import Gossip
from potluck.node.placing import Wish
from potluck.node.threads import in_thread


class Coordinator:
    def __init__(self, mesh: Mesh, gossip: Gossip, refresh_memory: Callable[[], None]) -> None:
        self._node_id = mesh.id
        self._gossip = gossip
        self._refresh_memory = refresh_memory
        self._turn = asyncio.Lock()
        self._offer = Call(mesh, "offer", (bool, Member), self._serve_offer, timeout_s=15)
        self._load = Call(mesh, "load", (Wish, tuple[Order, ...]), self._serve_load, timeout_s=120)
        self._unload = Call(mesh, "unload", (str, Order), self._serve_unload, timeout_s=120)

    async def load(self, wish: Wish) -> None:
        """Returns once the order stands, without waiting for its stages."""
        self._gossip.order(await self._load(self._gossip.cluster.coordinator, wish))

    async def unload(self, key: str) -> None:
        self._gossip.order([await self._unload(self._gossip.cluster.coordinator, key)])

    async def survey(self) -> Cluster:
        """The cluster, with each member's memory and orders as they are at this moment."""

        async def hear(member: str) -> None:
            with contextlib.suppress(PotluckError):  # Its last report will have to do.
                self._gossip.hear(await self._offer(member, True))

        await asyncio.gather(*map(hear, self._gossip.cluster.members))
        return self._gossip.cluster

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
