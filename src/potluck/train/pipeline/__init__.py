"""Runs a replica's forward and backward passes, on one rank or as a pipeline of several.

`stage.py` has the pipeline's schedule, and `backends.py` carries its tensors between ranks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from potluck.core.training import Backend, Replica, Workload
from potluck.jobs.channel import Address, Channel
from potluck.jobs.pytorch import torch_device
from potluck.train.model.section import Section
from potluck.train.model.weights import Fetch
from potluck.train.rows import Rows


class RankRunner(Protocol):
    """Trains and evaluates one rank's layers.

    Every rank of a replica makes the same calls in the same order, with the same rows. A call that
    waits for another rank raises Gone if that rank dies, and Interrupted after `Channel.interrupt`
    of the runner's topic. The runner can then only be closed.
    """

    def trainable(self) -> dict[str, nn.Parameter]:
        """The trained weights, in fp32 on the rank's device, named as transformers or peft does.

        No two ranks have the same one. They may be changed in place between steps.
        """

    def step(self, rows: Rows) -> float | None:
        """Replaces each `.grad` with the gradient of the mean loss over the counted tokens.

        It takes the workload's `batch_rows`. The last rank returns that loss.
        """

    def evaluate(self, rows: Rows) -> tuple[float, int] | None:
        """Takes any number of rows. The last rank returns the summed loss and counted tokens."""

    def total(self, value: float) -> float:
        """The sum of every rank's value, the same on each."""

    def close(self) -> None: ...


def build_runner(
    config: dict[str, Any],
    workload: Workload,
    replica: Replica,
    rank: int,
    addresses: Sequence[Address],
    channel: Channel,
    topic: str,
    backend: Backend,
    fetch: Fetch,
) -> RankRunner:
    """`addresses` are the ranks', and `topic` must be new to all of them.

    A process has one pipeline's runner at a time, since torch has one default process group.
    """
    own, is_last = replica.ranks[rank], rank == len(replica.ranks) - 1
    device = torch_device(own.device, channel.node)
    section = Section(config, workload, own, device, fetch, is_last=is_last)
    if len(replica.ranks) == 1:
        return _LocalRunner(section, workload, replica.micro_rows)
    # These are imported late, because torch's pipelining is slow to import.
    from potluck.train.pipeline.backends import Peers
    from potluck.train.pipeline.stage import PipelineRunner

    peers = Peers(channel, topic, addresses, rank)
    return PipelineRunner(section, workload, replica.micro_rows, peers, backend)


class _LocalRunner:
    """The runner of a rank that has every layer. It takes micro-batches one after another."""

    def __init__(self, section: Section, workload: Workload, micro_rows: int) -> None:
        self._section, self._micro_rows = section, micro_rows
        self._trains_embedding = workload.lora is None

    def trainable(self) -> dict[str, nn.Parameter]:
        return self._section.trainable()

    def step(self, rows: Rows) -> float:
        section, scale, total = self._section.train(), 1 / max(rows.counted, 1), 0.0
        section.clear_gradients()
        for batch in micro_batches(rows, self._micro_rows):
            embedded = section.embed(batch.tokens).requires_grad_(self._trains_embedding)
            hidden = section(embedded, batch.positions)
            loss = section.head.scaled_loss(hidden, batch.targets, scale)
            torch.autograd.backward(loss)
            if embedded.grad is not None:
                section.embed_backward(batch.tokens, embedded.grad)
            total += loss.item()
        return total

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> tuple[float, int]:
        section, total = self._section.eval(), 0.0
        for batch in micro_batches(rows, self._micro_rows):
            hidden = section(section.embed(batch.tokens), batch.positions)
            total += section.head.summed_loss(hidden, batch.targets).item()
        return total, rows.counted

    def total(self, value: float) -> float:
        return value

    def close(self) -> None:
        pass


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
