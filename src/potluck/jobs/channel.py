"""What a node offers the processes of a job.

A job has one leader, on the submitting node, and any number of workers. Each is a child process
of its node and reaches the others through it, so whatever they send is encrypted by the mesh.

    potluck.KIND.leader.lead(spec: JobSpec, office: Office) -> dict   the result
    potluck.KIND.worker.work(post: Post) -> None

Every method may be called from any thread.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from potluck.core.errors import UnavailableError
from potluck.core.hardware import Links, Machine
from potluck.core.jobs import Status
from potluck.core.units import MIB
from potluck.jobs.protocol import Ack, Ended, Fragment, Packet, Watch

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


# JOINED: A process's end of the post: letters into parcels, and parcels into letters.
# JOINED: - A sender keeps at most a window of parcels on the way to each receiver, which bounds what nodes
# JOINED:   hold. Receipts are sent on arrival and not on reading, so two senders never wait for each other.
# JOINED: - A process counts as gone only once its last parcel has arrived.

WINDOW_BYTES = 8 * MIB
_PIECE_BYTES = 140_000  # One frame of the mesh.
_ENVELOPE_BYTES = 128
_RECEIPT_EVERY_BYTES = 16 << 10
_BULK_PAST_BYTES = 48 << 10  # More than this on the way would hold up a model's activations.


class _Contact:
    def __init__(self) -> None:
        self.sending = threading.Lock()  # Held for a whole letter.
        self.sent = self.sent_weight = self.arrived_weight = 0
        self.taken = self.taken_weight = self.receipted_weight = 0
        self.early: dict[int, Fragment] = {}
        self.pieces: list[memoryview] = []
        self.ended: Ended | None = None

    @property
    def gone(self) -> str | None:
        return self.ended.reason if self.ended and self.taken >= self.ended.parcels else None


class FragmentChannel:
    """A `Post`. `emit` hands mail to the node, and `take` is given what comes from there."""

    def __init__(
        self,
        emit: Callable[[Packet], None],
        *,
        address: Address,
        leader: Address,
        node: str,
        host: str,
        threads: int,
        may_run_code: bool,
    ) -> None:
        self.address = address
        self.leader = leader
        self.node = node
        self.host = host
        self.threads = threads
        self.may_run_code = may_run_code
        self._emit = emit
        self._change = threading.Condition()
        self._contacts: dict[Address, _Contact] = {}
        self._letters: dict[str, deque[JobMessage]] = {}
        self._interrupted: tuple[str, ...] = ()

    def send(self, to: Address, topic: str, body: bytes) -> None:
        contact, rest = self._contact(to), memoryview(body).cast("B")
        with contact.sending:
            bulk = contact.sent_weight - contact.arrived_weight + len(rest) > _BULK_PAST_BYTES
            for start in range(0, len(rest) or 1, _PIECE_BYTES):
                piece = rest[start : start + _PIECE_BYTES]
                with self._change:
                    self._change.wait_for(
                        lambda: (
                            contact.ended
                            or contact.sent_weight - contact.arrived_weight < WINDOW_BYTES
                        )
                    )
                    if contact.ended:
                        raise Gone(to, contact.ended.reason)
                last = topic if start + _PIECE_BYTES >= len(rest) else None
                self._emit(Fragment(self.address, to, contact.sent, last, bulk, piece))
                contact.sent += 1
                contact.sent_weight += len(piece) + _ENVELOPE_BYTES

    def receive(
        self, topic: str, sender: Address | None = None, timeout_s: float | None = None
    ) -> JobMessage:
        contact = None if sender is None else self._contact(sender)

        def look() -> JobMessage | None:
            if topic.startswith(self._interrupted):
                raise Interrupted(topic)
            letters = self._letters.get(topic, deque())
            for index, letter in enumerate(letters):
                if sender in (None, letter.sender):
                    del letters[index]
                    if not letters:
                        del self._letters[topic]
                    return letter
            if sender and contact and contact.gone:
                raise Gone(sender, contact.gone)
            return None

        with self._change:
            if letter := self._change.wait_for(look, timeout_s):
                return letter
        raise TimeoutError(f"No letter came on {topic}.")

    def gone(self, address: Address) -> str | None:
        contact = self._contact(address)
        with self._change:
            return contact.gone

    def crashed(self, address: Address) -> bool:
        ended = self._contact(address).ended
        return ended is not None and ended.crashed

    def interrupt(self, prefix: str) -> None:
        with self._change:
            self._interrupted += (prefix,)
            self._letters = {t: v for t, v in self._letters.items() if not t.startswith(prefix)}
            self._change.notify_all()

    def deliver(self, mail: Packet) -> None:
        receipt = None
        with self._change:
            contact = self._contacts.get(mail.sender)
            if contact is None:
                contact = self._contacts[mail.sender] = _Contact()
            if contact.gone:
                return
            if isinstance(mail, Fragment):
                receipt = self._sort(contact, mail)
            elif isinstance(mail, Ack):
                contact.arrived_weight = max(contact.arrived_weight, mail.weight)
            elif isinstance(mail, Ended):
                contact.ended = mail
            if contact.gone:
                contact.early.clear()
                contact.pieces.clear()
            self._change.notify_all()
        if receipt:
            self._emit(receipt)

    def _sort(self, contact: _Contact, arrived: Fragment) -> Ack | None:
        contact.early[arrived.number] = arrived
        while parcel := contact.early.pop(contact.taken, None):
            contact.taken += 1
            contact.taken_weight += len(parcel.payload) + _ENVELOPE_BYTES
            contact.pieces.append(parcel.payload)
            if parcel.topic is not None:
                if not parcel.topic.startswith(self._interrupted):
                    letter = JobMessage(parcel.sender, b"".join(contact.pieces))
                    self._letters.setdefault(parcel.topic, deque()).append(letter)
                contact.pieces.clear()
        if contact.taken_weight - contact.receipted_weight < _RECEIPT_EVERY_BYTES:
            return None
        contact.receipted_weight = contact.taken_weight
        return Ack(self.address, arrived.sender, contact.taken_weight)

    def _contact(self, address: Address) -> _Contact:
        with self._change:
            if known := self._contacts.get(address):
                return known
            contact = self._contacts[address] = _Contact()
        self._emit(Watch(self.address, address))
        return contact
