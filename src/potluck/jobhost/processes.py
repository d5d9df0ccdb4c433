"""The processes of jobs on this node, and the memory that is reserved for the workers."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from potluck.cluster import capacity, health
from potluck.cluster.state import Cluster, Deployment, Member
from potluck.control.state_sync import StateSync
from potluck.core.errors import BusyError, DoesNotFitError, UnavailableError
from potluck.core.hardware import RAM, Machine
from potluck.core.units import format_size
from potluck.engine.host import HUGE_PAGES
from potluck.jobhost import protocol
from potluck.jobhost.protocol import SPAWN, Initialise, ProcessResult, ResourceUpdate, WorkerSpec
from potluck.jobhost.router import PacketRouter
from potluck.jobhost.store import JobStore
from potluck.jobs.channel import Address, NodeResources
from potluck.jobs.protocol import Ended, Packet, Watch
from potluck.mesh.mesh import Mesh
from potluck.process.supervisor import ChildProcess, Exit, Liveness
from potluck.threads import on_loop

_MAX_WORKERS = 512
_SAVING_S = 30.0  # A training worker on a paused device has this long to hand its steps over.
# Native code can hold the GIL and so stop the heartbeats. A process that uses the CPU gets an hour.
_LIVENESS = Liveness(silence_s=8.0, working_silence_s=3600.0, check_s=2.0)
_DECODER: "msgpack.Decoder[protocol.FromProcess]" = msgpack.Decoder(protocol.FromProcess)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostEnvironment:
    """What the parts of a node's job service share."""

    mesh: Mesh
    sync: StateSync
    router: PacketRouter
    store: JobStore

    @property
    def name(self) -> str:
        return self.mesh.name


class JobProcess:
    """A leader or a worker, as its node sees it.

    It lives on the event loop, but packets pass between its pipe and the router on the threads
    that read them.
    """

    def __init__(self, node: HostEnvironment, job: str, init: Initialise) -> None:
        self.address = init.address
        self.on_end: Callable[[], None] = lambda: None  # For its kill or exit, whichever is first.
        self.outcome: ProcessResult | None = None
        self.reason: str | None = None  # Why it is gone, once it is.
        self.exited = asyncio.Event()
        role = "leader" if init.spec else "worker"
        self._label = f"The {role} on {node.name}"
        self._leader = init.leader
        self._router = node.router
        self._loop = asyncio.get_running_loop()
        self._child = ChildProcess(
            "potluck.jobhost",
            _LIVENESS,
            self._read,
            lambda how: on_loop(self._loop, lambda: self._exit(how)),
            owns_descendants=True,
            on_stderr=lambda line: node.store.logs.write(job, role, line),
            secrets=("HF_TOKEN",) if init.spec else (),
            # Without a fixed seed, a task's `list(set(words))` would differ between processes.
            tuning={"PYTHONHASHSEED": "0", **({} if init.spec else HUGE_PAGES)},
        )
        self.send(init)
        self._router.attach(self.address, self._deliver)

    @property
    def resident_bytes(self) -> int:
        return self._child.resident_bytes

    def send(self, message: object) -> None:
        self._child.send(msgpack.encode(message))

    def kill(self, how: str) -> None:
        if self.reason is None:
            self._child.kill()
            self._end(how, False)

    def wait(self) -> None:
        """After `kill`, blocks until its memory is free."""
        self._child.wait()

    def _deliver(self, packet: Packet, body: bytes) -> None:
        if isinstance(packet, Ended) and packet.sender == self._leader:
            on_loop(self._loop, lambda: self.kill("is no longer needed."))
        else:
            self._child.send(body)

    def _read(self, body: bytes) -> None:
        message = _DECODER.decode(body)
        if isinstance(message, Packet):
            self._router.send(message, body)
        elif isinstance(message, ProcessResult):
            self.outcome = message
        else:
            on_loop(self._loop, lambda: self._on_request(message))

    def _on_request(self, request: protocol.LeaderRequest) -> None:
        """Only a leader's requests are served."""

    def _exit(self, how: Exit) -> None:
        if self.reason is None:
            if how.cause == "frozen":
                self._end("froze.", True)
            elif self.outcome is None:
                self._end(f"crashed with {how}", True)
            else:
                failure = self.outcome.failure
                self._end(f"failed: {failure.message}" if failure else "has finished.", True)
        self.exited.set()

    def _end(self, how: str, crashed: bool) -> None:
        self.reason = f"{self._label} {how}"
        self._router.detach(self.address, self.reason, crashed)
        self.on_end()


