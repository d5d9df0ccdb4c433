"""A job on the node that it was submitted to: its leaders in turn, and what users see of it."""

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

from potluck.core.errors import (
    DiskError,
    DoesNotFitError,
    Failure,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.core.jobs import JobSpec, JobView, Status
from potluck.disk import cache_folder
from potluck.jobhost import processes
from potluck.jobhost.processes import HostEnvironment, JobProcess, WorkerHost, WorkerSpec
from potluck.jobhost.protocol import (
    Initialise,
    LeaderRequest,
    ProcessResult,
    ResizeWorker,
    ResourceUpdate,
    SpawnResult,
    SpawnWorker,
    StatusUpdate,
    StopJob,
    StopWorker,
)
from potluck.jobhost.router import new_address, node_of
from potluck.jobhost.store import JobRecord, JobStore, cancelled, paused, real_out
from potluck.jobs import out
from potluck.jobs.channel import Address
from potluck.jobs.protocol import Ended
from potluck.threads import in_thread

# JOINED: One leader's process from start to end, with what it asks of its node.

_LOOK_S = 0.5


class LeaderProcess:
    def __init__(
        self,
        premises: HostEnvironment,
        workers: WorkerHost,
        job: str,
        spec: JobSpec,
        on_publish: Callable[[StatusUpdate], None],
    ) -> None:
        self._premises = premises
        self._workers = workers
        self._job = job
        self._spec = spec
        self._on_publish = on_publish
        self._market: ResourceUpdate | None = None
        self._hirings: set[asyncio.Task[None]] = set()
        self._kill_at = float("inf")
        mesh, address = premises.mesh, new_address(premises.mesh.id)
        name, threads = premises.name, premises.threads
        begin = Initialise(
            spec.kind, address, address, name, mesh.host(), threads, True, spec.cwd, spec
        )
        self.process = JobProcess(premises, job, begin, self._serve)

    def stop(self, grace_s: float) -> None:
        self.process.send(StopJob())
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    async def attend(self) -> bool:
        """For a moment. False once the process has exited."""
        self._inform()
        if time.monotonic() >= self._kill_at:
            self.process.kill("took too long to stop.")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_S):
                await self.process.exited.wait()
        return not self.process.exited.is_set()

    def _inform(self) -> None:
        cluster, id = self._premises.sync.cluster, self._premises.mesh.id
        market = processes.market(cluster, id, self._job, runs_code=self._spec.runs_code)
        if market != self._market:
            self._market = market
            self.process.send(market)

    def _serve(self, request: LeaderRequest) -> None:
        if isinstance(request, SpawnWorker | ResizeWorker):
            task = asyncio.create_task(self._hire(request))
            self._hirings.add(task)
            task.add_done_callback(self._hirings.discard)
        elif isinstance(request, StopWorker):
            self._dismiss(request.worker)
        else:
            self._on_publish(request)

    async def _hire(self, spawn: SpawnWorker | ResizeWorker) -> None:
        spec, leader, new = self._spec, self.process.address, isinstance(spawn, SpawnWorker)
        worker = new_address(spawn.machine) if isinstance(spawn, SpawnWorker) else spawn.worker
        contract = WorkerSpec(
            self._job, spec.kind, spec.runs_code, leader, worker, spawn.memory, new
        )
        answer: Address | Failure = worker
        try:
            await self._workers.spawn(node_of(worker), contract, spec.cwd)
        except PotluckError as error:
            if new:
                self._dismiss(worker)  # It may have started, and only the answer been lost.
            self._inform()
            answer = error.failure()
        self.process.send(SpawnResult(spawn.number, answer))

    def _dismiss(self, worker: Address) -> None:
        """A worker's node ends it when its leader is gone, so that is what it is told."""
        self._premises.switchboard.post(Ended(self.process.address, worker, "Dismissed."))


CANCEL_GRACE_S = 540.0  # A large model's step and checkpoint take minutes. A client waits 600 s.
_TASK_CANCEL_GRACE_S = 30.0  # A task's code may never return.
_MOST_RESTARTS = 3  # In a row, without getting further than before.
_RETRY_S = 20.0
_SAVE_S = 60.0
_PASSING = (DoesNotFitError.code, UnavailableError.code)

log = logging.getLogger(__name__)


