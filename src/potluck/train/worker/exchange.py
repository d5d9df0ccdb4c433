"""The weighted mean of every replica's delta, computed from quantised values.

- Tensors are matched by name, since replicas may be split differently.
- Every member computes the mean from the same bytes in the same order, and so gets the same bits.
- It uses the mesh whatever `--backend` says, because the members change from round to round.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from potluck.core.train_settings import Bits
from potluck.core.units import MIB
from potluck.jobs.channel import Address, Channel
from potluck.train.protocol import Exchange

BLOCK = 64  # So many values share one scale.
_SCALE_BYTES = 2  # A scale is a bfloat16, which has the range of the deltas themselves.
_TOP_LEVELS = {2: 1.5, 4: 7, 8: 127}  # By bits. Levels are 1 apart, and symmetric about 0.
_CHUNK_VALUES = 1 << 18  # These are few enough to stay in a CPU's cache.
_MESSAGE_BYTES = MIB // 4  # Sending this early keeps the link busy while the rest is quantised.


class NonFiniteDelta(Exception):
    """This rank's own delta has a NaN or an infinity."""


@dataclass(frozen=True)
class Chunk:
    """A run of one flattened tensor's values, which is quantised and averaged at once."""

    name: str
    span: slice

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)


class AllReduce:
    """One rank's side of one exchange.

    Two members send each other their whole deltas. With more, each averages one shard of every
    chunk and sends that back (a reduce-scatter, then an all-gather). A member's traffic so stays
    under one and a half bytes a value at 4 bits, however many members there are.
    """

    def __init__(self, channel: Channel, command: Exchange, sizes: dict[str, int]) -> None:
        self._channel, self._command = channel, command
        names = sorted(sizes)
        self._chunks = [
            Chunk(name, slice(start, min(start + _CHUNK_VALUES, sizes[name])))
            for name in names
            for start in range(0, sizes[name], _CHUNK_VALUES)
        ]
        self._owners = [  # For each member, the rank that has each tensor.
            {names[index]: route.address for route in routes for index in route.tensors}
            for routes in command.routes
        ]
        self._members = len(command.shares)
        self._others = [m for m in range(self._members) if m != command.member]
        self._sharded = self._members > 2
        # A mean's rounding error is fed back to nobody, so it is made too small to matter.
        self._mean_bits: Bits = 32 if command.bits == 32 else 8
        self._sent: list[Tensor | None] = []
        self._received: list[list[Tensor]] = []  # By chunk: every delta, or the mean's shards.

    def run(self, delta: Callable[[Chunk], Tensor]) -> None:
        """Raises NonFiniteDelta, Gone or Interrupted."""
        me, bits = self._command.member, self._mean_bits
        contributes = self._command.shares[me] > 0
        deltas = _BlockStream(self._channel, f"{self._command.topic}deltas")
        for chunk in self._chunks:
            self._sent.append(self._scatter(deltas, chunk, delta(chunk)) if contributes else None)
        deltas.flush()
        if not self._sharded:
            self._received = [self._collect(deltas, index) for index in range(len(self._chunks))]
            return
        means = _BlockStream(self._channel, f"{self._command.topic}means")
        own = []
        for index, chunk in enumerate(self._chunks):
            own.append(quantise(self._mean(self._collect(deltas, index)), bits))
            for other in self._others:
                means.write(self._owners[other][chunk.name], own[-1])
        means.flush()
        for chunk, mine in zip(self._chunks, own, strict=True):
            shards = [
                means.read(self._owners[other][chunk.name], self._shard(chunk, other), bits)
                for other in self._others
            ]
            shards.insert(me, mine)
            self._received.append(shards)

    def results(self) -> Iterator[tuple[Chunk, Tensor, Tensor | None]]:
        """Yields each chunk's mean, and this rank's own delta as the others read it."""
        for chunk, received, sent in zip(self._chunks, self._received, self._sent, strict=True):
            if self._sharded:
                mean = dequantise(torch.cat(received), self._mean_bits)
            else:
                mean = self._mean(received)
            own = None if sent is None else dequantise(sent, self._command.bits)[: chunk.size]
            yield chunk, mean[: chunk.size], own

    def _scatter(self, stream: "_BlockStream", chunk: Chunk, delta: Tensor) -> Tensor:
        if not delta.sum().isfinite():
            raise NonFiniteDelta
        blocks = quantise(delta, self._command.bits)
        for other in self._others:
            stream.write(self._owners[other][chunk.name], blocks[self._shard(chunk, other)])
        return blocks

    def _collect(self, stream: "_BlockStream", index: int) -> list[Tensor]:
        chunk, sent = self._chunks[index], self._sent[index]
        shard = self._shard(chunk, self._command.member)
        return [
            sent[shard]
            if member == self._command.member and sent is not None
            else stream.read(self._owners[member][chunk.name], shard, self._command.bits)
            for member, share in enumerate(self._command.shares)
            if share > 0
        ]

    def _shard(self, chunk: Chunk, member: int) -> slice:
        """The blocks of the chunk that this member averages."""
        count, members = -(-chunk.size // BLOCK), self._members
        if not self._sharded:
            return slice(0, count)
        return slice(count * member // members, count * (member + 1) // members)

    def _mean(self, deltas: list[Tensor]) -> Tensor:
        shares = [share for share in self._command.shares if share > 0]
        total = torch.zeros(len(deltas[0]) * BLOCK)
        for blocks, share in zip(deltas, shares, strict=True):
            # Some CPUs would fuse add_(alpha=) into one operation, which rounds differently.
            total.add_(dequantise(blocks, self._command.bits).mul_(share))
        return total


class _BlockStream:
    """Quantised blocks back to back, unframed, since both ends know their order and sizes."""

    def __init__(self, channel: Channel, topic: str) -> None:
        self._channel, self._topic = channel, topic
        self._unsent: dict[Address, bytearray] = {}
        self._unread: dict[Address, Tensor] = {}

    def write(self, to: Address, blocks: Tensor) -> None:
        unsent = self._unsent.setdefault(to, bytearray())
        unsent += blocks.numpy().tobytes()
        if len(unsent) >= _MESSAGE_BYTES:
            self._channel.send(to, self._topic, bytes(self._unsent.pop(to)))

    def flush(self) -> None:
        for to, unsent in self._unsent.items():
            if unsent:
                self._channel.send(to, self._topic, bytes(unsent))
        self._unsent.clear()

    def read(self, sender: Address, blocks: slice, bits: Bits) -> Tensor:
        size = (blocks.stop - blocks.start) * _block_bytes(bits)
        unread = self._unread.get(sender, torch.empty(0, dtype=torch.uint8))
        if size and not len(unread):
            body = self._channel.receive(self._topic, sender).body
            unread = torch.from_numpy(np.frombuffer(body, np.uint8).copy())
        self._unread[sender] = unread[size:]
        return unread[:size].view(blocks.stop - blocks.start, _block_bytes(bits))


def _block_bytes(bits: Bits) -> int:
    return BLOCK * bits // 8 + (0 if bits == 32 else _SCALE_BYTES)


def quantise(values: Tensor, bits: Bits) -> Tensor:
    """Turns finite fp32 values into a row of bytes for each block, which starts with its scale.

    The last block is padded with zeros.
    """
    flat = values.reshape(-1)
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)
    if not len(blocks):  # A small tensor's shard can be empty, which torch can't view as bytes.
        return torch.empty(0, _block_bytes(bits), dtype=torch.uint8)
    if bits == 32:
        return blocks.view(torch.uint8)
    top = _TOP_LEVELS[bits]
    if bits == 2:  # Four levels suit normal values best if they are a standard deviation apart.
        scales = (
            torch.linalg.vector_norm(blocks, dim=1, keepdim=True, dtype=torch.float64) / BLOCK**0.5
        )
    else:
        scales = blocks.abs().amax(1, keepdim=True) / top
    scales = scales.clamp_(min=1e-30).bfloat16()
    levels = (blocks / scales.float()).add_(top).round_().clamp_(0, 2 * top).to(torch.uint8)
    levels = (levels.view(len(blocks), 8 // bits, -1) << _shifts(bits)).sum(1, dtype=torch.uint8)
    return torch.cat([scales.view(torch.uint8), levels], dim=1)


def dequantise(rows: Tensor, bits: Bits) -> Tensor:
    """Keeps the padding. It is one multiplication a value, so every machine gets the same bits."""
    if not len(rows):
        return torch.empty(0)
    if bits == 32:
        return rows.flatten().clone().view(torch.float32)
    scales = rows[:, :_SCALE_BYTES].flatten().clone().view(torch.bfloat16).float()
    levels = (rows[:, None, _SCALE_BYTES:] >> _shifts(bits) & (1 << bits) - 1).flatten(1)
    return levels.float().sub_(_TOP_LEVELS[bits]).mul_(scales[:, None]).view(-1)


def _shifts(bits: Bits) -> Tensor:
    """Where in a byte each of its values begins."""
    return torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
