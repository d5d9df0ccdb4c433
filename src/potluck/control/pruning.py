"""Deleting the tensors that no plan needs from the members' stores.

- A member keeps what its stages, its standby plans and its return from a pause need. A model that
  is loading, stuck or another's draft model is left alone.
- Unless the user asks for the last copies too, the member with most of a model keeps all of it, and
  a tensor goes only if a member that is here keeps it.
- Only files in a store are deleted.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial

from potluck.cluster import describe, health
from potluck.cluster.state import Cluster
from potluck.control.protocol import COPY, TRIM, Copy, Trim
from potluck.control.state_sync import StateSync
from potluck.core.administration import PrunedCopy, PruneView
from potluck.core.errors import BusyError, PotluckError
from potluck.core.shape import EMBEDDING_MATRIX
from potluck.core.views import ModelView
from potluck.engine.layout import layout_of
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library, Manifest
from potluck.threads import in_thread

_PROJECTOR = ""  # Stands for all of a projector's tensors. It goes only with its whole model.


class Pruner:
    """Leads a prune for the cluster, and serves this node's part of anyone's."""

    def __init__(
        self,
        library: Library,
        mesh: Mesh,
        sync: StateSync,
        delete: Callable[[str, Callable[[], int], bool], Awaitable[int]],
    ) -> None:
        """`delete` runs a deletion in a key's folder, with or without its saved caches."""
        self._library = library
        self._mesh = mesh
        self._sync = sync
        self._delete = delete
        mesh.serve_blocking(COPY, self._copy)
        mesh.serve(TRIM, self._trim)

    async def prune(self, *, last: bool, dry_run: bool) -> PruneView:
        """With `last`, the last copies go too."""
        cluster = await self._sync.poll()
        names, removed, kept = cluster.names(), list[PrunedCopy](), list[PrunedCopy]()

        async def prune_model(key: str, model: ModelView) -> None:
            ids = [id for id, name in names.items() if name in model.held_bytes]
            found = await asyncio.gather(*(self._mesh.ask(id, COPY, key) for id in ids))
            copies = dict(zip(ids, found, strict=True))
            for id, spare, final in _surplus(copies):
                sizes, doomed = copies[id].stored, spare | final if last else spare
                if doomed != sizes.keys() or copies[id].in_place:
                    doomed -= {_PROJECTOR}
                if size := sum(sizes[name] for name in doomed):
                    if not dry_run:
                        size = await self._mesh.ask(id, TRIM, Trim(key, doomed))
                    removed.append(PrunedCopy(names[id], model.name, size, bool(doomed & final)))
                if not last and (size := sum(sizes[name] for name in final)):
                    kept.append(PrunedCopy(names[id], model.name, size, True))

        skipped = {}
        for key, model in describe.models(cluster).items():
            try:
                _require_settled(cluster, key)
                await prune_model(key, model)
            except PotluckError as error:
                skipped[model.name] = str(error)
        await self._sync.poll()
        freed = sum(each.size_bytes for each in removed)
        return PruneView(tuple(removed), tuple(kept), freed, skipped)

    def _copy(self, key: str) -> Copy:
        library = self._library
        manifest = library.manifest(key)
        stored, in_place = library.stored(manifest), library.in_place(manifest)
        needed = _needed(self._sync.cluster, self._mesh.id, manifest)
        if manifest.projector:
            if size := sum(library.stored(manifest.projector).values()):
                stored[_PROJECTOR] = size
            needed |= {_PROJECTOR} if needed else set()
        return Copy(stored, in_place, frozenset(needed))

    async def _trim(self, trim: Trim) -> int:
        """The plans may have changed since the caller looked, so they are read again here."""
        key, library = trim.key, self._library
        copy = await in_thread(partial(self._copy, key))
        _require_settled(self._sync.cluster, key)
        if not (copy.needed or copy.in_place) and trim.tensors >= copy.stored.keys():
            return await self._delete(key, partial(library.remove, key), True)
        tensors = trim.tensors - copy.needed - {_PROJECTOR}
        return await self._delete(key, partial(library.trim, key, tensors), not copy.needed)


def _surplus(copies: Mapping[str, Copy]) -> Iterator[tuple[str, frozenset[str], frozenset[str]]]:
    """For each member, the unneeded tensors that another keeps, and those that only it does.

    The order depends on nothing but the copies, so two prunes at once keep the same ones.
    """

    def rank(id: str) -> tuple[int, int, int, str]:
        stored, in_place, needed = copies[id].stored, copies[id].in_place, copies[id].needed
        return len(in_place | stored.keys()), len(in_place), len(needed), id

    kept: set[str] = set()
    for id in sorted(copies, key=rank, reverse=True):
        copy = copies[id]
        # Converted tensors beside their source are kept as the last, since converting takes long.
        unneeded = frozenset(copy.stored.keys() - copy.needed)
        yield id, unneeded & kept, unneeded - kept
        if not kept:
            kept.update(*(other.needed & other.stored.keys() for other in copies.values()))
        kept |= copy.in_place | copy.stored.keys()


def _require_settled(cluster: Cluster, key: str) -> None:
    wanted = [each for each in cluster.deployments.values() if each.wanted]
    if any(each.draft and each.draft.key == key != each.model.key for each in wanted):
        raise BusyError("It is the draft model of one that is loaded.")
    deployment = cluster.wanted(key)
    if deployment and {health.state_of(cluster, p) for p in deployment.placements} != {"ready"}:
        raise BusyError("It is loading or stuck, so its plan may still change.")


def _needed(cluster: Cluster, node: str, manifest: Manifest) -> set[str]:
    if not (deployment := cluster.wanted(manifest.key)):
        return set()
    layout, needed = layout_of(manifest.header), set[str]()
    paused = (each.before_pause for each in deployment.placements if each.before_pause)
    plans = [each.plan for each in (*deployment.placements, *deployment.standby.placements)]
    for plan in (*plans, *(each.plan for each in paused)):
        for stage in plan.stages:
            if stage.node == node:
                needed.update(layout.needed_by(stage.first, stage.end))
                if deployment.draft:
                    needed.update(layout.mtp_weights, [EMBEDDING_MATRIX])
    return needed
