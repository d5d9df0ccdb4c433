"""Between a node and a job's process, besides the mail. `wire.PROTOCOL` covers these too."""

from typing import Any

from potluck.core.errors import Failure
from potluck.core.hardware import Links
from potluck.core.jobs import JobSpec, Kind, Status
from potluck.core.protocol import WireMessage
from potluck.jobs.channel import Address, NodeResources
from potluck.jobs.protocol import Packet

# To a process.


class Initialise(WireMessage, frozen=True):
    kind: Kind
    address: Address
    leader: Address
    node: str
    host: str
    threads: int
    may_run_code: bool
    cwd: str | None
    spec: JobSpec | None = None  # For the leader.


class ResourceUpdate(WireMessage, frozen=True):
    resources: list[NodeResources]
    links: Links


class SpawnResult(WireMessage, frozen=True):
    """The answer to the `Hire` or `Resize` of that number."""

    number: int
    worker: Address | Failure


class StopJob(WireMessage, frozen=True):
    pass


ToProcess = Packet | Initialise | ResourceUpdate | SpawnResult | StopJob


# From a process.


class SpawnWorker(WireMessage, frozen=True):
    number: int
    machine: str
    memory: dict[str, int]


class ResizeWorker(WireMessage, frozen=True):
    number: int
    worker: Address
    memory: dict[str, int]


class StopWorker(WireMessage, frozen=True):
    worker: Address


class StatusUpdate(WireMessage, frozen=True):
    status: Status
    waiting: bool


class ProcessResult(WireMessage, frozen=True):
    """Its last word. A process that ends without one has crashed."""

    result: dict[str, Any] | None = None
    failure: Failure | None = None


LeaderRequest = SpawnWorker | ResizeWorker | StopWorker | StatusUpdate
FromProcess = Packet | LeaderRequest | ProcessResult
