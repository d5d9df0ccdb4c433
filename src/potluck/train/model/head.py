"""The loss, from the hidden states that a model would give its output matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from potluck.train.model.weights import add_product
from potluck.train.rows import IGNORED

_LOGIT_TOKENS = 256  # So many tokens' logits are held at once.
_CPU_BLOCK = 2**20  # So many values are converted at once, few enough to stay in the cache.
_GPU_BLOCK = 2**24  # A GPU needs more to be worth a kernel's launch.


class LmHead:
    """Computes the cross-entropy loss from the last hidden states.

    A micro-batch's logits and their gradients can outweigh all its other activations. So they are
    made for a few tokens at a time, only for tokens with a target, and become gradients at once.
    `finish` is what the model does to them after its output matrix, such as a soft cap.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        finish: Callable[[Tensor], Tensor] | None,
        dtype: torch.dtype,
    ) -> None:
        self._weight, self._bias, self._finish, self._dtype = weight, bias, finish, dtype
        block = _CPU_BLOCK if weight.device.type == "cpu" else _GPU_BLOCK
        vocabulary, width = weight.shape
        entries = max(1, block // width)
        self._blocks = [slice(first, first + entries) for first in range(0, vocabulary, entries)]
        self._softmax_rows = max(1, block // vocabulary)

    def summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._loss(hidden, targets, None)[0]

    def scaled_loss(self, hidden: Tensor, targets: Tensor, scale: float) -> Tensor:
        """Adds to the weight's gradient at once. The result's `backward` reaches the layers."""
        total, gradient = self._loss(hidden, targets, scale)
        # The second term is zero, but its gradient is the one that was just computed.
        carrier = (hidden * gradient).sum()
        return total * scale + (carrier - carrier.detach())

    @torch.no_grad()
    def _loss(self, hidden: Tensor, targets: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        """The sum over counted tokens, and the gradient of `scale` times it, if that is given."""
        states, targets = hidden.flatten(0, 1), targets.to(hidden.device).flatten()
        total = torch.zeros((), device=hidden.device)
        gradient = torch.zeros_like(states)
        counted = (targets != IGNORED).nonzero().flatten()
        for first in range(0, len(counted), _LOGIT_TOKENS):
            chosen = counted[first : first + _LOGIT_TOKENS]
            x = states[chosen].to(self._dtype)
            logits = x.new_empty(len(x), len(self._weight))
            for block in self._blocks:
                logits[:, block] = x @ self._weight[block].to(self._dtype).T
            total += self._score(logits, targets[chosen], scale)
            if scale is not None:
                gradient[chosen] = self._backward(x, logits)
        return total, gradient.view_as(hidden)

    def _score(self, logits: Tensor, targets: Tensor, scale: float | None) -> Tensor:
        """The summed loss. With `scale`, the logits are overwritten by their gradient."""
        total = torch.zeros((), device=logits.device)
        size, targets = self._softmax_rows, targets[:, None]
        for rows, wanted in zip(torch.split(logits, size), torch.split(targets, size), strict=True):
            raw = final = rows.float() if self._bias is None else rows.float() + self._bias
            if self._finish:
                with torch.set_grad_enabled(scale is not None):
                    final = self._finish((raw := raw.detach().requires_grad_()).clone())
            logs = final.log_softmax(-1)
            scores = logs.gather(1, wanted)
            total -= scores.sum()
            if scale is not None:
                gradient = logs.exp_().scatter_(1, wanted, scores.expm1()).mul_(scale)
                if self._finish:
                    (gradient,) = torch.autograd.grad(final, raw, gradient)
                if self._bias is not None and self._bias.grad is not None:
                    self._bias.grad += gradient.sum(0)
                rows.copy_(gradient)
        return total

    def _backward(self, x: Tensor, logits_gradient: Tensor) -> Tensor:
        x_gradient = torch.zeros_like(x, dtype=torch.float32)
        for block in self._blocks:
            block_gradient = logits_gradient[:, block].contiguous()
            x_gradient += block_gradient @ self._weight[block].to(self._dtype)
            if self._weight.grad is not None:
                add_product(self._weight.grad[block], block_gradient.T, x)
        return x_gradient