class Job:
    def __init__(
        self,
        stored: JobRecord,
        premises: HostEnvironment,
        workers: WorkerHost,
        store: JobStore,
        changed: Callable[[], None],
    ) -> None:
        self.spec, self.view = stored.spec, stored.view
        self.out = real_out(self.spec)
        self.cancelling = False
        self.task: asyncio.Task[None] | None = None  # Until it has ended or is paused.
        self._premises = premises
        self._workers = workers
        self._store = store
        self._changed = changed
        self._leading: LeaderProcess | None = None
        self._stopping = asyncio.Event()
        self._notes: tuple[str, ...] = ()  # The node's own.
        self._saved_at = float("-inf")
        key = hashlib.sha256(self.out.encode()).hexdigest()[:16]
        self._lock = filelock.FileLock(cache_folder() / f"out-{key}.lock", thread_local=False)

    async def begin(self) -> None:
        """For a new job. If this raises, there is no job."""
        try:
            await in_thread(partial(self._claim, self.spec))
            self._store.write(JobRecord(self.spec, self.view))
        except BaseException:
            self._lock.release(force=True)
            raise
        self.task = asyncio.create_task(self._run(again=False))

    def resume(self) -> None:
        self._note("Its node has started again, so the job resumes.")
        self.task = asyncio.create_task(self._run(again=True))

    def stop(self, grace_s: float) -> None:
        self._stopping.set()
        if self._leading:
            self._leading.stop(grace_s)

    async def cancel(self) -> None:
        """Returns once it has ended. A second request ends the wait for its checkpoint."""
        if self.view.ended:
            return
        grace_s = _TASK_CANCEL_GRACE_S if self.spec.runs_code else CANCEL_GRACE_S
        self.stop(0 if self.cancelling else grace_s)
        self.cancelling = True
        self._show(self.view if self.task else cancelled(self.view))
        self._save()
        if self.task:
            await asyncio.wait([self.task])

    def close(self) -> None:
        if self.task:
            self.task.cancel()
            if self._leading:
                self._leading.process.kill("stopped with its node.")
                self._leading.process.wait()
            self._save()
            self._lock.release(force=True)

    async def _run(self, again: bool) -> None:
        try:
            outcome = await self._lead_until_over(again)
        except PotluckError as error:
            outcome = ProcessResult(failure=error.failure())
        except Exception as error:
            log.exception("Job %s could not be run", self.view.id)
            outcome = ProcessResult(failure=Failure("error", f"Unexpected {error!r}. See the log."))
        view = replace(self.view, ended_at=time.time())
        if outcome.result is not None:
            view = replace(view, state="done", result=outcome.result)
        elif not self._stopping.is_set():
            view = replace(view, state="failed", error=outcome.failure)
        else:
            view = cancelled(view) if self.cancelling else paused(self.view)
        self.task = None
        self._lock.release(force=True)
        self._show(view)
        self._save()
        ending = f"failed: {view.error.message}" if view.error else f"is {view.state}."
        log.info("Job %s %s", view.id, ending if view.ended else "is paused.")

    async def _lead_until_over(self, again: bool) -> ProcessResult:
        crash_count, furthest = 0, self.view.status.step
        while not self._stopping.is_set():
            spec = replace(self.spec, resume=True, overwrite=False) if again else self.spec
            if again:
                if not Path(spec.out).is_dir():
                    raise InvalidRequestError(f"{spec.out} is gone, so the job can't resume.")
                await in_thread(partial(self._claim, spec))
            outcome = await self._lead(spec)
            if (step := self.view.status.step) > furthest:
                crash_count, furthest = 0, step
            if isinstance(outcome, str):
                crash_count += 1
                if crash_count > _MOST_RESTARTS:
                    where = self._premises.logs.path(self.view.id)
                    raise PotluckError(f"{outcome}\nIt did so {crash_count} times. See {where}.")
                self._note(f"{outcome.rstrip('.')}. The job resumes.")
            elif furthest and outcome.failure and outcome.failure.code in _PASSING:
                # It has worked before, so the members that it lacks may only be starting.
                self._note(f"{outcome.failure.message} The job keeps trying.")
                self._show(replace(self.view, state="waiting"))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_S):
                        await self._stopping.wait()
            else:
                return outcome
            again = True
        return ProcessResult()

    async def _lead(self, spec: JobSpec) -> ProcessResult | str:
        """Or how it crashed."""
        if self._stopping.is_set():
            return ProcessResult()
        status = replace(self.view.status, phase=Status().phase, rate=0.0, left_s=None)
        self._show(replace(self.view, state="running", status=status))
        leading = LeaderProcess(self._premises, self._workers, self.view.id, spec, self._publish)
        self._leading = leading
        while await leading.attend():
            if self.view.status.step and time.monotonic() - self._saved_at > _SAVE_S:
                self._save()
        self._leading = None
        if self._stopping.is_set():
            return leading.process.outcome or ProcessResult()
        return leading.process.outcome or leading.process.reason or ""

    def _claim(self, spec: JobSpec) -> None:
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

    def _publish(self, publish: StatusUpdate) -> None:
        status = replace(publish.status, notes=(*self._notes, *publish.status.notes))
        state = "waiting" if publish.waiting else "running"
        self._show(replace(self.view, state=state, status=status))

    def _note(self, text: str) -> None:
        log.info("Job %s: %s", self.view.id, text)
        self._notes = (*(note for note in self._notes[-9:] if note != text), text)
        self._show(replace(self.view, status=replace(self.view.status, notes=self._notes)))

    def _show(self, view: JobView) -> None:
        if self.cancelling and not view.ended:
            view = replace(view, status=replace(view.status, phase="stopping"))
        self.view = view
        self._changed()

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        view = cancelled(self.view) if self.cancelling and not self.view.ended else self.view
        try:
            self._store.write(JobRecord(self.spec, view))
        except DiskError as error:
            log.warning("%s", error)
