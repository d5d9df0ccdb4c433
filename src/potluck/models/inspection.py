"""Make a manifest by reading the headers of a model's files, and none of its weights."""

from collections.abc import Mapping

from gguf.constants import LlamaFileType

from potluck.core.errors import BadModelError
from potluck.models.choice import Choice
from potluck.models.convert import Recipe, describe
from potluck.models.files import POOLING_FILE, Files
from potluck.models.gguf_format import read_header
from potluck.models.header import Header, Single, TensorInfo
from potluck.models.manifest import Extent, Manifest, model_key
from potluck.models.names import ModelName

# What conversion may read: a change to any of these makes a folder a new revision.
_SOURCE_SUFFIXES = (".safetensors", ".json", ".model", ".jinja")


def key_of(name: ModelName, revision: str, choice: Choice) -> str:
    variant = choice.parts[0] if choice.parts else choice.quant
    return model_key(name, revision, variant, converted=not choice.parts)


def files_of(choice: Choice, sizes: Mapping[str, int]) -> dict[str, int]:
    names = choice.parts or sorted(
        file
        for file in sizes
        if file == POOLING_FILE or (file.endswith(_SOURCE_SUFFIXES) and "/" not in file)
    )
    return {file: sizes[file] for file in names}


def inspect(name: ModelName, revision: str, choice: Choice, files: Files) -> Manifest:
    recipes: dict[str, Recipe] = {}
    if choice.parts:
        header, extents = _join_parts(files, choice.parts)
    else:
        conversion = describe(files, choice.quant)
        header, recipes = conversion.header, conversion.recipes
        extents = {tensor: Extent(r.file, r.start, r.length) for tensor, r in recipes.items()}
    return Manifest(
        key=key_of(name, revision, choice),
        name=str(name),
        revision=revision,
        quant=choice.quant or _declared_quant(header),
        header=header,
        tags=choice.tags,
        files=files_of(choice, files.sizes()),
        extents=extents,
        recipes=recipes,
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
