"""A node's jobs: those submitted to it, its workers, and its knowledge of the others'."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable

from msgspec import msgpack
from msgspec.structs import replace

from potluck.cluster.roster import MAX_ABSENT
from potluck.cluster.state import Cluster
from potluck.core import evolution, train_settings
from potluck.core.errors import BusyError, InvalidRequestError, UnavailableError
from potluck.core.jobs import JobSpec, JobView, no_such_job
from potluck.engine.installation import without_extra
from potluck.jobhost.job import Job
from potluck.jobhost.processes import WorkerHost
from potluck.jobhost.protocol import CANCEL, JOBS_CHANNEL, JobsUpdate
from potluck.jobhost.store import JobRecord, paused, real_out
from potluck.mesh.mesh import Mesh
from potluck.threads import on_loop

_PROGRESS_EVERY_S = 3.0
_CURVE_POINTS = 100  # Enough for the dashboard's small charts.
_MAX_RUNNING = 16
_MAX_ENDED = 20

log = logging.getLogger(__name__)


def with_thinned_curves(view: JobView) -> JobView:
    return replace(view, status=view.status.thinned(_CURVE_POINTS))


class JobDirectory:
    """Publishes this node's jobs, and keeps what the other members have published of theirs.

    Jobs stay out of members' reports, which are repeated, so they add nothing to an idle cluster's
    traffic. A change of state is sent at once, progress every few seconds, and all to a newcomer.
    """

    def __init__(self, mesh: Mesh, own: Callable[[], list[JobView]]) -> None:
        self._mesh = mesh
        self._own = own
        self._loop = asyncio.get_running_loop()
        self._received: dict[str, dict[str, JobView]] = {}  # By member and job.
        self._published: dict[str, JobView] = {}
        self._sessions: dict[str, int | None] = {}
        self._timer: asyncio.TimerHandle | None = None
        mesh.on(JOBS_CHANNEL, self._receive)

    def others(self) -> dict[str, tuple[str, JobView]]:
        """The other members' jobs by id, each with its member. An absent member's are paused."""
        return {
            id: (member, view if self._mesh.session_id(member) else paused(view))
            for member, views in self._received.items()
            for id, view in views.items()
        }

    def changed(self) -> None:
        before = {id: view.state for id, view in self._published.items()}
        if before != {view.id: view.state for view in self._own()}:
            self._publish()
        elif self._timer is None:
            self._timer = self._loop.call_later(_PROGRESS_EVERY_S, self._publish)

    def follow(self, cluster: Cluster) -> None:
        mesh = self._mesh
        sessions = {id: mesh.session_id(id) for id in cluster.members if id != mesh.id}
        newcomers = [id for id, session in sessions.items() if session != self._sessions.get(id)]
        self._sessions = sessions
        for id in [id for id in self._received if id not in sessions][:-MAX_ABSENT]:
            del self._received[id]
        self._send(newcomers, list(self._published.values()))

    def _publish(self) -> None:
        if self._timer:
            self._timer.cancel()
        before, self._timer = self._published, None
        self._published = {view.id: view for view in self._own()}
        changed = [view for id, view in self._published.items() if view != before.get(id)]
        if changed or before.keys() != self._published.keys():
            self._send(list(self._sessions), changed)

    def _send(self, members: list[str], views: list[JobView]) -> None:
        if members:
            thinned = list(map(with_thinned_curves, views))
            body = msgpack.encode(JobsUpdate(list(self._published), thinned))
            for member in members:
                with contextlib.suppress(UnavailableError):
                    self._mesh.send(member, JOBS_CHANNEL, body)

    def _receive(self, sender: str, payload: bytes) -> None:
        update = msgpack.decode(payload, type=JobsUpdate)

        def merge() -> None:
            views = self._received.get(sender, {}) | {view.id: view for view in update.changed}
            self._received[sender] = {id: views[id] for id in update.ids if id in views}

        on_loop(self._loop, merge)


class JobService:
    """Submits, lists and cancels jobs for the HTTP API. An output folder has one job at a time."""

    def __init__(self, workers: WorkerHost) -> None:
        self.workers = workers
        self._node = node = workers.node
        self._submitting = asyncio.Lock()
        self._closing = False
        self._directory = JobDirectory(node.mesh, lambda: [job.view for job in self._jobs.values()])
        self._jobs = {record.view.id: self._job(record) for record in node.store.read()}
        self._directory.changed()
        node.sync.watchers.append(self._directory.follow)
        node.mesh.serve(CANCEL, self._cancel_own)

    @property
    def busy(self) -> bool:
        return self.workers.busy or any(job.task for job in self._jobs.values())

    def resume(self) -> None:
        for job in self._jobs.values():
            if not job.view.ended:
                job.resume()

    def views(self) -> list[JobView]:
        """Every member's jobs, oldest first."""
        others = [view for _, view in self._directory.others().values()]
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
        node = self._node
        if not node.sync.publish().has_extra:
            raise without_extra(node.name)
        async with self._submitting:
            earlier = self._writing_to_out(spec)
            for other in earlier:
                if other.task and other.cancelling:
                    await asyncio.wait([other.task])
                elif other.task:
                    _check_resuming(other.view, spec)
                    if spec.settings == other.spec.settings:
                        return _still_running(other.view)
                    _check_unchanged(other, spec)
                    await other.cancel()
            if self._closing:
                raise UnavailableError(f"{node.name} is stopping. Try again shortly.")
            if sum(job.task is not None for job in self._jobs.values()) >= _MAX_RUNNING:
                raise BusyError(f"{node.name} leads {_MAX_RUNNING} jobs already. Cancel one.")
            view = JobView(
                id=secrets.token_hex(4),
                kind=spec.kind,
                name=spec.name,
                out=spec.out,
                submitter=node.name,
                state="running",
                started_at=time.time(),
            )
            job = self._job(JobRecord(spec, view))
            await job.start()
            for other in earlier:  # A paused one would otherwise resume beside its successor.
                await other.cancel()
            self._add(job)
            log.info("Job %s has started: %s %s", view.id, spec.kind, spec.name)
            return job.view

    async def cancel(self, id: str) -> JobView:
        if id not in self._jobs and (known := self._directory.others().get(id)):
            if not self._node.mesh.session_id(known[0]) and not known[1].ended:
                raise UnavailableError(
                    f"Job {id} is paused, since {known[1].submitter} is away. Cancel it on that "
                    "machine, or when it is back."
                )
            return known[1] if known[1].ended else await self._node.mesh.ask(known[0], CANCEL, id)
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
        self._node.store.close()

    async def _cancel_own(self, id: str) -> JobView:
        if (job := self._jobs.get(id)) is None:
            raise no_such_job(id)
        await job.cancel()
        return job.view

    def _job(self, record: JobRecord) -> Job:
        return Job(record, self.workers, self._directory.changed)

    def _writing_to_out(self, spec: JobSpec) -> list[Job]:
        out = real_out(spec)
        return [job for job in self._jobs.values() if not job.view.ended and job.out == out]

    def _add(self, job: Job) -> None:
        self._jobs[job.view.id] = job
        for id in [id for id, each in self._jobs.items() if each.view.ended][:-_MAX_ENDED]:
            del self._jobs[id]
            self._node.store.delete(id)
        self._directory.changed()


def _check_resuming(view: JobView, spec: JobSpec) -> None:
    if not spec.resume or spec.kind != view.kind:
        raise InvalidRequestError(
            f"Job {view.id} is writing to {spec.out}. Follow it with `potluck jobs watch "
            f"{view.id}`, end it with `potluck jobs cancel {view.id}`, or choose another --out."
        )


def _check_unchanged(running: Job, spec: JobSpec) -> None:
    """The new job's leader would refuse these too, but only once the running one was stopped."""
    before, now = running.spec.settings, spec.settings
    fixed: tuple[str, ...] = train_settings.UNCHANGEABLE
    if spec.kind == "evolve":  # What is left out stays as it was.
        before, fixed = before.get("options", {}), evolution.UNCHANGEABLE
        now = before | now.get("options", {})
    for name in fixed:
        if now.get(name) != before.get(name):
            raise InvalidRequestError(
                f"Job {running.view.id} is running with another {train_settings.flag_of(name)}, "
                "which a resumed job can't change. Leave that out, or choose another --out."
            )


def _still_running(view: JobView) -> JobView:
    note = f"Job {view.id} is still running."
    return replace(view, status=replace(view.status, notes=(*view.status.notes, note)))
