"""What this machine can read of one model, in the store or in place, without the network."""

from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128

from potluck.core.errors import BadModelError, UnavailableError
from potluck.models.folder import read_range
from potluck.models.header import TensorInfo
from potluck.models.local import HubCache, stamp
from potluck.models.manifest import Manifest
from potluck.models.names import parse_name
from potluck.models.store import Entry, Store
from potluck.models.tensor_file import TensorFile


def source_paths(entry: Entry, cache: HubCache) -> dict[str, Path]:
    """Those of a model's original files that this machine has, unchanged."""
    origin = parse_name(entry.name)
    if not origin.is_path:
        return cache.paths(origin.source, entry.revision, entry.files)
    if entry.folder is None or stamp(Path(entry.folder), entry.files) != entry.revision:
        return {}
    return {file: Path(entry.folder, file) for file in entry.files}


class Holdings:
    """Short-lived: it sees the original files as they were when it was made."""

    def __init__(self, manifest: Manifest, store: Store, cache: HubCache) -> None:
        self.manifest = manifest
        self._store = store
        self._cache = cache
        self._entry = store.entry(manifest.key)
        self._sources = source_paths(self._entry, cache) if self._entry else {}

    def stored(self, tensor: TensorInfo) -> TensorFile:
        return self._store.tensor_file(self.manifest.key, tensor)

    def has_source(self, tensor: TensorInfo) -> bool:
        extent = self.manifest.extents[tensor.name]
        return extent.length == 0 or extent.file in self._sources

    def is_in_place(self, tensor: TensorInfo) -> bool:
        return not self.manifest.recipes and self.has_source(tensor)

    def read_source(self, tensor: TensorInfo, start: int, length: int) -> Iterator[bytes]:
        """Part of the tensor's extent in the original file."""
        extent = self.manifest.extents[tensor.name]
        assert self._entry and 0 <= start <= start + length <= extent.length
        if length:
            yield from read_range(self._sources[extent.file], extent.start + start, length)
            if extent.file not in source_paths(self._entry, self._cache):
                raise self._changed()

    def locate(self, tensor: TensorInfo) -> tuple[Path, int]:
        if self.is_in_place(tensor):
            extent = self.manifest.extents[tensor.name]
            return self._sources[extent.file], extent.start
        if self.stored(tensor).is_present():
            return self.stored(tensor).path, 0
        raise self.absent(tensor)

    def read(self, tensor: TensorInfo) -> Iterator[bytes]:
        if self.is_in_place(tensor):
            yield from self.read_source(tensor, 0, tensor.nbytes)
            return
        digest = xxh3_128()
        for piece in read_range(*self.locate(tensor), tensor.nbytes):
            digest.update(piece)
            yield piece
        if digest.digest() != self.stored(tensor).digest():
            self.stored(tensor).discard()
            raise UnavailableError(
                f"The stored tensor {tensor.name} of {self.manifest.name} was damaged and has "
                "been deleted. Load the model again to fetch it anew."
            )

    def absent(self, tensor: TensorInfo) -> BadModelError | UnavailableError:
        if self._entry and self._entry.folder and not self._sources:
            return self._changed()
        return UnavailableError(
            f"The tensor {tensor.name} of {self.manifest.name} is not on this machine. Check that "
            "the member that has the model is up and its files unchanged, and load it again."
        )

    def _changed(self) -> BadModelError:
        return BadModelError(
            f"{self.manifest.origin.source} has changed or gone since it was opened. "
            "Load it again to use what is there now."
        )
