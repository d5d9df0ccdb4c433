"""Choosing a token from logits.

The sampled token has the largest sum of logit and Gumbel noise, and the noise is a hash of the
seed, the position and the token. So any head can repeat a sample from the tokens alone. A draft
model given the same noise tends to sample what the target will, and changes nothing of the target.

A large vocabulary is first narrowed to a shortlist, in a few passes that take no logarithm and sort
nothing. The shortlist holds the winner and the runner-up, so it never changes a sample.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.core.requests import Sampling
from potluck.scheduler import noise

Logits = NDArray[np.float32]
Mask = NDArray[np.bool_]  # For each token, whether it may be sampled.
Ids = NDArray[np.intp]

_FEW = 4096  # So many tokens are sampled from directly.
_STRIDE = 64  # One token in so many stands for the others, to estimate a count or a threshold.
_SLACK = 1e-3  # In scores. It covers float32's rounding of a threshold.
_NEGLIGIBLE = 30.0  # A token this far below the best is sampled once in 10^13 times.
_GREEDY_BELOW = 1e-4  # A lower temperature counts as 0, which can't be divided by.
_FIRST_NUCLEUS = 512  # Tokens that top-p sorts at first. They nearly always hold enough mass.
_LEAST_LOGIT = -1e30  # A model may rule out the only tokens that a grammar allows.
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Sample(NamedTuple):
    """A sampled token, and how clearly it won."""

    token: int
    margin: float  # Its lead over the runner-up, noise included, in logits.
    runner_up: int  # The token itself, if no other may be sampled.


class Logprobs(NamedTuple):
    """Log probabilities by the model alone: before penalties, bias, grammar and temperature."""

    logprob: float
    top_logprobs: list[tuple[int, float]]  # The likeliest tokens, in order.


def sample(
    logits: Logits,
    sampling: Sampling,
    tokens: Sequence[int],
    prompt_length: int,
    allowed: Mask | None = None,
) -> Sample:
    """The token that follows `tokens`, of which the first `prompt_length` are the prompt."""
    best = logits.max()
    if not np.isfinite(best):
        raise BadModelError(
            "The model's output is not a number. Check the devices with `potluck doctor`, or try "
            "another copy or quantisation of the model."
        )
    adjusted = _penalised(logits, sampling, tokens, prompt_length)
    if sampling.logit_bias:
        adjusted = _biased(adjusted, sampling.logit_bias)
    if allowed is not None:
        adjusted = np.where(allowed, np.maximum(adjusted, _LEAST_LOGIT), -np.inf)
    if sampling.temperature < _GREEDY_BELOW:
        return _argmax(adjusted.copy() if adjusted is logits else adjusted)
    key = noise.key_of(sampling.seed, len(tokens) - prompt_length)
    ids, total = _shortlist(adjusted, best if adjusted is logits else adjusted.max(), sampling, key)
    kept, scores = _candidates(adjusted[ids], sampling, total)
    ids = ids[kept]
    first, margin, second = _argmax(scores + noise.noise_of(key, ids))
    return Sample(int(ids[first]), margin * sampling.temperature, int(ids[second]))


def prepare(sampling: Sampling, position: int, vocabulary: int) -> None:
    """Hashes the noise for that position of the output beforehand, if all tokens' may be needed."""
    filters = sampling.top_k or sampling.top_p < 1 or sampling.min_p
    if sampling.temperature >= _GREEDY_BELOW and vocabulary > _FEW and not filters:
        noise.block_maxima(noise.key_of(sampling.seed, position), vocabulary // noise.BLOCK)


def logprobs_of(logits: Logits, token: int, top_count: int) -> Logprobs:
    best = float(logits.max())
    log_total = best + float(np.log(np.exp(logits - best).sum(dtype=np.float64)))

    def logprob(token: int) -> float:
        return max(float(logits[token]) - log_total, _LEAST_LOGPROB)

    top_count = min(top_count, len(logits))
    ids = _at_least_the_top(logits, top_count) if top_count else np.arange(0)
    top: list[int] = ids[np.argsort(-logits[ids], kind="stable")[:top_count]].tolist()
    return Logprobs(logprob(token), [(other, logprob(other)) for other in top])


def _argmax(scores: NDArray[np.floating]) -> Sample:
    """It overwrites the best of `scores`."""
    index = int(scores.argmax())
    best = float(scores[index])
    scores[index] = -np.inf
    second = int(scores.argmax())
    margin = best - float(scores[second])
    return Sample(index, margin, second if margin < np.inf else index)


def _penalised(
    logits: Logits, sampling: Sampling, tokens: Sequence[int], prompt_length: int
) -> Logits:
    if sampling.repeat_penalty != 1.0 and sampling.repeat_last_n:
        logits = logits.copy()
        recent = np.unique(tokens[-max(0, sampling.repeat_last_n) :])
        recent = recent[recent >= 0]  # The others stand for pictures.
        recent = recent[recent < len(logits)]  # A draft model's vocabulary may be shorter.
        logits[recent] *= np.where(
            logits[recent] > 0, 1 / sampling.repeat_penalty, sampling.repeat_penalty
        )
    if (sampling.presence_penalty or sampling.frequency_penalty) and len(tokens) > prompt_length:
        logits = logits.copy()
        output, counts = np.unique(tokens[prompt_length:], return_counts=True)
        known = output < len(logits)
        logits[output[known]] -= (
            sampling.presence_penalty + sampling.frequency_penalty * counts[known]
        )
    return logits


def _biased(logits: Logits, bias: Sequence[tuple[int, float]]) -> Logits:
    ids, amounts = map(np.array, zip(*bias, strict=True))
    known = ids < len(logits)
    logits = logits.copy()
    np.add.at(logits, ids[known], amounts[known].astype(np.float32))
    return logits


def _shortlist(
    logits: Logits, best: np.float32, sampling: Sampling, key: int
) -> tuple[Ids, float | None]:
    """Tokens that give the same sample as all would, and all tokens' weight if top-p needs it."""
    temperature = np.float32(sampling.temperature)
    if len(logits) <= _FEW:
        return np.arange(len(logits)), None
    if sampling.top_k:
        return _at_least_the_top(logits, sampling.top_k), None
    filters_by_weight = sampling.min_p > 0 and sampling.top_p >= 1
    depth = -np.log(sampling.min_p) if filters_by_weight else _NEGLIGIBLE
    least = np.nextafter(best - np.float32(depth + _SLACK) * temperature, -np.inf)
    if filters_by_weight or np.count_nonzero(logits[::_STRIDE] >= least) < _FEW // _STRIDE:
        return np.flatnonzero(logits >= least), None
    if sampling.top_p >= 1:
        return _contenders(logits, best, temperature, key), None
    weights = logits - best
    weights /= temperature
    total, count = float(np.exp(weights, weights).sum()), _FIRST_NUCLEUS
    while True:
        ids = _at_least_the_top(logits, count)
        if len(ids) == len(logits) or weights[ids].sum() > sampling.top_p * total * (1 + 1e-6):
            return ids, total
        count *= 4


def _at_least_the_top(logits: Logits, count: int) -> Ids:
    """The `count` likeliest tokens, and some more. So many groups each hold one that is as good."""
    groups = len(logits) // _STRIDE
    if count > groups:
        return np.arange(len(logits))
    maxima = logits[: groups * _STRIDE].reshape(_STRIDE, groups).max(0)
    return np.flatnonzero(logits >= np.partition(maxima, -count)[-count])


def _contenders(logits: Logits, best: np.float32, temperature: np.float32, key: int) -> Ids:
    """The tokens that would be among the first two if they had the most noise of their block."""
    starts = np.arange(0, len(logits) - noise.BLOCK + 1, noise.BLOCK)
    blocks = logits[: len(starts) * noise.BLOCK].reshape(-1, noise.BLOCK)
    noisiest, most_noise = noise.block_maxima(key, len(starts))
    likeliest = blocks.argmax(1) + starts
    # One token from each block, of either kind, shows how much the runner-up has at least.
    ids = np.stack((likeliest, noisiest))
    scores = (logits[ids] - best) / temperature
    totals = scores + np.stack((noise.noise_of(key, likeliest), most_noise))
    totals[scores <= -_NEGLIGIBLE] = -np.inf
    second = np.partition(totals.max(0), -2)[-2]
    least = (best + (second - most_noise - _SLACK) * temperature).astype(np.float32)
    least = np.nextafter(np.minimum(least, best), -np.inf)  # Scores are measured from the best.
    (open_blocks,) = np.nonzero(logits[likeliest] >= least)
    found = np.flatnonzero(blocks[open_blocks] >= least[open_blocks, None])
    ids = starts[open_blocks][found // noise.BLOCK] + found % noise.BLOCK
    return np.concatenate((ids, np.arange(blocks.size, len(logits))))


def _candidates(
    logits: Logits, sampling: Sampling, total: float | None = None
) -> tuple[Ids, Logits]:
    """The tokens that survive temperature, top-k, top-p and min-p, in that order."""
    scores = (logits - logits.max()) / np.float32(sampling.temperature)
    ids = np.flatnonzero(scores > -_NEGLIGIBLE)
    if 0 < sampling.top_k < len(ids):
        ids = ids[np.argpartition(scores[ids], -sampling.top_k)[-sampling.top_k :]]
    if sampling.top_p < 1.0:
        weights = np.exp(scores[ids])
        total = total or float(weights.sum(dtype=np.float64))
        ids = ids[_nucleus(weights, sampling.top_p * total)]
    if sampling.min_p > 0.0:
        ids = ids[scores[ids] >= np.log(sampling.min_p)]
    return ids, scores[ids]


def _nucleus(weights: Logits, wanted: float) -> Ids:
    """Indices of the fewest weights that make up `wanted`. Of equal ones, the first are taken."""
    ordered = np.sort(weights)[::-1]
    count = min(int(np.searchsorted(ordered.cumsum(dtype=np.float64), wanted)) + 1, len(weights))
    above = np.flatnonzero(weights > ordered[count - 1])
    equal = np.flatnonzero(weights == ordered[count - 1])
    return np.concatenate((above, equal[: count - len(above)]))


class Grammar(Protocol):
    """What the scheduler needs of a grammar. At a dead end it raises InvalidRequestError."""

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""

    def allowed(self) -> Mask:
        """At least one token. The end tokens are among them wherever the text may end."""

    def accepts(self, token: int) -> bool: ...

    def forced(self) -> list[int]:
        """The tokens that must come next, if any."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> "Grammar":
        """A copy to try draft tokens on. Nothing that happens to it affects this one."""
