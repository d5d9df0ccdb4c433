"""This node's model store as the cluster sees it: its contents, pulls, removals and prefetching."""

import asyncio
import contextlib
import logging
import shutil
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial
from pathlib import Path

from potluck.cluster import describe, health
from potluck.cluster.state import Cluster, Holding, ModelRef
from potluck.control.members import member_named
from potluck.control.model_names import ModelNames
from potluck.control.model_reader import whole_layers
from potluck.control.persistence import DeploymentStore
from potluck.control.protocol import REMOVE, REMOVE_HERE
from potluck.control.pruning import Pruner
from potluck.control.state_sync import StateSync
from potluck.core.errors import (
    BusyError,
    CancelledError,
    DiskError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
)
from potluck.core.views import Progress, Pulled, Working
from potluck.engine.layout import layout_of, shape_of
from potluck.mesh.mesh import Mesh
from potluck.models.files import size_under
from potluck.models.library import Library, StoredModel
from potluck.models.manifest import KEY
from potluck.threads import BACKGROUND, in_thread

_PREFETCH_AGAIN_S = 600.0  # A prefetch may have failed, or its layers may have been evicted since.
_COUNT_CACHES_S = 5.0  # Stages write them, and tell the node nothing.

_LayerRange = tuple[ModelRef, int, int]

log = logging.getLogger(__name__)


