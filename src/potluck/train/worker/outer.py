"""DiLoCo's outer optimiser (arXiv 2311.08105): Nesterov momentum on the groups' mean delta.

- The anchor and its momentum are the same in every group, bit for bit. They are kept on the CPU
  and changed only by single multiplications and additions, which round alike everywhere.
- What quantising left out of a delta stays in the group's own weights, and so in its next delta.
  That is error feedback with no copy of its own.
"""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor, nn

from potluck.train.protocol import Commit
from potluck.train.worker.exchange import Piece, Round


class Outer:
    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._local = {name: tensor.detach().view(-1) for name, tensor in parameters.items()}
        self.anchor = {
            name: tensor.detach().to("cpu", torch.float32, copy=True)
            for name, tensor in parameters.items()
        }
        self.momentum: dict[str, Tensor] = {}  # Empty while rounds are plain averages.

    def delta(self, piece: Piece) -> Tensor:
        local = self._local[piece.name][piece.span].to("cpu", torch.float32)
        return local - self.anchor[piece.name].view(-1)[piece.span]

    def commit(self, gathered: Round | None, order: Commit) -> None:
        """Without a round, nobody had anything to give, and all go back to the anchor."""
        if gathered is None:
            for name, local in self._local.items():
                local.copy_(self.anchor[name].view(-1))
            return
        if not order.momentum:
            self.momentum = {}
        elif not self.momentum:
            self.momentum = {name: torch.zeros_like(value) for name, value in self.anchor.items()}
        for piece, mean, sent in gathered.results():
            unsent = None if sent is None or order.last else self.delta(piece).sub_(sent)
            if order.momentum:
                momentum = self.momentum[piece.name].view(-1)[piece.span]
                mean.add_(momentum.mul_(order.momentum).add_(mean) * order.momentum)
            anchor = self.anchor[piece.name].view(-1)[piece.span].add_(mean.mul_(order.lr))
            self._local[piece.name][piece.span] = anchor if unsent is None else unsent.add_(anchor)

    def digest(self) -> int:
        hashes = (xxhash.xxh3_64_intdigest(t.view(-1).numpy().data) for t in self.anchor.values())
        return sum(hashes) % (1 << 64)
