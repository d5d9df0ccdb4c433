"""Noise and the methods, against plain statements of the same arithmetic."""

import hashlib
import json
import math
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from potluck import InvalidRequestError
from potluck.core.evolution import EvolveSettings, read_evolve_settings
from potluck.evolve import noise
from potluck.evolve.search import (
    WEIGHTS,
    WORST,
    SearchState,
    centred_ranks,
    fittest,
    mutated,
    open_search,
    to_bytes,
)

DIGESTS = """
import numpy as np
from potluck.core.evolution import EvolveSettings
from potluck.evolve.search import SearchState, open_search, to_bytes

for method in ("es", "ga"):
    start = SearchState(vectors={"weights": to_bytes(np.arange(40_001, dtype=np.float32) / 4096)})
    search = open_search(EvolveSettings(method=method, population=9, weight_decay=0.01), start)
    for _ in range(5):
        search.advance([float(search.candidate(i).weights[7]) for i in range(9)], {})
    print(search.digest())
"""


def start(size, **settings):
    weights = np.linspace(-1, 1, size, dtype=np.float32)
    return open_search(
        EvolveSettings(**settings), SearchState(vectors={WEIGHTS: to_bytes(weights)})
    )


def step(search, population):
    candidates = [search.candidate(index).weights for index in range(population)]
    scores = [-float(np.square(each - 0.5).sum()) for each in candidates]
    search.advance(scores, {})
    return candidates, scores


def test_noise_follows_from_the_hash_alone_across_blocks():
    length = (1 << 20) + (1 << 14)
    raw = hashlib.shake_128(b"potluck noise").digest(12 * length)
    offsets = struct.unpack("<3I", hashlib.shake_128(b"noise 77").digest(12))
    ours = noise.mixed([77], [1], 40_000)
    for index in (0, 1, 16_383, 16_384, 39_999):
        offset = offsets[index >> 14] % (1 << 20) + index % (1 << 14)
        assert ours[index] == (sum(raw[offset::length]) - 1530) / 256


def test_noise_is_standard_normal_and_seeds_are_unrelated():
    one, other = (noise.mixed([seed], [1], 200_000) for seed in (1, 2))
    assert abs(one.mean()) < 0.01 and abs(one.std() - 1) < 0.01
    assert (abs(one) < 1).mean() == pytest.approx(0.683, abs=0.01)
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.01


@pytest.mark.parametrize("without", ["", "X86_V3 X86_V4 AVX512_ICL AVX512_SPR"])
def test_weights_are_these_bits_on_every_cpu_and_in_every_release(without):
    env = os.environ | {"NPY_DISABLE_CPU_FEATURES": without}
    printed = subprocess.check_output([sys.executable, "-c", DIGESTS], env=env, text=True)
    assert printed.split() == ["4581045868878766566", "13862514679333479576"]


@given(st.lists(st.sampled_from([WORST, -1.5, 0.0, 2.0, 1e300]), min_size=2, max_size=20))
def test_ranks_are_centred_and_equals_share_one(scores):
    for score, rank in zip(scores, centred_ranks(scores), strict=True):
        below, equal = sum(x < score for x in scores), scores.count(score)
        assert rank == pytest.approx((below + (equal - 1) / 2) / (len(scores) - 1) - 0.5)


@pytest.mark.parametrize("population", [8, 9])
def test_strategies_equal_torch_s_adamw_on_the_rank_gradient(population):
    search = start(20_000, population=population, sigma=0.25, lr=0.01, weight_decay=0.1)
    weights = torch.tensor(search.champion().weights, dtype=torch.float64)
    adam = torch.optim.AdamW([weights], lr=0.01, weight_decay=0.1, maximize=True)
    for _ in range(4):
        centre = search.champion().weights
        candidates, scores = step(search, population)
        steps = np.round((np.stack(candidates) - centre) / 0.25 * 256).astype(float) / 256
        assert (steps[0] == -steps[1]).all() and steps[0].any()
        weights.grad = torch.tensor(np.array(centred_ranks(scores)) @ steps / population)
        adam.step()
    # Where the gradient cancels to nothing, Adam magnifies its rounding.
    assert np.quantile(abs(search.champion().weights - weights.numpy()), 0.99) < 1e-6


@pytest.mark.parametrize("method", ["es", "ga"])
def test_a_generation_without_scores_changes_no_weight(method):
    search = start(10, method=method, population=8)
    step(search, 8)
    before = search.digest()
    search.advance([WORST] * 8, {})
    assert (search.digest(), search.generation) == (before, 2)


@pytest.mark.parametrize("method", ["es", "ga"])
def test_a_search_opened_from_its_state_goes_on_alike(method):
    settings = {"method": method, "population": 12, "parents": 4}
    search = start(50, **settings)
    for _ in range(25):
        copy = open_search(EvolveSettings(**settings), search.state())
        assert step(copy, 12)[1] == step(search, 12)[1]
        assert copy.digest() == search.digest()


def test_a_lineage_rebuilds_its_weights_but_a_child_costs_one_seed(monkeypatch):
    search = start(30, method="ga", population=8, parents=3, sigma=0.01)
    origin, best = search.champion().weights, []
    for _ in range(60):
        best.append(max(step(search, 8)[1]))
    assert best == sorted(best)  # The elite is never lost.
    lineage = json.loads(search.champion().genome)
    assert len(lineage) > 40 and (mutated(origin, lineage) == search.champion().weights).all()
    calls, perturbed = [], noise.perturbed
    monkeypatch.setattr(noise, "perturbed", lambda *a: calls.append(a) or perturbed(*a))
    step(search, 8)
    assert len(calls) <= 8 + 3


def test_the_earlier_of_equals_is_chosen_and_never_one_that_failed():
    assert fittest([1, WORST, 3, 3, 0], 9) == [2, 3, 0, 4]


@pytest.mark.parametrize(
    "wrong",
    [
        {"population": 1},
        {"population": 10**9},
        {"generations": "many"},
        {"sigma": math.nan},
        {"lr": 0},
        {"target": math.inf},
        {"seed": -1},
        {"method": "cma"},
        {"generation": 3},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(InvalidRequestError, match=next(iter(wrong))):
        read_evolve_settings(wrong)
