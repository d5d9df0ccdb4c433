"""A job on the node that it was submitted to: its leader's process, and what users see of it."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import filelock
from msgspec.structs import replace

from potluck.core import errors
from potluck.core.errors import Failure, InvalidRequestError, PotluckError
from potluck.core.jobs import JobSpec, JobView, Status
from potluck.disk import cache_folder
from potluck.jobhost import protocol
from potluck.jobhost.processes import JobProcess, WorkerHost, resources_for
from potluck.jobhost.protocol import (
    Initialise,
    ProcessResult,
    SpawnWorker,
    StatusUpdate,
    WorkerSpec,
)
from potluck.jobhost.router import new_address, node_of
from potluck.jobhost.store import JobRecord, cancelled, paused, real_out
from potluck.jobs import out
from potluck.jobs.protocol import Ended
from potluck.threads import in_thread

_POLL_S = 0.5
_TASK_CANCEL_GRACE_S = 30.0  # A task's code may never return.
_MAX_RESTARTS = 3  # This many in a row, without getting further than before.
_RETRY_S = 20.0
_SAVE_EVERY_S = 60.0
_MAX_NOTES = 10
_TRANSIENT = (errors.DoesNotFitError.code, errors.UnavailableError.code)

log = logging.getLogger(__name__)


class LeaderProcess(JobProcess):
    """One run of a job's leader: it keeps the process informed, and serves its requests."""

    def __init__(
        self,
        workers: WorkerHost,
        job: str,
        spec: JobSpec,
        on_status: Callable[[StatusUpdate], None],
    ) -> None:
        self._workers, self._job, self._spec, self._on_status = workers, job, spec, on_status
        self._resources: protocol.ResourceUpdate | None = None
        self._spawning: set[asyncio.Task[None]] = set()
        self._kill_at = float("inf")
        node = workers.node
        address, host = new_address(node.mesh.id), node.mesh.host()
        init = Initialise(spec.kind, address, address, node.name, host, True, spec.cwd, spec)
        super().__init__(node, job, init)

    def stop(self, grace_s: float) -> None:
        self.send(protocol.StopJob())
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    async def poll(self) -> bool:
        """Sends any change of resources and waits a moment. False once the process has exited."""
        self._send_resources()
        if time.monotonic() >= self._kill_at:
            self.kill("took too long to stop.")
        await _wait(self.exited, _POLL_S)
        return not self.exited.is_set()

    def _send_resources(self) -> None:
        cluster, id = self._workers.node.sync.cluster, self._workers.node.mesh.id
        resources = resources_for(cluster, id, self._job, runs_code=self._spec.runs_code)
        if resources != self._resources:
            self._resources = resources
            self.send(resources)

    def _on_request(self, request: protocol.LeaderRequest) -> None:
        if isinstance(request, StatusUpdate):
            self._on_status(request)
        else:
            task = asyncio.create_task(self._spawn(request))
            self._spawning.add(task)
            task.add_done_callback(self._spawning.discard)

    async def _spawn(self, request: SpawnWorker | protocol.ResizeWorker) -> None:
        job, leader, new = self._spec, self.address, isinstance(request, SpawnWorker)
        worker = (
            new_address(request.machine) if isinstance(request, SpawnWorker) else request.worker
        )
        spec = WorkerSpec(self._job, job.kind, job.runs_code, leader, worker, request.memory, new)
        try:
            await self._workers.spawn(node_of(worker), spec, job.cwd)
        except PotluckError as error:
            if new:  # It may have started, with only the response lost.
                self._router.send(Ended(leader, worker, "Its leader stopped it."))
            self._send_resources()
            self.send(protocol.SpawnResult(request.number, error.failure()))
        else:
            self.send(protocol.SpawnResult(request.number, worker))


