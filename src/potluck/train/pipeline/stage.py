"""One rank of a pipeline, on torch's 1F1B schedule.

torch's schedule moves hidden states forward and their gradients back. Beside it, the last rank
sends the first each micro-batch's embedded rows, and gets their gradients in return.

Every shape is declared, because torch sends pickles to learn one that isn't.
"""

import struct

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from potluck.core.training import Backend, Workload
from potluck.train.model.section import Section
from potluck.train.pipeline import Peers, RankRunner, as_batch, micro_batches
from potluck.train.pipeline.backends import connect
from potluck.train.rows import Rows

_NUMBER = struct.Struct("<d")


class PipelineRunner(RankRunner):
    """The runner of a rank that shares the model's layers with others."""

    def __init__(
        self, section: Section, workload: Workload, micro_rows: int, peers: Peers, backend: Backend
    ) -> None:
        super().__init__(section, workload, micro_rows)
        self._peers = peers
        self._is_first, self._is_last = peers.rank == 0, peers.rank == peers.last
        self._connection = connect(backend, peers, section.device)
        shape = (micro_rows, workload.length)
        tokens = torch.empty(shape, dtype=torch.long, device="meta")
        hidden = torch.empty(*shape, section.width, device="meta", requires_grad=True)
        device, given = self._connection.device, tokens if self._is_first else hidden
        layers = _Layers(section, peers, device, self._trains_embedding)
        stage = PipelineStage(
            layers, peers.rank, peers.count, device, input_args=given, output_args=hidden
        )
        count = workload.batch_rows // micro_rows
        # With fewer micro-batches than stages there is nothing to alternate, and 1F1B refuses.
        schedule = Schedule1F1B if count >= peers.count else ScheduleGPipe
        loss = section.head.scaled_loss if self._is_last else _no_loss
        self._schedule = schedule(stage, count, loss_fn=loss, scale_grads=False)

    def step(self, rows: Rows) -> float | None:
        section, peers, batch = self.section, self._peers, as_batch(rows)
        micro_tokens = torch.split(batch.tokens, self._micro_rows) if self._is_last else ()
        for tokens in micro_tokens:
            peers.send_tensor(0, "embedded", section.embed(tokens))
        section.clear_gradients()
        losses: list[Tensor] = []
        with self._connection.watched():
            self._schedule.step(
                *([batch.tokens] if self._is_first else []),
                tokens=batch.tokens,
                positions=batch.positions,
                target=batch.targets,
                losses=losses,
                return_outputs=False,
                loss_kwargs={"scale": 1 / max(rows.counted, 1)},
            )
        if self._trains_embedding:
            for tokens in micro_tokens:
                section.embed_backward(tokens, peers.receive_tensor(0, "embedded-gradient"))
        return sum(loss.item() for loss in losses) if self._is_last else None

    @torch.no_grad()
    def evaluate(self, rows: Rows) -> tuple[float, int] | None:
        """The schedule takes one shape of batch only, so this relays hidden states itself."""
        section, peers, total = self.section, self._peers, 0.0
        batches = micro_batches(rows, self._micro_rows)
        following, previous = (peers.rank + 1) % peers.count, (peers.rank - 1) % peers.count
        # The last rank keeps just enough micro-batches in flight to occupy the others.
        unsent = iter(batches if self._is_last else ())

        def feed() -> None:
            if (batch := next(unsent, None)) is not None:
                peers.send_tensor(following, "evaluated", section.embed(batch.tokens))

        for _ in range(peers.count):
            feed()
        for batch in batches:
            hidden = peers.receive_tensor(previous, "evaluated")
            feed()
            hidden = section(hidden, batch.tokens, batch.positions)
            if self._is_last:
                total += section.head.summed_loss(hidden, batch.targets).item()
            else:
                peers.send_tensor(following, "evaluated", hidden)
        return (total, rows.counted) if self._is_last else None

    def total(self, value: float) -> float:
        peers = self._peers
        for other in peers.others:
            peers.send(other, "total", _NUMBER.pack(value))
        values = [
            value if rank == peers.rank else _NUMBER.unpack(peers.receive(rank, "total"))[0]
            for rank in range(peers.count)
        ]
        return float(sum(values))


class _Layers(nn.Module):
    """What the schedule runs. The first stage is given tokens, and the others hidden states."""

    def __init__(
        self, section: Section, peers: Peers, sends_from: torch.device, trains_embedding: bool
    ) -> None:
        super().__init__()
        self._section, self._peers = section, peers
        self._output_device = section.device if peers.rank == peers.last else sends_from
        self._trains_embedding = trains_embedding

    def forward(self, given: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        peers = self._peers
        if peers.rank == 0:
            given = peers.receive_tensor(peers.last, "embedded")
            if self._trains_embedding:
                given.requires_grad_().register_hook(  # type: ignore[no-untyped-call]
                    lambda gradient: peers.send_tensor(peers.last, "embedded-gradient", gradient)
                )
        hidden: Tensor = self._section(given, tokens, positions)
        return hidden.to(self._output_device)


def _no_loss(*_: object) -> Tensor:
    """The schedule runs backward only if it has a loss, which it asks of the last stage alone."""
    raise AssertionError
