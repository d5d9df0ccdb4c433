"""Picks the files that a model's name means, and makes a manifest from their headers alone."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

from gguf.constants import LlamaFileType
from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import BadModelError, InvalidRequestError, ModelNotFoundError
from potluck.core.jobs import LEDGER, is_unopened_checkpoint
from potluck.ggml import tensor_type
from potluck.models.convert import DEFAULT_QUANT, QUANTS, TensorConversion, describe
from potluck.models.convert.adapter import AdaptedFiles
from potluck.models.convert.safetensors import PICKLES
from potluck.models.files import POOLING_FILE, Files
from potluck.models.gguf.format import read_header
from potluck.models.gguf.header import Header, Single, TensorInfo
from potluck.models.manifest import Extent, Manifest, SourceRevision, model_key
from potluck.models.names import PART, ModelName, is_gguf

_MAX_PARTS = 1024
_MAX_LISTED = 50
# Without a tag, the first of these that a repository has is taken.
_PREFERRED_QUANTS = (
    "Q4_K_M",
    "Q4_K_XL",
    "Q4_K_S",
    "Q4_K",
    "MXFP4",
    "IQ4_XS",
    "Q4_0",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
)

_PART = re.compile(rf"(.*){PART}(\.gguf)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:[01KSML]|XX?[SL]|NL|[48]))*|B?FP?16|FP?32"
    r"|(?:MX|NV)FP4|FP?8(?:_E\dM\d)?)"
    r"(?![A-Z0-9])"
)
# GGUF files that are kept beside a model and are not one.
_DRAFTERS = ("MTP", "EAGLE3", "DSPARK", "DFLASH")  # What their names start with, cheapest first.
_ACCESSORY = re.compile(
    rf"mmproj|(^|[/.])imatrix[^/.]*\.gguf$|(^|/)({'|'.join(_DRAFTERS)})-", re.IGNORECASE
)
# What conversion may read: a change to any of these makes a folder a new revision.
_SOURCE_SUFFIXES = (".safetensors", ".json", ".model", ".jinja")


class Variant(Struct, frozen=True):
    """One of the models that a repository or folder offers, which a `:QUANT` tag selects."""

    quant: str
    tags: tuple[str, ...]  # Every tag that leads here; "" if none is needed.
    parts: tuple[str, ...] = ()  # The GGUF files in order; none if safetensors are converted.


class ModelSource(Struct, frozen=True):
    """A folder, or one commit of a repository, opened for reading."""

    name: ModelName
    revision: str
    files: Files
    is_main: bool = False  # The revision is what a repository's name alone means.


def select_variant(name: ModelName, files: Collection[str]) -> Variant:
    for file in _drafter_files(files):
        if stem_of(file) == name.tag:
            return Variant(quant_of(file), (name.tag,), _parts_of(file, files, name.source))
    if is_unopened_checkpoint(files):
        raise BadModelError(
            f"{name.source} is a job's checkpoint. On the machine that has it, `potluck pull` or "
            "`potluck run` with its path makes it a model."
        )
    by_tag = _gguf_by_tag(files)
    convertible = any(file.endswith(".safetensors") and "/" not in file for file in files)
    # A GGUF file beside a job's adapter is an export of it, and may be of an earlier one.
    if convertible and ("config.json" in files or LEDGER in files or not by_tag):
        quant = name.tag or DEFAULT_QUANT
        if quant in QUANTS:
            return Variant(quant, (quant, "") if quant == DEFAULT_QUANT else (quant,))
        by_tag = {tag: file for tag, file in by_tag.items() if tag and tag not in QUANTS}
        available = [*QUANTS, *_shortest_tags(by_tag)]
    else:
        available = _shortest_tags(by_tag)
    if not available and LEDGER in files:
        raise BadModelError(
            f"{name.source} holds a job without a result yet. Wait for it (`potluck jobs`), "
            "continue it with --resume, or name a folder in its checkpoints."
        )
    if not available:
        note = ""
        if any(file.endswith(PICKLES) for file in files):
            note = "Its weights are pickles, which can run code and are never opened. "
        raise BadModelError(
            f"{name.source} has neither safetensors nor a GGUF model. "
            f"{note}Choose a repository or folder that has one of them."
        )
    if name.tag not in by_tag:
        raise ModelNotFoundError(
            f"{name.source} has no quantisation {name.tag}. Choose one of: {', '.join(available)}."
        )
    first = by_tag[name.tag]
    meant = {family_of(f): f for f in gguf_models(files) if name.tag in ("", quant_of(f))}
    if name.is_path and len(meant) > 1:
        raise InvalidRequestError(
            f"{name.source} holds several models. Name one of these files in it: "
            f"{', '.join(sorted(meant.values())[:_MAX_LISTED])}."
        )
    tags = tuple(tag for tag, file in by_tag.items() if file == first)
    return Variant(quant_of(first), tags, _parts_of(first, files, name.source))


def gguf_variants(files: Collection[str], *, default: bool) -> list[Variant]:
    """Every whole GGUF model, with its shortest tag first. With `default`, one needs no tag."""
    by_tag, found = _gguf_by_tag(files), []
    for tag in _shortest_tags(by_tag):
        others = (t for t, file in by_tag.items() if file == by_tag[tag] and (t or default))
        with suppress(BadModelError):
            parts = _parts_of(by_tag[tag], files, "")
            found.append(Variant(quant_of(parts[0]), tuple(dict.fromkeys((tag, *others))), parts))
    return found


def variant_of_file(file: str, files: Collection[str], folder: str) -> Variant:
    """The model that one GGUF file is, or is any part of."""
    return Variant(quant_of(file), ("",), _parts_of(file, files, folder))


def _parts_of(file: str, files: Collection[str], label: str) -> tuple[str, ...]:
    match = _PART.fullmatch(file)
    if match is None:
        return (file,)
    count = int(match[3])
    if not 1 <= count <= _MAX_PARTS:
        raise BadModelError(f"{file} claims {count} parts; a model has 1 to {_MAX_PARTS}.")
    parts = tuple(f"{match[1]}-{n:05}-of-{match[3]}{match[4]}" for n in range(1, count + 1))
    for part in parts:
        if part not in files:
            raise BadModelError(
                f"{part} is missing from {label}. The model needs all {count} of its parts there."
            )
    return parts


def smaller_tags(sizes: Mapping[str, int], than: Mapping[str, int]) -> list[str]:
    """Those of the same model that have fewer bytes than these files, largest first."""
    by_tag, found = _gguf_by_tag(sizes), {}
    for tag in _shortest_tags(by_tag):
        if family_of(by_tag[tag]) == family_of(min(than)):
            found[tag] = sum(sizes[part] for part in _parts_of(by_tag[tag], sizes, ""))
    smaller = (tag for tag, size in found.items() if size < sum(than.values()))
    return sorted(smaller, key=lambda tag: -found[tag])


def drafters_beside(name: ModelName, variant: Variant, sizes: Mapping[str, int]) -> tuple[str, ...]:
    """The names of the trained drafters that come with a GGUF model, in the order to try them."""
    if not variant.parts or name.is_ollama or _ACCESSORY.search(variant.parts[0]):
        return ()
    is_only_model = not name.is_path and len(set(map(family_of, gguf_models(sizes)))) == 1
    found = []
    for file in _drafter_files(sizes):
        kind, _, rest = stem_of(file).partition("-")
        if is_only_model or family_of(f"{rest}.gguf") == family_of(variant.parts[0]):
            found.append((_DRAFTERS.index(kind), sizes[file], file))
    if name.is_path and is_gguf(name.source):
        folder = re.sub(r"[^/\\]*$", "", name.source)
        return tuple(folder + file for *_, file in sorted(found))
    return tuple(str(replace(name, tag=stem_of(file))) for *_, file in sorted(found))


def _drafter_files(files: Collection[str]) -> list[str]:
    starts = tuple(f"{kind}-" for kind in _DRAFTERS)
    return [file for file in sorted(files) if is_gguf(file) and stem_of(file).startswith(starts)]


def is_projector(file: str) -> bool:
    return is_gguf(file) and "MMPROJ" in stem_of(file)


def is_part(file: str) -> bool:
    return bool(_PART.fullmatch(file))


def family_of(file: str) -> str:
    """What the names of one model's quantisations have in common."""
    return re.sub(r"[\W_]", "", _QUANT.sub("", stem_of(file)))


