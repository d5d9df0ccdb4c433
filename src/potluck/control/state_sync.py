"""The owner of this node's picture of the cluster. Lives on the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from functools import reduce

import msgspec

from potluck.cluster.state import Cluster, Deployment, Member
from potluck.core.errors import UnavailableError
from potluck.mesh.mesh import Mesh
from potluck.stage import protocol
from potluck.threads import on_loop


class StateSync:
    def __init__(
        self, node_id: str, mesh: Mesh, describe: Callable[[], Member], orders: Iterable[Deployment]
    ) -> None:
        """`describe` gives this node's own report, which `tell` then sends."""
        self._node_id = node_id
        self._mesh = mesh
        self._describe = describe
        self._loop = asyncio.get_running_loop()
        self.cluster = Cluster().with_deployments(orders)
        self.watchers: list[Callable[[Cluster], None]] = []
        self._bonds: dict[str, int] = {}
        self._changed = asyncio.Event()
        self._unread: list[Member] = []
        self._telling = False
        self._decode = msgspec.msgpack.Decoder(Member).decode
        mesh.on("member", self._receive)
        mesh.on_peers(lambda: on_loop(self._loop, self._note_peers))

    def publish(self) -> Member:
        own = self._describe()
        body = protocol.encode(own)
        for peer in self._mesh.peers():
            with contextlib.suppress(UnavailableError):
                self._mesh.send(peer, "member", body)
        self.hear(own)
        return own

    def tell_soon(self) -> None:
        """From any thread."""
        on_loop(self._loop, self._tell_in_pace)

    def hear(self, *members: Member) -> None:
        known = {self._node_id, *self.cluster.members}
        self._become(reduce(Cluster.with_report, members, self.cluster))
        if not self.cluster.members.keys() <= known:
            self.tell_soon()

    def order(self, orders: Iterable[Deployment]) -> None:
        self._become(self.cluster.with_deployments(orders))
        self.publish()

    async def change(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            # Python 3.11's wait_for loses a cancellation that comes together with the event.
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()

    def _receive(self, _sender: str, payload: bytes) -> None:
        member = self._decode(payload)
        on_loop(self._loop, lambda: self._hear_in_pace(member))

    def _note_peers(self) -> None:
        self._become(self.cluster)
        self._tell_in_pace()

    def _tell_in_pace(self) -> None:
        def tell() -> None:
            self._telling = False
            self.publish()

        if not self._telling:
            self._telling = True
            self._in_pace(tell)

    def _hear_in_pace(self, member: Member) -> None:
        def hear() -> None:
            unread, self._unread = self._unread, []
            self.hear(*unread)

        self._unread.append(member)
        if len(self._unread) == 1:
            self._in_pace(hear)

    def _in_pace(self, act: Callable[[], None]) -> None:
        if pace_s := self.cluster.pace_s:
            self._loop.call_later(pace_s, act)
        else:
            act()

    def _become(self, cluster: Cluster) -> None:
        # A peer that went and came back between two looks may have missed messages. It counts
        # as gone until its next report, which ends whatever depended on them.
        peers = self._mesh.peers()
        steady = [
            id
            for id, member in cluster.members.items()
            if (peer := peers.get(id))
            and peer.incarnation == member.incarnation
            and peer.session_id == self._bonds.get(id, peer.session_id)
        ]
        self._bonds = {id: peers[id].session_id for id in steady}
        cluster = cluster.keeping({self._node_id, *steady})
        self.cluster = cluster
        for watcher in self.watchers:
            watcher(cluster)
        self._changed.set()
        self._changed = asyncio.Event()
