"""One leader's process from start to end, with what it asks of its node."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from potluck.core.errors import Failure, PotluckError
from potluck.core.jobs import JobSpec
from potluck.jobhost import offers
from potluck.jobhost.process import HostEnvironment, JobProcess
from potluck.jobhost.protocol import (
    Begin,
    Dismiss,
    Hire,
    Hired,
    Market,
    Publish,
    Request,
    Resize,
    Stop,
)
from potluck.jobhost.router import new_address, node_of
from potluck.jobhost.workers import Workers, WorkerSpec
from potluck.jobs.channel import Address
from potluck.jobs.protocol import Ended

_LOOK_S = 0.5


class Leading:
    def __init__(
        self,
        premises: HostEnvironment,
        workers: Workers,
        job: str,
        spec: JobSpec,
        on_publish: Callable[[Publish], None],
    ) -> None:
        self._premises = premises
        self._workers = workers
        self._job = job
        self._spec = spec
        self._on_publish = on_publish
        self._market: Market | None = None
        self._hirings: set[asyncio.Task[None]] = set()
        self._kill_at = float("inf")
        mesh, address = premises.mesh, new_address(premises.mesh.id)
        name, threads = premises.name, premises.threads
        begin = Begin(spec.kind, address, address, name, mesh.host(), threads, True, spec.cwd, spec)
        self.process = JobProcess(premises, job, begin, self._serve)

    def stop(self, grace_s: float) -> None:
        self.process.send(Stop())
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
        market = offers.market(cluster, id, self._job, runs_code=self._spec.runs_code)
        if market != self._market:
            self._market = market
            self.process.send(market)

    def _serve(self, request: Request) -> None:
        if isinstance(request, Hire | Resize):
            task = asyncio.create_task(self._hire(request))
            self._hirings.add(task)
            task.add_done_callback(self._hirings.discard)
        elif isinstance(request, Dismiss):
            self._dismiss(request.worker)
        else:
            self._on_publish(request)

    async def _hire(self, spawn: Hire | Resize) -> None:
        spec, leader, new = self._spec, self.process.address, isinstance(spawn, Hire)
        worker = new_address(spawn.machine) if isinstance(spawn, Hire) else spawn.worker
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
        self.process.send(Hired(spawn.number, answer))

    def _dismiss(self, worker: Address) -> None:
        """A worker's node ends it when its leader is gone, so that is what it is told."""
        self._premises.switchboard.post(Ended(self.process.address, worker, "Dismissed."))
