"""Finds the models in other programs' folders and in --model-dir, which are then used in place.

Looking costs only listings and `stat`. A model's header is read once, into an unlisted manifest.
Which models are found is not stored, so one that has gone, or is no longer looked for, is no
longer shown.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from potluck.core.errors import DECODE_ERRORS, DiskError, PotluckError
from potluck.models import sources
from potluck.models.convert import DEFAULT_QUANT
from potluck.models.convert.adapter import is_adapter
from potluck.models.files import Folder, size_of
from potluck.models.hub.repository import HubCache
from potluck.models.inspection import Variant, files_of, gguf_variants, is_projector
from potluck.models.manifest import Manifest
from potluck.models.names import (
    OLLAMA_HOST,
    PART,
    ModelName,
    is_relative_file,
    is_repository,
    parse_name,
)
from potluck.models.ollama import MAX_TEXT_BYTES, Image
from potluck.models.resolver import Resolver
from potluck.models.store.store import Found, Store

MAX_FOUND = 200  # Each is in every report that the node sends.
_OLLAMA_SERVICE = "/usr/share/ollama/.ollama/models"  # Its service on Linux keeps them there.
_MAX_DEPTH = 4
_MAX_FOLDERS = 2000  # Under one folder, which may be a whole home.

log = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    """What may be a model, before any header is read."""

    name: ModelName
    file: Path  # It dates the model.
    state: Hashable  # It changes when the files do.
    read: Callable[[], Manifest]


class Scanner:
    """Keeps the store's `found` in line with the disk. Its resolver never uses the network."""

    def __init__(self, store: Store, resolver: Resolver, cache: HubCache) -> None:
        self._store = store
        self._resolver = resolver
        self._cache = cache
        self._lock = threading.Lock()
        self._keys: dict[Hashable, tuple[str, ...]] = {}  # Empty for what is no model.

    def run(self, folders: Sequence[Path], usual: bool, changed: Callable[[], None]) -> None:
        """Where two models have one name, the first is taken."""
        with self._lock:
            before, known = self._store.found, self._keys
            found: dict[str, Found] = {}
            names: set[tuple[str, str]] = set()
            self._keys = {}
            for name, file, state, read in self._candidates(folders, usual):
                if (name.identity, name.tag) in names or len(names) >= MAX_FOUND:
                    continue
                keys = known.get((name, state))
                if is_new := keys is None or not all(key in self._store for key in keys):
                    try:
                        keys = _keys_of(name, read)
                    except DiskError as error:  # It may pass, so the next scan tries again.
                        log.warning("%s isn't listed. %s", name, error)
                        continue
                self._keys[name, state] = keys = keys or ()
                if keys:
                    names.add((name.identity, name.tag))
                    found |= dict.fromkeys(keys, Found(str(name), _changed_at(file)))
                if keys and is_new:  # Or reading the next one could evict it.
                    self._store.found = self._store.found | found
            self._store.found = found
        if found != before or self._keys != known:
            changed()

    def _candidates(self, folders: Sequence[Path], usual: bool) -> Iterator[_Candidate]:
        for root in [*(ollama_folders() if usual else ()), *folders]:
            yield from self._in_ollama(root, confined=root in folders)
        if usual or self._cache.root in folders:
            yield from self._in_hub_cache()
        for root in lm_studio_folders() if usual else ():
            for folder in _walk(root):
                if is_repository(repository := folder.relative_to(root).as_posix()):
                    yield from self._in_folder(folder, repository, {})
        stems: dict[str, str] = {}
        for root in folders:
            for folder in _walk(root):
                snapshot = sources.cached_repository(str(folder))
                for each in self._in_folder(
                    folder, snapshot[0].source if snapshot else None, stems
                ):
                    path = each.file if each.file.suffix.lower() == ".gguf" else folder
                    if sources.is_within(path, folders):
                        yield each

    def _in_ollama(self, root: Path, *, confined: bool) -> Iterator[_Candidate]:
        blobs = root / "blobs"
        for file in _glob(root, "manifests/*/*/*/*"):
            host, user, model, tag = file.parts[-4:]
            with suppress(OSError, PotluckError, *DECODE_ERRORS):
                if not file.is_file() or size_of(file) > MAX_TEXT_BYTES:
                    continue
                if host in ("hf.co", "huggingface.co"):
                    name = parse_name(f"{user}/{model}:{tag}".removesuffix(":latest"))
                else:
                    name = parse_name(f"{OLLAMA_HOST}/{user}/{model}:{tag}")
                image = msgspec.json.decode(file.read_bytes(), type=Image)
                if all(
                    size_of(blobs / blob) == size
                    and (not confined or sources.is_within(blobs / blob, [root]))
                    for blob, size in image.sizes().items()
                ):
                    add = self._resolver.add_image
                    read = partial(add, name, image, Folder(blobs), local=host != OLLAMA_HOST)
                    yield _Candidate(name, file, (root, image), read)

    def _in_hub_cache(self) -> Iterator[_Candidate]:
        for folder in _glob(self._cache.root, "models--*"):
            repo = folder.name.removeprefix("models--").replace("--", "/", 1)
            with suppress(OSError, PotluckError):
                if is_repository(repo) and (commit := self._cache.main_commit(repo)):
                    sizes = self._cache.sizes(repo, commit)
                    for variant in _variants(sizes):
                        name = parse_name(f"{repo}:{variant.tags[0]}" if variant.parts else repo)
                        read = partial(self._resolver.add_cached, name, commit, sizes)
                        yield _Candidate(name, folder, (commit, frozenset(sizes)), read)

    def _in_folder(
        self, folder: Path, repository: str | None, stems: dict[str, str]
    ) -> Iterator[_Candidate]:
        """Without a repository, a model goes by its file's or its folder's name.

        If `stems` has that for another file, the name of the folder above comes first.
        """
        with suppress(PotluckError):
            sizes = Folder(folder).sizes()
            for variant in _variants(sizes):
                file = folder / (variant.parts[0] if variant.parts else "config.json")
                if repository is None:
                    stem = file.stem if variant.parts else folder.name
                    stem = re.sub(f"{PART}$", "", stem)
                    if stems.setdefault(stem.lower(), real := os.path.realpath(file)) != real:
                        stem = f"{(folder if variant.parts else folder.parent).name}-{stem}"
                    text = re.sub(r"[^A-Za-z0-9_.]+", "-", stem).strip("-.")[:80]
                    variant = replace(variant, tags=("",))
                else:
                    text = f"{repository}:{variant.tags[0]}" if variant.parts else repository
                files = [*files_of(variant, sizes), *filter(is_projector, sizes)]
                if not all(map(is_relative_file, files)):
                    continue
                with suppress(PotluckError):
                    name = parse_name(text)
                    read = partial(self._resolver.add_folder, name, folder, variant)
                    yield _Candidate(name, file, (folder, sources.fingerprint(folder, files)), read)


