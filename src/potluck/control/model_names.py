"""From a name as a user gives it to the model that it means, under the name that it has here."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from potluck.cluster import describe
from potluck.control.state_sync import StateSync
from potluck.core.errors import ModelNotFoundError, UnavailableError
from potluck.models.library import Library, Manifest
from potluck.models.names import parse_name
from potluck.threads import in_thread


class ModelNames:
    """A model keeps the name under which it first came to the cluster.

    Another letter case, a link to its files, or its default quantisation's tag means that model
    too, and never renames it.
    """

    def __init__(self, library: Library, sync: StateSync, is_local: Callable[[], bool]) -> None:
        """Only a local caller's links are followed, since that shows what is on the disk."""
        self._library = library
        self._sync = sync
        self._is_local = is_local

    async def spelling(self, model: str) -> str:
        """The cluster's spelling of the name, or the canonical one if it knows none like it."""
        name, cluster = parse_name(model), self._sync.cluster
        texts = {d.model.name for d in cluster.deployments.values() if d.wanted}
        texts.update(h.model.name for member in cluster.members.values() for h in member.holdings)
        texts.update(copy.model.name for _, copy in self._sync.roster.absent_copies(cluster))
        if str(name) in texts:
            return str(name)
        same = [each.source for each in map(parse_name, texts) if each.identity == name.identity]
        if not same and name.is_path and self._is_local():
            # A stored link that now leads elsewhere is no name for the files that it leads to.
            paths = await in_thread(self._library.unchanged_paths)
            same = await in_thread(lambda: [p for p in paths if _same_files(p, name.source)])
        return str(replace(name, source=min(same)) if same else name)

    async def resolve(self, model: str, *, download: bool, refresh: bool = False) -> Manifest:
        name = await self.spelling(model)
        try:
            manifest = await in_thread(
                lambda: self._library.resolve(name, download=download, refresh=refresh)
            )
        except ModelNotFoundError:
            if holders := self.absent_copies(name):
                raise UnavailableError(
                    f"{name} is only on {', '.join(sorted({node for node, _ in holders}))}, which "
                    "is away. Start Potluck there, or pull the model to a node that is here."
                ) from None
            raise
        listed = describe.models(self._sync.cluster).get(manifest.key)
        return replace(manifest, name=listed.name) if listed else manifest

    def absent_copies(self, spelling: str) -> set[tuple[str, str]]:
        """The name of each absent member that has the model, with the model's key there."""
        name = parse_name(spelling)
        return {
            (node, copy.model.key)
            for node, copy in self._sync.roster.absent_copies(self._sync.cluster)
            if (held := parse_name(copy.model.name)).identity == name.identity
            and name.tag in (held.tag, copy.quant)
        }


def _same_files(*texts: str) -> bool:
    """A network share isn't looked at, since that would send its host this user's credentials."""
    paths = list(map(Path, texts))
    if not all(path.is_absolute() and not path.drive.startswith("\\\\") for path in paths):
        return False
    try:
        return paths[0].samefile(paths[1])
    except OSError:
        return False
