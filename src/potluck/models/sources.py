"""A model's source files outside the store: at a user's path, or in a repository.

They are read in place and never written. A path has no commit, so its revision is a fingerprint
of its files' names, sizes and times. Files that no longer give that fingerprint are not read.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec import Struct

from potluck.core.errors import (
    BadModelError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.models.convert.adapter import ADAPTER_CONFIG, is_adapter, read_adapter_config
from potluck.models.files import POOLING_FILE, Files, Folder
from potluck.models.hub.client import HubClient, HubSettings
from potluck.models.hub.repository import HubCache, HubFiles, list_files, newest_commit
from potluck.models.inspection import (
    ModelSource,
    Variant,
    convertible_files,
    files_of,
    is_part,
    is_projector,
    select_variant,
    stem_of,
    variant_of_file,
)
from potluck.models.manifest import REVISION
from potluck.models.names import ModelName, is_gguf, parse_name

_SNAPSHOT = re.compile(r".*[/\\]models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")


class PathContents(Struct, frozen=True):
    """The model that a path holds now."""

    folder: Path
    variant: Variant
    revision: str


def exists(name: ModelName) -> bool:
    path = Path(name.source)
    try:
        return path.is_absolute() and path.exists()
    except OSError:
        return False


def looks_like_model(name: ModelName) -> bool:
    """All that a peer can learn about a path that is no model is that it isn't one."""
    path = Path(name.source)
    try:
        return exists(name) and (
            is_gguf(path.name) or any(path.glob("*.safetensors")) or any(path.glob("*.gguf"))
        )
    except OSError:
        return False


def is_within(path: Path, folders: Sequence[Path]) -> bool:
    """Whether the model at `path`, and every file that reading it could open, is in `folders`."""
    real_folders = list(map(_real, folders))
    # First by its spelling alone: a way in from outside would show that the way exists.
    if ".." in path.parts or not _is_under(path, [*folders, *real_folders]):
        return False
    # A link out and another back in would show the same, so every step counts.
    steps = [step for step in (path, *path.parents) if _is_under(step, [*folders, *real_folders])]
    return all(_is_under(_real(each), real_folders) for each in steps) and all(
        _is_under(_real(file), real_folders) for file in may_read(path)
    )


def _is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike Path.resolve, it survives a loop of links.


def may_read(path: Path) -> list[Path]:
    """The other files that opening the model at `path` could touch: an index may name any."""
    try:
        if path.is_dir():
            return [*path.iterdir(), path / POOLING_FILE, *_base_files(path)]
        path = _among_its_parts(path)
        stem = stem_of(path.name)
        return [
            other
            for other in path.parent.iterdir()
            if is_projector(other.name) or (is_gguf(other.name) and stem_of(other.name) == stem)
        ]
    except OSError:
        return []  # The model can't be opened either.


def _among_its_parts(path: Path) -> Path:
    """A link to one part of a model leads to the folder that has the others."""
    real = Path(os.path.realpath(path))
    return real if is_part(real.name) and not is_part(path.name) else path


def _base_files(folder: Path) -> list[Path]:
    with suppress(PotluckError):  # Then the adapter can't be used either.
        if is_adapter(Folder(folder).sizes()):
            name, _ = _base_model_name(Folder(folder))
            if name.is_path:
                return [Path(name.source), *Path(name.source).glob("*")]
    return []


def examine(name: ModelName) -> PathContents:
    """What the path holds now, without opening a file."""
    path = _among_its_parts(Path(name.source))
    folder = path if path.is_dir() else path.parent
    sizes = Folder(folder).sizes()
    if folder == path:
        variant = select_variant(name, sizes)
    elif path.suffix == ".safetensors":
        raise InvalidRequestError(f"{path} is only the weights. Name its folder: {folder}")
    elif is_projector(path.name):
        raise InvalidRequestError(
            f"{path} is a projector for pictures. Name its model, which finds it in that folder."
        )
    elif name.tag:
        raise InvalidRequestError(f"{path} is a file and is run as it is. Leave out :{name.tag}.")
    else:
        # Where letter case is ignored, the listing may spell the name differently.
        spelt = [file for file in sizes if file.lower() == path.name.lower()]
        if not spelt:
            raise ModelNotFoundError(f"{path} is not a regular file. Name a GGUF file or a folder.")
        variant = variant_of_file(path.name if path.name in sizes else spelt[0], sizes, str(folder))
    return PathContents(folder, variant, fingerprint(folder, files_of(variant, sizes)))


