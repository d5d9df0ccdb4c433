"""Choosing a token from logits.

The sampled token has the largest sum of logit and Gumbel noise, and the noise is a hash of the
seed, the position and the token. So any head can repeat a sample from the tokens alone. A draft
model given the same noise tends to sample what the target will, and changes nothing of the target.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.core.requests import Sampling

Logits = NDArray[np.float32]
Mask = NDArray[np.bool_]  # For each token, whether it may be sampled.

_UINT64_MASK = (1 << 64) - 1
_NEGLIGIBLE = 30.0  # A token this far below the best is sampled once in 10^13 times.
_GREEDY_BELOW = 1e-4  # A lower temperature counts as 0, which can't be divided by.
_FIRST_NUCLEUS = 256  # Tokens that top-p sorts at first. They nearly always hold enough mass.
_LEAST_LOGIT = -1e30  # A model may rule out the only tokens that a grammar allows.
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Sample(NamedTuple):
    """A sampled token, and how clearly it won."""

    token: int
    margin: float  # Its lead over the runner-up, noise included, in logits.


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
    if not np.isfinite(logits.max()):
        raise BadModelError(
            "The model's output is not a number. Check the devices with `potluck doctor`, or try "
            "another copy or quantisation of the model."
        )
    logits = _penalised(logits, sampling, tokens, prompt_length)
    if sampling.logit_bias:
        logits = _biased(logits, sampling.logit_bias)
    if allowed is not None:
        logits = np.where(allowed, np.maximum(logits, _LEAST_LOGIT), -np.inf)
    if sampling.temperature < _GREEDY_BELOW:
        return _argmax(logits.copy())
    ids, scores = _candidates(logits, sampling)
    index, margin = _argmax(scores + _noise(sampling.seed, len(tokens) - prompt_length, ids))
    return Sample(int(ids[index]), margin * sampling.temperature)


def logprobs_of(logits: Logits, token: int, top_count: int) -> Logprobs:
    best = float(logits.max())
    log_total = best + float(np.log(np.exp(logits - best).sum(dtype=np.float64)))

    def logprob(token: int) -> float:
        return max(float(logits[token]) - log_total, _LEAST_LOGPROB)

    top_count = min(top_count, len(logits))
    top: list[int] = np.argpartition(logits, -top_count)[-top_count:].tolist() if top_count else []
    top.sort(key=lambda other: (-logits[other], other))
    return Logprobs(logprob(token), [(other, logprob(other)) for other in top])


def _argmax(scores: NDArray[np.floating]) -> Sample:
    """It overwrites the best of `scores`."""
    index = int(scores.argmax())
    best = float(scores[index])
    scores[index] = -np.inf
    return Sample(index, best - float(scores.max()))


def _penalised(
    logits: Logits, sampling: Sampling, tokens: Sequence[int], prompt_length: int
) -> Logits:
    if sampling.repeat_penalty != 1.0 and sampling.repeat_last_n:
        logits = logits.copy()
        recent = np.unique(tokens[-max(0, sampling.repeat_last_n) :])
        logits[recent] *= np.where(
            logits[recent] > 0, 1 / sampling.repeat_penalty, sampling.repeat_penalty
        )
    if (sampling.presence_penalty or sampling.frequency_penalty) and len(tokens) > prompt_length:
        logits = logits.copy()
        output, counts = np.unique(tokens[prompt_length:], return_counts=True)
        logits[output] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return logits


def _biased(logits: Logits, bias: Sequence[tuple[int, float]]) -> Logits:
    ids, amounts = map(np.array, zip(*bias, strict=True))
    known = ids < len(logits)  # A draft model's vocabulary may be shorter.
    logits = logits.copy()
    np.add.at(logits, ids[known], amounts[known].astype(np.float32))
    return logits


def _candidates(logits: Logits, sampling: Sampling) -> tuple[NDArray[np.intp], Logits]:
    """The tokens that survive temperature, top-k, top-p and min-p, in that order."""
    scores = (logits - logits.max()) / np.float32(sampling.temperature)
    ids = np.flatnonzero(scores > -_NEGLIGIBLE)
    if 0 < sampling.top_k < len(ids):
        ids = ids[np.argpartition(scores[ids], -sampling.top_k)[-sampling.top_k :]]
    if sampling.top_p < 1.0:
        ids = ids[_nucleus(np.exp(scores[ids]), sampling.top_p)]
    if sampling.min_p > 0.0:
        ids = ids[scores[ids] >= np.log(sampling.min_p)]
    return ids, scores[ids]


def _nucleus(weights: Logits, top_p: float) -> NDArray[np.intp]:
    """Indices of the fewest weights that make up `top_p`, sorting no more than it must."""
    wanted = top_p * float(weights.sum(dtype=np.float64))
    count = _FIRST_NUCLEUS
    while True:
        count = min(count, len(weights))
        top = np.argpartition(weights, -count)[-count:]
        top = top[np.argsort(-weights[top], kind="stable")]
        running = np.cumsum(weights[top], dtype=np.float64)
        if running[-1] >= wanted or count == len(weights):
            return top[: int(np.searchsorted(running, wanted)) + 1]
        count *= 16


def _noise(seed: int, position: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed & _UINT64_MASK], np.uint64)) + np.uint64(position))
    bits = _mix(key + ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / (1 << 52)
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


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