class Inventory:
    """Keeps `holdings`, the list of stored models in this node's report, in line with the disk."""

    def __init__(
        self,
        library: Library,
        mesh: Mesh,
        sync: StateSync,
        names: ModelNames,
        store: DeploymentStore,
        caches: Path,
    ) -> None:
        """`caches` has a folder of saved prefix caches for each model's key."""
        self.holdings: tuple[Holding, ...] = ()
        self.disk_bytes = self.store_bytes = self.cache_bytes = 0
        self.prune = Pruner(library, mesh, sync, self._delete).prune
        self._caches = caches
        self._counted_at = 0.0
        self._wanted: set[str] = set()
        self._removing: set[tuple[str, float]] = set()
        self._projectors: set[tuple[str, str | None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._library = library
        self._sync = sync
        self._names = names
        self._store = store
        self._refreshing = threading.Lock()
        self._mesh = mesh
        sync.watchers.append(self._follow)
        library.on_found = self._announce
        mesh.serve(REMOVE, self._serve_remove)
        mesh.serve(REMOVE_HERE, self._remove_own)

    def refresh(self) -> None:
        """Call after the store changes. Blocks on the disk."""
        with self._refreshing, contextlib.suppress(OSError):  # A removal will call again.
            self.holdings = tuple(map(self._holding, self._library.models()))
            self.store_bytes = self._library.used_bytes()
        self.refresh_disk()
        self._count_caches()

    def _announce(self) -> None:
        self.refresh()
        self._sync.local_change()

    def refresh_disk(self) -> None:
        with contextlib.suppress(OSError, DiskError):
            self.disk_bytes = self._library.free_bytes()

    def _count_caches(self) -> None:
        with contextlib.suppress(OSError):
            self.cache_bytes = size_under(self._caches)

    def _follow(self, cluster: Cluster) -> None:
        """Layers are counted only for the models that are wanted."""
        before, self._wanted = self._wanted, {k for k, d in cluster.deployments.items() if d.wanted}
        if not self._wanted <= before:
            BACKGROUND.post(self.refresh)
        if time.monotonic() - self._counted_at > _COUNT_CACHES_S:
            self._counted_at = time.monotonic()
            BACKGROUND.post(self._count_caches)
        asked, self._projectors = self._projectors, _new_projectors(self.holdings, cluster)
        for key, projector in self._projectors - asked:
            BACKGROUND.post(partial(self._set_projector, key, projector))
        missed = {copy for member in cluster.members.values() for copy in member.removals}
        missed &= {(holding.model.key, holding.added_at) for holding in self.holdings}
        tried, self._removing = self._removing, missed
        for key in {key for key, _ in missed - tried} - cluster.used_keys():
            self._tasks.add(task := asyncio.create_task(self._remove_late(key)))
            task.add_done_callback(self._tasks.discard)

    def _set_projector(self, key: str, projector: str | None) -> None:
        try:
            self._library.set_projector(key, projector)
        except PotluckError as error:
            log.warning("The projector of model %s could not be updated. %s", key, error)
        self._announce()

    async def _remove_late(self, key: str) -> None:
        name = next((h.model.name for h in self.holdings if h.model.key == key), key)
        try:
            await self._remove_own(key)
            log.info("%s was removed while this node was away, and is now deleted here.", name)
        except PotluckError as error:
            log.warning("%s was removed while this node was away, but is kept. %s", name, error)

    def _holding(self, model: StoredModel) -> Holding:
        layers: tuple[int, ...] = ()
        # A header is read once for `embeds`, and again only while its model is wanted.
        embeds = next((h.embeds for h in self.holdings if h.model.key == model.key), None)
        is_wanted = self._sync.cluster.wanted(model.key)
        if embeds is None or is_wanted:
            with contextlib.suppress(PotluckError):
                manifest = self._library.manifest(model.key)
                embeds = manifest.header.embeds
                layers = whole_layers(manifest, self._library.held(manifest)) if is_wanted else ()
        return Holding(
            ModelRef(model.key, model.name),
            model.architecture,
            model.quant,
            model.revision,
            model.total_bytes,
            model.held_bytes,
            model.added_at,
            layers,
            bool(embeds),
            projector=model.projector,
            in_place=model.folder is not None,
            found=model.found,
            stored=model.listed,
        )

    async def pull(self, model: str) -> AsyncGenerator[Working | Pulled]:
        """Fetch the whole model to this node. Stopping keeps what has arrived."""
        manifest = await self._names.resolve(model, download=True, refresh=True)
        await in_thread(lambda: shape_of(manifest.header))  # Refuses what could never be served.
        abandoned = threading.Event()
        latest = Progress("waiting")
        parts = [manifest, manifest.projector] if manifest.projector else [manifest]
        done_bytes, total_bytes = 0, sum(t.nbytes for part in parts for t in part.header.tensors)

        def report(progress: Progress) -> None:
            nonlocal latest
            latest = Progress(progress.phase, done_bytes + progress.done_bytes, total_bytes)
            if abandoned.is_set():
                raise CancelledError("The pull was stopped.")

        def fetch_all() -> None:
            nonlocal done_bytes
            try:
                self._library.list_anew(manifest)
                for part in parts:
                    self._library.fetch(part, [t.name for t in part.header.tensors], report)
                    done_bytes += sum(t.nbytes for t in part.header.tensors)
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

    async def remove(self, model: str, node: str | None = None) -> tuple[int, list[str]]:
        """Gives the bytes freed, and the absent members that will remove it when they return."""
        name, cluster = await self._names.spelling(model), self._sync.cluster
        only = None if node is None else member_named(cluster, node)
        keys = {key for key, view in describe.models(cluster).items() if view.name == name}
        keys |= {key for _, key in self._names.absent_copies(name)}
        try:
            keys = keys or {(await self._names.resolve(name, download=False)).key}
        except ModelNotFoundError:
            raise ModelNotFoundError(
                f"{name} is not on this cluster. `potluck models` lists what is."
            ) from None
        for deployment in cluster.deployments.values():
            used = {deployment.model.key, deployment.draft.key if deployment.draft else None}
            # A ring that is loading may be copying from any member.
            if keys & used and any(
                only in (None, *each.nodes) or health.state_of(cluster, each) == "loading"
                for each in health.alive(cluster, deployment)
            ):
                raise BusyError(
                    f"{model} is in use. Run `potluck unload {deployment.model.name}` first."
                )
        members = [member for member in cluster.members.values() if only in (None, member.id)]
        held = [(m.name, h) for m in members for h in m.holdings if h.model.key in keys]
        if only and not held:
            raise ModelNotFoundError(f"{name} is not on {node}. `potluck models` shows who has it.")
        for key in filter(cluster.wanted, () if only else keys):
            await self._sync.unload(key)  # It is stuck, and would be fetched again.
        copies = () if only else self._sync.roster.absent_copies(cluster)
        pending = sorted({node for node, copy in copies if copy.model.key in keys})
        if held and not pending and not any(holding.stored for _, holding in held):
            raise InvalidRequestError(
                f"{name} is in another program's folder or a --model-dir on {held[0][0]}, where "
                "Potluck deletes nothing. Delete it there, or hide other programs' models with "
                "--no-scan."
            )
        method = REMOVE_HERE if only else REMOVE
        removals = [self._mesh.ask(member.id, method, key) for member in members for key in keys]
        return sum(await asyncio.gather(*removals)), pending

    async def _serve_remove(self, key: str) -> int:
        """Every member that is here notes the removal, so any of them can pass it on."""
        roster = self._sync.roster
        roster.mark(roster.absent(self._sync.cluster), [key], removed=True)
        return await self._remove_own(key)

    async def _remove_own(self, key: str) -> int:
        freed = await self._delete(key, partial(self._library.remove, key), True)
        self._store.forget_context(key)
        await self._store.flush()
        return freed

    async def _delete(self, key: str, from_store: Callable[[], int], with_caches: bool) -> int:
        def delete() -> int:
            freed = 0
            with contextlib.suppress(ModelNotFoundError):
                freed = from_store()
            if with_caches and KEY.fullmatch(key):
                freed += size_under(self._caches / key)
                shutil.rmtree(self._caches / key, ignore_errors=True)
            self.refresh()
            return freed

        freed = await in_thread(delete)
        self._sync.publish()
        return freed


def _new_projectors(ours: Iterable[Holding], cluster: Cluster) -> set[tuple[str, str | None]]:
    """A projector can come, change or go while its model keeps its key."""
    copies = {holding.model.key: holding.projector for holding in ours if not holding.in_place}
    every = (holding for member in cluster.members.values() for holding in member.holdings)
    known = [h for h in every if h.model.key in copies and (h.in_place or h.projector)]
    known.sort(key=lambda holding: (holding.in_place, holding.projector or ""))
    return {h.model.key: h.projector for h in known}.items() - copies.items()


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
            manifest = self._library.manifest(model.key, model.name)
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
