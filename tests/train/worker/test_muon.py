"""Muon, against torch's own."""

import torch
from torch import nn

from potluck.train.worker.muon import Muon


def test_matrices_and_each_expert_move_as_in_torch_and_the_rest_is_left():
    random = torch.Generator().manual_seed(0)
    shapes = (24, 40), (40, 24), (2, 16, 24), (99, 24), (24,), (24, 1, 4)
    ours = [nn.Parameter(torch.randn(shape, generator=random) / 50) for shape in shapes]
    theirs = [nn.Parameter(each.detach().clone()) for each in (*ours[:2], *ours[2])]
    muon = Muon(ours, vocabulary=99, weight_decay=1.0, precision="fp32")
    reference = torch.optim.Muon(
        theirs, 0.1, weight_decay=1.0, momentum=0.8, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        for each in ours:
            each.grad = torch.randn(each.shape, generator=random)
        for each, gradient in zip(theirs, (ours[0].grad, ours[1].grad, *ours[2].grad), strict=True):
            each.grad = gradient.clone()
        muon.step(0.1)
        reference.step()
    for own, other in zip((*ours[:2], *ours[2]), theirs, strict=True):
        assert (own - other).norm() < 0.03 * other.norm()  # torch's works in bf16.
    assert [each.grad is None for each in ours] == [True] * 3 + [False] * 3
