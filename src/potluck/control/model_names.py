"""From a name as a user gives it to the model that it means, under the name that it has here."""

from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

from msgspec.structs import replace

from potluck.cluster import describe
from potluck.control import short_names
from potluck.control.aliases import Aliases
from potluck.control.state_sync import StateSync
from potluck.core.aliases import Alias, check_alias_name, is_short, without_latest
from potluck.core.errors import InvalidRequestError, ModelNotFoundError, UnavailableError
from potluck.models.catalogue import CATALOGUE
from potluck.models.library import Library, Manifest
from potluck.models.names import parse_name
from potluck.threads import in_thread

_SUGGESTED = [(suggestion.name, "") for suggestion in CATALOGUE]
_MOST_LISTED = 30  # An error lists no more names than this.


class ModelNames:
    """A model keeps the name under which it first came to the cluster.

    Another letter case, a short name, a link to its files, or its default quantisation's tag means
    that model too, and never renames it. Only `target` looks at aliases, so that a name that has
    been through it once is never redirected again.
    """

    def __init__(
        self, library: Library, sync: StateSync, aliases: Aliases, is_local: Callable[[], bool]
    ) -> None:
        """Only a local caller's links are followed, since that shows what is on the disk."""
        self._library = library
        self._sync = sync
        self._aliases = aliases
        self._is_local = is_local

    async def target(self, model: str) -> tuple[str, Alias | None]:
        """The full spelling of what a user named, and the alias if it was one."""
        if alias := self._aliases.get(model):
            return alias.model, alias
        return await self.spelling(model), None

    async def requested(self, model: str) -> tuple[str, Alias | None]:
        """As `target`, for a request. Its client may name another service's model by default."""
        if not is_short(model):
            try:
                parse_name(without_latest(model))
            except InvalidRequestError:
                raise ModelNotFoundError(self._unknown(model)) from None
        return await self.target(model)

    async def target_to_open(self, model: str) -> tuple[str, Alias | None]:
        """As `target`, for a load, pull or plan, which may open a new path.

        A caller's right to a path is checked on the name that it gave. An alias or a short name
        therefore leads only to a path that a member lists, which every caller may use.
        """
        name, alias = await self.target(model)
        name = await self.spelling(name)  # A name from Ollama's library may be a short one too.
        is_given = not is_short(model) and parse_name(model).is_path
        if parse_name(name).is_path and not is_given and name not in self._listed():
            self._refuse_if_away(name)
            raise ModelNotFoundError(
                f"{model} means {name}, which is no longer on this cluster. Pull it by that path."
            )
        return name, alias

    async def set_alias(self, alias: Alias) -> Alias:
        """Its model must be on the cluster. If that is an alias, its defaults are copied."""
        check_alias_name(name := without_latest(alias.name))
        model, base = await self.target(alias.model)
        model = (await self.resolve(model, download=False)).name
        if hidden := [n for n in self._listed() if n.lower() == name.lower() and n != model]:
            raise InvalidRequestError(f"{hidden[0]} is another model's name. Choose a new one.")
        alias = replace(alias.over(base) if base else alias, name=name, model=model)
        await self._aliases.set(alias)
        return alias

    async def spelling(self, model: str) -> str:
        """The cluster's spelling of the name, or the canonical one if it knows none like it."""
        model, cluster = without_latest(model), self._sync.cluster
        here = {(d.model.name, "") for d in cluster.deployments.values() if d.wanted}
        here.update((h.model.name, h.quant) for m in cluster.members.values() for h in m.holdings)
        away = {(c.model.name, c.quant) for _, c in self._sync.roster.absent_copies(cluster)}
        texts = {text for text, _ in here | away}
        may_be_short = is_short(model) and model not in texts
        found = short_names.matches(model, here, away, _SUGGESTED) if may_be_short else []
        if len(found) > 1:
            raise InvalidRequestError(
                f"{model!r} could mean several models. Name one of them: {_joined(found)}."
            )
        try:
            name = parse_name(found[0] if found else model)
        except InvalidRequestError:
            if may_be_short:
                raise ModelNotFoundError(self._unknown(model)) from None
            raise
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
        except ModelNotFoundError as error:
            self._refuse_if_away(name)
            if is_short(name):
                cause = f" {error}" if download else ""
                raise ModelNotFoundError(
                    self._unknown(model, advises=not download) + cause
                ) from None
            raise
        except UnavailableError as error:  # A misspelt short name is looked for in the registry.
            if is_short(name) and name not in self._listed():
                raise UnavailableError(f"{self._unknown(model, advises=False)} {error}") from None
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

    def _listed(self) -> set[str]:
        return {view.name for view in describe.models(self._sync.cluster).values()}

    def _unknown(self, model: str, *, advises: bool = True) -> str:
        names = sorted(self._listed() | {alias.name for alias in self._aliases.all()})
        bases = {name.lower().replace("\\", "/").rpartition("/")[2]: name for name in names}
        typed = model[:200].lower()
        near = [base for base in bases if typed in base] or get_close_matches(typed, bases, 3, 0.75)
        if near:
            guesses = _joined([bases[base] for base in near])
            return f"This cluster has no model {model[:200]!r}. Did you mean {guesses}?"
        if not advises:
            return f"This cluster has no model {model[:200]!r}."
        listing = f" It has: {_joined(names)}." if names else ""
        return f"This cluster has no model {model[:200]!r}.{listing} `potluck pull` gets one."

    def _refuse_if_away(self, name: str) -> None:
        if holders := self.absent_copies(name):
            raise UnavailableError(
                f"{name} is only on {', '.join(sorted({node for node, _ in holders}))}, which "
                "is away. Start Potluck there, or pull the model to a node that is here."
            ) from None


def _joined(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _same_files(*texts: str) -> bool:
    """A network share isn't looked at, since that would send its host this user's credentials."""
    paths = list(map(Path, texts))
    if not all(path.is_absolute() and not path.drive.startswith("\\\\") for path in paths):
        return False
    try:
        return paths[0].samefile(paths[1])
    except OSError:
        return False
