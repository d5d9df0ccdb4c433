"""Averaging between ranks, without a leader or a model."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from potluck.train.protocol import Commit, Exchange, Route, pack_rows, unpack_rows
from potluck.train.rows import IGNORED, Rows
from potluck.train.worker.exchange import BLOCK, AllReduce, dequantise, quantise
from potluck.train.worker.trainer import OuterOptimiser
from tests.support.channels import LocalRouter

SHAPES = {"a": (3,), "b": (64, 5), "c": (600, 500), "d": (), "e": (7, 11)}
PLAIN = Commit(lr=1.0, momentum=0.0, non_finite=False, last=False)


class Replicas:
    """Data-parallel replicas, each split into ranks in a way of its own."""

    def __init__(self, count, seed=0):
        rng, self.router, self.rounds = random.Random(seed), LocalRouter(), 0
        self.ranks = []
        for member in range(count):
            owners = {name: rng.randrange(3) for name in SHAPES}
            for rank in set(owners.values()):
                held = {
                    n: nn.Parameter(torch.zeros(SHAPES[n])) for n in SHAPES if owners[n] == rank
                }
                channel = self.router.open(f"{member}.{rank}", "leader", "node")
                self.ranks.append((member, channel, held, OuterOptimiser(held)))

    def move(self, member, deltas):
        for name, parameter in self.tensors(member, lambda held, _: held).items():
            parameter.data += deltas[name]

    def tensors(self, member, which=lambda _, outer: outer.anchor):
        found = (which(held, outer) for m, _, held, outer in self.ranks if m == member)
        return {name: tensor for each in found for name, tensor in each.items()}

    def average(self, shares, bits, commit=PLAIN):
        self.rounds += 1

        def take_part(rank):
            member, channel, held, outer = rank
            routes = [[] for _ in shares]
            for other, theirs, also, _ in self.ranks:
                indices = [index for index, name in enumerate(sorted(held)) if name in also]
                routes[other].append(Route(theirs.address, indices))
            command = Exchange(f"{self.rounds}/", member, shares, routes, bits)
            all_reduce = AllReduce(
                channel, command, {name: each.numel() for name, each in held.items()}
            )
            all_reduce.run(outer.delta)
            outer.commit(all_reduce, commit)

        with ThreadPoolExecutor(len(self.ranks)) as pool:
            list(pool.map(take_part, self.ranks))


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [1e-20, 1e-4, 1.0, 1e20])
def test_a_value_is_within_half_a_level_of_its_block(bits, size):
    values = noise(0)["c"].view(-1)[: 100 * BLOCK] * size
    values[:BLOCK] = 0
    errors = (dequantise(quantise(values, bits), bits) - values).abs().view(-1, BLOCK)
    levels = values.abs().view(-1, BLOCK).amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert (errors <= 0.505 * levels).all()


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_two_bits_leave_as_little_of_normal_values_as_even_levels_can(size):
    values = noise(0)["c"].view(-1)[: 100 * BLOCK]
    rows = quantise(values * size, 2)
    assert rows.shape == (100, BLOCK // 4 + 2)
    assert (dequantise(rows, 2) / size - values).square().mean() < 0.125  # Max (1960) has 0.119.


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-6), (8, 0.05), (4, 0.4)])
@pytest.mark.parametrize("shares", [[1], [0.25, 0.75], [0, 1], [0.5, 0, 0.2, 0.2, 0.1]])
def test_replicas_split_differently_get_the_same_bits_of_the_weighted_mean(shares, bits, tolerance):
    replicas = Replicas(len(shares), seed=bits)
    deltas = [noise(member) for member in range(len(shares))]
    for member, share in enumerate(shares):
        replicas.move(member, deltas[member] if share else dict.fromkeys(SHAPES, torch.nan))
    replicas.average(shares, bits)
    for name, first in replicas.tensors(0).items():
        mean = sum(share * delta[name] for share, delta in zip(shares, deltas, strict=True))
        assert (first - mean).abs().max() <= tolerance
        for member in range(len(shares)):
            assert torch.equal(replicas.tensors(member)[name], first)
            assert replicas.tensors(member, lambda held, _: held)[name].isfinite().all()


@pytest.mark.parametrize(("bits", "most"), [(4, 1.5), (2, 3)])
def test_what_quantising_drops_is_sent_in_later_rounds(bits, most):
    replicas, delta = Replicas(2), noise(0)
    for _ in range(10):
        for member in (0, 1):
            replicas.move(member, delta)
        replicas.average([0.5, 0.5], bits)
    once = (dequantise(quantise(delta["c"], bits), bits)[:300_000] - delta["c"].view(-1)).std()
    # Without error feedback, the error would be ten times that of one round.
    assert (replicas.tensors(0)["c"] - 10 * delta["c"]).std() < most * once


def test_the_outer_step_is_torchs_nesterov():
    replicas, expected = Replicas(2), nn.Parameter(torch.zeros(SHAPES["b"]))
    reference = torch.optim.SGD([expected], lr=0.7, momentum=0.9, nesterov=True)
    for seed in range(4):
        for member in (0, 1):
            replicas.move(member, noise(seed))
        replicas.average([0.5, 0.5], 32, Commit(0.7, 0.9, non_finite=False, last=False))
        expected.grad = -noise(seed)["b"]
        reference.step()
    torch.testing.assert_close(replicas.tensors(1)["b"], expected.data)


@pytest.mark.parametrize(("count", "most"), [(2, 0.54), (4, 1.57), (12, 1.57)])
def test_a_members_traffic_is_bounded_however_many_there_are(count, most):
    replicas = Replicas(count)
    replicas.average([1 / count] * count, 4)
    values = sum(tensor.numel() for tensor in noise(0).values())
    for member in range(count):
        for end in (0, 1):
            sizes = replicas.router.sent_bytes.items()
            size = sum(n for pair, n in sizes if pair[end].startswith(f"{member}."))
            assert 0.5 * values < size < most * values


def test_any_rows_arrive_as_they_were():
    rng = np.random.default_rng(0)
    tokens, others, positions = rng.integers(0, 200_000, (3, 5, 17), dtype=np.int32)
    choices = [np.roll(tokens, -1, axis=1), others, np.full_like(tokens, IGNORED)]
    rows = Rows(tokens, np.choose(rng.integers(0, 3, tokens.shape), choices), positions)
    back = unpack_rows(pack_rows(rows), 17)
    for name in ("tokens", "targets", "positions"):
        np.testing.assert_array_equal(getattr(back, name), getattr(rows, name), strict=True)
