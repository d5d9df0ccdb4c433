"""A node's jobs: those submitted to it, its workers, and its knowledge of the others'."""

import asyncio
import logging
import secrets
import time

from msgspec.structs import replace

from potluck.core.errors import BusyError, InvalidRequestError, UnavailableError
from potluck.core.jobs import JobSpec, JobView, no_such_job
from potluck.core.protocol import Method
from potluck.engine.installation import without_extra
from potluck.jobhost.board import Board
from potluck.jobhost.job import CANCEL_GRACE_S, Job
from potluck.jobhost.process import HostEnvironment
from potluck.jobhost.store import JobStore, Stored, real_out
from potluck.jobhost.workers import Workers

CANCEL = Method[str, JobView]("cancel job", str, JobView, CANCEL_GRACE_S + 15)
_MOST_RUNNING = 16
_MOST_ENDED = 20

log = logging.getLogger(__name__)


class JobService:
    def __init__(self, premises: HostEnvironment, workers: Workers, store: JobStore) -> None:
        self.workers = workers
        self._premises = premises
        self._store = store
        self._turn = asyncio.Lock()
        self._closing = False
        self._board = Board(premises.mesh, lambda: [job.view for job in self._jobs.values()])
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
        if not here.sync.tell().has_extra:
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
            job = self._job(Stored(spec, view))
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

    def _job(self, stored: Stored) -> Job:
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
