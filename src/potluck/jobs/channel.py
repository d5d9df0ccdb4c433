"""What a node offers the processes of a job.

A job has one leader, on the submitting node, and any number of workers. Each is a child process
of its node and reaches the others through it, so whatever they send is encrypted by the mesh.

    potluck.KIND.leader.lead(spec: JobSpec, office: Office) -> dict   the result
    potluck.KIND.worker.work(post: Post) -> None

Every method may be called from any thread.
"""

from typing import Protocol

from msgspec import Struct

from potluck.core.errors import UnavailableError
from potluck.core.hardware import Links, Machine
from potluck.core.jobs import Status

Address = str  # Of one process. Never reused, so a message for a dead one finds nobody.


class Gone(UnavailableError):
    """A process ended, or its node is out of reach. It never comes back under that address."""

    def __init__(self, address: Address, reason: str) -> None:
        super().__init__(reason)
        self.address = address


class Interrupted(Exception):
    """A wait was ended by `Post.interrupt`."""


class JobMessage(Struct, frozen=True):
    sender: Address
    body: bytes


class Channel(Protocol):
    @property
    def address(self) -> Address: ...

    @property
    def leader(self) -> Address: ...

    @property
    def node(self) -> str:
        """The name of this process's node."""

    @property
    def host(self) -> str:
        """The address at which other members most likely reach its node."""

    @property
    def threads(self) -> int:
        """How many its node computes with."""

    @property
    def may_run_code(self) -> bool:
        """Its own node's decision: it is the submitter, or was started with `--allow-code`."""

    def send(self, to: Address, topic: str, body: bytes) -> None:
        """Of any size, in order for one receiver. Waits only while much is still on its way.

        Raises Gone if the receiver is known to be.
        """

    def receive(
        self, topic: str, sender: Address | None = None, timeout_s: float | None = None
    ) -> JobMessage:
        """The oldest on this topic. Raises TimeoutError, Interrupted, or Gone for a named sender
        once all that it sent has been read."""

    def gone(self, address: Address) -> str | None:
        """Why that process is gone, or None. Known within seconds."""

    def crashed(self, address: Address) -> bool:
        """It is gone by itself: it ended or froze, and wasn't dismissed or lost with its node."""

    def interrupt(self, prefix: str) -> None:
        """For good: receiving on a topic that starts so raises Interrupted, in those that wait now
        too, and letters on such topics are dropped."""


class NodeResources(Struct, frozen=True):
    """A member of the cluster, as a place for workers."""

    machine: Machine  # Its memory is what models and other jobs leave under the node's caps.
    threads: int
    incarnation: str
    is_submitter: bool
    refusal: str | None  # Why it can't work on this job, and the next step.


class LeaderContext(Channel, Protocol):
    """The leader's post."""

    def resources(self) -> list[NodeResources]:
        """Everyone who is here now, and isn't leaving. Cheap enough to ask every second.

        A node that is leaving keeps its training workers for a while, or until they are dismissed.
        """

    def links(self) -> Links: ...

    def spawn(self, machine: str, memory: dict[str, int]) -> Address:
        """Starts a worker on the machine of that id, and sets aside bytes of its pools until the
        worker ends. It can be sent letters at once. Raises DoesNotFitError or UnavailableError."""

    def resize(self, worker: Address, memory: dict[str, int]) -> None:
        """Changes what is set aside for it. Raises as `hire` does, and then changes nothing."""

    def stop_worker(self, worker: Address) -> None:
        """Kills it, and frees its memory. All are dismissed when the leader ends."""

    def publish(self, status: Status, *, waiting: bool = False) -> None:
        """Cheap. `waiting` says that the job lacks the machines to go on."""

    @property
    def stopping(self) -> bool:
        """The job is cancelled or its node is stopping: save soon, and raise CancelledError."""
