"""How the processes of a job reach each other, and what a node does for a job's leader.

A job has one leader, on the submitting node, and any number of workers. Each is a child process
of its node and reaches the others through it, so whatever they send is encrypted by the mesh.
The node starts them at these two functions:

    potluck.KIND.leader.lead(spec: JobSpec, context: LeaderContext) -> dict   the result
    potluck.KIND.worker.work(channel: Channel) -> None

Every method here may be called from any thread.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from potluck.core.errors import UnavailableError
from potluck.core.hardware import Links, Machine
from potluck.core.jobs import Status
from potluck.core.units import MIB
from potluck.jobs.protocol import Ack, Ended, Fragment, Packet, Watch

Address = str  # Of one process. It is never reused, so a message for a dead one reaches nobody.

WINDOW_BYTES = 8 * MIB
_FRAGMENT_BYTES = 140_000  # This fits in one frame of the mesh.
_HEADER_BYTES = 128  # Counted for each fragment, so that empty messages fill the window too.
_ACK_EVERY_BYTES = 16 << 10
_BULK_ABOVE_BYTES = 48 << 10  # More than this in flight would delay a model's activations.


class Gone(UnavailableError):
    """A process ended, or its node is out of reach. It never comes back under that address."""

    def __init__(self, address: Address, reason: str, crashed: bool = False) -> None:
        super().__init__(reason)
        self.address = address
        self.crashed = crashed  # It exited or froze, and wasn't stopped or lost with its node.


class Interrupted(Exception):
    """A wait was ended by `Channel.interrupt`."""


class JobMessage(Struct, frozen=True):
    """A whole message, as it is received."""

    sender: Address
    body: bytes


class _Connection:
    """The state of both directions between this process and one other."""

    def __init__(self) -> None:
        self.send_lock = threading.Lock()  # Held for a whole message.
        self.sent = self.sent_bytes = self.delivered_bytes = 0
        self.received = self.received_bytes = self.acked_bytes = 0
        self.out_of_order: dict[int, Fragment] = {}
        self.partial_message: list[memoryview] = []
        self.ended: Ended | None = None

    @property
    def in_flight_bytes(self) -> int:
        return self.sent_bytes - self.delivered_bytes

    @property
    def gone(self) -> Gone | None:
        if (ended := self.ended) and self.received >= ended.fragments:
            return Gone(ended.sender, ended.reason, ended.crashed)
        return None


@dataclass(eq=False)
class Channel:
    """One process's connection to the other processes of its job.

    It cuts messages into fragments and reassembles them. `_emit` passes a packet to the node, and
    `deliver` is given those that come from it.

    - A sender has at most a window of fragments in flight to each receiver, which bounds what the
      nodes buffer. They are acknowledged on arrival, not on reading, so two processes that send to
      each other never deadlock.
    - A process counts as gone only once its last fragment has arrived.
    """

    _emit: Callable[[Packet], None]
    address: Address
    leader: Address
    node: str  # The name of this process's node.
    host: str  # The network address at which other members most likely reach it.
    may_run_code: bool  # It is the submitter, or has `--allow-code`.

    def __post_init__(self) -> None:
        self._change = threading.Condition()
        self._connections: dict[Address, _Connection] = {}
        self._inbox: dict[str, deque[JobMessage]] = {}  # By topic.
        self._interrupted: tuple[str, ...] = ()

    def send(self, to: Address, topic: str, body: bytes) -> None:
        """Sends a message of any size. Messages to one receiver arrive in order.

        It blocks only while the window is full. Raises Gone if the receiver is known to be gone.
        """
        peer, data = self._connection(to), memoryview(body).cast("B")
        with peer.send_lock:
            bulk = peer.in_flight_bytes + len(data) > _BULK_ABOVE_BYTES
            for start in range(0, len(data) or 1, _FRAGMENT_BYTES):
                payload = data[start : start + _FRAGMENT_BYTES]
                with self._change:
                    self._change.wait_for(lambda: peer.ended or peer.in_flight_bytes < WINDOW_BYTES)
                    if peer.ended:
                        raise Gone(to, peer.ended.reason)
                last_topic = topic if start + _FRAGMENT_BYTES >= len(data) else None
                self._emit(Fragment(self.address, to, peer.sent, last_topic, bulk, payload))
                peer.sent += 1
                peer.sent_bytes += len(payload) + _HEADER_BYTES

    def receive(
        self, topic: str, sender: Address | None = None, timeout_s: float | None = None
    ) -> JobMessage:
        """Takes the oldest message on this topic. Raises TimeoutError or Interrupted, or Gone for
        a named sender once all that it sent has been read."""
        peer = None if sender is None else self._connection(sender)

        def poll() -> JobMessage | None:
            if topic.startswith(self._interrupted):
                raise Interrupted(topic)
            messages = self._inbox.get(topic, deque())
            for index, message in enumerate(messages):
                if sender in (None, message.sender):
                    del messages[index]
                    if not messages:
                        del self._inbox[topic]
                    return message
            if peer and (gone := peer.gone):
                raise gone
            return None

        with self._change:
            if message := self._change.wait_for(poll, timeout_s):
                return message
        raise TimeoutError(f"No message came on {topic}.")

    def gone(self, address: Address) -> Gone | None:
        """Why that process is gone, or None. This is known within seconds."""
        peer = self._connection(address)
        with self._change:
            return peer.gone

    def interrupt(self, prefix: str) -> None:
        """Closes the topics with this prefix for good. Their messages are dropped, and receiving
        on them raises Interrupted, also in threads that are waiting now."""
        with self._change:
            self._interrupted += (prefix,)
            self._inbox = {t: v for t, v in self._inbox.items() if not t.startswith(prefix)}
            self._change.notify_all()

    def deliver(self, packet: Packet) -> None:
        ack = None
        with self._change:
            if (peer := self._connections.get(packet.sender)) is None:
                peer = self._connections[packet.sender] = _Connection()
            if peer.gone:
                return
            if isinstance(packet, Fragment):
                ack = self._reassemble(peer, packet)
            elif isinstance(packet, Ack):
                peer.delivered_bytes = max(peer.delivered_bytes, packet.received_bytes)
            elif isinstance(packet, Ended):
                peer.ended = packet
            if peer.gone:
                peer.out_of_order.clear()
                peer.partial_message.clear()
            self._change.notify_all()
        if ack:
            self._emit(ack)

    def _reassemble(self, peer: _Connection, arrived: Fragment) -> Ack | None:
        peer.out_of_order[arrived.number] = arrived
        while fragment := peer.out_of_order.pop(peer.received, None):
            peer.received += 1
            peer.received_bytes += len(fragment.payload) + _HEADER_BYTES
            peer.partial_message.append(fragment.payload)
            if fragment.topic is not None:
                if not fragment.topic.startswith(self._interrupted):
                    message = JobMessage(fragment.sender, b"".join(peer.partial_message))
                    self._inbox.setdefault(fragment.topic, deque()).append(message)
                peer.partial_message.clear()
        if peer.received_bytes - peer.acked_bytes < _ACK_EVERY_BYTES:
            return None
        peer.acked_bytes = peer.received_bytes
        return Ack(self.address, arrived.sender, peer.received_bytes)

    def _connection(self, address: Address) -> _Connection:
        with self._change:
            if known := self._connections.get(address):
                return known
            peer = self._connections[address] = _Connection()
        self._emit(Watch(self.address, address))
        return peer


class NodeResources(Struct, frozen=True):
    """What a member of the cluster has available for this job's workers."""

    machine: Machine  # Its memory is what models and other jobs leave under the node's caps.
    threads: int
    incarnation: str
    is_submitter: bool
    refusal: str | None  # Why it can't work on this job, and the next step.


class LeaderContext(Channel, ABC):
    """The leader's channel, through which it also manages workers and publishes its status."""

    # The job is cancelled or its node is stopping: save soon, and raise CancelledError.
    stopping: bool

    @abstractmethod
    def resources(self) -> list[NodeResources]:
        """Lists the nodes that are present and not leaving. It is cheap to call every second.

        A node that is leaving keeps its training workers for a while, or until they are stopped.
        """

    @abstractmethod
    def links(self) -> Links: ...

    @abstractmethod
    def spawn(self, machine: str, memory: dict[str, int]) -> Address:
        """Starts a worker on the machine with that id, and reserves bytes of its pools until the
        worker ends. It can be sent messages at once. Raises DoesNotFitError or UnavailableError."""

    @abstractmethod
    def resize(self, worker: Address, memory: dict[str, int]) -> None:
        """Changes a worker's reservation. Raises as `spawn` does, and then changes nothing."""

    @abstractmethod
    def stop_worker(self, worker: Address) -> None:
        """Kills a worker and frees its memory. All workers are stopped when the leader ends."""

    @abstractmethod
    def publish(self, status: Status, *, waiting: bool = False) -> None:
        """Is cheap to call. `waiting` says that the job lacks the machines to go on."""
