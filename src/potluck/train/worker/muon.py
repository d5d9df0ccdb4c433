"""Muon: momentum whose singular values are all moved to about 1 (arXiv 2502.16982).

torch's own works in bf16 on every device, which is slow on most CPUs, and takes only 2-D tensors.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from potluck.core.training import Precision

# These two suit the small batches of home machines, and matter most to replicas that average. With
# the customary 0.95 for both, a tiny model ended 4% above DDP's loss in place of 2%.
_MOMENTUM = 0.8
ADAMW_BETAS = (0.9, 0.998)  # For the tensors that Muon leaves.
_ADAMW_RMS = 0.2  # Updates are scaled to AdamW's usual size, so that both take the same rate.
_POLYNOMIAL = 3.4445, -4.7750, 2.0315  # The published Newton-Schulz iteration.
_ITERATIONS = 5


class Muon:
    """Steps the matrices, and clears their gradients. Another optimiser then steps the rest.

    A tensor with an axis of the vocabulary's size is an embedding or a head, and is left to it too.
    A 3-D tensor is a stack of experts' matrices.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        vocabulary: int,
        weight_decay: float,
        precision: Precision,
    ) -> None:
        self.velocity = {
            each: torch.zeros_like(each)
            for each in parameters
            if each.ndim in (2, 3) and min(each.shape[-2:]) > 1 and vocabulary not in each.shape
        }
        self._weight_decay, self._type = weight_decay, torch.float32
        if self.velocity:
            from potluck.train.model.section import product_type  # It imports transformers.

            self._type = product_type(next(iter(self.velocity)).device, precision)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for matrix, velocity in self.velocity.items():
            if matrix.grad is not None:
                velocity.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalise(matrix.grad.lerp_(velocity, _MOMENTUM).to(self._type))
                matrix.mul_(1 - lr * self._weight_decay)
                matrix.sub_(update, alpha=lr * _ADAMW_RMS * max(matrix.shape[-2:]) ** 0.5)
                matrix.grad = None


def _orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[-2] > matrix.shape[-1]:  # The smaller Gram matrix is cheaper.
        return _orthogonalise(matrix.mT).mT
    first, third, fifth = _POLYNOMIAL
    matrix = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.mT
        matrix = ((gram @ gram).mul_(fifth).add_(gram, alpha=third) @ matrix).add_(
            matrix, alpha=first
        )
    return matrix
