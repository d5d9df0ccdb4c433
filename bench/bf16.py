"""How far bfloat16 activations move the logits of three stages, beside float32 ones.

The ratio is the share of positions at which both give the same most likely token. For scale, the
same is reported for float32 in batches of another size, which libllama rounds differently.
"""

import numpy as np

from bench.rig import machine, models
from bench.rig.libllama import Model
from bench.rig.models import Size
from potluck.core.memory import OUTPUT_ROWS
from potluck.stage.protocol import narrow, widen
from tests.engine.chain import Chain


def run(model: Size = "1.7B"):
    path = models.path(model)
    tokens = Model(path, vocabulary_only=True).tokenize(models.long_prompt(path, 128))
    counts = models.layer_counts(path, [1, 1, 1])
    cuts = (counts[0], counts[0] + counts[1])
    with Chain(path, cuts, threads=machine.core_count()) as chain:
        exact = _log_probabilities(chain, tokens, "f32", OUTPUT_ROWS)
        halved = _compare(exact, _log_probabilities(chain, tokens, "bf16", OUTPUT_ROWS))
        reshaped = _compare(exact, _log_probabilities(chain, tokens, "f32", 3))
    return {"ratio": halved["same_token"], "bf16": halved, "f32_in_threes": reshaped}


def _log_probabilities(chain, tokens, precision, rows):
    chain.clear()
    logits = []
    for start in range(0, len(tokens), rows):
        batch = tokens[start : start + rows]
        values, count = [chain.model.embedded(batch)], len(batch)
        for stage in chain.stages:
            received = [widen(narrow(tensor, precision)) for tensor in values]
            positions = range(start, start + count)
            values = stage.forward([0] * count, positions, batch, range(count), received)
        logits.append(values[0].astype(np.float64))
    every = np.concatenate(logits)
    return every - np.logaddexp.reduce(every, axis=1, keepdims=True)


def _compare(exact, other):
    divergence = (np.exp(exact) * (exact - other)).sum(axis=1)
    same = exact.argmax(axis=1) == other.argmax(axis=1)
    return {"same_token": float(same.mean()), "mean_kl_nats": float(divergence.mean())}
