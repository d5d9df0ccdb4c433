"""Half a millisecond over the time of a sample from 262,144 tokens, at the worst usual setting.

The logits are SmolLM2-135M's, at each position of a story that it samples at temperature 1. They
are stretched to the size of Gemma's vocabulary: its 1,024 likeliest tokens stay as they are, and
the others' weight is spread over the new tokens. Each sample has a new seed, so nothing is reused.
A setting's time is the mean over the positions, of each one's median over the rounds.
"""

import itertools
import time

import numpy as np
from msgspec.structs import replace

from bench.rig import models
from potluck.core.requests import Sampling
from potluck.scheduler.sampling import sample
from tests.engine.chain import vocabulary_of
from tests.support.reference import Reference

TARGET_S = 0.5e-3
VOCABULARY, KEPT = 262_144, 1024
PROMPT = "<|im_start|>user\nTell me a story about a baker.<|im_end|>\n<|im_start|>assistant\n"
SETTINGS = {
    "greedy": Sampling(0),
    "the API's defaults": Sampling(),
    "temperature 0.7": Sampling(0.7),
    "top-p 0.95": Sampling(top_p=0.95),
    "temperature 0.7, top-p 0.9": Sampling(0.7, top_p=0.9),
    "min-p 0.05": Sampling(min_p=0.05),
    "Ollama's defaults": Sampling(0.8, top_k=40, top_p=0.9, repeat_penalty=1.1),
    "llama.cpp's defaults": Sampling(0.8, top_k=40, top_p=0.95, min_p=0.05),
    "Qwen's advice": Sampling(0.7, top_k=20, top_p=0.8, presence_penalty=1.5),
    "the API's defaults with a penalty": Sampling(frequency_penalty=0.5),
}


def run(positions=64, rounds=7):
    tokens, prompt_length, rows = _story(positions)
    seeds, times = itertools.count(), {name: [] for name in SETTINGS}
    for _, (name, setting), row in itertools.product(range(rounds), SETTINGS.items(), rows):
        # A head samples from logits that it has just copied out of libllama.
        logits, sampling = row.copy(), replace(setting, seed=next(seeds))
        start = time.perf_counter()
        sample(logits, sampling, tokens, prompt_length)
        times[name].append(time.perf_counter() - start)
    mean_s = {
        name: float(np.median(np.reshape(each, (rounds, -1)), axis=0).mean())
        for name, each in times.items()
    }
    return {
        "ratio": TARGET_S / max(mean_s.values()),
        "ms": {name: round(1000 * each, 3) for name, each in mean_s.items()},
    }


def _story(positions):
    path, random, rows = models.path("135M"), np.random.default_rng(0), []
    tokens = vocabulary_of(path).tokenize(PROMPT, False)
    prompt_length, cached = len(tokens), 0
    with Reference(path) as reference:
        for _ in range(positions):
            logits, cached = reference.logits(tokens[cached:], cached), len(tokens)
            tokens.append(sample(logits, Sampling(), tokens, prompt_length).token)
            rest, top = np.split(np.sort(logits), [-KEPT])
            spread = np.interp(random.random(VOCABULARY - KEPT), np.linspace(0, 1, len(rest)), rest)
            stretched = np.concatenate((top, spread - np.log(len(spread) / len(rest))))
            rows.append(random.permutation(stretched).astype(np.float32))
    return tokens, prompt_length, rows
