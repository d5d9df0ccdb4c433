"""The cluster's aliases, which every member keeps in its home."""

from pathlib import Path

import msgspec

from potluck.control.protocol import ALIAS_CHANNEL, AliasEntries
from potluck.control.shared_map import SharedMap
from potluck.core.aliases import Alias, without_latest
from potluck.core.errors import InvalidRequestError, ModelNotFoundError
from potluck.disk import Record
from potluck.mesh.mesh import Mesh

ALIASES_VERSION = 1
# Together these keep all aliases within one message, and within what a `Record` reads.
_MAX_ALIASES = 256
_MAX_ALIAS_BYTES = 32 << 10


class Aliases:
    """Finds an alias in any letter case, with or without `:latest`."""

    def __init__(self, mesh: Mesh, home: Path) -> None:
        file = Record(home / "aliases.json", AliasEntries, ALIASES_VERSION)
        self._map = SharedMap(mesh, ALIAS_CHANNEL, AliasEntries, file)

    async def restore(self) -> None:
        await self._map.restore()

    def get(self, name: str) -> Alias | None:
        return self._map.get(_key(name))

    def all(self) -> list[Alias]:
        return [alias for _, alias in self._map.items()]

    async def set(self, alias: Alias) -> None:
        try:
            size = len(msgspec.json.encode(alias))
        except UnicodeError:
            raise InvalidRequestError("The system prompt isn't valid text. Use UTF-8.") from None
        if size > _MAX_ALIAS_BYTES:
            raise InvalidRequestError(
                f"An alias holds at most {_MAX_ALIAS_BYTES >> 10} KiB. Shorten its system prompt."
            )
        if not self.get(alias.name) and len(self.all()) >= _MAX_ALIASES:
            raise InvalidRequestError(
                f"A cluster has at most {_MAX_ALIASES} aliases. Remove one with "
                "`potluck alias NAME --remove`."
            )
        self._map.set(_key(alias.name), alias)
        await self._map.save()

    async def remove(self, name: str) -> None:
        if not self.get(name):
            raise ModelNotFoundError(
                f"There is no alias {name[:200]!r}. `potluck alias` lists those that there are."
            )
        self._map.set(_key(name), None)
        await self._map.save()


def _key(name: str) -> str:
    return without_latest(name).lower()