def gguf_models(files: Collection[str]) -> list[str]:
    return [file for file in files if is_gguf(file) and not _ACCESSORY.search(file)]


def _gguf_by_tag(files: Collection[str]) -> dict[str, str]:
    models = gguf_models(files)
    by_tag: dict[str, str] = {}
    # Where several have one tag, the plainest name takes it; the rest go by their file names.
    models.sort(key=lambda file: (len(stem_of(file)), file))
    for tag_of in (quant_of, lambda file: quant_of(file).removeprefix("UD-"), stem_of):
        for file in models:
            if tag := tag_of(file):
                by_tag.setdefault(tag, file)
    if models:
        by_tag[""] = next((by_tag[tag] for tag in _PREFERRED_QUANTS if tag in by_tag), models[0])
    return by_tag


def _shortest_tags(by_tag: dict[str, str]) -> list[str]:
    longest_first = sorted(filter(None, by_tag), key=len, reverse=True)
    return sorted({by_tag[tag]: tag for tag in longest_first}.values())


def stem_of(file: str) -> str:
    """A GGUF file's name without its part number, which all parts of one model share."""
    base = file.rpartition("/")[2]
    match = _PART.fullmatch(base)
    return (match[1] if match else base[: -len(".gguf")]).upper()


def quant_of(file: str) -> str:
    found: list[str] = _QUANT.findall(file.upper())
    return found[-1] if found else ""


