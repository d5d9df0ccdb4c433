"""Reading and changing any member's settings, and reading its log, from this node.

The node that is changed makes every check. It takes a request from the mesh to be a stranger's.
"""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from potluck.cluster.state import Deployment
from potluck.control.members import member_named
from potluck.control.state_sync import StateSync
from potluck.core.administration import ConfigView, LogView, Value
from potluck.core.errors import BusyError, InvalidRequestError
from potluck.core.hardware import RAM
from potluck.core.memory import HELPER_BYTES, NODE_BYTES
from potluck.core.units import format_size
from potluck.mesh.mesh import Mesh
from potluck.node.configuration import SHARED, Configuration, setting_key
from potluck.node.logs import RECENT
from potluck.node.protocol import CONFIG, LOGS, Change, LogQuery
from potluck.node.settings import SETTINGS, Settings
from potluck.threads import in_thread

_LIVE = (*SHARED, "allow-code")

log = logging.getLogger(__name__)


class Administration:
    """Serves this node's settings and log, and asks other members for theirs."""

    def __init__(
        self,
        mesh: Mesh,
        sync: StateSync,
        configuration: Configuration,
        running: Settings,
        apply: Callable[[Settings], Awaitable[None]],
    ) -> None:
        """`apply` makes the node run with other values of the settings that need no restart."""
        self._mesh = mesh
        self._sync = sync
        self._configuration = configuration
        self._apply = apply
        self._running = running
        self._changing = asyncio.Lock()
        sync.watchers.append(lambda now: mesh.rename({id: m.name for id, m in now.members.items()}))
        mesh.serve(CONFIG, partial(self._configure, owner=False))
        mesh.serve_blocking(LOGS, self._log)

    async def config(self, node: str | None, change: Change | None, *, owner: bool) -> ConfigView:
        if (id := self._id(node)) == self._mesh.id:
            return await self._configure(change, owner=owner)
        view = await self._mesh.ask(id, CONFIG, change)
        if change:
            await self._sync.poll()  # The caller's next command may use the new name.
        return view

    async def logs(self, node: str | None, query: LogQuery) -> LogView:
        return await self._mesh.ask(self._id(node), LOGS, query)

    def _id(self, node: str | None) -> str:
        return self._mesh.id if node is None else member_named(self._sync.cluster, node)

    def _log(self, query: LogQuery) -> LogView:
        return LogView(self._mesh.id, *RECENT.read(query.after_us, query.lines))

    async def _configure(self, change: Change | None, *, owner: bool) -> ConfigView:
        async with self._changing:
            if change:
                await self._change(setting_key(change.key), change.value, owner=owner)
            views = await in_thread(partial(self._configuration.views, self._running, owner=owner))
        return ConfigView(self._sync.cluster.names()[self._mesh.id], views)

    async def _change(self, key: str, value: Value, *, owner: bool) -> None:
        change = partial(self._configuration.change, key, value, owner=owner)
        field, before = SETTINGS[key].name, self._running
        value = getattr(await in_thread(partial(change, save=False)), field)
        after = replace(before, **{field: value}) if key in _LIVE else before
        self._check(before, after)
        await in_thread(change)
        who = "this machine's owner" if owner else "another member or an API caller"
        to = f" to {'its default' if value is None else value}" if key in _LIVE else ""
        log.info("The setting %s was changed%s by %s.", key, to, who)
        self._running = after
        if after != before:
            await self._apply(after)
        if after.name != before.name:
            cluster, id = self._sync.cluster, self._mesh.id
            version = cluster.next_version(id)
            renamed = (
                _renamed(d, id, before.name, after.name) for d in cluster.deployments.values()
            )
            self._sync.apply([replace(d, version=version) for d in renamed if d])

    def _check(self, before: Settings, after: Settings) -> None:
        members = dict(self._sync.cluster.members)
        own = members.pop(self._mesh.id)
        taken = {member.name.casefold() for member in members.values()}
        if after.name != before.name and after.name.casefold() in taken:
            raise InvalidRequestError(
                f"Another member is called {after.name}. Choose another name."
            )
        workers = sum(map(Counter, own.reserved.values()), Counter[str]())
        if workers and after.memory != before.memory:
            least = max((workers + Counter({RAM: NODE_BYTES + HELPER_BYTES})).values())
            if (after.memory_bytes or least) < least:
                raise BusyError(
                    f"With its jobs' workers, {own.name} takes {format_size(least)}. Choose a "
                    "higher cap, or first run `potluck pause` or `potluck jobs cancel`."
                )


def _renamed(deployment: Deployment, id: str, old: str, new: str) -> Deployment | None:
    """With the node's new name in its placements and its --split, if either has the old one."""
    entry = re.compile(rf"^\s*{re.escape(old)}(?=\s*([:=]|$))", re.IGNORECASE)
    constraints = deployment.options.constraints
    split = constraints.split and tuple(entry.sub(lambda _: new, e) for e in constraints.split)
    placements = tuple(
        replace(
            each,
            names=tuple(
                new if stage.node == id else name
                for stage, name in zip(each.plan.stages, each.names, strict=True)
            ),
        )
        for each in deployment.placements
    )
    options = replace(deployment.options, constraints=replace(constraints, split=split))
    renamed = replace(deployment, options=options, placements=placements)
    return renamed if deployment.wanted and renamed != deployment else None
