"""The weighted mean of every group's delta, by tensor name, since groups may be cut differently.

Two members send each other their deltas. With more, each averages one slice of every tensor and
sends that back, so a member's traffic stays under one and a half bytes a value at 4 bits, however
many there are. Either way, all of them compute the mean from the same bytes in the same order.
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
from potluck.train.worker.quantising import BLOCK, dequantise, quantise, row_bytes

_PIECE_VALUES = 1 << 18  # Few enough to stay in a CPU's cache.
_LETTER_BYTES = MIB // 4  # The link is kept busy while later pieces are quantised.


class NotFinite(Exception):
    pass


@dataclass(frozen=True)
class Piece:
    name: str
    span: slice  # Of the flattened tensor.

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)

    def blocks(self, member: int = 0, members: int = 1) -> slice:
        count = -(-self.size // BLOCK)
        return slice(count * member // members, count * (member + 1) // members)


class Round:
    """One seat's side of one exchange."""

    def __init__(self, post: Channel, order: Exchange, sizes: dict[str, int]) -> None:
        self._post, self._order = post, order
        names = sorted(sizes)
        self._pieces = [
            Piece(name, slice(start, min(start + _PIECE_VALUES, sizes[name])))
            for name in names
            for start in range(0, sizes[name], _PIECE_VALUES)
        ]
        self._seats = [
            {names[place]: route.address for route in routes for place in route.tensors}
            for routes in order.routes
        ]
        self._members = len(order.shares)
        self._others = [m for m in range(self._members) if m != order.member]
        self._sharded = self._members > 2
        # A mean's rounding is fed back to nobody, so it is made too small to matter.
        self._mean_bits: Bits = 32 if order.bits == 32 else 8
        self.contributes = order.shares[order.member] > 0
        self._sent: list[Tensor | None] = []
        self._held: list[list[Tensor]] = []  # Of each piece: every delta, or the mean's slices.

    def gather(self, delta: Callable[[Piece], Tensor]) -> None:
        """Raises NotFinite, Gone or Interrupted."""
        me, members = self._order.member, self._members
        deltas = _Letters(self._post, f"{self._order.topic}deltas")
        for piece in self._pieces:
            self._sent.append(self._offer(deltas, piece, delta) if self.contributes else None)
        deltas.flush()
        if not self._sharded:
            self._held = [self._collect(deltas, index) for index in range(len(self._pieces))]
            return
        means = _Letters(self._post, f"{self._order.topic}means")
        own = []
        for index, piece in enumerate(self._pieces):
            own.append(quantise(self._mean(self._collect(deltas, index)), self._mean_bits))
            for other in self._others:
                means.write(self._seats[other][piece.name], own[-1])
        means.flush()
        self._held = [
            [
                mine
                if m == me
                else means.read(self._seats[m][p.name], p.blocks(m, members), self._mean_bits)
                for m in range(members)
            ]
            for p, mine in zip(self._pieces, own, strict=True)
        ]

    def results(self) -> Iterator[tuple[Piece, Tensor, Tensor | None]]:
        """Each piece's mean, and this seat's own delta as the others read it."""
        for piece, held, sent in zip(self._pieces, self._held, self._sent, strict=True):
            if self._sharded:
                mean = dequantise(torch.cat(held), self._mean_bits)
            else:
                mean = self._mean(held)
            own = None if sent is None else dequantise(sent, self._order.bits)[: piece.size]
            yield piece, mean[: piece.size], own

    def _offer(self, letters: "_Letters", piece: Piece, delta: Callable[[Piece], Tensor]) -> Tensor:
        values = delta(piece)
        if not values.sum().isfinite():
            raise NotFinite
        rows = quantise(values, self._order.bits)
        for other in self._others:
            letters.write(self._seats[other][piece.name], rows[self._part(piece, other)])
        return rows

    def _collect(self, letters: "_Letters", index: int) -> list[Tensor]:
        piece, sent = self._pieces[index], self._sent[index]
        part = self._part(piece, self._order.member)
        return [
            sent[part]
            if member == self._order.member and sent is not None
            else letters.read(self._seats[member][piece.name], part, self._order.bits)
            for member, share in enumerate(self._order.shares)
            if share > 0
        ]

    def _part(self, piece: Piece, member: int) -> slice:
        return piece.blocks(member, self._members) if self._sharded else piece.blocks()

    def _mean(self, deltas: list[Tensor]) -> Tensor:
        shares = [share for share in self._order.shares if share > 0]
        total = torch.zeros(len(deltas[0]) * BLOCK)
        for rows, share in zip(deltas, shares, strict=True):
            # Not add_(alpha=), which some CPUs fuse and so round differently.
            total.add_(dequantise(rows, self._order.bits).mul_(share))
        return total


class _Letters:
    """Quantised rows back to back. Both ends know their order and sizes, so nothing frames them."""

    def __init__(self, post: Channel, topic: str) -> None:
        self._post, self._topic = post, topic
        self._unsent: dict[Address, bytearray] = {}
        self._unread: dict[Address, Tensor] = {}

    def write(self, to: Address, rows: Tensor) -> None:
        unsent = self._unsent.setdefault(to, bytearray())
        unsent += rows.numpy().tobytes()
        if len(unsent) >= _LETTER_BYTES:
            self._post.send(to, self._topic, bytes(self._unsent.pop(to)))

    def flush(self) -> None:
        for to, unsent in self._unsent.items():
            if unsent:
                self._post.send(to, self._topic, bytes(unsent))
        self._unsent.clear()

    def read(self, sender: Address, blocks: slice, bits: Bits) -> Tensor:
        size = (blocks.stop - blocks.start) * row_bytes(bits)
        unread = self._unread.get(sender, torch.empty(0, dtype=torch.uint8))
        if size and not len(unread):
            body = self._post.receive(self._topic, sender).body
            unread = torch.from_numpy(np.frombuffer(body, np.uint8).copy())
        self._unread[sender] = unread[size:]
        return unread[:size].view(blocks.stop - blocks.start, row_bytes(bits))
