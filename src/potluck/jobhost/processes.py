"""The workers on this node, for any member's job, and the memory that is set aside for them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from potluck.cluster import capacity
from potluck.cluster.state import Cluster, Deployment, Member
from potluck.control.state_sync import StateSync
from potluck.core.errors import BusyError, DoesNotFitError, UnavailableError
from potluck.core.hardware import RAM
from potluck.core.jobs import Kind
from potluck.core.protocol import Method
from potluck.core.units import format_size
from potluck.engine.host import HUGE_PAGES
from potluck.jobhost.protocol import (
    FromProcess,
    Initialise,
    LeaderRequest,
    ProcessResult,
    ResourceUpdate,
)
from potluck.jobhost.router import PacketRouter
from potluck.jobhost.store import JobLogs
from potluck.jobs.channel import Address, NodeResources
from potluck.jobs.protocol import Ended, Packet, Watch
from potluck.mesh.mesh import Mesh
from potluck.process.supervisor import ChildProcess, Exit, Liveness
from potluck.stage import protocol
from potluck.threads import on_loop

# JOINED: A leader or a worker, as its node sees it. Lives on the event loop.

_LIVENESS = Liveness(silence_s=8.0, working_silence_s=3600.0, check_s=2.0)
_DECODER: "msgspec.msgpack.Decoder[FromProcess]" = msgspec.msgpack.Decoder(FromProcess)


@dataclass(frozen=True)
class HostEnvironment:
    """What the parts of a node's job service share."""

    name: str
    threads: int
    mesh: Mesh
    sync: StateSync
    switchboard: PacketRouter
    logs: JobLogs


