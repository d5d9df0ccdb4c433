"""The front of this package, through which the rest of Potluck finds, fetches and reads models.

A model's name resolves to a manifest (resolver.py), which has its header and no weights. A node
then fetches only the tensors that it needs (store/transfer.py), and reads them from its store or
in place (store/local_model.py).
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import asdict, replace

from potluck.core.errors import (
    BusyError,
    CancelledError,
    DiskError,
    ModelNotFoundError,
    PotluckError,
)
from potluck.core.shape import TensorLocation
from potluck.core.views import Progress, Report
from potluck.models.convert import QUANTS, Quantise
from potluck.models.hub.client import settings_from_environment
from potluck.models.hub.repository import HubCache
from potluck.models.inspection import smaller_tags
from potluck.models.manifest import KEY, Manifest
from potluck.models.names import canonical_name, parse_name
from potluck.models.resolver import Resolver
from potluck.models.scanning import Scanner
from potluck.models.sources import SourceOpener
from potluck.models.store.local_model import LocalModel, has_changed, source_paths
from potluck.models.store.peers import PeerClient, PeerServer
from potluck.models.store.protocol import Network
from potluck.models.store.store import Entry, Store
from potluck.models.store.transfer import Transfer

__all__ = ["Library", "Manifest", "StoredModel", "canonical_name"]

_LOCK_POLL_S = 0.2  # A caller that waits for a write lock can cancel this often.
_SCAN_EVERY_S = 30

log = logging.getLogger(__name__)


class StoredModel(Entry, frozen=True, kw_only=True):
    """One listed or found model, and how much of it this node has."""

    held_bytes: int  # This much is here, in the store or in place, unfinished tensors included.
    disk_bytes: int  # The store takes this much for it.
    found: bool  # It is in a folder that this node scans.


class Library:
    """A node's models, which it also serves to the other members.

    Every method blocks and is thread-safe. One process owns `root` at a time. The HF_* variables
    are read when the library opens.
    """

    def __init__(
        self, root: Path, quantise: Quantise, network: Network, cap_bytes: int | None = None
    ) -> None:
        self._quantise = quantise
        self._store = Store(root, cap_bytes)
        self._hub = settings_from_environment()
        self._cache = HubCache(self._hub.cache)
        self._peers = PeerClient(network)
        self._resolver = Resolver(self._store, self._peers, self._hub)
        offline = Resolver(self._store, self._peers, replace(self._hub, offline=True))
        self._scanner = Scanner(self._store, offline, self._cache)
        self.on_found: Callable[[], None] = lambda: None  # Called on the scanner's thread.
        self._write_locks = WeakValueDictionary[str, _WriteLock]()
        self._locking = threading.Lock()
        PeerServer(self._store, self._cache).serve(network, self._resolver.find)

    def __contains__(self, key: str) -> bool:
        return key in self._store

    def resolve(self, name: str, *, download: bool = True, refresh: bool = False) -> Manifest:
        """The model's header, without weights and without listing it in `models()`.

        Without `download`, only what some member lists is found. `refresh` asks the hub for its
        newest revision, and falls back on what the cluster has if the hub is out of reach.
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

    def manifest(self, key: str, name: str = "") -> Manifest:
        """Reads it from our store or else from a peer's, or raises ModelNotFoundError.

        If its `name` is a path, the same files may be there here too, and need no copy.
        """
        if Path(name).is_absolute():
            with suppress(PotluckError):
                self.resolve(name)
        manifest = self._resolver.manifest(key)
        return replace(manifest, name=name or manifest.name)

    def set_projector(self, key: str, projector: str | None) -> None:
        """Takes another member's word for it, unless we have the model's folder ourselves."""
        manifest = self._resolver.manifest(projector) if projector else None
        if manifest is None or manifest.is_projector:
            self._store.set_projector(key, manifest)

    def smaller_variants(self, key: str) -> list[str]:
        """The names of the model's smaller quantisations that can be had, largest first."""
        with suppress(PotluckError), ExitStack() as stack:
            manifest = self.manifest(key)
            if manifest.local:
                return []
            if manifest.conversions:
                tags = list(QUANTS[QUANTS.index(manifest.quant) + 1 :])
            else:
                files = (
                    SourceOpener(self._hub, stack).open(manifest.origin, manifest.revision).files
                )
                tags = smaller_tags(files.sizes(), manifest.files)
            return [str(replace(manifest.origin, tag=tag)) for tag in tags]
        return []

    def fetch(
        self,
        manifest: Manifest,
        tensors: Iterable[str],
        report: Report,
        *,
        prefetch: bool = False,
        verify: bool = True,
    ) -> None:
        """Lists the model, and makes these tensors readable.

        Without `verify`, damage to one that is here already shows only when it is read.

        A `prefetch` gets tensors only in case a node is lost. It never uses the hub, leaves more
        of the disk free, verifies nothing that is here, and raises CancelledError as soon as
        another fetch of the model, or its removal, waits. Its tensors are deleted when another
        fetch lacks space, unless one has asked for them meanwhile.
        """
        wanted = manifest.tensors(tensors)
        if not wanted:
            self._store.mark_listed(manifest)
            return
        lock, verify = self._write_lock(manifest.key), verify and not prefetch

        def step(progress: Progress) -> None:
            report(progress)
            if prefetch and lock.waiters:
                raise CancelledError("The prefetch was preempted by other work.")

        def run() -> None:
            with lock.hold(lambda: step(Progress("waiting")), preemptible=prefetch):
                self._store.mark_listed(manifest)
                model = self._local_model(manifest)
                if prefetch:
                    absent = (tensor for tensor in wanted if not model.stored(tensor).is_present())
                    self._store.mark_prefetched(manifest.key, absent)
                else:
                    self._store.mark_needed(manifest.key, wanted)
                hub = None if prefetch else self._hub
                transfer = Transfer(model, self._peers, hub, self._quantise, step)
                transfer.run(wanted, self._store, prefetch=prefetch, verify=verify)

        try:
            run()
        except DiskError:
            if prefetch or not (keys := self._store.keys_with_prefetched()):
                raise
            for key in keys:
                with self._write_lock(key).hold(lambda: report(Progress("waiting"))):
                    self._store.delete_prefetched(key)
            run()

    def free_bytes(self, key: str | None = None) -> int:
        return self._store.free_bytes(key)

    def used_bytes(self) -> int:
        return self._store.used_bytes()

    def set_cap(self, cap_bytes: int | None) -> None:
        """A store that holds more already keeps it, and takes nothing new."""
        self._store.cap_bytes = cap_bytes

    def list_anew(self, manifest: Manifest) -> None:
        self._store.mark_listed(manifest, anew=True)

    def unchanged_paths(self) -> set[str]:
        """The paths of listed models whose files are still those that this node read."""
        entries = (e for e in self._store.entries() if e.listed and e.folder and not e.is_projector)
        names = (parse_name(entry.name) for entry in entries if not has_changed(entry))
        return {name.source for name in names if name.is_path}

    def held(self, manifest: Manifest, *, converted: bool = False) -> frozenset[str]:
        """The tensors that need no network: in the store, or in the source files. Unverified.

        With `converted`, only those that need no disk either.
        """
        model = self._local_model(manifest)
        is_here = model.is_in_place if converted else model.has_source
        return frozenset(
            tensor.name
            for tensor in manifest.header.tensors
            if is_here(tensor) or model.stored(tensor).is_present()
        )

    def stored(self, manifest: Manifest) -> dict[str, int]:
        """The sizes of the tensors that are in the store."""
        files = {t.name: self._store.tensor_file(manifest.key, t) for t in manifest.header.tensors}
        return {name: file.nbytes for name, file in files.items() if file.is_present()}

    def in_place(self, manifest: Manifest) -> frozenset[str]:
        """The tensors that are in source files on this machine, converted or not."""
        model = self._local_model(manifest)
        return frozenset(t.name for t in manifest.header.tensors if model.has_source(t))

    def locate(self, manifest: Manifest, tensors: Iterable[str]) -> dict[str, TensorLocation]:
        """Where each of these fetched tensors lies, in the store or in place."""
        return self._local_model(manifest).locate(manifest.tensors(tensors))

    def models(self) -> list[StoredModel]:
        """Newest first. A name appears once for each revision that is held."""
        found = self._store.found
        return [self._describe(e) for e in self._store.named() if e.listed or e.key in found]

    def scan(self, folders: Sequence[Path], usual: bool) -> None:
        """Returns at once. From then on, `models()` has those in the folders too.

        The `usual` ones are Ollama's, LM Studio's and the Hugging Face cache.
        """

        def keep_scanning() -> None:
            while True:
                try:
                    self.scan_now(folders, usual)
                except Exception:  # The next round may find the files in order.
                    log.exception("The folders of models could not be scanned")
                time.sleep(_SCAN_EVERY_S)

        if folders or usual:
            threading.Thread(target=keep_scanning, name="scanner", daemon=True).start()

    def scan_now(self, folders: Sequence[Path], usual: bool) -> None:
        absolute = [Path(folder).expanduser().absolute() for folder in folders]
        self._scanner.run(absolute, usual, lambda: self.on_found())

    def remove(self, name: str) -> int:
        """Deletes every revision under a name, or the one with a key. Returns the bytes freed.

        Raises ModelNotFoundError if this store has none, and BusyError during a fetch of it.
        Its projector goes too, unless another model has it. Files outside the store are never
        touched, so a found model stays found.
        """
        if KEY.fullmatch(name):
            keys = [name] if name in self._store else []
        else:
            keys = [e.key for e in self._store.entries() if e.matches(parse_name(name))]
        if not keys:
            raise ModelNotFoundError(f"{name} is not in the store. `potluck models` lists what is.")
        with ExitStack() as stack:
            keys = sorted({*keys, *self._store.unused_without(keys)})
            for lock in map(self._write_lock, keys):
                stack.enter_context(lock.hold(partial(_refuse_if_busy, lock, name)))
            return sum(map(self._store.delete, keys))

    def trim(self, key: str, tensors: Iterable[str]) -> int:
        """Deletes only these tensors of a model. Otherwise it is as `remove`."""
        manifest, lock = self.manifest(key), self._write_lock(key)
        with lock.hold(partial(_refuse_if_busy, lock, manifest.name)):
            before = self._store.disk_bytes(key)
            for tensor in manifest.tensors(tensors):
                self._store.tensor_file(key, tensor).discard()
            return before - self._store.disk_bytes(key)

    def _write_lock(self, key: str) -> "_WriteLock":
        with self._locking:
            return self._write_locks.setdefault(key, _WriteLock())

    def _local_model(self, manifest: Manifest) -> LocalModel:
        return LocalModel(manifest, self._store, self._cache)

    def _describe(self, entry: Entry) -> StoredModel:
        in_place = sum(entry.ready_bytes.get(file, 0) for file in source_paths(entry, self._cache))
        held_bytes = min(entry.total_bytes, in_place + self._store.tensor_bytes(entry.key))
        if held_bytes < entry.total_bytes:  # A source may be larger than the tensor that it gives.
            unfinished = self._store.unfinished_bytes(entry.key)
            held_bytes = min(entry.total_bytes - 1, held_bytes + unfinished)
        disk_bytes = self._store.disk_bytes(entry.key)
        if found := entry.key in self._store.found:
            held_bytes = entry.total_bytes
        return StoredModel(
            **asdict(entry), held_bytes=held_bytes, disk_bytes=disk_bytes, found=found
        )


def _refuse_if_busy(lock: "_WriteLock", name: str) -> None:
    if lock.busy:
        raise BusyError(f"{name} is being fetched. Stop that or wait, then remove it.")


class _WriteLock:
    """Gives a model's tensors one writer at a time.

    A preemptible holder looks at `waiters` at each step, and stops if there are any.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.waiters: set[object] = set()  # Only those that aren't preemptible count.
        self.busy = False  # It is held by work that isn't preemptible.

    @contextmanager
    def hold(self, on_wait: Callable[[], None], *, preemptible: bool = False) -> Iterator[None]:
        """`on_wait` is called while waiting, and may raise to give up."""
        waiter = object()
        if not preemptible:
            self.waiters.add(waiter)
        try:
            while not self._lock.acquire(timeout=_LOCK_POLL_S):
                on_wait()
        finally:
            self.waiters.discard(waiter)
        self.busy = not preemptible
        try:
            yield
        finally:
            self.busy = False
            self._lock.release()
