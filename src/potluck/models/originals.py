"""A model's original files, without the store: a folder, or one commit of a repository."""

from contextlib import ExitStack, closing
from pathlib import Path

from msgspec import Struct

from potluck.core.errors import ModelNotFoundError, UnavailableError
from potluck.models import local
from potluck.models.ancestry import base_of
from potluck.models.convert.adapter_config import ADAPTER_CONFIG, is_adapter
from potluck.models.files import Files
from potluck.models.folder import Folder
from potluck.models.hub.client import HubClient, HubSettings
from potluck.models.hub.repository import HubFiles, list_files, newest_commit
from potluck.models.inspection import Original, convertible_files
from potluck.models.manifest import REVISION
from potluck.models.names import ModelName


class Originals(Struct, frozen=True):
    """What it opens can be read until `stack` closes."""

    hub: HubSettings
    stack: ExitStack

    def open(self, name: ModelName, revision: str | None = None) -> Original:
        """A repository's `revision` is by default the cache's, or else the hub's newest."""
        if not name.is_path:
            return self._repository(name, revision)
        if not (local.exists(name) and Path(name.source).is_dir()):
            raise ModelNotFoundError(
                f"There is no folder {name.source} on this machine. Check the path."
            )
        folder = Folder(Path(name.source))
        return Original(name, local.stamp(folder.path, convertible_files(folder.sizes())), folder)

    def base_of(self, adapter: Files) -> Original | None:
        """None if the files are not an adapter's."""
        if not is_adapter(adapter.sizes()):
            return None
        name, revision = base_of(adapter, adapter.path if isinstance(adapter, Folder) else None)
        try:
            return self.open(name, revision)
        except (ModelNotFoundError, UnavailableError) as error:
            raise type(error)(
                f"{adapter.label} is an adapter, and needs the model that base_model_name_or_path "
                f"in its {ADAPTER_CONFIG} names. {error}"
            ) from error

    def _repository(self, name: ModelName, revision: str | None) -> Original:
        cache = local.HubCache(self.hub.cache)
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
        return Original(name, commit, self.stack.enter_context(closing(files)), is_main)
