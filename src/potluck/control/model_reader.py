"""What the planner needs to know of a model: its shape, and which disks could limit its plan."""

import contextlib
from functools import lru_cache

from potluck.cluster.placement import ModelInfo
from potluck.cluster.state import Cluster, ModelRef
from potluck.control.protocol import DISK
from potluck.core.errors import PotluckError
from potluck.core.hardware import Disk
from potluck.core.shape import EMBEDDING_MATRIX
from potluck.engine.layout import layout_of, shape_of
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library, Manifest


class ModelReader:
    """Asks the members that lack the disk for a whole model which parts of it they have already.

    Only they can tell, since they may read it in place. Every method blocks.
    """

    def __init__(self, library: Library, mesh: Mesh) -> None:
        self._library = library
        self._mesh = mesh
        self._shape = lru_cache(maxsize=32)(lambda key: shape_of(library.manifest(key).header))
        mesh.serve_blocking(DISK, self._own_disk)

    def read(self, cluster: Cluster, model: ModelRef) -> ModelInfo:
        shape, disks = self._shape(model.key), {}
        short = [m for m in cluster.members.values() if m.disk_bytes < shape.weight_bytes]
        for member, call in [(each, self._mesh.call(each.id, DISK, model)) for each in short]:
            disks[member.id] = Disk(member.disk_bytes)
            with contextlib.suppress(PotluckError):
                free_bytes, tensors = call.result()
                layers = whole_layers(self._library.manifest(model.key), tensors) if tensors else ()
                disks[member.id] = Disk(free_bytes, layers)
        return ModelInfo(model, shape, disks)

    def _own_disk(self, model: ModelRef) -> tuple[int, frozenset[str]]:
        manifest = self._library.manifest(model.key, model.name)
        return self._library.free_bytes(), self._library.held(manifest, converted=True)


def whole_layers(manifest: Manifest, held: frozenset[str]) -> tuple[int, ...]:
    # Of the tensors outside the layers, the embedding matrix is the one that only a head has.
    parts = [*layout_of(manifest.header).layer_weights, [EMBEDDING_MATRIX]]
    return tuple(index for index, part in enumerate(parts) if held.issuperset(part))
