"""A node's jobs: those submitted to it, its workers, and its knowledge of the others'."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from potluck.cluster.state import Cluster
from potluck.core.errors import BusyError, InvalidRequestError, UnavailableError
from potluck.core.jobs import JobSpec, JobView, no_such_job
from potluck.core.protocol import Method
from potluck.engine.installation import without_extra
from potluck.jobhost.job import CANCEL_GRACE_S, Job
from potluck.jobhost.processes import HostEnvironment, WorkerHost
from potluck.jobhost.store import JobRecord, JobStore, real_out
from potluck.mesh.mesh import Mesh
from potluck.stage import protocol
from potluck.threads import on_loop

# JOINED: Every member's jobs, as this node knows them.
# JOINED: Views stay out of members' reports, which are repeated. A member sends one when it changes, and all
# JOINED: of its own to a newcomer, so jobs add nothing to an idle cluster's traffic.

_PROGRESS_EVERY_S = 3.0
_POINTS = 100


class _News(Struct, frozen=True):
    ids: list[str]  # All of the sender's.
    changed: list[JobView]


def with_thinned_curves(view: JobView) -> JobView:
    return replace(view, status=view.status.thinned(_POINTS))


class JobDirectory:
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
            if self._mesh.session_id(member)
            for id, view in views.items()
        }

    def changed(self) -> None:
        told = {id: view.state for id, view in self._told.items()}
        if told != {view.id: view.state for view in self._own()}:
            self._tell()
        elif self._timer is None:
            self._timer = self._loop.call_later(_PROGRESS_EVERY_S, self._tell)

    def follow(self, cluster: Cluster) -> None:
        bonds = {id: self._mesh.session_id(id) for id in cluster.members if id != self._mesh.id}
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
            body = protocol.encode(_News(list(self._told), list(map(with_thinned_curves, views))))
            for member in members:
                with contextlib.suppress(UnavailableError):
                    self._mesh.send(member, "jobs", body)

    def _receive(self, sender: str, payload: bytes) -> None:
        news = msgspec.msgpack.decode(payload, type=_News)

        def hear() -> None:
            views = self._heard.get(sender, {}) | {view.id: view for view in news.changed}
            self._heard[sender] = {id: views[id] for id in news.ids if id in views}

        on_loop(self._loop, hear)


CANCEL = Method[str, JobView]("cancel job", str, JobView, CANCEL_GRACE_S + 15)
_MOST_RUNNING = 16
_MOST_ENDED = 20

log = logging.getLogger(__name__)


class JobService:
    def __init__(self, premises: HostEnvironment, workers: WorkerHost, store: JobStore) -> None:
        self.workers = workers
        self._premises = premises
        self._store = store
        self._turn = asyncio.Lock()
        self._closing = False
        self._board = JobDirectory(premises.mesh, lambda: [job.view for job in self._jobs.values()])
        self._jobs = {stored.view.id: self._job(stored) for stored in store.read()}
        self._board.changed()
        premises.sync.watchers.append(self._board.follow)
        premises.mesh.serve(CANCEL, self._cancel_own)

    @property
    def busy(self) -> bool:
        return self.workers.busy or any(job.task for job in self._jobs.values())

    def resume(self) -> None:
        for job in self._jobs.values():
            if not job.view.ended:
                job.resume()

    def views(self) -> list[JobView]:
        """Every member's, oldest first."""
        others = [view for _, view in self._board.others().values()]
        views = [*(job.view for job in self._jobs.values()), *others]
        return sorted(views, key=lambda view: view.started_at)

    def view(self, id: str) -> JobView:
        for view in self.views():
            if view.id == id:
                return view
        raise no_such_job(id)

    async def submit(self, spec: JobSpec) -> JobView:
        """With `resume`, a job that is running in that folder is given in place of a new one.

        If its settings differ, it saves and ends, and the new one goes on from there.
        """
        here = self._premises
        if not here.sync.publish().has_extra:
            raise without_extra(here.name)
        async with self._turn:
            rivals = self._rivals(spec)
            for rival in rivals:
                if rival.task and rival.cancelling:
                    await asyncio.wait([rival.task])
                elif rival.task:
                    _check_resuming(rival.view, spec)
                    if spec.settings == rival.spec.settings:
                        return _still_running(rival.view)
                    await rival.cancel()
            if self._closing:
                raise UnavailableError(f"{here.name} is stopping. Try again shortly.")
            if sum(job.task is not None for job in self._jobs.values()) >= _MOST_RUNNING:
                raise BusyError(f"{here.name} leads {_MOST_RUNNING} jobs already. Cancel one.")
            view = JobView(
                id=secrets.token_hex(4),
                kind=spec.kind,
                name=spec.name,
                out=spec.out,
                submitter=here.name,
                state="running",
                started_at=time.time(),
            )
            job = self._job(JobRecord(spec, view))
            await job.begin()
            for rival in rivals:  # A paused one would otherwise resume beside its successor.
                await rival.cancel()
            self._add(job)
            log.info("Job %s has started: %s %s", view.id, spec.kind, spec.name)
            return job.view

    async def cancel(self, id: str) -> JobView:
        if id not in self._jobs and (known := self._board.others().get(id)):
            return await self._premises.mesh.ask(known[0], CANCEL, id)
        return await self._cancel_own(id)

    def stop(self, grace_s: float) -> list[asyncio.Task[None]]:
        """Asks the leaders to save and end. Their jobs resume when the node starts again."""
        self._closing = True
        for job in self._jobs.values():
            job.stop(grace_s)
        return [job.task for job in self._jobs.values() if job.task]

    def close(self) -> None:
        for job in self._jobs.values():
            job.close()
        self.workers.close()

    async def _cancel_own(self, id: str) -> JobView:
        if (job := self._jobs.get(id)) is None:
            raise no_such_job(id)
        await job.cancel()
        return job.view

    def _job(self, stored: JobRecord) -> Job:
        return Job(stored, self._premises, self.workers, self._store, self._board.changed)

    def _rivals(self, spec: JobSpec) -> list[Job]:
        out = real_out(spec)
        return [job for job in self._jobs.values() if not job.view.ended and job.out == out]

    def _add(self, job: Job) -> None:
        self._jobs[job.view.id] = job
        for id in [id for id, each in self._jobs.items() if each.view.ended][:-_MOST_ENDED]:
            del self._jobs[id]
            self._store.forget(id)
        self._board.changed()


def _check_resuming(view: JobView, spec: JobSpec) -> None:
    if not spec.resume or spec.kind != view.kind:
        raise InvalidRequestError(
            f"Job {view.id} is writing to {spec.out}. Follow it with `potluck jobs watch "
            f"{view.id}`, end it with `potluck jobs cancel {view.id}`, or choose another --out."
        )


def _still_running(view: JobView) -> JobView:
    note = f"Job {view.id} is still running."
    return replace(view, status=replace(view.status, notes=(*view.status.notes, note)))
