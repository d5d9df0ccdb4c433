"""The baselines' decoding loops: a batch of requests, and one request with a draft model."""

import time

import numpy as np

from bench.rig.work import Response


def probabilities(logits, temperature):
    weights = np.exp((logits - logits.max()) / temperature)
    return weights / weights.sum()


def sample(weights, random):
    sums = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(sums, random.random() * sums[-1]))


def choose(logits, temperature, random):
    return (
        sample(probabilities(logits, temperature), random) if temperature else int(logits.argmax())
    )


def rows(tokens, start, sequence=0, wanted=1):
    """Batch rows for `tokens[start:]`, the last `wanted` of them with logits."""
    end = len(tokens)
    return [(sequence, i, tokens[i], i >= end - wanted) for i in range(start, end)]


def batched(model, context, work, pager=None):
    """All prompts in one batch, then one batch a step for the requests that go on."""
    random = np.random.default_rng(work.seed)
    context.trim(0)
    start = time.perf_counter()
    texts = [model.tokenize(prompt) for prompt in work.prompts]
    lengths = [len(text) for text in texts]
    batch = [row for sequence, text in enumerate(texts) for row in rows(text, 0, sequence)]
    times = [[] for _ in texts]
    while batch:
        active = [sequence for sequence, _, _, wanted in batch if wanted]
        outputs, batch = context.run(batch), []
        for sequence, logits in zip(active, outputs, strict=True):
            text = texts[sequence]
            text.append(choose(logits, work.temperature, random))
            times[sequence].append(time.perf_counter() - start)
            if len(times[sequence]) < work.tokens and (work.ignore_eos or not model.ends(text[-1])):
                batch += rows(text, len(text) - 1, sequence)
        if pager and batch:
            start += pager.evict()  # Forcing pages out is our doing, so its time isn't counted.
    disk_bytes = pager.take_bytes_read() if pager else 0
    return [
        Response(length, len(at), at[0], at[-1], model.text(text[length:]), disk_bytes)
        for text, length, at in zip(texts, lengths, times, strict=True)
    ]


def speculated(model, context, drafter, work, depth, confidence):
    """Drafts up to `depth` tokens, fewer once the draft is unsure, and verifies them in one batch.

    When sampling, a draft token is accepted with the ratio of the two models' probabilities, the
    most that leaves the distribution the target's.
    """
    random, temperature = np.random.default_rng(work.seed), work.temperature
    context.trim(0)
    drafter.trim(0)
    start = time.perf_counter()
    text = model.tokenize(work.prompts[0])
    length = known = len(text)  # `known` positions are in the draft's cache.
    drafter.run(rows(text, 0))
    text.append(choose(context.run(rows(text, 0))[0], temperature, random))
    first_s = time.perf_counter() - start

    while len(text) < length + work.tokens and not model.ends(text[-1]):
        drafted, draft_probs = list(text), []
        while len(draft_probs) < min(depth, length + work.tokens - len(text) - 1):
            (logits,) = drafter.run(rows(drafted, known))
            known = len(drafted)
            probs = probabilities(logits, temperature or 1)
            if probs.max() < confidence:
                break
            drafted.append(sample(probs, random) if temperature else int(logits.argmax()))
            draft_probs.append(probs)
        outputs = context.run(rows(drafted, len(text) - 1, wanted=len(draft_probs) + 1))
        for logits, probs, token in zip(outputs, draft_probs, drafted[len(text) :], strict=False):
            text.append(_verify(logits, probs, token, temperature, random))
            if text[-1] != token or model.ends(token):
                break
        else:
            text.append(choose(outputs[-1], temperature, random))
        known = min(known, len(text) - 1)
        context.trim(len(text) - 1)
        drafter.trim(known)
    last_s = time.perf_counter() - start
    return [Response(length, len(text) - length, first_s, last_s, model.text(text[length:]))]


def _verify(logits, probs, token, temperature, random):
    if not temperature:
        return int(logits.argmax())
    target = probabilities(logits, temperature)
    if random.random() * probs[token] <= target[token]:
        return token
    return sample(np.maximum(target - probs, 0), random)
