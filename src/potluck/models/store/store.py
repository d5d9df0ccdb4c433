"""The model store's folders: models/KEY/{entry.json, manifest, tensors/}.

- The manifest is written before the entry, and both are deleted before the tensors. A folder with
  neither is what a kill left behind.
- A file that can't be read is never a reason to delete anything. An entry is rebuilt from the
  manifest, and pulling the model again writes both and reuses the tensors.
- An empty NAME.spare beside a tensor says that it was only prefetched, so it may be deleted.
- No name from outside becomes a path: keys are checked, and tensors go by their name's digest.
- `Entry.folder` is the only thing that lets this node read a user's files, and only looking at
  its own disk sets it.
"""

import hashlib
import logging
import shutil
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import DECODE_ERRORS, BadModelError, DiskError, InvalidRequestError
from potluck.core.units import MIB, format_size
from potluck.disk import move, replacing, writing
from potluck.models.files import free_and_reserved, require_free, size_of, size_under
from potluck.models.gguf.header import TensorInfo
from potluck.models.manifest import KEY, Manifest, SourceRevision, decode_manifest
from potluck.models.names import ModelName, parse_name
from potluck.models.store.tensor_file import DIGEST_BYTES, TensorFile

VERSION = 1

# Planning a model leaves its manifest behind, unlisted. These bound how much of that is kept.
KEEP_UNLISTED_S = 7 * 24 * 3600
MAX_UNLISTED_BYTES = 256 * MIB
MAX_UNLISTED = 256

_PREFETCHED = ".spare"
_UNDECODABLE = (*DECODE_ERRORS, InvalidRequestError)

log = logging.getLogger(__name__)


class Entry(Struct, frozen=True):
    """entry.json: what listing and looking up need, so that neither decodes a header.

    Its field names are a stored format. Only later fields have defaults, since an entry without
    `listed` would pass for one that may be deleted.
    """

    key: str
    name: str
    tags: tuple[str, ...]
    revision: str
    quant: str
    architecture: str
    total_bytes: int
    files: dict[str, int]
    ready_bytes: dict[str, int]  # For each file, the tensors in it that need no conversion.
    added_at: float  # Seconds since 1970.
    listed: bool  # It is false until the model is pulled or loaded.
    folder: str | None
    base: SourceRevision | None  # If an adapter's base is a path, `folder` lets us read it too.
    projector: str | None = None  # Its key. It is kept for as long as an entry names it.

    @property
    def is_projector(self) -> bool:
        return not self.tags

    def matches(self, name: ModelName) -> bool:
        return name.tag in self.tags and parse_name(self.name).identity == name.identity


class Found(Struct, frozen=True):
    """A model in a folder that this node scans."""

    name: str
    changed_at: float


