"""Make a manifest by reading the headers of a model's files, and none of its weights."""

from collections.abc import Mapping

from gguf.constants import LlamaFileType
from msgspec import Struct

from potluck.core.errors import BadModelError
from potluck.models.choice import Choice
from potluck.models.convert import Recipe, describe
from potluck.models.convert.adapter import Adapted
from potluck.models.files import POOLING_FILE, Files
from potluck.models.gguf.format import read_header
from potluck.models.gguf.header import Header, Single, TensorInfo
from potluck.models.manifest import Extent, Manifest, Source, model_key
from potluck.models.names import ModelName

# What conversion may read: a change to any of these makes a folder a new revision.
_SOURCE_SUFFIXES = (".safetensors", ".json", ".model", ".jinja")


class Original(Struct, frozen=True):
    name: ModelName
    revision: str
    files: Files
    is_main: bool = False  # The revision is what a repository's name alone means.


def key_of(name: ModelName, revision: str, choice: Choice, base: Source | None = None) -> str:
    variant = choice.parts[0] if choice.parts else choice.quant
    return model_key(name, revision, variant, converted=not choice.parts, base=base)


def files_of(choice: Choice, sizes: Mapping[str, int]) -> dict[str, int]:
    return {file: sizes[file] for file in choice.parts} or convertible_files(sizes)


def convertible_files(sizes: Mapping[str, int]) -> dict[str, int]:
    return {
        file: sizes[file]
        for file in sorted(sizes)
        if file == POOLING_FILE or (file.endswith(_SOURCE_SUFFIXES) and "/" not in file)
    }


def inspect(
    name: ModelName, revision: str, choice: Choice, files: Files, base: Original | None = None
) -> Manifest:
    """`base` is an adapter's base model."""
    source = None
    if base:
        source = Source(str(base.name), base.revision, convertible_files(base.files.sizes()))
    recipes: dict[str, Recipe] = {}
    if choice.parts:
        header, extents = _join_parts(files, choice.parts)
    else:
        conversion = describe(Adapted(files, base.files) if base else files, choice.quant)
        header, recipes = conversion.header, conversion.recipes
        extents = {tensor: Extent(r.file, r.start, r.length) for tensor, r in recipes.items()}
    return Manifest(
        key=key_of(name, revision, choice, source),
        name=str(name),
        revision=revision,
        quant=choice.quant or _declared_quant(header),
        header=header,
        tags=choice.tags,
        files=files_of(choice, files.sizes()),
        extents=extents,
        recipes=recipes,
        base=source,
    )


def _join_parts(files: Files, parts: tuple[str, ...]) -> tuple[Header, dict[str, Extent]]:
    headers: list[Header] = []
    tensors: list[TensorInfo] = []
    extents: dict[str, Extent] = {}
    for number, part in enumerate(parts):
        header, offsets = read_header(files, part)
        place = _number(header, "split.no", 0), _number(header, "split.count", 1) or 1
        if place != (number, len(parts)):
            raise BadModelError(
                f"{part} in {files.label} says that it is part {place[0] + 1} of {place[1]}. "
                "Keep all parts in one folder, under their names ending in -0000N-of-0000M.gguf."
            )
        headers.append(header)
        tensors += header.tensors
        extents |= {t.name: Extent(part, offsets[t.name], t.nbytes) for t in header.tensors}
    if not tensors or not all(tensor.nbytes for tensor in tensors):
        raise BadModelError(f"{parts[0]} in {files.label} lacks weights. Choose a model's file.")
    if not len(extents) == len(tensors) == _number(headers[0], "split.tensors.count", len(tensors)):
        raise BadModelError(
            f"The parts of {parts[0]} in {files.label} don't belong together. Download them again."
        )
    metadata = {k: v for k, v in headers[0].metadata.items() if not k.startswith("split.")}
    return Header(metadata, tuple(tensors)), extents


def _declared_quant(header: Header) -> str:
    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    return names.get(_number(header, "general.file_type", -1)) or "unknown"


def _number(header: Header, key: str, default: int) -> int:
    value = header.metadata.get(key)
    return value.value if isinstance(value, Single) and isinstance(value.value, int) else default
