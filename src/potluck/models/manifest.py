"""One revision of a model at one quantisation: its header, and where each tensor's bytes are.

A manifest holds no weights and grants nothing. Whether this node may read the path that one
names is recorded by the store, never by the manifest, which may have come from a peer.
"""

import hashlib
import re

import msgspec
from msgspec import Struct

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.models.convert import CONVERTER_VERSION, Recipe
from potluck.models.header import Header, Single, TensorInfo
from potluck.models.names import ModelName, is_relative_file, parse_name

KEY = re.compile(r"[0-9a-f]{16}")
REVISION = re.compile(r"[0-9a-f]{40}")


class Extent(Struct, frozen=True, order=True):
    file: str
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class Manifest(Struct, frozen=True):
    key: str
    name: str  # As it was asked for, in canonical form.
    revision: str  # The hub's commit, or a digest of the local files' sizes and times.
    quant: str
    header: Header
    tags: tuple[str, ...]  # Every `:TAG` that means this model; "" if it is the default.
    files: dict[str, int]  # The size of each file that it is made from.
    extents: dict[str, Extent]  # Each tensor's bytes in those files.
    recipes: dict[str, Recipe]  # Empty for GGUF files, whose bytes are the tensors already.

    @property
    def origin(self) -> ModelName:
        return parse_name(self.name)

    @property
    def architecture(self) -> str:
        value = self.header.metadata.get("general.architecture")
        return str(value.value) if isinstance(value, Single) else "unknown"

    def tensor(self, name: str) -> TensorInfo:
        for tensor in self.header.tensors:
            if tensor.name == name:
                return tensor
        raise InvalidRequestError(f"{self.name} has no tensor called {name[:100]!r}.")


def model_key(origin: ModelName, revision: str, variant: str, *, converted: bool) -> str:
    """`variant` is the quantisation to convert to, or else the first GGUF file."""
    facts = [origin.identity, revision, variant, CONVERTER_VERSION if converted else None]
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]


def decode_manifest(data: bytes, key: str) -> Manifest:
    """The manifest with that key, from bytes that may be anything."""
    try:
        manifest = msgspec.msgpack.decode(data, type=Manifest)
        sound = manifest.key == key and _is_sound(manifest)
    except (msgspec.DecodeError, ValueError, RecursionError, InvalidRequestError):
        sound = False
    if not sound:
        raise BadModelError(
            f"The description of model {key} is damaged, or from another version of Potluck. "
            "Run the same version on every member and pull the model again."
        )
    return manifest


def _is_sound(manifest: Manifest) -> bool:
    files, extents, recipes = manifest.files, manifest.extents, manifest.recipes
    tensors = manifest.header.tensors
    variant = manifest.quant if recipes else min(files)
    key = model_key(manifest.origin, manifest.revision, variant, converted=bool(recipes))
    return (
        manifest.key == key
        and REVISION.fullmatch(manifest.revision) is not None
        # A repository's names are looked up in the hub's cache; a peer's local names, nowhere.
        and (manifest.origin.is_path or all(is_relative_file(file) for file in files))
        and sorted(tensor.name for tensor in tensors) == sorted(extents)
        and (not recipes or recipes.keys() == extents.keys())
        and all(len(t.dims) <= 4 and min(t.dims, default=1) > 0 for t in tensors)
        and all(0 < tensor.nbytes < 1 << 48 for tensor in tensors)
        and all(
            extent.length == 0 or 0 <= extent.start < extent.end <= files.get(extent.file, 0)
            for extent in extents.values()
        )
        and (bool(recipes) or all(extents[t.name].length == t.nbytes for t in tensors))
    )