def key_of(
    name: ModelName, revision: str, variant: Variant, base: SourceRevision | None = None
) -> str:
    label = variant.parts[0] if variant.parts else variant.quant
    return model_key(name, revision, label, converted=not variant.parts, base=base)


def files_of(variant: Variant, sizes: Mapping[str, int]) -> dict[str, int]:
    return {file: sizes[file] for file in variant.parts} or convertible_files(sizes)


def convertible_files(sizes: Mapping[str, int]) -> dict[str, int]:
    return {
        file: sizes[file]
        for file in sorted(sizes)
        if file == POOLING_FILE or (file.endswith(_SOURCE_SUFFIXES) and "/" not in file)
    }


def inspect(
    name: ModelName, revision: str, variant: Variant, files: Files, base: ModelSource | None = None
) -> Manifest:
    """`base` is an adapter's base model."""
    source = None
    if base:
        source = SourceRevision(
            str(base.name), base.revision, convertible_files(base.files.sizes())
        )
    conversions: dict[str, TensorConversion] = {}
    if variant.parts:
        header, extents = _join_parts(files, variant.parts)
    else:
        plan = describe(AdaptedFiles(files, base.files) if base else files, variant.quant)
        header, conversions = plan.header, plan.conversions
        extents = {tensor: Extent(r.file, r.start, r.length) for tensor, r in conversions.items()}
    return Manifest(
        key=key_of(name, revision, variant, source),
        name=str(name),
        revision=revision,
        quant=variant.quant or _declared_quant(header),
        header=header,
        tags=variant.tags,
        files=files_of(variant, files.sizes()),
        extents=extents,
        conversions=conversions,
        base=source,
        drafters=drafters_beside(name, variant, files.sizes()),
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
    """A file type that the gguf package can't name goes by the type of most of the weights."""
    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    if (file_type := _number(header, "general.file_type", -1)) in names or file_type < 0:
        return names.get(file_type) or "unknown"
    weights: Counter[int] = Counter()
    for tensor in header.tensors:
        weights[tensor.type] += math.prod(tensor.dims)
    kind = tensor_type(weights.most_common(1)[0][0])
    return kind.name if kind else "unknown"


def _number(header: Header, key: str, default: int) -> int:
    value = header.metadata.get(key)
    return value.value if isinstance(value, Single) and isinstance(value.value, int) else default