class JobProcess:
    def __init__(
        self,
        premises: HostEnvironment,
        job: str,
        begin: Initialise,
        on_request: Callable[[LeaderRequest], None] = lambda _: None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_end` is called once it is killed or has exited, whichever comes first."""
        self.address = begin.address
        self.outcome: ProcessResult | None = None
        self.reason: str | None = None  # Why it is gone.
        self.exited = asyncio.Event()
        role = "leader" if begin.spec else "worker"
        self._who = f"The {role} on {premises.name}"
        self._leader = begin.leader
        self._switchboard = premises.switchboard
        self._on_request = on_request
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._child = ChildProcess(
            "potluck.jobhost",
            _LIVENESS,
            self._read,
            lambda how: on_loop(self._loop, lambda: self._exit(how)),
            owns_descendants=True,
            on_stderr=lambda line: premises.logs.write(job, role, line),
            secrets=("HF_TOKEN",) if begin.spec else (),
            # Or a task's `list(set(words))` would mean something else in each process.
            tuning={"PYTHONHASHSEED": "0", **({} if begin.spec else HUGE_PAGES)},
        )
        self.send(begin)
        self._switchboard.attach(self.address, self._deliver)

    @property
    def resident_bytes(self) -> int:
        return self._child.resident_bytes

    def send(self, message: object) -> None:
        self._child.send(protocol.encode(message))

    def kill(self, how: str) -> None:
        if self.reason is None:
            self._child.kill()
            self._end(how, False)

    def wait(self) -> None:
        """After `kill`, until its memory is free. Blocks."""
        self._child.wait()

    def _deliver(self, mail: Packet, body: bytes) -> None:
        if isinstance(mail, Ended) and mail.sender == self._leader:
            on_loop(self._loop, lambda: self.kill("is no longer needed."))
        else:
            self._child.send(body)

    def _read(self, body: bytes) -> None:
        message = _DECODER.decode(body)
        if isinstance(message, Packet):
            self._switchboard.post(message, body)
        elif isinstance(message, ProcessResult):
            self.outcome = message
        else:
            on_loop(self._loop, lambda: self._on_request(message))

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
        self.reason = f"{self._who} {how}"
        self._switchboard.detach(self.address, self.reason, crashed)
        self._on_end()


# JOINED: What each member could give a job.


def refusal(member: Member, name: str, *, foreign_code: bool) -> str | None:
    if not member.has_extra:
        return f"{name} lacks Potluck's `train` extra. `potluck doctor` there says how to add it."
    if foreign_code and not member.allows_code:
        return f"{name} runs no code from other machines. Start its node with --allow-code."
    return None


def market(cluster: Cluster, submitter: str, job: str, *, runs_code: bool) -> ResourceUpdate:
    """The job's own memory counts as free, and so does that of models that would make room."""
    idle = [order.model.key for order in capacity.evictable(cluster)]
    offers = []
    for machine in capacity.machines(cluster, ignoring=[job, *idle]):
        member, own = cluster.members[machine.id], machine.id == submitter
        why_not = refusal(member, machine.name, foreign_code=runs_code and not own)
        offers.append(
            NodeResources(machine, member.cores.threads, member.incarnation, own, why_not)
        )
    offers.sort(key=lambda offer: (not offer.is_submitter, offer.machine.name))
    return ResourceUpdate(offers, capacity.links(cluster))


_MOST_WORKERS = 512

log = logging.getLogger(__name__)


class WorkerSpec(Struct, frozen=True):
    job: Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,32}\Z")]  # It names a file here.
    kind: Kind
    runs_code: bool
    leader: Address
    worker: Address
    memory: dict[str, Annotated[int, Meta(ge=0)]]
    new: bool  # Or it changes the memory of a worker that runs.


SPAWN = Method[WorkerSpec, bool]("spawn", WorkerSpec, bool, timeout_s=30)


class WorkerHost:
    def __init__(
        self,
        premises: HostEnvironment,
        limits: Mapping[str, int],
        unload: Callable[[str], Awaitable[None]],
    ) -> None:
        self._premises = premises
        self._limits = limits
        self._unload = unload
        self._hired: dict[Address, tuple[WorkerSpec, JobProcess]] = {}
        premises.mesh.serve(SPAWN, self._take_on)

    @property
    def busy(self) -> bool:
        return bool(self._hired)

    @property
    def training(self) -> bool:
        """Such workers hold the only copy of their latest steps. Evolution's hold nothing."""
        return any(contract.kind == "train" for contract, _ in self._hired.values())

    async def spawn(self, machine: str, contract: WorkerSpec, cwd: str | None) -> None:
        """For a leader on this node. Nothing that comes over the mesh can pass for one."""
        if machine == self._premises.mesh.id:
            await self._take_on(contract, own=True, cwd=cwd)
        else:
            await self._premises.mesh.ask(machine, SPAWN, contract)

    def reserved(self) -> dict[str, dict[str, int]]:
        """By job and pool."""
        jobs: dict[str, Counter[str]] = {}
        for contract, _ in self._hired.values():
            jobs.setdefault(contract.job, Counter()).update(contract.memory)
        return {job: dict(memory) for job, memory in jobs.items()}

    def held(self) -> Counter[str]:
        """The part of that which they have taken, and which the system no longer calls free."""
        held: Counter[str] = Counter()
        for contract, process in self._hired.values():
            ram = min(contract.memory.get(RAM, 0), process.resident_bytes)
            held.update(contract.memory | {RAM: ram})
        return held

    def close(self) -> None:
        processes = [process for _, process in self._hired.values()]
        for process in processes:
            process.kill("stopped with its node.")
        for process in processes:
            process.wait()

    async def _take_on(
        self, contract: WorkerSpec, own: bool = False, cwd: str | None = None
    ) -> bool:
        if not contract.new:
            return await self._resize(contract)
        here = self._premises
        member = here.sync.publish()
        if why_not := refusal(member, here.name, foreign_code=contract.runs_code and not own):
            raise UnavailableError(why_not)
        if member.leaving:
            raise UnavailableError(f"{here.name} is stopping.")
        if len(self._hired) >= _MOST_WORKERS:
            raise BusyError(f"{here.name} has {_MOST_WORKERS} workers already. Cancel a job.")
        await self._make_room(contract.memory, member.memory)
        begin = Initialise(
            contract.kind,
            contract.worker,
            contract.leader,
            here.name,
            here.mesh.host(),
            here.threads,
            own or member.allows_code,
            cwd,
        )
        try:
            process = JobProcess(here, contract.job, begin, on_end=partial(self._release, contract))
        except OSError as error:
            raise UnavailableError(f"{here.name} can't start a worker: {error}.") from error
        self._hired[contract.worker] = contract, process
        here.switchboard.post(Watch(contract.worker, contract.leader))
        here.sync.publish()
        log.info("A worker of job %s has started.", contract.job)
        return True

    async def _resize(self, contract: WorkerSpec) -> bool:
        sync = self._premises.sync
        if hired := self._hired.get(contract.worker):
            more = Counter(contract.memory) - Counter(hired[0].memory)
            await self._make_room(more, sync.publish().memory)
        if not (hired := self._hired.get(contract.worker)):
            raise UnavailableError(f"That worker on {self._premises.name} has ended.")
        self._hired[contract.worker] = replace(hired[0], memory=contract.memory), hired[1]
        sync.publish()
        return True

    async def _make_room(self, memory: dict[str, int], available: Mapping[str, int]) -> None:
        """Free memory wavers, so as for a stage it is only the node's limits that refuse."""
        sync, id = self._premises.sync, self._premises.mesh.id
        idle = [order for order in capacity.evictable(sync.cluster) if _runs_on(order, id)]
        if self._lacking(memory, self._limits, [order.model.key for order in idle]) == 0:
            for order in idle:
                if self._lacking(memory, available, []):
                    await self._unload(order.model.key)
        if lacking := self._lacking(memory, self._limits, []):
            raise DoesNotFitError(
                f"{self._premises.name} lacks {format_size(lacking)} for a worker. Unload a model, "
                "cancel a job, or raise its --memory."
            )

    def _lacking(self, memory: dict[str, int], sizes: Mapping[str, int], without: list[str]) -> int:
        id, taken = self._premises.mesh.id, capacity.taken(self._premises.sync.cluster, without)
        return sum(max(0, taken[id, pool] + n - sizes.get(pool, 0)) for pool, n in memory.items())

    def _release(self, contract: WorkerSpec) -> None:
        _, process = self._hired.pop(contract.worker)
        log.info("Job %s: %s", contract.job, process.reason)
        self._premises.sync.publish()


def _runs_on(order: Deployment, node: str) -> bool:
    return any(node in placement.nodes for placement in order.placements)
