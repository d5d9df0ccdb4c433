"""This node's model store as the cluster sees it: its contents, pulls, removals and prefetching."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

from potluck.cluster import describe, health
from potluck.cluster.state import Cluster, Holding, ModelRef
from potluck.control.protocol import REMOVE
from potluck.control.state_sync import StateSync
from potluck.core.errors import BusyError, CancelledError, ModelNotFoundError, PotluckError
from potluck.core.shape import EMBEDDING_MATRIX
from potluck.core.views import Progress, Pulled, Working
from potluck.engine.layout import layout_of, shape_of
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library, Manifest, StoredModel, canonical_name
from potluck.threads import BACKGROUND, in_thread

_PREFETCH_AGAIN_S = 600.0  # A prefetch may have failed, or its layers may have been evicted since.

_LayerRange = tuple[ModelRef, int, int]

log = logging.getLogger(__name__)


class Inventory:
    """Keeps `holdings`, the list of stored models in this node's report, in line with the disk."""

    def __init__(self, library: Library, mesh: Mesh, sync: StateSync) -> None:
        self._wanted: set[str] = set()
        self._embeds: dict[str, bool] = {}  # By key, so that each header is read once.
        self.holdings: tuple[Holding, ...] = ()
        self._library = library
        self._sync = sync
        self._refreshing = threading.Lock()
        self._mesh = mesh
        sync.watchers.append(self._follow)
        mesh.serve(REMOVE, self._serve_remove)

    def refresh(self) -> None:
        """Call after the store changes. Blocks on the disk."""
        with self._refreshing, contextlib.suppress(OSError):  # A removal will call again.
            self.holdings = tuple(map(self._holding, self._library.models()))

    def _follow(self, cluster: Cluster) -> None:
        """Layers are counted only for the models that are wanted."""
        before, self._wanted = self._wanted, {k for k, d in cluster.deployments.items() if d.wanted}
        if not self._wanted <= before:
            BACKGROUND.post(self.refresh)

    def _holding(self, model: StoredModel) -> Holding:
        layers: tuple[int, ...] = ()
        deployment = self._sync.cluster.deployments.get(model.key)
        if deployment and deployment.wanted:
            with contextlib.suppress(PotluckError):
                manifest = self._library.manifest(model.key)
                layers = _whole_layers(manifest, self._library.held(manifest))
        if model.key not in self._embeds:
            with contextlib.suppress(PotluckError):
                self._embeds[model.key] = self._library.manifest(model.key).header.embeds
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
                self.refresh()

        fetch = asyncio.create_task(in_thread(fetch_all))
        try:
            while not fetch.done():
                yield Working({manifest.name: latest})
                await asyncio.wait([fetch], timeout=0.2)
            await fetch
        finally:
            abandoned.set()
            fetch.cancel()
        self._sync.publish()
        yield Pulled(describe.models(self._sync.cluster)[manifest.key])

    async def remove(self, model: str) -> int:
        """From every member that is here. Gives the bytes freed."""
        cluster, name = self._sync.cluster, canonical_name(model)
        keys = {key for key, view in describe.models(cluster).items() if view.name == name}
        if not keys:
            keys = {(await in_thread(lambda: self._library.resolve(name, download=False))).key}
        for deployment in cluster.deployments.values():
            used = {deployment.model.key, deployment.draft.key if deployment.draft else None}
            if keys & used and health.alive(cluster, deployment):
                raise BusyError(
                    f"{model} is in use. Run `potluck unload {deployment.model.name}` first."
                )
        for key in keys & cluster.deployments.keys():
            if cluster.deployments[key].wanted:  # It is stuck, and would be fetched again.
                await self._sync.unload(key)
        removals = [
            self._mesh.ask(member, REMOVE, key) for member in cluster.members for key in keys
        ]
        return sum(await asyncio.gather(*removals))

    async def _serve_remove(self, key: str) -> int:
        freed = 0
        with contextlib.suppress(ModelNotFoundError):
            freed = await in_thread(lambda: self._library.remove(key))
        await in_thread(self.refresh)
        self._sync.publish()
        return freed


def _whole_layers(manifest: Manifest, held: frozenset[str]) -> tuple[int, ...]:
    # Of the tensors outside the layers, the embedding matrix is the one that only a head has.
    parts = [*layout_of(manifest.header).layer_weights, [EMBEDDING_MATRIX]]
    return tuple(index for index, part in enumerate(parts) if held.issuperset(part))


class Prefetcher:
    """Copies to this disk the layers that this node would take over if another were lost."""

    def __init__(
        self, node: str, library: Library, sync: StateSync, fetched: Callable[[], None]
    ) -> None:
        self._node = node
        self._library = library
        self._sync = sync
        self._fetched = fetched

    async def run(self) -> None:
        """Runs for as long as the node does."""
        tried_at: dict[_LayerRange, float] = {}
        while True:
            wanted, now = self._wanted(), time.monotonic()
            tried_at = {
                p: at for p, at in tried_at.items() if p in wanted and now - at < _PREFETCH_AGAIN_S
            }
            if part := next((part for part in wanted if part not in tried_at), None):
                tried_at[part] = now
                await in_thread(partial(self._fetch, part))
                self._sync.publish()
            else:
                await self._sync.wait_for_change(timeout_s=5)

    def _wanted(self) -> list[_LayerRange]:
        return [
            (deployment.model, stage.first, stage.end)
            for deployment in self._sync.cluster.deployments.values()
            for placement in deployment.standby.placements
            for stage in placement.plan.stages
            if stage.node == self._node
        ]

    def _fetch(self, part: _LayerRange) -> None:
        model, first, end = part

        def report(_: Progress) -> None:
            if part not in self._wanted():
                raise CancelledError("The plan has changed.")

        try:
            manifest = self._library.manifest(model.key)
            needs = set(layout_of(manifest.header).needed_by(first, end))
            if missing := sorted(needs - self._library.held(manifest)):
                self._library.fetch(manifest, missing, report, prefetch=True)
        except CancelledError:
            pass
        except PotluckError as error:
            log.info("%s: layers %d-%d were not prefetched: %s", model.name, first, end - 1, error)
        except Exception:  # A failed precaution must not end the node.
            log.exception("%s: layers could not be prefetched", model.name)
        finally:
            self._fetched()
