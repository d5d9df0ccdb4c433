"""What a node and a job's process send each other besides packets, and what job hosts send."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from potluck.core.errors import Failure
from potluck.core.hardware import Links
from potluck.core.jobs import JobSpec, JobView, Kind, Status
from potluck.core.protocol import Method, WireMessage
from potluck.jobs.channel import Address, NodeResources
from potluck.jobs.protocol import Packet

# From a node to its child process.


class Initialise(WireMessage, frozen=True):
    """The first message, which tells the process what it is."""

    kind: Kind
    address: Address
    leader: Address
    node: str
    host: str
    may_run_code: bool
    cwd: str | None
    spec: JobSpec | None = None  # Only a leader is given it.


class ResourceUpdate(WireMessage, frozen=True):
    """What the cluster could give the job. A leader is sent one whenever that changes."""

    resources: list[NodeResources]
    links: Links


class SpawnResult(WireMessage, frozen=True):
    """The response to the `SpawnWorker` or `ResizeWorker` with that number."""

    number: int
    worker: Address | Failure


class StopJob(WireMessage, frozen=True):
    """Asks a leader to save a checkpoint and end."""


ToProcess = Packet | Initialise | ResourceUpdate | SpawnResult | StopJob


# From a child process to its node.


class SpawnWorker(WireMessage, frozen=True):
    """Asks for a new worker on a machine, with this many bytes of each memory pool."""

    number: int
    machine: str
    memory: dict[str, int]


class ResizeWorker(WireMessage, frozen=True):
    """Asks to change the memory that is reserved for a running worker."""

    number: int
    worker: Address
    memory: dict[str, int]


class StatusUpdate(WireMessage, frozen=True):
    """A leader's progress, and whether the job lacks the machines to go on."""

    status: Status
    waiting: bool


class ProcessResult(WireMessage, frozen=True):
    """A process's last message. One that ends without it has crashed."""

    result: dict[str, Any] | None = None
    failure: Failure | None = None


LeaderRequest = SpawnWorker | ResizeWorker | StatusUpdate
FromProcess = Packet | LeaderRequest | ProcessResult


# Between nodes.

PACKET_CHANNEL = "packets"  # It carries a `Packet`.
JOBS_CHANNEL = "jobs"  # It carries a `JobsUpdate`.
CANCEL_GRACE_S = 540.0  # A large model's step and checkpoint take minutes. A client waits 600 s.


class WorkerSpec(Struct, frozen=True):
    """What a leader's node asks of the node that is to host a worker."""

    job: Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,32}\Z")]  # It becomes a log file's name.
    kind: Kind
    runs_code: bool
    leader: Address
    worker: Address
    memory: dict[str, Annotated[int, Meta(ge=0)]]
    new: bool  # If it is false, this changes the memory of a running worker.


class JobsUpdate(Struct, frozen=True):
    """The ids of all the sender's jobs, and the views of those that have changed."""

    ids: list[str]
    changed: list[JobView]


SPAWN = Method[WorkerSpec, None]("spawn", WorkerSpec, None, timeout_s=30)
CANCEL = Method[str, JobView]("cancel job", str, JobView, CANCEL_GRACE_S + 15)