def _refusal(member: Member, name: str, *, foreign_code: bool) -> str | None:
    if not member.has_extra:
        return f"{name} lacks Potluck's `train` extra. `potluck doctor` there says how to add it."
    if foreign_code and not member.allows_code:
        return f"{name} runs no code from other machines. Start its node with --allow-code."
    return None


def resources_for(cluster: Cluster, submitter: str, job: str, *, runs_code: bool) -> ResourceUpdate:
    """What each member could give a job. Its own memory and that of idle models count as free."""
    idle = [deployment.model.key for deployment in capacity.evictable(cluster)]
    nodes = []
    for machine in capacity.machines(cluster, ignoring=[job, *idle]):
        member, own = cluster.members[machine.id], machine.id == submitter
        why_not = _refusal(member, machine.name, foreign_code=runs_code and not own)
        nodes.append(NodeResources(machine, member.cores.threads, member.incarnation, own, why_not))
    for id, member in cluster.members.items():
        if not (member.offered or member.leaving):  # It is listed, so that users learn why.
            machine, why = (
                Machine(id, cluster.names()[id], (), {RAM: 0}),
                health.pauses(cluster, [id]),
            )
            nodes.append(NodeResources(machine, 0, member.incarnation, id == submitter, why))
    nodes.sort(key=lambda node: (not node.is_submitter, node.machine.name))
    return ResourceUpdate(nodes, capacity.links(cluster))


