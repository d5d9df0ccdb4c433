"""Turns a model's name into a manifest."""

import logging
from contextlib import ExitStack, closing, suppress

from msgspec.structs import replace

from potluck.core.errors import BadModelError, ModelNotFoundError, PotluckError, UnavailableError
from potluck.models import sources
from potluck.models.convert.adapter import is_adapter
from potluck.models.files import Files, Folder
from potluck.models.hub.client import HubClient, HubSettings
from potluck.models.hub.repository import HubCache, HubFiles, gguf_advice, list_files, newest_commit
from potluck.models.inspection import Variant, drafters_beside, inspect, key_of, select_variant
from potluck.models.manifest import Manifest, model_key
from potluck.models.names import ModelName, is_gguf, parse_name
from potluck.models.projectors import inspect_projector, projector_file
from potluck.models.sources import SourceOpener
from potluck.models.store.local_model import has_changed
from potluck.models.store.peers import PeerClient
from potluck.models.store.protocol import FindRequest, FoundModel
from potluck.models.store.store import Entry, Store

log = logging.getLogger(__name__)


class Resolver:
    """Looks for a model in this store, on other members, on disk and on the hub.

    Members agree on a revision because a name means what the cluster already has; only `refresh`
    or an unknown name asks the hub. A path means what is on disk now, here or on a member.
    """

    def __init__(self, store: Store, peers: PeerClient, hub: HubSettings) -> None:
        self._store = store
        self._peers = peers
        self._hub = hub
        self._cache = HubCache(hub.cache)

    def resolve(self, name: ModelName, *, download: bool, refresh: bool) -> Manifest:
        if not download or name.is_ollama:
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
            manifest = self._from_repository(name, refresh)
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
            entry = next((e for e in self._store.entries() if e.matches(name)), None)
        elif name.is_path and sources.looks_like_model(name):
            entry = self._store.entry(self._from_our_disk(name).key)
        else:
            entry = None
        return FoundModel(entry.key, entry.listed, entry.added_at) if entry else None

    def from_any_disk(self, name: ModelName) -> Manifest | None:
        if sources.exists(name):
            return self._from_our_disk(name)
        found = self._peers.find(FindRequest(str(name), on_disk=True))
        return self._first_match(name, [model.key for model in found])

    def _from_cluster(self, name: ModelName, *, listed: bool) -> Manifest | None:
        """Prefers listed models, ours first. Without `listed`, it takes any other as well."""
        ours = [e for e in self._store.entries() if e.matches(name)]
        manifest = self._first_match(name, [entry.key for entry in ours if entry.listed])
        if manifest is None:
            theirs = self._peers.find(FindRequest(str(name), on_disk=False))
            keys = [model.key for model in theirs if model.listed]
            if not listed:
                keys += [entry.key for entry in ours] + [model.key for model in theirs]
            manifest = self._first_match(name, keys)
        return manifest

    def _first_match(self, name: ModelName, keys: list[str]) -> Manifest | None:
        for key in dict.fromkeys(keys):
            with suppress(ModelNotFoundError, BadModelError, UnavailableError):
                manifest = self.manifest(key)
                if manifest.origin.identity == name.identity and name.tag in manifest.tags:
                    return manifest
        return None

    def _from_our_disk(self, name: ModelName) -> Manifest:
        model = sources.examine(name)
        files = Folder(model.folder)
        entry = self._entry(name, model.revision, model.variant, files)
        known = self._store.manifest(entry.key) if entry and entry.folder else None
        return self._add(name, model.revision, model.variant, files, known)

    def _from_repository(self, name: ModelName, refresh: bool) -> Manifest:
        if not refresh and (known := self._from_cluster(name, listed=False)):
            return known
        with closing(HubClient(self._hub, name.source)) as client:
            try:
                commit = newest_commit(client)
                sizes = list_files(client, commit)
            except (UnavailableError, ModelNotFoundError):
                known = self._from_cluster(name, listed=False) if refresh else None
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
        try:
            projector = self._projector(name, manifest, variant, files)
        except (BadModelError, ModelNotFoundError) as error:
            log.warning("%s can't see pictures. %s", name, error)
            projector = None
        manifest = replace(manifest, projector=projector)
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
        if known and not name.is_path:  # A commit never changes, and the cache may lack the file.
            return known
        if not variant.parts:
            return None
        file = projector_file(variant.parts[0], files.sizes(), own_repository=not name.is_path)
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
