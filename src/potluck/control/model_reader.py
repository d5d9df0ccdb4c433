"""What the planner needs to know of a model: its shape, and which disks could limit its plan."""

from functools import lru_cache

from msgspec.structs import replace

from potluck.cluster import describe
from potluck.cluster.placement import ModelInfo
from potluck.cluster.state import Cluster, ModelRef
from potluck.control.protocol import DISK, DiskFacts
from potluck.core.errors import PotluckError
from potluck.core.hardware import Disk
from potluck.core.shape import EMBEDDING_MATRIX, ModelShape
from potluck.engine.layout import layout_of, shape_of
from potluck.engine.projector_size import picture_params, projector_size
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library, Manifest

_AMPLE = 3  # This many times a model's size is room for it and for any source that is converted.


class ModelReader:
    """Asks the members whose disks may be too full for a model which parts of it they have.

    Only they can tell, since they may read it in place. Every method blocks.
    """

    def __init__(self, library: Library, mesh: Mesh) -> None:
        self._library = library
        self._mesh = mesh
        # A projector can come or go under one key.
        self._shape = lru_cache(maxsize=32)(
            lambda key, _sees_pictures: _shape_of(library.manifest(key))
        )
        mesh.serve_blocking(DISK, self._own_disk)

    def read(self, cluster: Cluster, model: ModelRef) -> ModelInfo:
        listed = describe.models(cluster).get(model.key)
        shape, disks = self._shape(model.key, bool(listed and listed.sees_pictures)), {}
        ample_bytes = _AMPLE * shape.weight_bytes
        short = [member for member in cluster.members.values() if member.disk_bytes < ample_bytes]
        manifest = self._library.manifest(model.key) if short else None
        for member, call in [(each, self._mesh.call(each.id, DISK, model)) for each in short]:
            assert manifest
            try:
                facts = call.result()
            except PotluckError:
                facts = member.disk_bytes, frozenset(), frozenset()
            disks[member.id] = _disk(manifest, *facts)
        return ModelInfo(model, shape, disks)

    def _own_disk(self, model: ModelRef) -> DiskFacts:
        library = self._library
        manifest = library.manifest(model.key, model.name)
        stored, readable = library.held(manifest, converted=True), library.held(manifest)
        return library.free_bytes(model.key), stored, readable


def _shape_of(manifest: Manifest) -> ModelShape:
    shape = shape_of(manifest.header)
    if not manifest.projector:
        return shape
    header = manifest.projector.header
    return replace(
        shape, projector_bytes=projector_size(header), picture_params=picture_params(header)
    )


def _disk(manifest: Manifest, room: int, stored: frozenset[str], readable: frozenset[str]) -> Disk:
    in_layers = {name for layer in layout_of(manifest.header).layer_weights for name in layer}
    spools = [0, 0]
    for name in manifest.conversions.keys() - readable:
        size, part = (
            sum(extent.length for extent in manifest.source_of(name)),
            name not in in_layers,
        )
        spools[part] = max(spools[part], size)
    return Disk(room, whole_layers(manifest, stored), (spools[0], spools[1]))


def whole_layers(manifest: Manifest, held: frozenset[str]) -> tuple[int, ...]:
    # Of the tensors outside the layers, the embedding matrix is the one that only a head has.
    parts = [*layout_of(manifest.header).layer_weights, [EMBEDDING_MATRIX]]
    return tuple(index for index, part in enumerate(parts) if held.issuperset(part))
