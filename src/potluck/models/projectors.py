"""Finds the projector that lets a model see pictures, and makes its manifest."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from posixpath import dirname

from potluck.core.errors import BadModelError, ModelNotFoundError
from potluck.models.convert import describe_projector
from potluck.models.files import Files
from potluck.models.gguf.header import Single
from potluck.models.inspection import (
    Variant,
    family_of,
    gguf_models,
    inspect,
    is_projector,
    quant_of,
)
from potluck.models.manifest import CONVERTED_PROJECTOR, Extent, Manifest, model_key
from potluck.models.names import ModelName

_PREFERRED_QUANTS = ("F16", "FP16", "BF16", "Q8_0", "F32")

log = logging.getLogger(__name__)


@contextmanager
def optional_projector(name: ModelName) -> Iterator[None]:
    """A model whose projector can't be used still reads text."""
    try:
        yield
    except (BadModelError, ModelNotFoundError) as error:
        log.warning("%s can't see pictures. %s", name, error)


def projector_file(model_file: str, files: Collection[str], *, own_repository: bool) -> str | None:
    """The projector that goes with a GGUF model.

    A user's folder may hold unrelated models. There, one that names no model counts only if the
    folder has a single model, and one that names another model never does.
    """
    if not gguf_models([model_file]):  # It is a drafter.
        return None
    family = family_of(model_file)
    is_only_model = len(set(map(family_of, gguf_models(files)))) == 1
    found = []
    for file in filter(is_projector, files):
        named = re.sub("MMPROJ(MODEL)?", "", family_of(file))
        if named:
            fits = family.startswith(named) or (own_repository and is_only_model)
        else:
            fits = own_repository or is_only_model
        if fits and dirname(file) in ("", dirname(model_file)):
            rank = (*_PREFERRED_QUANTS, quant_of(file)).index(quant_of(file))
            found.append((not family.startswith(named), -len(named), rank, file))
    return min(found)[-1] if found else None


def converted_projector(name: ModelName, model: Manifest, files: Files) -> Manifest | None:
    """Every quantisation of a model in safetensors has the same one."""
    if (plan := describe_projector(files)) is None:
        return None
    return Manifest(
        key=model_key(name, model.revision, CONVERTED_PROJECTOR, converted=True),
        name=str(name),
        revision=model.revision,
        quant="F16",
        header=plan.header,
        tags=(),
        files=model.files,
        extents={name: Extent(c.file, c.start, c.length) for name, c in plan.conversions.items()},
        conversions=plan.conversions,
    )


def inspect_projector(name: ModelName, revision: str, file: str, files: Files) -> Manifest | None:
    """Returns None for one that only hears sound."""
    manifest = inspect(name, revision, Variant(quant_of(file), (), (file,)), files)
    if manifest.architecture != "clip":
        raise BadModelError(f"{file} in {files.label} is not a projector. Download it again.")
    sees = manifest.header.metadata.get("clip.has_vision_encoder")
    return manifest if isinstance(sees, Single) and sees.value else None
