"""One revision of a model at one quantisation: its header, and where each tensor's bytes are.

A manifest holds no weights and grants nothing. Whether this node may read the path that one
names is recorded by the store, never by the manifest, which may have come from a peer.

A manifest's encoding is a stored format, down to the field names of every struct within it.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from potluck.core.errors import DECODE_ERRORS, BadModelError, InvalidRequestError
from potluck.models.convert import CONVERTER_VERSION, TensorConversion
from potluck.models.convert.adapter import ADAPTER_WEIGHTS, BASE_PREFIX
from potluck.models.gguf.header import Header, Single, TensorInfo
from potluck.models.names import ModelName, is_relative_file, parse_name

KEY = re.compile(r"[0-9a-f]{16}")
REVISION = re.compile(r"[0-9a-f]{40}")
CONVERTED_PROJECTOR = "projector"  # The variant in the key of one that is made from safetensors.


class Extent(Struct, frozen=True, order=True):
    """A range of bytes in one of a model's source files."""

    file: str
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class SourceRevision(Struct, frozen=True):
    """One revision of a folder or repository."""

    name: str
    revision: str
    files: dict[str, int]

    @property
    def origin(self) -> ModelName:
        return parse_name(self.name)


class Manifest(Struct, frozen=True, omit_defaults=True):
    """All that a node needs to plan a model and to fetch any of its tensors."""

    key: str
    name: str  # The name that it was asked for by, in canonical form.
    revision: str  # The hub's commit, or a digest of the local files' sizes and times.
    quant: str
    header: Header
    tags: tuple[str, ...]  # Every `:TAG` that means this model; "" if it is the default.
    files: dict[str, int]  # The size of each file that it is made from.
    extents: dict[str, Extent]  # Each tensor's bytes in those files; see `source_of`.
    # Empty for GGUF files, whose bytes are the tensors already.
    conversions: dict[str, TensorConversion] = msgspec.field(name="recipes")
    # An adapter's base model. Extents name its files with BASE_PREFIX first.
    base: SourceRevision | None = None
    drafters: tuple[str, ...] = ()  # The names of trained drafters that were found beside it.
    # What turns pictures into the model's input. It is stored and fetched under its own key.
    projector: "Manifest | None" = None
    # What Ollama's manifest sets: options by Ollama's names for them, and `system`.
    defaults: dict[str, Any] = {}
    local: bool = False  # It was found in a member's folder, and no hub has it by its name.

    @property
    def is_projector(self) -> bool:
        """No name means a projector."""
        return not self.tags

    def sources(self) -> dict[str, SourceRevision]:
        """The model and its base, by the prefix that extents give their files' names."""
        own = {"": SourceRevision(self.name, self.revision, self.files)}
        return own | {BASE_PREFIX: self.base} if self.base else own

    @property
    def origin(self) -> ModelName:
        return parse_name(self.name)

    @property
    def architecture(self) -> str:
        value = self.header.metadata.get("general.architecture")
        return str(value.value) if isinstance(value, Single) else "unknown"

    def tensors(self, names: Iterable[str]) -> list[TensorInfo]:
        known = {tensor.name: tensor for tensor in self.header.tensors}
        return [known.get(name) or self.tensor(name) for name in dict.fromkeys(names)]

    def source_of(self, tensor: str) -> tuple[Extent, ...]:
        """The extents that a tensor is made from. Only a converted one may have several."""
        more = self.conversions[tensor].more if self.conversions else ()
        return (self.extents[tensor], *(Extent(*part) for part in more))

    def factors_of(self, tensor: str) -> tuple[Extent, ...]:
        """The extents of an adapter's two factors for a tensor, if it has any."""
        delta = self.conversions[tensor].delta if self.conversions else None
        return tuple(Extent(f.file, f.start, f.length) for f in (delta.a, delta.b)) if delta else ()

    def tensor(self, name: str) -> TensorInfo:
        for tensor in self.header.tensors:
            if tensor.name == name:
                return tensor
        raise InvalidRequestError(f"{self.name} has no tensor called {name[:100]!r}.")


def model_key(
    origin: ModelName,
    revision: str,
    variant: str,
    *,
    converted: bool,
    base: SourceRevision | None = None,
) -> str:
    """`variant` is the quantisation to convert to, or else the first GGUF file."""
    facts = [origin.identity, revision, variant, CONVERTER_VERSION if converted else None]
    if base:
        facts += [base.origin.identity, base.revision]
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]


def decode_manifest(data: bytes, key: str) -> Manifest:
    """The manifest with that key, from bytes that may be anything."""
    try:
        manifest = msgspec.msgpack.decode(data, type=Manifest)
        sound = manifest.key == key and _is_sound(manifest)
    except (*DECODE_ERRORS, InvalidRequestError):
        sound = False
    if not sound:
        raise BadModelError(
            f"The description of model {key} is damaged, or from another version of Potluck. "
            "Run the same version on every member and pull the model again."
        )
    return manifest


def _is_sound(manifest: Manifest) -> bool:
    sources, extents, conversions = manifest.sources(), manifest.extents, manifest.conversions
    files = {prefix + f: size for prefix, s in sources.items() for f, size in s.files.items()}
    tensors = manifest.header.tensors
    variant = manifest.quant if conversions else min(files)
    if conversions and manifest.is_projector:
        variant = CONVERTED_PROJECTOR
    projector = manifest.projector
    if projector and (manifest.is_projector or not projector.is_projector):
        return False
    key = model_key(
        manifest.origin, manifest.revision, variant, converted=bool(conversions), base=manifest.base
    )
    return (
        manifest.key == key
        and (projector is None or _is_sound(projector))
        and all(REVISION.fullmatch(source.revision) for source in sources.values())
        # A repository's file names become paths in the hub's cache. A peer's local ones never do.
        and all(s.origin.is_path or all(map(is_relative_file, s.files)) for s in sources.values())
        and (bool(conversions) or manifest.base is None)
        and sorted(tensor.name for tensor in tensors) == sorted(extents)
        and (not conversions or conversions.keys() == extents.keys())
        and all(len(t.dims) <= 4 and min(t.dims, default=1) > 0 for t in tensors)
        and all(0 < tensor.nbytes < 1 << 48 for tensor in tensors)
        and all(
            extent.length == 0 or 0 <= extent.start < extent.end <= files.get(extent.file, 0)
            for name in extents
            for extent in manifest.source_of(name)
        )
        and (bool(conversions) or all(extents[t.name].length == t.nbytes for t in tensors))
        and all(conversions[t.name].delta_fits(t) for t in tensors if conversions)
        and all(
            at.file == ADAPTER_WEIGHTS and 0 <= at.start <= files.get(at.file, 0) - at.length
            for name in extents
            for at in manifest.factors_of(name)
        )
    )
