"""A process's end of the post: letters into parcels, and parcels into letters.

- A sender keeps at most a window of parcels on the way to each receiver, which bounds what nodes
  hold. Receipts are sent on arrival and not on reading, so two senders never wait for each other.
- A process counts as gone only once its last parcel has arrived.
"""

import threading
from collections import deque
from collections.abc import Callable

from potluck.core.units import MIB
from potluck.jobs.channel import Address, Gone, Interrupted, JobMessage
from potluck.jobs.protocol import Ack, Ended, Fragment, Packet, Watch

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

    def take(self, mail: Packet) -> None:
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
            contact.taken_weight += len(parcel.piece) + _ENVELOPE_BYTES
            contact.pieces.append(parcel.piece)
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
