"""Runs a replica's forward and backward passes, on one rank or as a pipeline of several.

`stage.py` has the pipeline's schedule, and `backends.py` carries its tensors between ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from potluck.core.training import Backend, Replica, Workload
from potluck.jobs.channel import Address, Channel
from potluck.jobs.pytorch import pack, torch_device, unpack
from potluck.train.model.section import Section
from potluck.train.model.weights import Fetch
from potluck.train.protocol import ModelSpec
from potluck.train.rows import Rows

POLL_S = 0.25  # A wait for one rank checks this often whether another is gone.


class Peers:
    """One rank's messages to and from the other ranks of its replica.

    Messages are matched by sender and topic, and keep their order. `topic` must be new to all the
    ranks. A wait raises Gone if any of them dies, and Interrupted once that topic is interrupted.
    """

    def __init__(self, channel: Channel, topic: str, addresses: list[Address], rank: int) -> None:
        self.channel, self._prefix, self._addresses = channel, topic, addresses
        self.rank, self.count = rank, len(addresses)
        self.last = self.count - 1
        self.others = [other for other in range(self.count) if other != rank]

    def send(self, to: int, topic: str, body: bytes) -> None:
        """Returns once the node has the message, so the network works while this rank computes."""
        self.channel.send(self._addresses[to], f"{self._prefix}/{topic}", body)

    def receive(self, sender: int | None, topic: str) -> bytes:
        address = None if sender is None else self._addresses[sender]
        while True:
            try:
                return self.channel.receive(f"{self._prefix}/{topic}", address, POLL_S).body
            except TimeoutError:
                self.check()

    def send_tensor(self, to: int, topic: str, tensor: Tensor) -> None:
        self.send(to, topic, pack({"": tensor}))

    def receive_tensor(self, sender: int, topic: str) -> Tensor:
        return unpack(self.receive(sender, topic))[""]

    def check(self, wait_s: float = 0.0) -> None:
        """Raises Interrupted if the replica's topic was closed, or Gone if any rank is gone."""
        try:
            self.channel.receive(f"{self._prefix}/nothing", timeout_s=wait_s)
        except TimeoutError:
            for other in self.others:
                if gone := self.channel.gone(self._addresses[other]):
                    raise gone from None


class RankRunner:
    """Trains and evaluates a rank that has every layer, one micro-batch after another.

    Its subclass runs one rank of several, which all make the same calls with the same rows.
    """

    def __init__(self, section: Section, workload: Workload, micro_rows: int) -> None:
        self.section, self._micro_rows = section, micro_rows
        self._trains_embedding = workload.lora is None

    def step(self, rows: Rows) -> float | None:
        """Replaces each `.grad` with the gradient of the mean loss over the counted tokens.

        It takes the workload's `batch_rows`. The last rank returns that loss.
        """
        section, scale, total = self.section, 1 / max(rows.counted, 1), 0.0
        section.clear_gradients()
        for batch in micro_batches(rows, self._micro_rows):
            embedded = section.embed(batch.tokens).requires_grad_(self._trains_embedding)
            hidden = section(embedded, batch.tokens, batch.positions)
            loss = section.head.scaled_loss(hidden, batch.targets, scale)
            torch.autograd.backward(loss)
            if embedded.grad is not None:
                section.embed_backward(batch.tokens, embedded.grad)
            total += loss.item()
        return total

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> tuple[float, int] | None:
        """Takes any number of rows. The last rank returns the summed loss and counted tokens."""
        section, total = self.section, 0.0
        for batch in micro_batches(rows, self._micro_rows):
            hidden = section(section.embed(batch.tokens), batch.tokens, batch.positions)
            total += section.head.summed_loss(hidden, batch.targets).item()
        return total, rows.counted

    def total(self, value: float) -> float:
        """The sum of every rank's value, the same on each."""
        return value


def build_runner(
    spec: ModelSpec, replica: Replica, peers: Peers, backend: Backend, fetch: Fetch
) -> RankRunner:
    """A process can have only one pipeline's runner, since torch has one default process group."""
    own = replica.ranks[peers.rank]
    device = torch_device(own.device, peers.channel.node)
    section = Section(spec, own, device, fetch, is_last=peers.rank == peers.last)
    if peers.count == 1:
        return RankRunner(section, spec.workload, replica.micro_rows)
    from potluck.train.pipeline.stage import PipelineRunner  # torch's pipelining is slow to import.

    return PipelineRunner(section, spec.workload, replica.micro_rows, peers, backend)


class Batch(NamedTuple):
    """Rows as torch's tensors."""

    tokens: Tensor
    targets: Tensor
    positions: Tensor


def as_batch(rows: Rows) -> Batch:
    arrays = rows.tokens, rows.targets, rows.positions
    return Batch(*(torch.tensor(array, dtype=torch.long) for array in arrays))


def micro_batches(rows: Rows, size: int) -> list[Batch]:
    return [as_batch(rows[first : first + size]) for first in range(0, len(rows), size)]
