import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.core.requests import Sampling
from potluck.scheduler.sampling import _candidates, logprobs_of, sample
from potluck.scheduler.speculation import NgramProposer

LOGITS = np.log(np.array([0.4, 0.25, 0.2, 0.1, 0.05], np.float32))


def survivors(logits, sampling):
    """The filters, written the slow and obvious way."""
    order = sorted(range(len(logits)), key=lambda token: -logits[token])[: sampling.top_k or None]
    weights = np.exp((logits[order].astype(float) - logits.max()) / sampling.temperature)
    before = np.cumsum(weights / weights.sum()) - weights / weights.sum()
    return {
        token
        for token, weight, mass in zip(order, weights, before, strict=True)
        if weight >= max(sampling.min_p, np.exp(-30)) and (mass < sampling.top_p or mass == 0)
    }


@given(
    st.integers(0, 1000),
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0, 1, 40, 5000]),
    st.sampled_from([0.0, 0.5, 0.9]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_filters_keep_what_a_full_sort_would(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(size=2000).astype(np.float32)
    sampling = Sampling(temperature, top_k, top_p, min_p)
    assert set(_candidates(logits, sampling)[0]) == survivors(logits, sampling)


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4, 0.25, 0.2, 0.1, 0.05]),
        ({"temperature": 0.5}, np.array([16, 6.25, 4, 1, 0.25]) / 27.5),
        ({"top_p": 0.6}, [0.4 / 0.65, 0.25 / 0.65, 0, 0, 0]),
        ({"logit_bias": ((0, -100), (4, np.log(9)))}, [0, 0.25, 0.2, 0.1, 0.45]),
    ],
)
def test_samples_follow_the_distribution(varying, options, expected):
    count = 3000
    samples = [
        sample(LOGITS, Sampling(seed=n, **options), [0], 1).token
        if varying == "seed"
        else sample(LOGITS, Sampling(seed=7, **options), range(n + 1), 1).token
        for n in range(count)
    ]
    assert np.bincount(samples, minlength=5) / count == pytest.approx(expected, abs=0.03)


def test_a_seed_gives_the_same_samples_in_every_version():
    samples = [sample(LOGITS, Sampling(seed=-5), [0] * (n + 1), 1).token for n in range(12)]
    assert samples == [0, 0, 0, 1, 0, 0, 1, 1, 1, 0, 3, 0]


def test_penalties_count_the_answer_and_the_repeat_penalty_the_prompt_too():
    def best(tokens, prompt_length, **options):
        return sample(LOGITS, Sampling(temperature=0, **options), tokens, prompt_length).token

    assert best([0], 1, presence_penalty=2) == 0
    assert best([4, 0], 1, presence_penalty=0.5) == 1
    assert best([4, 0], 1, frequency_penalty=0.3) == 0
    assert best([4, 0, 0], 1, frequency_penalty=0.3) == 1
    assert best([0], 1, repeat_penalty=2) == 1
    assert best([0, 99, 0], 1, repeat_penalty=1.1, presence_penalty=2) == 1  # As for a drafter.
    assert best([0, *[4] * 64], 1, repeat_penalty=2) == 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_comes_before_the_filters_and_outranks_the_bias_and_the_model(temperature):
    sampling = Sampling(temperature, top_k=1, logit_bias=((0, 100), (7, 100)))
    assert sample(LOGITS, sampling, [0], 1, np.arange(5) >= 3).token == 3
    ruled_out = np.array([0, -np.inf], np.float32)
    assert sample(ruled_out, sampling, [0], 1, np.array([False, True])).token == 1


def test_logprobs_are_the_models_own_and_always_finite():
    own, top = logprobs_of(LOGITS[::-1] + 50, 1, 2)
    assert own == pytest.approx(np.log(0.1), abs=1e-4)
    assert [token for token, _ in top] == [4, 3]
    assert [value for _, value in top] == pytest.approx(np.log([0.4, 0.25]), abs=1e-4)
    assert logprobs_of(LOGITS, 0, 0).top_logprobs == []
    assert logprobs_of(np.array([0, -np.inf], np.float32), 1, 20) == (-9999, [(0, 0), (1, -9999)])


def test_the_ngram_proposer_continues_the_longest_recent_match():
    ngrams = NgramProposer()
    assert ngrams.propose([1, 2, 3], []) is None
    tokens = [1, 2, 3, 4, 5, 9, 3, 7, 8, 1, 2, 3]
    assert ngrams.propose(tokens, []) == (4, 3)
    assert ngrams.propose(tokens, [4]) == (5, 4)


@pytest.mark.parametrize(("last_n", "token"), [(0, 0), (1, 0), (2, 1), (-1, 2)])
def test_the_repeat_penalty_looks_back_as_far_as_it_is_told(last_n, token):
    sampling = Sampling(0, repeat_penalty=5, repeat_last_n=last_n)
    assert sample(LOGITS, sampling, [1, 0, 4], 3).token == token


def plain_sample(logits, sampling, position):
    """Every token's noise, from Python's own integers. Gives the first two, and their distance."""

    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    key, totals = mix(mix(sampling.seed % 2**64) + position), {}
    for token in map(int, survivors(logits, sampling)):
        uniform = ((mix(key + token * 0x9E3779B97F4A7C15) >> 12) + 0.5) / 2**52
        totals[token] = float(logits[token]) - sampling.temperature * math.log(-math.log(uniform))
    first, second, *_ = [*sorted(totals, key=totals.get, reverse=True), None]
    return first, totals[first] - totals.get(second, -np.inf), first if second is None else second


@given(
    st.integers(-(2**63), 2**63 - 1),
    st.sampled_from([4097, 8192, 33_333]),
    st.sampled_from([0.01, 1.0, 3.0, 12.0]),
    st.sampled_from([0.001, 0.7, 1.0, 2.0]),
    st.sampled_from([{}] * 4 + [{"top_k": 40}, {"top_k": 9000}, {"top_k": 20, "top_p": 0.9}]),
    st.sampled_from([{}] * 3 + [{"top_p": 0.95}, {"min_p": 0.05}, {"top_p": 0.5, "min_p": 0.01}]),
    st.sampled_from([1.0, 1.0, 0.5, 0.001]),
)
@settings(max_examples=150)
def test_a_shortlist_gives_the_first_two_of_the_whole_vocabulary(
    seed, size, spread, temperature, top, filters, share_allowed
):
    random = np.random.default_rng(abs(seed))
    logits = (spread * random.standard_normal(size)).astype(np.float32)
    allowed = random.random(size) < share_allowed
    allowed[0] = True
    sampling = Sampling(temperature, seed=seed, **top | filters)
    before = logits.copy()
    found = sample(logits, sampling, [0] * 5, 2, None if allowed.all() else allowed)
    expected = plain_sample(np.where(allowed, logits, -np.inf), sampling, 3)
    assert found == pytest.approx(expected, abs=1e-4)
    assert np.array_equal(logits, before)


def test_top_logprobs_of_a_large_vocabulary_are_its_likeliest():
    logits = np.random.default_rng(0).standard_normal(50_001, np.float32)
    logits[-1] = 9
    found = [token for token, _ in logprobs_of(logits, 0, 20).top_logprobs]
    assert found == np.argsort(-logits)[:20].tolist()