class Store:
    """Owns the store's folders, and keeps them within --disk and off the disk's last space.

    It is thread-safe. Opening it deletes what is obsolete.
    """

    def __init__(self, root: Path, cap_bytes: int | None = None) -> None:
        # By key, with their projectors. Their manifests are never deleted. It is never altered.
        self.found: dict[str, Found] = {}
        self.cap_bytes = cap_bytes
        self._reserved: dict[str, int] = {}  # Each model's size once its running fetch is done.
        self._models = root / "models"
        self._lock = threading.RLock()  # Windows can't replace a file that is being read.
        self._reported: set[Path] = set()  # Each unreadable file is logged only once.
        _check_version(root / "version")
        shutil.rmtree(root / "scratch", ignore_errors=True)  # An earlier release's temporary files.
        with writing(root):
            self._models.mkdir(exist_ok=True)
        self._delete_obsolete()

    def __contains__(self, key: str) -> bool:
        """Whether there is a model with this key, readable or not."""
        try:
            return any(p.name in ("entry.json", "manifest") for p in self._folder(key).iterdir())
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def entry(self, key: str) -> Entry | None:
        with self._lock:
            return self._read_entry(key) or (self._rebuild_entry(key) if key in self else None)

    def entries(self) -> list[Entry]:
        """Listed ones before the rest, then the newest first."""
        found = filter(None, map(self.entry, self._keys()))
        return sorted(found, key=lambda entry: (entry.listed, entry.added_at), reverse=True)

    def named(self) -> list[Entry]:
        """The entries but projectors: listed, found, then the rest, and each newest first.

        One that is only found has the name and the time of its files.
        """
        found = self.found
        entries = [
            replace(entry, name=at.name, added_at=at.changed_at)
            if (at := found.get(entry.key)) and not entry.listed
            else entry
            for entry in self.entries()
            if not entry.is_projector
        ]
        return sorted(entries, key=lambda e: (e.listed, e.key in found, e.added_at), reverse=True)

    def manifest(self, key: str) -> Manifest | None:
        with self._lock:
            if (entry := self.entry(key)) is None:
                return None
            if (manifest := self._read_manifest(key)) is None:
                remedy = f"Pull {entry.name} again, which reuses the tensors that are here."
                self._report(self._folder(key) / "manifest", remedy)
            return manifest

    def add(self, manifest: Manifest, folder: Path | None = None) -> None:
        """Saves a manifest without listing it. `folder` is where this node has just read it."""
        with self._lock:
            data = msgspec.msgpack.encode(manifest)
            self._evict_unlisted(len(data))
            old = self.entry(manifest.key)
            was_unreadable = old is None and manifest.key in self
            if (growth := len(data) - size_of(self._folder(manifest.key) / "manifest")) > 0:
                self._require_space(manifest.name, growth, prefetch=False)
            with writing(self._models):
                (self._folder(manifest.key) / "tensors").mkdir(parents=True, exist_ok=True)
            _write(self._folder(manifest.key) / "manifest", hashlib.sha256(data).digest() + data)
            entry = _entry_for(manifest, folder)
            if old and old.listed:
                entry = replace(entry, listed=True, name=old.name, added_at=old.added_at)
            elif was_unreadable:  # If it were unlisted, its tensors could be evicted.
                entry = replace(entry, listed=True)
            self._save(entry)
            if manifest.projector and (folder or manifest.projector.key not in self):
                self.add(manifest.projector, folder)

    def set_projector(self, key: str, projector: Manifest | None) -> None:
        with self._lock:
            if (entry := self.entry(key)) and not entry.folder and (model := self.manifest(key)):
                self.add(replace(model, projector=projector))

    def mark_listed(self, manifest: Manifest, *, anew: bool = False) -> None:
        """`anew` makes it a new copy, to which no earlier removal applies."""
        with self._lock:
            if self.entry(manifest.key) is None:
                self.add(manifest)
            entry = self.entry(manifest.key)
            if entry and (anew or not entry.listed):
                # The latest must sort first, even if the clock has been set back.
                now = max(time.time(), self.entries()[0].added_at + 0.001)
                self._save(replace(entry, listed=True, name=manifest.name, added_at=now))

    def unused_without(self, keys: Collection[str]) -> set[str]:
        """The projectors that only these listed models use, and the unlisted models with those."""
        entries = self.entries()
        projectors = {e.projector for e in entries if e.key in keys and e.projector}
        projectors -= {e.projector for e in entries if e.key not in keys and e.listed}
        return projectors | {e.key for e in entries if e.projector in projectors}

    def delete(self, key: str) -> int:
        """Returns the bytes freed."""
        with self._lock, writing(self._folder(key)):
            before = self.disk_bytes(key)
            if key in self.found and (entry := self.entry(key)):
                for path in self._folder(key).glob("tensors/*"):
                    path.unlink(missing_ok=True)
                self._save(replace(entry, listed=False))
                return max(0, before - self.disk_bytes(key))
            for name in ("manifest", "entry.json"):
                (self._folder(key) / name).unlink(missing_ok=True)
            shutil.rmtree(self._folder(key), ignore_errors=True)
            self._reported = {path for path in self._reported if path.parent.name != key}
            return before - self.disk_bytes(key)

    def tensor_file(self, key: str, tensor: TensorInfo) -> TensorFile:
        name = hashlib.sha256(tensor.name.encode()).hexdigest()[:32]
        return TensorFile(self._folder(key) / "tensors" / name, tensor.nbytes)

    def mark_prefetched(self, key: str, tensors: Iterable[TensorInfo]) -> None:
        with writing(self._folder(key)):
            for tensor in tensors:
                self.tensor_file(key, tensor).path.with_suffix(_PREFETCHED).touch()

    def mark_needed(self, key: str, tensors: Iterable[TensorInfo]) -> None:
        with writing(self._folder(key)):
            for tensor in tensors:
                self.tensor_file(key, tensor).path.with_suffix(_PREFETCHED).unlink(missing_ok=True)

    def keys_with_prefetched(self) -> list[str]:
        markers = f"tensors/*{_PREFETCHED}"
        return [key for key in self._keys() if any(self._folder(key).glob(markers))]

    def delete_prefetched(self, key: str) -> None:
        """Unfinished tensors go too. The markers go last, in case this is interrupted."""
        paths = sorted(self._folder(key).glob("tensors/*"), key=lambda p: p.suffix == _PREFETCHED)
        marked = {path.stem for path in paths if path.suffix == _PREFETCHED}
        for path in paths:
            if path.name.partition(".")[0] in marked:
                with suppress(OSError):
                    path.unlink()

    def tensor_bytes(self, key: str) -> int:
        finished = (path for path in self._folder(key).glob("tensors/*") if not path.suffix)
        return sum(max(0, size_of(path) - DIGEST_BYTES) for path in finished)

    def unfinished_bytes(self, key: str) -> int:
        return sum(map(size_of, self._folder(key).glob("tensors/*.part")))

    def disk_bytes(self, key: str) -> int:
        return size_under(self._folder(key))

    def used_bytes(self) -> int:
        return sum(map(self.disk_bytes, self._keys()))

    @contextmanager
    def reserve(self, manifest: Manifest, nbytes: int, *, prefetch: bool) -> Iterator[None]:
        """Reserves disk space for one fetch, so that fetches of other models can't count on it."""
        with self._lock:
            self._require_space(manifest.name, nbytes, prefetch=prefetch)
            self._reserved[manifest.key] = self.disk_bytes(manifest.key) + nbytes
        try:
            yield
        finally:
            with self._lock:
                del self._reserved[manifest.key]

    def free_bytes(self, key: str | None = None) -> int:
        """What a fetch of that model could take, once prefetched tensors have made room."""
        with self._lock:
            free, reserve = free_and_reserved(self._models)
            room = free - reserve
            if self.cap_bytes is not None:
                room = min(room, self.cap_bytes - self.used_bytes())
            markers = self._models.glob(f"*/tensors/*{_PREFETCHED}")
            prefetched = sum(size_of(marker.with_suffix("")) for marker in markers)
            begun = self.unfinished_bytes(key) if key else 0
            return max(0, room + prefetched + begun - self._coming_bytes(but=key))

    def _coming_bytes(self, but: str | None = None) -> int:
        others = (each for each in self._reserved.items() if each[0] != but)
        return sum(max(0, size - self.disk_bytes(key)) for key, size in others)

    def _require_space(self, name: str, nbytes: int, *, prefetch: bool) -> None:
        coming = self._coming_bytes()
        require_free(self._models, name, coming + nbytes, prefetch=prefetch)
        if self.cap_bytes is None:
            return
        taken = coming + self.used_bytes()
        if taken + nbytes > self.cap_bytes:
            raise DiskError(
                f"{name} needs {format_size(nbytes)} more, but the store holds "
                f"{format_size(taken)} of the {format_size(self.cap_bytes)} that --disk allows. "
                "Remove a model with `potluck rm`, or raise --disk."
            )

    def _evict_unlisted(self, coming_bytes: int) -> None:
        """Manifests of our own files are evicted last, since peers read those files by them."""
        max_bytes = min(MAX_UNLISTED_BYTES, (self.cap_bytes or 1 << 62) // 4)
        entries = self.entries()
        kept = {entry.projector for entry in entries} | self.found.keys()
        unlisted = [entry for entry in entries if not entry.listed and entry.key not in kept]
        unlisted.sort(key=lambda entry: entry.folder is None)
        for count, entry in enumerate(unlisted, 1):
            coming_bytes += self.disk_bytes(entry.key)
            if coming_bytes > max_bytes or count >= MAX_UNLISTED:
                self.delete(entry.key)

    def _delete_obsolete(self) -> None:
        """Only an entry that was read as it was written can make a model obsolete."""
        intact = {key for key in self._keys() if self._read_entry(key)}
        entries = [entry for entry in self.entries() if entry.key in intact]
        leftovers = {key for key in self._keys() if key not in self}
        kept = _worth_keeping(entries)
        if intact | leftovers != set(self._keys()):  # An unreadable entry may name any projector.
            kept |= {entry.key for entry in entries if entry.is_projector}
        for key in leftovers | (intact - kept):
            self.delete(key)

    def _read_entry(self, key: str) -> Entry | None:
        path = self._folder(key) / "entry.json"
        with suppress(OSError, *_UNDECODABLE):
            entry = msgspec.json.decode(path.read_bytes(), type=Entry)
            parse_name(entry.name)
            return entry if entry.key == key else None
        return None

    def _read_manifest(self, key: str) -> Manifest | None:
        with suppress(OSError, BadModelError):
            data = (self._folder(key) / "manifest").read_bytes()
            if hashlib.sha256(data[32:]).digest() == data[:32]:
                return decode_manifest(data[32:], key)
        return None

    def _rebuild_entry(self, key: str) -> Entry | None:
        """Writes the entry anew from the manifest, and keeps the unreadable one beside it."""
        path = self._folder(key) / "entry.json"
        if (manifest := self._read_manifest(key)) is None:
            self._report(
                path,
                "Nor can the manifest beside it, so the model is not listed. Pull it again, which "
                f"reuses the tensors that are here, or delete {path.parent} to free the space.",
            )
            return None
        entry = replace(_entry_for(manifest, None), listed=True)
        with suppress(OSError):  # The order of a name's revisions goes by this time.
            entry = replace(entry, added_at=path.with_name("manifest").stat().st_mtime)
        entry = _salvage(entry, path)
        try:
            with writing(path), suppress(FileNotFoundError):
                move(path, path.with_name("entry.json.damaged"))
            self._save(entry)
        except DiskError as error:
            self._report(path, f"The manifest of {entry.name} stands in for it. {error}")
        else:
            rest = f"Nothing was deleted. If {entry.name} doesn't load, pull it again."
            log.warning("%s couldn't be read, so it was rebuilt from the manifest. %s", path, rest)
        return entry

    def _report(self, path: Path, remedy: str) -> None:
        if path not in self._reported:
            self._reported.add(path)
            log.warning("%s can't be read. %s", path, remedy)

    def _keys(self) -> list[str]:
        return [path.name for path in self._models.glob("*") if KEY.fullmatch(path.name)]

    def _folder(self, key: str) -> Path:
        if not KEY.fullmatch(key):
            raise InvalidRequestError(f"{key[:100]!r} is not a model's key.")
        return self._models / key

    def _save(self, entry: Entry) -> None:
        _write(self._folder(entry.key) / "entry.json", msgspec.json.encode(entry))


def _worth_keeping(newest_first: list[Entry]) -> set[str]:
    """Drops old unlisted models, and a path's earlier revisions, which no name reaches."""
    kept: dict[object, Entry] = {}
    for entry in (each for each in newest_first if not each.is_projector):
        name = parse_name(entry.name)
        if entry.listed and name.is_path:
            kept.setdefault((name.source, entry.tags), entry)
        elif entry.listed or time.time() - entry.added_at < KEEP_UNLISTED_S:
            kept[entry.key] = entry
    return {key for entry in kept.values() for key in (entry.key, entry.projector) if key}


def _salvage(entry: Entry, damaged: Path) -> Entry:
    """Adds the fields that the manifest lacks, as far as the damaged file still has them."""
    with suppress(OSError, *_UNDECODABLE):
        fields = msgspec.json.decode(damaged.read_bytes(), type=dict[str, object])
        if fields.get("key") != entry.key:
            return entry
        if isinstance(folder := fields.get("folder"), str):
            entry = replace(entry, folder=folder)
        if isinstance(added_at := fields.get("added_at"), float):
            entry = replace(entry, added_at=added_at)
    return entry


def _entry_for(manifest: Manifest, folder: Path | None) -> Entry:
    ready_bytes = dict.fromkeys(manifest.files, 0)
    if not manifest.conversions:
        for extent in manifest.extents.values():
            ready_bytes[extent.file] += extent.length
    return Entry(
        key=manifest.key,
        name=manifest.name,
        tags=manifest.tags,
        revision=manifest.revision,
        quant=manifest.quant,
        architecture=manifest.architecture,
        total_bytes=sum(tensor.nbytes for tensor in manifest.header.tensors),
        files=manifest.files,
        ready_bytes=ready_bytes,
        added_at=time.time(),
        listed=False,
        folder=None if folder is None else str(folder),
        base=manifest.base,
        projector=manifest.projector.key if manifest.projector else None,
    )


def _check_version(path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            _write(path, b"%d\n" % VERSION)
        found = path.read_bytes().strip()
        if not found.isdigit():
            raise DiskError(
                f"{path} is damaged. Delete that one file and start again: the models are kept."
            )
        if found != b"%d" % VERSION:
            raise DiskError(
                f"The model store in {path.parent} was made by a newer version of Potluck. "
                "Upgrade Potluck, or set POTLUCK_HOME to another folder."
            )


def _write(path: Path, data: bytes) -> None:
    with writing(path), replacing(path) as file:
        file.write(data)
