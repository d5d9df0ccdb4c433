"""Finds the projector that lets a model see pictures, and makes its manifest."""

import re
from collections.abc import Collection
from posixpath import dirname

from potluck.core.errors import BadModelError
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
from potluck.models.manifest import Manifest
from potluck.models.names import ModelName

_PREFERRED_QUANTS = ("F16", "FP16", "BF16", "Q8_0", "F32")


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


def inspect_projector(name: ModelName, revision: str, file: str, files: Files) -> Manifest | None:
    """Returns None for one that only hears sound."""
    manifest = inspect(name, revision, Variant(quant_of(file), (), (file,)), files)
    if manifest.architecture != "clip":
        raise BadModelError(f"{file} in {files.label} is not a projector. Download it again.")
    sees = manifest.header.metadata.get("clip.has_vision_encoder")
    return manifest if isinstance(sees, Single) and sees.value else None
