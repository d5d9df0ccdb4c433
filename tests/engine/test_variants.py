"""Every legal stage of every blueprint equals its part of whole-model libllama, bit for bit."""

from contextlib import closing
from itertools import combinations, pairwise

import numpy as np
import pytest

from tests.engine.chain import Model, tokens_of
from tests.support.blueprints import VARIANTS, WINDOW, without_a_cut
from tests.support.random_models import random_model
from tests.support.reference import Reference

# A prompt well past the sliding window, then single steps.
TOKENS = tokens_of(3 * WINDOW + 3)
BATCHES = [range(3 * WINDOW), *(range(at, at + 1) for at in range(3 * WINDOW, len(TOKENS)))]
LAYERS = {"gemma4-shared": 9, "gemma4-small": 9, "gemma3": 7}


class Trial:
    """A random model on disk. A signal has, for each of BATCHES, the tensors that cross a cut."""

    def __init__(self, folder, variant, **options):
        path = folder / "model.gguf"
        random_model(path, variant, **({"layers": LAYERS.get(variant, 6)} | options))
        self.model = Model(path)
        self.bounds = (0, *self.model.shape.cuts, self.model.layers)
        with Reference(path, threads=1, context=256) as whole:
            self.logits = [[whole.logits(_tokens(rows), rows[0])] for rows in BATCHES]
        assert np.isfinite(self.logits).all() and np.std(self.logits) > 0.05

    def run(self, first, end, signal):
        with closing(self.model.stage(first, end, threads=1, context=256, slots=1)) as stage:
            return [
                stage.forward([0] * len(rows), rows, _tokens(rows), [len(rows) - 1], received)
                for rows, received in zip(BATCHES, signal, strict=True)
            ]

    def signals(self, *cuts):
        """What enters each stage, by its first layer; and the logits, by the layer count."""
        signals = {0: [[self.model.embedded(_tokens(rows))] for rows in BATCHES]}
        for first, end in pairwise((0, *cuts, self.model.layers)):
            signals[end] = self.run(first, end, signals[first])
        return signals

    def is_exact(self, *cuts):
        return same(self.signals(*cuts)[self.model.layers], self.logits)


def _tokens(rows):
    return TOKENS[rows.start : rows.stop]


def same(signal, other):
    ours, theirs = ([t.tobytes() for batch in each for t in batch] for each in (signal, other))
    return ours == theirs


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_legal_stage_is_exact(tmp_path, variant):
    trial = Trial(tmp_path, variant)
    assert len(trial.bounds) > 4
    signals = trial.signals(*trial.bounds[1:-1])
    assert same(signals[trial.bounds[-1]], trial.logits)
    for first, end in set(combinations(trial.bounds, 2)) - set(pairwise(trial.bounds)):
        assert same(trial.run(first, end, signals[first]), signals[end]), (first, end)


def test_a_model_without_a_cut_runs_whole(tmp_path):
    trial = Trial(tmp_path, without_a_cut)
    assert trial.bounds == (0, 6) and trial.is_exact()


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {"tied": True}),
        ("llama", {"quant": "Q4_K", "width": 256, "feed_forward": 256}),
        ("mixtral", {"quant": "Q4_0"}),
        ("gemma3", {"quant": "Q8_0", "width": 96, "head_size": 32, "tied": False}),
        ("gemma3", {"keys": {"attention.sliding_window_pattern": 3}}),
        ("gemma3", {"keys": {"attention.sliding_window": None}}),
        ("gemma4", {"quant": "F16", "tied": False}),
        ("granite", {"tied": False}),
        ("qwen3", {"tied": False}),
        ("smollm3", {"tied": False, "layers": 9}),
        ("qwen35", {"keys": {"attention.recurrent_layers": [*[True, True, False] * 2, False]}}),
        ("qwen3moe", {"keys": {"expert_feed_forward_length": [96] * 6}}),
        ("deepseek2", {"keys": {"expert_gating_func": 2, "expert_weights_norm": True}}),
        ("glm4moe", {"keys": {"rope.dimension_sections": [2, 1, 1, 0]}}),
    ],
)
def test_other_forms_are_exact(tmp_path, variant, options):
    trial = Trial(tmp_path, variant, **options)
    assert trial.is_exact(trial.bounds[1], trial.bounds[-3])


GEMMA_27B = {"width": 84, "heads": 2, "kv_heads": 1, "head_size": 32}  # Its proportions.
GLM_FLASH = {"vocabulary": 154_880, "width": 32, "heads": 2, "tokenizer": False, "tied": True}


@pytest.mark.parametrize(
    ("variant", "layers", "options", "cuts"),
    [
        pytest.param("gemma3", 62, GEMMA_27B, (1, 31), id="Gemma's query scale at 62"),
        pytest.param("gemma3", 64, GEMMA_27B, (1, 63), id="a stage of 62 in another Gemma"),
        pytest.param("deepseek2-lite", 26, {}, (1, 14), id="DeepSeek lite at 26"),
        pytest.param("deepseek2-lite", 27, {}, (1,), id="DeepSeek lite at 27"),
        pytest.param("deepseek2", 53, {}, (26,), id="stages of 26 and 27 in a full DeepSeek"),
        pytest.param("deepseek2", 47, GLM_FLASH, (24,), id="GLM flash's gating"),
    ],
)
def test_what_libllama_infers_from_the_layer_count_holds(tmp_path, variant, layers, options, cuts):
    trial = Trial(tmp_path, variant, layers=layers, **options)
    assert trial.bounds == tuple(range(layers + 1))
    assert trial.is_exact(*cuts)
