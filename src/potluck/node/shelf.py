"""This node's model store as the cluster sees it: listing, pulling and removing."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence

from potluck.cluster import describe, health
from potluck.cluster.state import Cluster, Holding, ModelRef
from potluck.core.errors import BusyError, CancelledError, ModelNotFoundError, PotluckError
from potluck.core.progress import Progress
from potluck.core.views import Pulled, Working
from potluck.mesh.mesh import Mesh
from potluck.models.architectures.embedding import embeds
from potluck.models.architectures.layout import Layout
from potluck.models.library import Library, Manifest, StoredModel, canonical_name
from potluck.models.shape import shape_of
from potluck.node.calls import Call
from potluck.node.gossip import Gossip
from potluck.node.threads import in_thread


class MeshPeers:
    """The library's way to other members' stores."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def ids(self) -> Sequence[str]:
        return list(self._mesh.peers())

    def ask(self, peer: str, request: bytes) -> bytes:
        return self._mesh.request(peer, "store", request, timeout_s=120, bulk=True)


class Shelf:
    def __init__(
        self, library: Library, mesh: Mesh, gossip: Gossip, unload: Callable[[str], Awaitable[None]]
    ) -> None:
        self._unload = unload
        self._wanted: set[str] = set()
        self._embeds: dict[str, bool] = {}  # By key, so that each header is read once.
        self.holdings: tuple[Holding, ...] = ()
        self._library = library
        self._gossip = gossip
        self._counting = threading.Lock()
        self._remove = Call(mesh, "remove", (str, int), self._serve_remove, timeout_s=60)
        mesh.serve("store", lambda _sender, request: library.answer(request))

    def take_stock(self) -> None:
        """Call after the store changes. Blocks on the disk."""
        with self._counting, contextlib.suppress(OSError):  # A removal will call again.
            self.holdings = tuple(map(self._holding, self._library.models()))

    def follow(self, cluster: Cluster) -> None:
        """Layers are counted only for the models that are wanted."""
        before, self._wanted = self._wanted, {k for k, o in cluster.orders.items() if o.wanted}
        if not self._wanted <= before:
            threading.Thread(target=self.take_stock, daemon=True).start()

    def _holding(self, model: StoredModel) -> Holding:
        layers: tuple[int, ...] = ()
        order = self._gossip.cluster.orders.get(model.key)
        if order and order.wanted:
            with contextlib.suppress(PotluckError):
                manifest = self._library.manifest(model.key)
                layers = _whole_layers(manifest, self._library.held(manifest))
        if model.key not in self._embeds:
            with contextlib.suppress(PotluckError):
                self._embeds[model.key] = embeds(self._library.manifest(model.key).header)
        return Holding(
            ModelRef(model.key, model.name),
            model.architecture,
            model.quant,
            model.revision,
            model.total_bytes,
            model.held_bytes,
            model.added_at,
            layers,
            self._embeds.get(model.key, False),
        )

    async def pull(self, model: str) -> AsyncGenerator[Working | Pulled]:
        """Fetch the whole model to this node. Stopping keeps what has arrived."""
        manifest = await in_thread(lambda: self._library.resolve(model, refresh=True))
        await in_thread(lambda: shape_of(manifest.header))  # Refuses what could never be served.
        abandoned = threading.Event()
        latest = Progress("waiting")

        def report(progress: Progress) -> None:
            nonlocal latest
            latest = progress
            if abandoned.is_set():
                raise CancelledError("The pull was stopped.")

        def fetch_all() -> None:
            try:
                self._library.fetch(manifest, [t.name for t in manifest.header.tensors], report)
            finally:
                self.take_stock()

        fetch = asyncio.create_task(in_thread(fetch_all))
        try:
            while not fetch.done():
                yield Working({manifest.name: latest})
                await asyncio.wait([fetch], timeout=0.2)
            await fetch
        finally:
            abandoned.set()
            fetch.cancel()
        self._gossip.tell()
        yield Pulled(describe.models(self._gossip.cluster)[manifest.key])

    async def remove(self, model: str) -> int:
        """From every member that is here. Gives the bytes freed."""
        cluster, name = self._gossip.cluster, canonical_name(model)
        keys = {key for key, view in describe.models(cluster).items() if view.name == name}
        if not keys:
            keys = {(await in_thread(lambda: self._library.resolve(name, download=False))).key}
        for order in cluster.orders.values():
            used = {order.model.key, order.draft.key if order.draft else None}
            if keys & used and health.alive(cluster, order):
                raise BusyError(
                    f"{model} is in use. Run `potluck unload {order.model.name}` first."
                )
        for key in keys & cluster.orders.keys():
            if cluster.orders[key].wanted:  # But stuck, and it would be fetched again.
                await self._unload(key)
        removals = [self._remove(member, key) for member in cluster.members for key in keys]
        return sum(await asyncio.gather(*removals))

    async def _serve_remove(self, key: str) -> int:
        freed = 0
        with contextlib.suppress(ModelNotFoundError):
            freed = await in_thread(lambda: self._library.remove(key))
        await in_thread(self.take_stock)
        self._gossip.tell()
        return freed


def _whole_layers(manifest: Manifest, held: frozenset[str]) -> tuple[int, ...]:
    layout = Layout(manifest.header)
    # Of the tensors outside the layers, the token table is the one that only a head has.
    parts = [*(layer.values() for layer in layout.layers), [layout.table]]
    return tuple(i for i, part in enumerate(parts) if all(tensor.name in held for tensor in part))
