"""Carrying saved caches to the node that has taken their layers over.

A new stage's node asks every member what it has saved for those layers. Before it answers, a member
has its retired stages of that model save theirs. So it doesn't matter who hears of a move first.
"""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from potluck.cluster.reconcile import Assignment
from potluck.core.errors import InvalidRequestError, PotluckError, UnavailableError
from potluck.core.units import MIB
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.models.manifest import KEY
from potluck.stage import protocol, saved

_CHUNK_BYTES, _CHUNKS_IN_FLIGHT = MIB, 6
_IN_USE_S = 15.0  # A sequence that was used this lately may belong to a request that is waiting.
_BRIEF_S = 0.5  # A transfer this short is always made, since it may spare earlier stages too.

log = logging.getLogger(__name__)


class _Source(NamedTuple):
    """Where one file can be had."""

    peer: str
    size: int


class Handover:
    """Both sides of the transfer, and the node's folder of saved caches."""

    def __init__(
        self,
        mesh: Mesh,
        library: Library,
        root: Path,
        cap_bytes: int,
        save_retired: Callable[[protocol.SavedQuery], None],
    ) -> None:
        """`save_retired` blocks until this node's stages have saved what the query is after."""
        self.root, self.cap_bytes = root, cap_bytes
        self.asked_at = float("-inf")  # When it last answered a member.
        self._mesh, self._library = mesh, library
        self._save_retired = save_retired
        mesh.serve_blocking(protocol.LIST_SAVED, self._list)
        mesh.serve_blocking(protocol.READ_SAVED, self._read)

    def keep_to_cap(self) -> None:
        """Blocks. With a cap of 0, nothing is left."""
        saved.make_room(self.root, self.cap_bytes, 0, math.inf)

    def saving(self, assignment: Assignment) -> protocol.Saving:
        """Blocks."""
        spec, model = assignment.spec, assignment.deployment.model
        manifest = self._library.manifest(model.key, model.name)
        # libllama chooses between such a model's two sets of factors by the length of the context.
        is_long_rope = any("rope_factors_long" in tensor.name for tensor in manifest.header.tensors)
        projector = manifest.projector and manifest.projector.key
        variant = saved.variant_of(
            spec.kv_type, spec.activations, projector, spec.context * is_long_rope
        )
        return protocol.Saving(str(self.root / spec.model), variant, self.cap_bytes)

    def fetch(
        self, assignment: Assignment, on_ready: Callable[[], None], is_wanted: Callable[[], bool]
    ) -> None:
        """Blocks. It calls `on_ready` once it has the sequences that requests may be waiting for,
        and goes on with older ones, up to what the stage's cache would hold twice over."""
        if not (saving := self.saving(assignment)).cap_bytes:
            return
        spec, cost = assignment.spec, assignment.placement.cost.stages[assignment.position]
        layers, peers = range(spec.stage.first, spec.stage.end), self._mesh.peers()
        current = tuple(placement.id for placement in assignment.deployment.placements)
        query = protocol.SavedQuery(spec.model, saving.variant, layers.start, layers.stop, current)
        needed, tokens_left = set(saved.files_for(layers)), 2 * spec.context
        for name, unused_s, sources in self._offers(query, [self._mesh.id, *peers]):
            if not (parts := saved.ENTRY_NAME.fullmatch(name)) or not needed <= sources.keys():
                continue
            if unused_s > _IN_USE_S:
                on_ready()
            if (tokens_left := tokens_left - int(parts[2])) < 0 or not is_wanted():
                return
            wanted = needed | ({saved.outputs_file(layers)} & sources.keys())
            remote = {file: sources[file] for file in wanted if sources[file].peer != self._mesh.id}
            # The outputs aren't counted, since computing would send as much in inputs.
            sizes = (source for file, source in remote.items() if file in needed)
            sending_s = sum(size / peers[peer].link.bytes_per_s for peer, size in sizes)
            if remote and sending_s < max(_BRIEF_S, int(parts[2]) * cost.prefill_row_s):
                with contextlib.suppress(OSError, PotluckError):
                    self._fetch_entry(spec.model, name, time.time() - unused_s, remote)
                    model = assignment.deployment.model.name
                    log.info("%s: the cache of %s tokens has been fetched", model, parts[2])

    def _offers(
        self, query: protocol.SavedQuery, members: list[str]
    ) -> list[tuple[str, float, dict[str, _Source]]]:
        """Each sequence's name, unused time and files, the most recently used first."""
        calls = {id: self._mesh.call(id, protocol.LIST_SAVED, query) for id in members}
        unused: dict[str, float] = {}
        sources: dict[str, dict[str, _Source]] = {}
        for id, call in calls.items():
            with contextlib.suppress(PotluckError):
                for name, unused_s, files in call.result():
                    unused[name] = min(unused_s, unused.get(name, unused_s))
                    offered = {file: _Source(id, size) for file, size in files.items()}
                    sources[name] = offered | sources.get(name, {})
        return [
            (name, unused[name], sources[name]) for name in sorted(unused, key=unused.__getitem__)
        ]

    def _fetch_entry(
        self, model: str, name: str, used_at: float, files: dict[str, _Source]
    ) -> None:
        """The stage checks each file's digest before it uses it."""
        nbytes = sum(source.size for source in files.values())
        if not saved.make_room(self.root, self.cap_bytes, nbytes, used_at):
            return
        offsets = {file: range(0, source.size, _CHUNK_BYTES) for file, source in files.items()}
        calls = (
            self._mesh.call(
                files[file].peer, protocol.READ_SAVED, protocol.SavedChunk(model, name, file, at)
            )
            for file in files
            for at in offsets[file]
        )
        in_flight = deque(islice(calls, _CHUNKS_IN_FLIGHT))

        def chunks(count: int) -> Iterator[bytes]:
            for _ in range(count):
                in_flight.extend(islice(calls, 1))
                yield in_flight.popleft().result()

        with saved.adding(path := self.root / model / name, used_at):
            for file in files:
                saved.write_bytes(path / file, chunks(len(offsets[file])))

    def _list(self, query: protocol.SavedQuery) -> list[protocol.SavedEntry]:
        if not (self.cap_bytes and KEY.fullmatch(query.model)):
            return []
        self._save_retired(query)
        self.asked_at = time.monotonic()
        found, now = saved.entries(self.root / query.model, "*"), time.time()
        return [
            protocol.SavedEntry(entry.path.name, now - entry.used_at, entry.files)
            for entry in found
            if entry.path.name.startswith(query.variant)
        ]

    def _read(self, chunk: protocol.SavedChunk) -> bytes:
        names = (KEY, chunk.model), (saved.ENTRY_NAME, chunk.entry)
        if not all(rule.fullmatch(name) for rule, name in (*names, (saved.FILE_NAME, chunk.file))):
            raise InvalidRequestError("That is no name of a saved cache.")
        self.asked_at = time.monotonic()
        try:
            with (self.root / chunk.model / chunk.entry / chunk.file).open("rb") as file:
                file.seek(chunk.offset)
                return file.read(_CHUNK_BYTES)
        except OSError as error:
            raise UnavailableError(f"A saved cache can't be read: {error.strerror}.") from error
