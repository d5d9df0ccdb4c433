"""Between a node and a job's process, besides the mail. `wire.PROTOCOL` covers these too."""

from typing import Any

from potluck.core.errors import Failure
from potluck.core.hardware import Links
from potluck.core.jobs import JobSpec, Kind, Status
from potluck.core.protocol import WireMessage
from potluck.jobs.channel import Address, NodeResources
from potluck.jobs.protocol import Packet

# To a process.


class Begin(WireMessage, frozen=True):
    kind: Kind
    address: Address
    leader: Address
    node: str
    host: str
    threads: int
    may_run_code: bool
    cwd: str | None
    spec: JobSpec | None = None  # For the leader.


class Market(WireMessage, frozen=True):
    resources: list[NodeResources]
    links: Links


class Hired(WireMessage, frozen=True):
    """The answer to the `Hire` or `Resize` of that number."""

    number: int
    worker: Address | Failure


class Stop(WireMessage, frozen=True):
    pass


ToProcess = Packet | Begin | Market | Hired | Stop


# From a process.


class Hire(WireMessage, frozen=True):
    number: int
    machine: str
    memory: dict[str, int]


class Resize(WireMessage, frozen=True):
    number: int
    worker: Address
    memory: dict[str, int]


class Dismiss(WireMessage, frozen=True):
    worker: Address


class Publish(WireMessage, frozen=True):
    status: Status
    waiting: bool


class Outcome(WireMessage, frozen=True):
    """Its last word. A process that ends without one has crashed."""

    result: dict[str, Any] | None = None
    failure: Failure | None = None


Request = Hire | Resize | Dismiss | Publish
FromProcess = Packet | Request | Outcome