def ollama_folders() -> list[Path]:
    given = os.environ.get("OLLAMA_MODELS", "").strip(" \"'")
    texts = (given, "~/.ollama/models", _OLLAMA_SERVICE)
    return [_expanded(text).absolute() for text in texts if text]


def lm_studio_folders() -> list[Path]:
    """A pointer file may move its home, and its settings may move the models out of that."""
    user = _expanded("~")
    homes, folders = [user / ".lmstudio", user / ".cache" / "lm-studio"], []
    with suppress(OSError, ValueError):
        homes.insert(0, Path((user / ".lmstudio-home-pointer").read_text("utf-8-sig").strip()))
    for home in homes:
        with suppress(OSError, KeyError, TypeError, *DECODE_ERRORS):
            settings = msgspec.json.decode((home / "settings.json").read_text("utf-8-sig"))
            folders.append(Path(settings["downloadsFolder"]))
        folders.append(home / "models")
    return [folder for folder in dict.fromkeys(folders) if folder.is_absolute()]


def _expanded(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:  # A container's user may have no home.
        return Path(text)


def _variants(sizes: Mapping[str, int]) -> list[Variant]:
    weights = any(file.endswith(".safetensors") and "/" not in file for file in sizes)
    if weights and "config.json" in sizes and not is_adapter(sizes):
        return [Variant(DEFAULT_QUANT, ("", DEFAULT_QUANT)), *gguf_variants(sizes, default=False)]
    return gguf_variants(sizes, default=True)


def _keys_of(name: ModelName, read: Callable[[], Manifest]) -> tuple[str, ...]:
    """The model's key and its projector's. These folders also hold models of speech and art."""
    try:
        manifest = read()
    except DiskError:
        raise
    except PotluckError as error:
        log.debug("%s isn't listed. %s", name, error)
        return ()
    if "tokenizer.ggml.model" not in manifest.header.metadata:
        return ()
    return tuple(part.key for part in (manifest, manifest.projector) if part)


def _walk(root: Path) -> Iterator[Path]:
    for text, children, _ in islice(os.walk(root, followlinks=True), _MAX_FOLDERS):
        is_deepest = len(Path(text).relative_to(root).parts) >= _MAX_DEPTH
        children[:] = [] if is_deepest else sorted(c for c in children if not c.startswith("."))
        yield Path(text)


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _changed_at(file: Path) -> float:
    """A copy can keep its original's time of modification, so the inode's counts too."""
    try:
        status = file.stat()
    except OSError:
        return 0.0
    return max(status.st_mtime, status.st_ctime)
