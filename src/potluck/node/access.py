"""The node as the API sees it: which paths a caller may name, and what only its owner may do.

Only jobs, load, pull and plan ever open a new path. Other routes find models by the names in the
stores. A refusal depends on nothing outside the allowed folders, so it tells nothing about them.
"""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path

from potluck.api.auth import CALLER, Caller
from potluck.core.administration import ConfigView, LogView, Value
from potluck.core.aliases import is_short, without_latest
from potluck.core.errors import ForbiddenError
from potluck.core.jobs import JobSpec, JobView
from potluck.core.plan import LoadOptions
from potluck.core.views import ProgressEvent, ProposalView
from potluck.models.names import parse_name
from potluck.models.sources import is_within
from potluck.node.administration import Administration
from potluck.node.configuration import Configuration
from potluck.node.home import Home
from potluck.node.node import Node
from potluck.node.protocol import Change, LogQuery
from potluck.node.settings import Settings, with_secret
from potluck.planner.cluster_file import ClusterFile
from potluck.threads import in_thread


class GuardedNode(Node):
    """A node that checks who is calling before it opens a path or gives out a secret."""

    def __init__(self, settings: Settings, flags: Mapping[str, object], home: Home) -> None:
        """`flags` are those of `potluck up` that went into `settings`."""
        joining, secret = with_secret(settings)
        super().__init__(joining, home, secret)
        self._given = settings
        self._configuration = Configuration(home, flags)
        self._keyless = not settings.api_key
        self._folders = [Path(text).expanduser().absolute() for text in settings.model_dir]

    async def start(self) -> None:
        await super().start()
        await in_thread(self._configuration.remember_flags)
        self._administration = Administration(
            self._mesh, self._sync, self._configuration, self._given, self._reconfigure
        )

    async def config(self, node: str | None) -> ConfigView:
        return await self._administration.config(node, None, owner=CALLER.get().owner)

    async def configure(self, node: str | None, key: str, value: Value) -> ConfigView:
        return await self._administration.config(node, Change(key, value), owner=CALLER.get().owner)

    async def logs(self, node: str | None, after_us: int, lines: int) -> LogView:
        return await self._administration.logs(node, LogQuery(after_us, lines))

    def load(self, model: str, options: LoadOptions | None) -> AsyncGenerator[ProgressEvent]:
        return self._checked(CALLER.get(), model, options, partial(super().load, model, options))

    def pull(self, model: str) -> AsyncGenerator[ProgressEvent]:
        return self._checked(CALLER.get(), model, None, partial(super().pull, model))

    async def plan(
        self, model: str, options: LoadOptions, cluster_file: ClusterFile | None
    ) -> ProposalView:
        await self._check(CALLER.get(), model, options)
        return await super().plan(model, options, cluster_file)

    def invitation(self) -> str:
        if not self._owner_asks():
            raise ForbiddenError(
                "The invitation holds the cluster's secret, so only a node's owner gets it. Run "
                "`potluck invite` on any member, as the user that runs Potluck there."
            )
        return super().invitation()

    async def rotate(self, keep: Sequence[str]) -> dict[str, str]:
        if not self._owner_asks():
            raise ForbiddenError(
                "Only a node's owner can change the secret. Run `potluck invite --rotate` on its "
                "machine, as the user and with the POTLUCK_HOME that the node has."
            )
        return await in_thread(lambda: self._mesh.rotate(keep))

    def home(self) -> Path:
        if not CALLER.get().local:
            raise ForbiddenError("Only programs on a node's own machine are told its home.")
        return self._home.path

    async def submit(self, spec: JobSpec) -> JobView:
        if not CALLER.get().owner:
            raise ForbiddenError(
                "A job uses a node's files and can run code, so only the node's owner may start "
                "one. Run the command on that machine, as the user that runs Potluck there."
            )
        return await super().submit(spec)

    def _owner_asks(self) -> bool:
        """A key means that others call, and behind a proxy they too can seem to be local."""
        caller = CALLER.get()
        return caller.owner or (caller.local and self._keyless)

    async def _checked(
        self,
        caller: Caller,
        model: str,
        options: LoadOptions | None,
        start: Callable[[], AsyncGenerator[ProgressEvent]],
    ) -> AsyncGenerator[ProgressEvent]:
        await self._check(caller, model, options)
        async with aclosing(start()) as events:
            async for event in events:
                yield event

    async def _check(self, caller: Caller, model: str, options: LoadOptions | None) -> None:
        trusting = self._keyless and not self._folders
        if caller.owner or (trusting and caller.local and caller.managing):
            return
        draft = options.draft if options else None
        known = {view.name for view in self.models()}  # The owner has let these in already.
        # A short name leads only to a model that a member lists.
        given = (without_latest(text) for text in (model, draft) if text and not is_short(text))
        for name in map(parse_name, given):
            if not name.is_path or str(name) in known:
                continue
            if not await in_thread(partial(is_within, Path(name.source), self._folders)):
                raise ForbiddenError(
                    f"{name.source} is outside the folders that this node's owner allows, or links "
                    "to a file that is. Start the node with --model-dir and that folder, or run "
                    "the potluck command on its machine, as its user."
                )