class Job:
    """Runs a job's leader until the job ends, and starts it again from a checkpoint if it crashes.

    A file lock keeps other nodes on this machine out of the output folder meanwhile. A run's
    outcome is on disk before `view` shows it, so a job that a client saw end never resumes.
    """

    def __init__(self, record: JobRecord, workers: WorkerHost, changed: Callable[[], None]) -> None:
        self.spec, self.view = record.spec, record.view
        self.out = real_out(self.spec)
        self.cancelling = False
        self.task: asyncio.Task[None] | None = None  # It is set while the job runs.
        self._workers, self._store, self._changed = workers, workers.node.store, changed
        self._leader: LeaderProcess | None = None
        self._stopping = asyncio.Event()
        self._notes: tuple[str, ...] = ()  # The node's own, which go before the leader's.
        self._final: JobView | None = None  # It is set while the job's end is being stored.
        self._saved_at = float("-inf")
        key = hashlib.sha256(self.out.encode()).hexdigest()[:16]
        self._lock = filelock.FileLock(cache_folder() / f"out-{key}.lock", thread_local=False)

    async def start(self) -> None:
        """Starts a new job. If this raises, there is no job."""
        try:
            await in_thread(partial(self._claim, self.spec))
            await self._store.create(JobRecord(self.spec, self.view))
        except BaseException:
            self._lock.release(force=True)
            raise
        self.task = asyncio.create_task(self._run(resume=False))

    def resume(self) -> None:
        self._note("Its node has started again, so the job resumes.")
        self.task = asyncio.create_task(self._run(resume=True))

    def stop(self, grace_s: float) -> None:
        self._stopping.set()
        if self._leader:
            self._leader.stop(grace_s)

    async def cancel(self) -> None:
        """Returns once it has ended. A second request ends the wait for its checkpoint."""
        if self.view.ended:
            return
        grace_s = _TASK_CANCEL_GRACE_S if self.spec.runs_code else protocol.CANCEL_GRACE_S
        self.stop(0 if self.cancelling else grace_s)
        self.cancelling = True
        self._show(self.view if self.task else cancelled(self.view))
        self._save()
        if self.task:
            await asyncio.wait([self.task])
        await self._store.flush()

    def close(self) -> None:
        if self.task:
            self.task.cancel()
            if self._leader:
                self._leader.kill("stopped with its node.")
                self._leader.wait()
            self._save()
            self._lock.release(force=True)

    async def _run(self, resume: bool) -> None:
        try:
            outcome = await self._lead_until_over(resume)
        except PotluckError as error:
            outcome = ProcessResult(failure=error.failure())
        except Exception as error:
            log.exception("Job %s could not be run", self.view.id)
            outcome = ProcessResult(failure=Failure("error", f"Unexpected {error!r}. See the log."))
        ended = replace(self.view, ended_at=time.time())
        if outcome.result is not None:
            self._final = replace(ended, state="done", result=outcome.result)
        elif not self._stopping.is_set():
            self._final = replace(ended, state="failed", error=outcome.failure)
        else:
            self._final = cancelled(ended) if self.cancelling else paused(self.view)
        self._save()
        await self._store.flush()
        view = self._view_to_store()
        self.task = self._final = None
        self._lock.release(force=True)
        self._show(view)
        ending = f"failed: {view.error.message}" if view.error else f"is {view.state}."
        log.info("Job %s %s", view.id, ending if view.ended else "is paused.")

    async def _lead_until_over(self, resume: bool) -> ProcessResult:
        crash_count, furthest = 0, self.view.status.step
        while not self._stopping.is_set():
            spec = replace(self.spec, resume=True, overwrite=False) if resume else self.spec
            if resume:
                if not Path(spec.out).is_dir():
                    raise InvalidRequestError(f"{spec.out} is gone, so the job can't resume.")
                await in_thread(partial(self._claim, spec))
            outcome = await self._lead(spec)
            if (step := self.view.status.step) > furthest:
                crash_count, furthest = 0, step
            if isinstance(outcome, str):
                crash_count += 1
                if crash_count > _MAX_RESTARTS:
                    where = self._store.logs.path(self.view.id)
                    raise PotluckError(f"{outcome}\nIt did so {crash_count} times. See {where}.")
                self._note(f"{outcome.rstrip('.')}. The job resumes.")
            elif furthest and outcome.failure and outcome.failure.code in _TRANSIENT:
                # It has worked before, so the members that it lacks may only be starting.
                self._note(f"{outcome.failure.message} The job keeps trying.")
                self._show(replace(self.view, state="waiting"))
                await _wait(self._stopping, _RETRY_S)
            else:
                return outcome
            resume = True
        return ProcessResult()

    async def _lead(self, spec: JobSpec) -> ProcessResult | str:
        """Runs the leader once. Gives its result, or a description of how it crashed."""
        if self._stopping.is_set():
            return ProcessResult()
        status = replace(self.view.status, phase=Status().phase, rate=0.0, left_s=None)
        self._show(replace(self.view, state="running", status=status))
        self._leader = leader = LeaderProcess(self._workers, self.view.id, spec, self._on_status)
        while await leader.poll():
            if self.view.status.step and time.monotonic() - self._saved_at > _SAVE_EVERY_S:
                self._save()
        self._leader = None
        if self._stopping.is_set():
            return leader.outcome or ProcessResult()
        return leader.outcome or leader.reason or ""

    def _claim(self, spec: JobSpec) -> None:
        """Locks the output folder and makes it ready. Blocks."""
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InvalidRequestError(
                f"A job of another node on this machine is writing to {spec.out}. Cancel it, or "
                "choose another --out."
            ) from None
        except OSError as error:  # The cache is optional, and this node's own jobs are checked.
            log.warning("Other nodes here won't know that %s is in use: %s", spec.out, error)
        out.claim(spec)

    def _on_status(self, update: StatusUpdate) -> None:
        status = replace(update.status, notes=(*self._notes, *update.status.notes))
        state = "waiting" if update.waiting else "running"
        self._show(replace(self.view, state=state, status=status))

    def _note(self, text: str) -> None:
        log.info("Job %s: %s", self.view.id, text)
        self._notes = (*(note for note in self._notes if note != text), text)[-_MAX_NOTES:]
        self._show(replace(self.view, status=replace(self.view.status, notes=self._notes)))

    def _show(self, view: JobView) -> None:
        if self.cancelling and not view.ended:
            view = replace(view, status=replace(view.status, phase="stopping"))
        self.view = replace(view, submitter=self._workers.node.name)  # It may have been renamed.
        self._changed()

    def _view_to_store(self) -> JobView:
        """A job is stored as cancelled from the request on, so that a restart won't resume it."""
        view = self._final or self.view
        return cancelled(view) if self.cancelling and not view.ended else view

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        self._store.save(JobRecord(self.spec, self._view_to_store()))


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