class WorkerHost:
    """Runs workers on this node for any member's job, within the node's memory limits.

    A worker's memory stays reserved until it ends. Idle models are unloaded to make room. When a
    device is paused, a training job's leader saves and stops its workers there. Others just end.
    """

    def __init__(
        self,
        node: HostEnvironment,
        limits: Mapping[str, int],
        unload: Callable[[str], Awaitable[None]],
    ) -> None:
        self.node, self._limits, self._unload = node, limits, unload
        self._workers: dict[Address, tuple[WorkerSpec, JobProcess]] = {}
        self._paused: set[str] = set()
        node.mesh.serve(SPAWN, self._start)
        node.sync.watchers.append(self._follow)

    @property
    def busy(self) -> bool:
        return bool(self._workers)

    @property
    def training(self) -> bool:
        """Such workers hold the only copy of their latest steps. Evolution's hold nothing."""
        return any(spec.kind == "train" for spec, _ in self._workers.values())

    async def spawn(self, machine: str, spec: WorkerSpec, cwd: str | None) -> None:
        """Starts or resizes a worker on any machine, for a leader on this node.

        A local worker doesn't go through the mesh, so no other member can claim its privileges.
        """
        if machine == self.node.mesh.id:
            await self._start(spec, own=True, cwd=cwd)
        else:
            await self.node.mesh.ask(machine, SPAWN, spec)

    def reserved(self) -> dict[str, dict[str, int]]:
        """The reserved bytes, by job and pool."""
        jobs: dict[str, Counter[str]] = {}
        for spec, _ in self._workers.values():
            jobs.setdefault(spec.job, Counter()).update(spec.memory)
        return {job: dict(memory) for job, memory in jobs.items()}

    def held(self) -> Counter[str]:
        """The reserved bytes that workers have taken, which the system no longer counts as free."""
        held: Counter[str] = Counter()
        for spec, process in self._workers.values():
            ram = min(spec.memory.get(RAM, 0), process.resident_bytes)
            held.update(spec.memory | {RAM: ram})
        return held

    def close(self) -> None:
        processes = [process for _, process in self._workers.values()]
        for process in processes:
            process.kill("stopped with its node.")
        for process in processes:
            process.wait()

    def _follow(self, cluster: Cluster) -> None:
        before, self._paused = self._paused, set(cluster.members[self.node.mesh.id].pauses)
        for address, (spec, _) in self._workers.items() if self._paused - before else ():
            wait_s = _SAVING_S if spec.kind == "train" else 0.0
            asyncio.get_running_loop().call_later(wait_s, self._end_if_paused, address)

    def _end_if_paused(self, address: Address) -> None:
        """A worker's device is known by its pools, so where two share RAM either pause ends it."""
        if running := self._workers.get(address):
            spec, process = running
            member = self.node.sync.cluster.members[self.node.mesh.id]
            pools = {pool for pool, size in spec.memory.items() if size} - {RAM} or {RAM}
            if any(d.name in member.pauses and d.pool in pools for d in member.devices):
                process.kill("stopped, since its device is paused.")

    async def _start(self, spec: WorkerSpec, own: bool = False, cwd: str | None = None) -> None:
        if not spec.new:
            await self._resize(spec)
            return
        node = self.node
        member = node.sync.publish()
        if why_not := _refusal(member, node.name, foreign_code=spec.runs_code and not own):
            raise UnavailableError(why_not)
        if member.leaving:
            raise UnavailableError(f"{node.name} is stopping.")
        if not member.offered:
            raise UnavailableError(health.pauses(node.sync.cluster, [member.id]))
        if len(self._workers) >= _MAX_WORKERS:
            raise BusyError(f"{node.name} has {_MAX_WORKERS} workers already. Cancel a job.")
        await self._make_room(spec.memory, member.memory)
        host, may_run_code = node.mesh.host(), own or member.allows_code
        init = Initialise(spec.kind, spec.worker, spec.leader, node.name, host, may_run_code, cwd)
        try:
            process = JobProcess(node, spec.job, init)
        except OSError as error:
            raise UnavailableError(f"{node.name} can't start a worker: {error}.") from error
        process.on_end = partial(self._release, spec)
        self._workers[spec.worker] = spec, process
        node.router.send(Watch(spec.worker, spec.leader))  # The worker ends when its leader does.
        node.sync.publish()
        log.info("A worker of job %s has started.", spec.job)

    async def _resize(self, spec: WorkerSpec) -> None:
        sync = self.node.sync
        if running := self._workers.get(spec.worker):
            more = Counter(spec.memory) - Counter(running[0].memory)
            await self._make_room(more, sync.publish().memory)
        if not (running := self._workers.get(spec.worker)):  # It may have ended during the wait.
            raise UnavailableError(f"That worker on {self.node.name} has ended.")
        self._workers[spec.worker] = replace(running[0], memory=spec.memory), running[1]
        sync.publish()

    async def _make_room(self, memory: dict[str, int], available: Mapping[str, int]) -> None:
        """Unloads idle models while free memory is short, if that can make the worker fit.

        Free memory fluctuates, so a worker is refused only by the node's limits, as a stage is.
        """
        sync, id = self.node.sync, self.node.mesh.id
        idle = [d for d in capacity.evictable(sync.cluster) if _runs_on(d, id)]
        if self._lacking(memory, self._limits, [d.model.key for d in idle]) == 0:
            for deployment in idle:
                if self._lacking(memory, available, []):
                    await self._unload(deployment.model.key)
        if lacking := self._lacking(memory, self._limits, []):
            raise DoesNotFitError(
                f"{self.node.name} lacks {format_size(lacking)} for a worker. Unload a model, "
                "cancel a job, or raise its --memory."
            )

    def _lacking(self, memory: dict[str, int], sizes: Mapping[str, int], without: list[str]) -> int:
        id, taken = self.node.mesh.id, capacity.taken(self.node.sync.cluster, without)
        return sum(max(0, taken[id, pool] + n - sizes.get(pool, 0)) for pool, n in memory.items())

    def _release(self, spec: WorkerSpec) -> None:
        _, process = self._workers.pop(spec.worker)
        log.info("Job %s: %s", spec.job, process.reason)
        self.node.sync.publish()


def _runs_on(deployment: Deployment, node: str) -> bool:
    return any(node in placement.nodes for placement in deployment.placements)
