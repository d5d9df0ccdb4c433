"""The seats of a group, as one of them reaches the others through its post."""

from collections.abc import Sequence

from torch import Tensor

from potluck.jobs.channel import Address, Channel, Gone
from potluck.jobs.pytorch import pack, unpack

LOOK_S = 0.25  # How often a wait for one seat looks whether another is gone.


class Peers:
    """Letters are matched by sender and subject, and keep their order."""

    def __init__(self, post: Channel, topic: str, addresses: Sequence[Address], rank: int) -> None:
        self.post, self._topic, self._addresses = post, topic, addresses
        self.rank, self.count = rank, len(addresses)
        self.last = self.count - 1
        self.others = [other for other in range(self.count) if other != rank]

    def send(self, to: int, subject: str, body: bytes) -> None:
        """Returns once the node has it, so the network works while this seat computes."""
        self.post.send(self._addresses[to], f"{self._topic}/{subject}", body)

    def receive(self, sender: int | None, subject: str) -> bytes:
        address = None if sender is None else self._addresses[sender]
        while True:
            try:
                return self.post.receive(f"{self._topic}/{subject}", address, LOOK_S).body
            except TimeoutError:
                self.check()

    def send_tensor(self, to: int, subject: str, tensor: Tensor) -> None:
        self.send(to, subject, pack({"": tensor}))

    def receive_tensor(self, sender: int, subject: str) -> Tensor:
        return unpack(self.receive(sender, subject))[""]

    def check(self, wait_s: float = 0.0) -> None:
        """Raises Interrupted or Gone if the group's work is over."""
        try:
            self.post.receive(f"{self._topic}/nothing", timeout_s=wait_s)
        except TimeoutError:
            for other in self.others:
                if (reason := self.post.gone(self._addresses[other])) is not None:
                    raise Gone(self._addresses[other], reason) from None
