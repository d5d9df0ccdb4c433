"""Turns a model's name into a manifest."""

from contextlib import ExitStack, closing, suppress
from pathlib import Path

from msgspec.structs import replace

from potluck.core.errors import BadModelError, ModelNotFoundError, PotluckError, UnavailableError
from potluck.models import sources
from potluck.models.convert.adapter import is_adapter
from potluck.models.files import Files, Folder
from potluck.models.hub.client import HubClient, HubSettings, RegistryClient
from potluck.models.hub.repository import HubCache, HubFiles, gguf_advice, list_files, newest_commit
from potluck.models.inspection import (
    Variant,
    drafters_beside,
    files_of,
    inspect,
    key_of,
    select_variant,
)
from potluck.models.manifest import Manifest, model_key
from potluck.models.names import ModelName, is_gguf, parse_name
from potluck.models.ollama import Image, fetch_image, inspect_image
from potluck.models.projectors import (
    converted_projector,
    inspect_projector,
    optional_projector,
    projector_file,
)
from potluck.models.sources import SourceOpener
from potluck.models.store.local_model import has_changed
from potluck.models.store.peers import PeerClient
from potluck.models.store.protocol import FindRequest, FoundModel
from potluck.models.store.store import Entry, Store


class Resolver:
    """Looks for a model in this store, on other members, on disk, and on the hub or registry.

    Members agree on a revision because a name means what the cluster already has; only `refresh`
    or an unknown name asks the hub. A path means what is on disk now, here or on a member.
    """

    def __init__(self, store: Store, peers: PeerClient, hub: HubSettings) -> None:
        self._store = store
        self._peers = peers
        self._hub = hub
        self._cache = HubCache(hub.cache)

    def resolve(self, name: ModelName, *, download: bool, refresh: bool) -> Manifest:
        if not download:
            manifest = self._from_cluster(name, listed=True)
            if manifest is None:
                spelt = f'"{name}"' if " " in name.source else name
                raise ModelNotFoundError(
                    f"{name} is not on this cluster. Get it with: potluck pull {spelt}"
                )
            if name.is_path:
                manifest = self.from_any_disk(name) or manifest
        elif name.is_path:
            manifest = self.from_any_disk(name) or self._from_cluster(name, listed=True)
            if manifest is None:
                raise ModelNotFoundError(
                    f"There is no model at {name.source} on any member in reach. Check the path."
                )
        else:
            known = self._from_cluster(name, listed=False)
            if known and known.local:  # Once its files have gone, its name is free for a hub's.
                known = self._from_cluster(name, listed=True)
            if known and (known.local or not refresh):
                manifest = known
            elif name.is_ollama:
                manifest = self._from_registry(name, known)
            else:
                manifest = self._from_repository(name, known, refresh)
        return replace(manifest, name=str(name))

    def manifest(self, key: str) -> Manifest:
        manifest = self._store.manifest(key)
        if manifest is None:
            manifest = self._peers.manifest(key)
            self._store.add(manifest)
        return manifest

    def find(self, request: FindRequest) -> FoundModel | None:
        """Answers another member's request, from this machine alone."""
        name = parse_name(request.name)
        if not request.on_disk:
            ours = self._ours(name)
            # A found model that is newer than a listed one may have taken its place on the disk.
            if ours and (name.is_ollama or self._is_local(ours[0].key)):
                return max(ours, key=_recency)
            return ours[0] if ours else None
        if name.is_path and sources.looks_like_model(name):
            entry = self._store.entry(self._from_our_disk(name).key)
            return FoundModel(entry.key, entry.listed, entry.added_at) if entry else None
        return None

    def add_folder(self, name: ModelName, folder: Path, variant: Variant) -> Manifest:
        """Reads a model from our disk. `name` is its path, or the name that it was found under."""
        files = Folder(folder)
        revision = sources.fingerprint(folder, files_of(variant, files.sizes()))
        entry = self._entry(name, revision, variant, files)
        is_known = entry and entry.folder == str(folder) and entry.tags == variant.tags
        known = self._store.manifest(entry.key) if entry and is_known else None
        return self._add(name, revision, variant, files, known)

    def add_cached(self, name: ModelName, commit: str, sizes: dict[str, int]) -> Manifest:
        with closing(HubClient(self._hub, name.source)) as client:
            return self._from_commit(name, client, commit, sizes, select_variant(name, sizes))

    def add_image(
        self, name: ModelName, image: Image, blobs: Files, *, local: bool = False
    ) -> Manifest:
        folder = blobs.path if isinstance(blobs, Folder) else None
        entry = self._store.entry(image.key(name))
        is_known = entry and (folder is None or entry.folder == str(folder))
        manifest = self._store.manifest(entry.key) if entry and is_known else None
        if manifest is None or (manifest.projector and manifest.projector.key not in self._store):
            manifest = inspect_image(name, image, blobs)
            self._store.add(manifest := _as_local(manifest) if local else manifest, folder)
        return manifest

    def from_any_disk(self, name: ModelName) -> Manifest | None:
        if sources.exists(name):
            return self._from_our_disk(name)
        found = self._peers.find(FindRequest(str(name), on_disk=True))
        return self._first_match(name, [model.key for model in found])

    def _from_cluster(self, name: ModelName, *, listed: bool) -> Manifest | None:
        """Prefers listed models, then found ones, ours first. Without `listed`, any will do.

        Of a model that another program or the user keeps, the newest on any member is taken.
        """
        ours = self._ours(name)
        manifest = self._first_match(name, [model.key for model in ours if model.listed])
        if manifest and not (manifest.local or name.is_ollama):
            return manifest
        every = [*ours, *self._peers.find(FindRequest(str(name), on_disk=False))]
        every = [model for model in every if model.listed or model.found or not listed]
        every.sort(key=lambda model: (not model.listed, not (model.listed or model.found)))
        manifest = self._first_match(name, [model.key for model in every])
        if manifest and (manifest.local or name.is_ollama):
            return self._first_match(name, [m.key for m in sorted(every, key=_recency)[::-1]])
        return manifest

    def _ours(self, name: ModelName) -> list[FoundModel]:
        entries, found = self._store.named(), self._store.found
        return [
            FoundModel(e.key, e.listed, e.added_at, e.key in found)
            for e in entries
            if e.matches(name)
        ]

    def _is_local(self, key: str) -> bool:
        manifest = self._store.manifest(key)
        return bool(manifest and manifest.local)

    def _first_match(self, name: ModelName, keys: list[str]) -> Manifest | None:
        for key in dict.fromkeys(keys):
            with suppress(ModelNotFoundError, BadModelError, UnavailableError):
                manifest = self.manifest(key)
                if manifest.origin.identity == name.identity and name.tag in manifest.tags:
                    return manifest
        return None

    def _from_our_disk(self, name: ModelName) -> Manifest:
        model = sources.examine(name)
        return self.add_folder(name, model.folder, model.variant)

    def _from_registry(self, name: ModelName, known: Manifest | None) -> Manifest:
        with closing(RegistryClient(self._hub, name)) as client:
            try:
                image = fetch_image(client, name)
            except (UnavailableError, ModelNotFoundError):
                if known:
                    return known
                raise
            with closing(HubFiles(client, "", image.sizes(), {})) as blobs:
                return self.add_image(name, image, blobs)

    def _from_repository(self, name: ModelName, known: Manifest | None, refresh: bool) -> Manifest:
        with closing(HubClient(self._hub, name.source)) as client:
            try:
                commit = newest_commit(client)
                sizes = list_files(client, commit)
            except (UnavailableError, ModelNotFoundError):
                if known := known or self._from_cache(name, client, None):
                    return known
                raise
            try:
                return self._from_listing(name, client, commit, sizes, refresh)
            except BadModelError as error:
                if any(map(is_gguf, sizes)) or is_adapter(sizes):
                    raise
                raise BadModelError(f"{error} {gguf_advice(client)}") from error

    def _from_listing(
        self, name: ModelName, client: HubClient, commit: str, sizes: dict[str, int], refresh: bool
    ) -> Manifest:
        variant = select_variant(name, sizes)
        # A commit that only edits the model card is no reason to download the weights again.
        may_be_older = not refresh and self._cache.main_commit(name.source) != commit
        if may_be_older and (known := self._from_cache(name, client, variant)):
            return known
        return self._from_commit(name, client, commit, sizes, variant)

    def _from_cache(
        self, name: ModelName, client: HubClient, wanted: Variant | None
    ) -> Manifest | None:
        commit = self._cache.main_commit(name.source)
        if commit is not None:
            sizes = self._cache.sizes(name.source, commit)
            with suppress(PotluckError):
                variant = select_variant(name, sizes)
                if wanted is None or (variant.quant, variant.parts) == (wanted.quant, wanted.parts):
                    return self._from_commit(name, client, commit, sizes, wanted or variant)
        return None

    def _from_commit(
        self,
        name: ModelName,
        client: HubClient,
        commit: str,
        sizes: dict[str, int],
        variant: Variant,
    ) -> Manifest:
        cached = self._cache.paths(name.source, commit, sizes)
        with closing(HubFiles(client, commit, sizes, cached)) as files:
            entry = self._entry(name, commit, variant, files)
            known = self._store.manifest(entry.key) if entry else None
            known = known if known and name.tag in known.tags else None
            return self._add(name, commit, variant, files, known)

    def _add(
        self, name: ModelName, revision: str, variant: Variant, files: Files, known: Manifest | None
    ) -> Manifest:
        """Stores the model with what is beside it now. `known` saves reading its header again."""
        manifest = known or self._inspect(name, revision, variant, files)
        projector = None
        with optional_projector(name):
            projector = self._projector(name, manifest, variant, files)
        manifest = replace(manifest, projector=projector)
        if isinstance(files, Folder) and not name.is_path:
            manifest = _as_local(manifest)
            projector = manifest.projector
        if (
            not known
            or projector != known.projector
            or (projector and projector.key not in self._store)
        ):
            self._store.add(manifest, files.path if isinstance(files, Folder) else None)
        return replace(manifest, drafters=drafters_beside(name, variant, files.sizes()))

    def _projector(
        self, name: ModelName, model: Manifest, variant: Variant, files: Files
    ) -> Manifest | None:
        name, known, revision = replace(name, tag=""), model.projector, model.revision
        if known and not isinstance(
            files, Folder
        ):  # A commit never changes, and the cache may lack the file.
            return known
        if not variant.parts:
            if known or model.base:
                return known
            return converted_projector(name, model, files)
        own_repository = not (name.is_path or name.is_ollama)
        file = projector_file(variant.parts[0], files.sizes(), own_repository=own_repository)
        if file is None:
            return None
        if isinstance(files, Folder):
            revision = sources.fingerprint(files.path, [file])
        if known and known.key == model_key(name, revision, file, converted=False):
            return known
        return inspect_projector(name, revision, file, files)

    def _entry(
        self, name: ModelName, revision: str, variant: Variant, files: Files
    ) -> Entry | None:
        if variant.parts or not is_adapter(files.sizes()):
            return self._store.entry(key_of(name, revision, variant))
        # An adapter stays with the commit of its base that it was first used with.
        same = (
            e for e in self._store.entries() if e.key == key_of(name, revision, variant, e.base)
        )
        return next((entry for entry in same if entry.base and not has_changed(entry)), None)

    def _inspect(self, name: ModelName, revision: str, variant: Variant, files: Files) -> Manifest:
        with ExitStack() as stack:
            base = None if variant.parts else SourceOpener(self._hub, stack).base_of(files)
            return inspect(name, revision, variant, files, base)


def _recency(model: FoundModel) -> tuple[bool, float]:
    return model.listed or model.found, model.added_at


def _as_local(manifest: Manifest) -> Manifest:
    projector = manifest.projector and replace(manifest.projector, local=True)
    return replace(manifest, local=True, projector=projector)
