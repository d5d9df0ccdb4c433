"""A node's models: what the rest of Potluck calls. Every method blocks and is thread-safe."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import BusyError, DiskError, ModelNotFoundError
from potluck.core.views import Progress, Report
from potluck.models.gguf.header import TensorInfo
from potluck.models.hub.client import settings_from_environment
from potluck.models.hub.repository import HubCache
from potluck.models.manifest import KEY, Manifest
from potluck.models.names import canonical_name, parse_name
from potluck.models.peer_client import PeerClient
from potluck.models.peer_server import PeerServer
from potluck.models.resolver import Resolver
from potluck.models.store.local_model import LocalModel, has_changed, source_paths
from potluck.models.store.protocol import Peers
from potluck.models.store.store import Entry, Store
from potluck.models.store.transfer import Quantise, Transfer
from potluck.models.turns import Turns

__all__ = ["Library", "Manifest", "Peers", "StoredModel", "canonical_name"]


class StoredModel(Struct, frozen=True):
    name: str
    key: str
    quant: str
    revision: str
    architecture: str
    total_bytes: int
    held_bytes: int  # Readable here, in the store or in place.
    disk_bytes: int  # Taken by the store.
    added_at: float  # Seconds since 1970.


class Library:
    """One process owns `root` at a time. The HF_* variables are read when it opens."""

    def __init__(
        self, root: Path, quantise: Quantise, peers: Peers, cap_bytes: int | None = None
    ) -> None:
        self._quantise = quantise
        self._store = Store(root, cap_bytes)
        self._hub = settings_from_environment()
        self._cache = HubCache(self._hub.cache)
        self._peers = PeerClient(peers)
        self._resolver = Resolver(self._store, self._peers, self._hub)
        self._server = PeerServer(self._store, self._cache, self._resolver)
        self._writers: dict[str, Turns] = {}

    def resolve(self, name: str, *, download: bool = True, refresh: bool = False) -> Manifest:
        """The model's header, without weights and without listing it in `models()`.

        Without `download`, only what some member lists is found. `refresh` asks the hub for its
        newest revision, and settles for what the cluster has if the hub is out of reach.
        """
        return self._resolver.resolve(parse_name(name), download=download, refresh=refresh)

    def newer(self, name: str, key: str, *, ask: bool) -> Manifest | None:
        """What a path holds now, if that is no longer the model with this key.

        Without `ask`, only a folder that this node read is looked at, which is quick.
        """
        entry = self._store.entry(key)
        if not ask and not (entry and has_changed(entry)):
            return None
        manifest = self._resolver.from_any_disk(parse_name(name))
        if manifest is None or manifest.key == key:
            return None
        return replace(manifest, name=canonical_name(name))

    def manifest(self, key: str) -> Manifest:
        """From our store, else from a peer's, else ModelNotFoundError."""
        return self._resolver.manifest(key)

    def fetch(
        self,
        manifest: Manifest,
        tensors: Iterable[str],
        report: Report,
        *,
        prefetch: bool = False,
        verify: bool = True,
    ) -> None:
        """List the model, and make these tensors readable.

        Without `verify`, damage to one that is here already shows only when it is read.

        `spare` tensors are only kept in case a node is lost. They never come from the hub, and
        leave more of the disk free. Their fetch verifies nothing that is here, and raises
        CancelledError as soon as another fetch of the model, or its removal, waits. They are
        deleted when another fetch has no room, unless one has asked for them meanwhile.
        """
        spare = prefetch
        known = {tensor.name: tensor for tensor in manifest.header.tensors}
        wanted = [known.get(name) or manifest.tensor(name) for name in dict.fromkeys(tensors)]
        if not wanted:
            self._store.enlist(manifest)
            return
        run = partial(self._fetch, manifest, wanted, report, spare=spare, verify=verify)
        try:
            run()
        except DiskError:
            if spare or not (keys := self._store.keys_with_spares()):
                raise
            for key in keys:
                with self._turns(key).take(lambda: report(Progress("waiting"))):
                    self._store.delete_spares(key)
            run()

    def _fetch(
        self,
        manifest: Manifest,
        wanted: list[TensorInfo],
        report: Report,
        *,
        spare: bool,
        verify: bool,
    ) -> None:
        turns = self._turns(manifest.key)

        def step(progress: Progress) -> None:
            report(progress)
            if spare:
                turns.give_way()

        with turns.take(lambda: step(Progress("waiting")), spare=spare):
            self._store.enlist(manifest)
            holdings = self._holdings(manifest)
            if spare:
                absent = (tensor for tensor in wanted if not holdings.stored(tensor).is_present())
                self._store.mark_spare(manifest.key, absent)
            else:
                self._store.mark_needed(manifest.key, wanted)
            hub = None if spare else self._hub
            transfer = Transfer(holdings, self._peers, hub, self._quantise, step)
            transfer.run(wanted, self._store, spare=spare, verify=verify and not spare)

    def held(self, manifest: Manifest) -> frozenset[str]:
        """The tensors that need no network: in the store, or in the original files. Unverified."""
        holdings = self._holdings(manifest)
        return frozenset(
            tensor.name
            for tensor in manifest.header.tensors
            if holdings.has_source(tensor) or holdings.stored(tensor).is_present()
        )

    def read(self, manifest: Manifest, tensor: str) -> Iterator[bytes]:
        """A fetched tensor. Damage is raised after the last piece, so read to the end."""
        return self._holdings(manifest).read(manifest.tensor(tensor))

    def reader(self, manifest: Manifest) -> Callable[[str], Iterator[bytes]]:
        """`read`, for many tensors in a row."""
        holdings, known = self._holdings(manifest), {t.name: t for t in manifest.header.tensors}
        return lambda name: holdings.read(known[name])

    def locate(self, manifest: Manifest, tensor: str) -> tuple[Path, int]:
        """The file and offset of a fetched tensor."""
        return self._holdings(manifest).locate(manifest.tensor(tensor))

    def models(self) -> list[StoredModel]:
        """Newest first. A name appears once for each revision that is held."""
        return [self._describe(entry) for entry in self._store.entries() if entry.listed]

    def remove(self, name: str) -> int:
        """Delete every revision under a name, or the one with a key; returns the bytes freed.

        Raises ModelNotFoundError if this store has none, and BusyError during a fetch of it.
        Files outside the store are never touched.
        """
        if KEY.fullmatch(name):
            keys = [name] if name in self._store else []
        else:
            keys = [e.key for e in self._store.entries() if e.answers_to(parse_name(name))]
        if not keys:
            raise ModelNotFoundError(f"{name} is not in the store. `potluck models` lists what is.")
        writers = [self._turns(key) for key in sorted(keys)]

        def refuse_if_busy(turns: Turns) -> None:
            if turns.busy:
                raise BusyError(f"{name} is being fetched. Stop that or wait, then remove it.")

        with ExitStack() as held:
            for turns in writers:
                held.enter_context(turns.take(partial(refuse_if_busy, turns)))
            return sum(map(self._store.delete, keys))

    def scratch(self) -> Path:
        """A folder on the store's disk, emptied whenever the library opens."""
        return self._store.scratch

    def answer(self, request: bytes) -> bytes:
        """Serve one `Peers.ask` of another member."""
        return self._server.answer(request)

    def _turns(self, key: str) -> Turns:
        return self._writers.setdefault(key, Turns())

    def _holdings(self, manifest: Manifest) -> LocalModel:
        return LocalModel(manifest, self._store, self._cache)

    def _describe(self, entry: Entry) -> StoredModel:
        in_place = sum(entry.ready_bytes.get(file, 0) for file in source_paths(entry, self._cache))
        return StoredModel(
            name=entry.name,
            key=entry.key,
            quant=entry.quant,
            revision=entry.revision,
            architecture=entry.architecture,
            total_bytes=entry.total_bytes,
            held_bytes=min(entry.total_bytes, in_place + self._store.tensor_bytes(entry.key)),
            disk_bytes=self._store.disk_bytes(entry.key),
            added_at=entry.added_at,
        )
