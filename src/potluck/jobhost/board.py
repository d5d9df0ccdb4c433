"""Every member's jobs, as this node knows them.

Views stay out of members' reports, which are repeated. A member sends one when it changes, and all
of its own to a newcomer, so jobs add nothing to an idle cluster's traffic.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from potluck.cluster.state import Cluster
from potluck.core.errors import UnavailableError
from potluck.core.jobs import JobView
from potluck.mesh.mesh import Mesh
from potluck.stage import protocol
from potluck.threads import on_loop

_PROGRESS_EVERY_S = 3.0
_POINTS = 100


class _News(Struct, frozen=True):
    ids: list[str]  # All of the sender's.
    changed: list[JobView]


def brief(view: JobView) -> JobView:
    return replace(view, status=view.status.thinned(_POINTS))


class Board:
    def __init__(self, mesh: Mesh, own: Callable[[], list[JobView]]) -> None:
        self._mesh = mesh
        self._own = own
        self._loop = asyncio.get_running_loop()
        self._heard: dict[str, dict[str, JobView]] = {}  # By member and job.
        self._told: dict[str, JobView] = {}
        self._bonds: dict[str, int | None] = {}
        self._timer: asyncio.TimerHandle | None = None
        mesh.on("jobs", self._receive)

    def others(self) -> dict[str, tuple[str, JobView]]:
        """By id, each with the member that leads it."""
        return {
            id: (member, view)
            for member, views in self._heard.items()
            if self._mesh.bond(member)
            for id, view in views.items()
        }

    def changed(self) -> None:
        told = {id: view.state for id, view in self._told.items()}
        if told != {view.id: view.state for view in self._own()}:
            self._tell()
        elif self._timer is None:
            self._timer = self._loop.call_later(_PROGRESS_EVERY_S, self._tell)

    def follow(self, cluster: Cluster) -> None:
        bonds = {id: self._mesh.bond(id) for id in cluster.members if id != self._mesh.id}
        newcomers = [id for id, bond in bonds.items() if bond != self._bonds.get(id)]
        self._bonds = bonds
        self._send(newcomers, list(self._told.values()))

    def _tell(self) -> None:
        if self._timer:
            self._timer.cancel()
        told, self._timer = self._told, None
        self._told = {view.id: view for view in self._own()}
        changed = [view for id, view in self._told.items() if view != told.get(id)]
        if changed or told.keys() != self._told.keys():
            self._send(list(self._bonds), changed)

    def _send(self, members: list[str], views: list[JobView]) -> None:
        if members:
            body = protocol.encode(_News(list(self._told), list(map(brief, views))))
            for member in members:
                with contextlib.suppress(UnavailableError):
                    self._mesh.send(member, "jobs", body)

    def _receive(self, sender: str, payload: bytes) -> None:
        news = msgspec.msgpack.decode(payload, type=_News)

        def hear() -> None:
            views = self._heard.get(sender, {}) | {view.id: view for view in news.changed}
            self._heard[sender] = {id: views[id] for id in news.ids if id in views}

        on_loop(self._loop, hear)
