"""What this machine can read of one model, in the store or in place, without the network."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from potluck.core.errors import BadModelError, UnavailableError
from potluck.core.shape import TensorLocation
from potluck.models.convert.adapter import ADAPTER_WEIGHTS, BASE_PREFIX
from potluck.models.files import read_range, size_of
from potluck.models.gguf.header import TensorInfo
from potluck.models.hub.repository import HubCache
from potluck.models.manifest import Extent, Manifest, SourceRevision
from potluck.models.sources import fingerprint
from potluck.models.store.protocol import Content
from potluck.models.store.store import Entry, Store
from potluck.models.store.tensor_file import TensorFile

_BLOB = re.compile(r"sha256-[0-9a-f]{64}")


class LocalModel:
    """Reads one model's tensors from the store, or in place from its source files.

    It is short-lived, since it sees the source files as they were when it was made. A read from
    a source file fails at its end if the file has changed meanwhile.
    """

    def __init__(self, manifest: Manifest, store: Store, cache: HubCache) -> None:
        self.manifest = manifest
        self._store = store
        self._cache = cache
        self._entry = store.entry(manifest.key)
        self._sources = source_paths(self._entry, cache) if self._entry else {}

    def stored(self, tensor: TensorInfo) -> TensorFile:
        return self._store.tensor_file(self.manifest.key, tensor)

    def content_bytes(self, tensor: TensorInfo, content: Content) -> int:
        if content == "tensor":
            return tensor.nbytes
        return sum(extent.length for extent in self._extents(tensor, content))

    def has_source(self, tensor: TensorInfo) -> bool:
        extents = self.manifest.source_of(tensor.name)
        return all(extent.length == 0 or extent.file in self._sources for extent in extents)

    def is_in_place(self, tensor: TensorInfo) -> bool:
        return not self.manifest.conversions and self.has_source(tensor)

    def has_factors(self) -> bool:
        return ADAPTER_WEIGHTS in self._sources

    def read(
        self, tensor: TensorInfo, content: Content, start: int = 0, length: int | None = None
    ) -> Iterator[bytes]:
        """A tensor's source or factors, or a part of them, as if their extents were joined."""
        size = self.content_bytes(tensor, content)
        length = size if length is None else length
        assert self._entry and 0 <= start <= start + length <= size
        for extent in self._extents(tensor, content):
            first, end = max(start, 0), min(start + length, extent.length)
            if first < end:
                yield from read_range(self._sources[extent.file], extent.start + first, end - first)
                if extent.file not in source_paths(self._entry, self._cache):
                    raise self._changed()
            start -= extent.length

    def locate(self, tensors: Iterable[TensorInfo]) -> dict[str, TensorLocation]:
        """Whoever reads there must check the digest, or that the file is still unchanged."""
        times = {file: _modified_ns(path) for file, path in self._sources.items()}
        if self._entry and times.keys() != source_paths(self._entry, self._cache).keys():
            raise self._changed()
        locations = {}
        for tensor in tensors:
            if self.is_in_place(tensor):
                extent = self.manifest.extents[tensor.name]
                path = str(self._sources[extent.file])
                found = TensorLocation(path, extent.start, None, times[extent.file])
            elif (stored := self.stored(tensor)).is_present():
                found = TensorLocation(str(stored.path), 0, stored.digest(), None)
            else:
                raise self.absent(tensor)
            locations[tensor.name] = found
        return locations

    def absent(self, tensor: TensorInfo) -> BadModelError | UnavailableError:
        """The error for a tensor that can't be read here."""
        if self._entry and has_changed(self._entry):
            return self._changed()
        return UnavailableError(
            f"The tensor {tensor.name} of {self.manifest.name} is not on this machine. Check that "
            "the member that has the model is up and its files unchanged, and load it again."
        )

    def _extents(self, tensor: TensorInfo, content: Content) -> tuple[Extent, ...]:
        extents_of = self.manifest.factors_of if content == "factors" else self.manifest.source_of
        return extents_of(tensor.name)

    def _changed(self) -> BadModelError:
        return BadModelError(
            f"{self.manifest.origin.source} has changed or gone since it was opened. "
            "Load it again to use what is there now."
        )


def source_paths(entry: Entry, cache: HubCache) -> dict[str, Path]:
    """Those of a model's source files that this machine has, unchanged."""
    paths = _paths(SourceRevision(entry.name, entry.revision, entry.files), entry.folder, cache)
    if entry.base:
        folder = entry.base.origin.source if entry.folder and entry.base.origin.is_path else None
        for file, path in _paths(entry.base, folder, cache).items():
            paths[BASE_PREFIX + file] = path
    return paths


def has_changed(entry: Entry) -> bool:
    """Whether a folder that we read it from, its base model's included, is no longer as it was."""
    if entry.folder is None:
        return False
    base = entry.base if entry.base and entry.base.origin.is_path else None
    own = SourceRevision(entry.name, entry.revision, entry.files)
    return not _holds(entry.folder, own) or bool(base and not _holds(base.origin.source, base))


def _holds(folder: str, source: SourceRevision) -> bool:
    """Ollama's blobs are named by their digests, so they can go but can't change."""
    if not source.origin.is_path and all(map(_BLOB.fullmatch, source.files)):
        return all(size_of(Path(folder, file)) == size for file, size in source.files.items())
    return fingerprint(Path(folder), source.files) == source.revision


def _paths(source: SourceRevision, folder: str | None, cache: HubCache) -> dict[str, Path]:
    if folder is None and not source.origin.is_path:
        return cache.paths(source.origin.source, source.revision, source.files)
    if folder is None or not _holds(folder, source):
        return {}
    return {file: Path(folder, file) for file in source.files}


def _modified_ns(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