def fingerprint(folder: Path, files: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        try:
            status = (folder / file).stat()
        except OSError:
            continue
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()[:40]


class SourceOpener(Struct, frozen=True):
    """Opens folders and repositories, which can then be read until `stack` closes."""

    hub: HubSettings
    stack: ExitStack

    def open(self, name: ModelName, revision: str | None = None) -> ModelSource:
        """A repository's `revision` is by default the cache's, or else the hub's newest."""
        if name.is_ollama:
            raise InvalidRequestError(
                f"{name} reads as a name from Ollama's library, which has only models to run. "
                "Give a repository on huggingface.co, as org/repo, or an absolute path."
            )
        if not name.is_path:
            return self._repository(name, revision)
        if not (exists(name) and Path(name.source).is_dir()):
            raise ModelNotFoundError(
                f"There is no folder {name.source} on this machine. Check the path."
            )
        folder = Folder(Path(name.source))
        revision = fingerprint(folder.path, convertible_files(folder.sizes()))
        return ModelSource(name, revision, folder)

    def base_of(self, adapter: Files) -> ModelSource | None:
        """Opens an adapter's base model, or returns None if the files are not an adapter's."""
        if not is_adapter(adapter.sizes()):
            return None
        name, revision = _base_model_name(adapter)
        try:
            return self.open(name, revision)
        except (ModelNotFoundError, UnavailableError) as error:
            raise type(error)(
                f"{adapter.label} is an adapter, and needs the model that base_model_name_or_path "
                f"in its {ADAPTER_CONFIG} names. {error}"
            ) from error

    def _repository(self, name: ModelName, revision: str | None) -> ModelSource:
        cache = HubCache(self.hub.cache)
        client = self.stack.enter_context(closing(HubClient(self.hub, name.source)))
        commit = revision if REVISION.fullmatch(revision or "") else None
        if is_main := revision in (None, "", "main"):
            commit = cache.main_commit(name.source)
        try:
            commit = commit or newest_commit(client, revision or "main")
            sizes = list_files(client, commit)
        except (UnavailableError, ModelNotFoundError):
            if not commit or not (sizes := cache.sizes(name.source, commit)):
                raise
        files = HubFiles(client, commit, sizes, cache.paths(name.source, commit, sizes))
        return ModelSource(name, commit, self.stack.enter_context(closing(files)), is_main)


def _base_model_name(adapter: Files) -> tuple[ModelName, str | None]:
    """The model that an adapter names as its base, and the revision if that is pinned."""
    try:
        config = read_adapter_config(adapter)
    except BadModelError as error:
        raise BadModelError(f"Can't use {adapter.label}: {error}") from error
    folder = Path(os.path.realpath(adapter.path)) if isinstance(adapter, Folder) else None
    text = (config.base_model_name_or_path or "").strip().rstrip("/\\")
    # peft reads a relative path from the folder that training ran in, usually one above its output.
    starts = (folder, *folder.parents) if folder and text and not config.revision else ()
    for start in starts:
        with suppress(OSError, InvalidRequestError):
            path = Path(os.path.normpath(start / text))
            if path != folder and (path / "config.json").is_file():
                return parse_name(f"{path}/"), None
    if cached := cached_repository(text):
        return cached
    with suppress(InvalidRequestError):
        name = parse_name(text)
        # The hub may not name our files.
        if not (name.tag or name.is_ollama) and (folder or not name.is_path):
            return name, config.revision
    raise BadModelError(
        f"{adapter.label} is an adapter, and {text[:200]!r} doesn't name a base model that can be "
        f"found. Set base_model_name_or_path in {ADAPTER_CONFIG} to its org/repo or its folder."
    )


def cached_repository(path: str) -> tuple[ModelName, str] | None:
    """The repository and commit that a folder of the Hugging Face cache is a copy of."""
    with suppress(InvalidRequestError):
        if match := _SNAPSHOT.fullmatch(path):
            return parse_name(f"{match[1]}/{match[2]}"), match[3]
    return None
