"""Split equals whole on libllama, for every rule; and without its rule, it doesn't."""

from contextlib import closing
from itertools import combinations, pairwise

import numpy as np
import pytest

from potluck.core.errors import BadModelError
from potluck.engine.stage import EmbeddingRows, Stage, StageOptions
from potluck.models.architectures import RULES
from potluck.models.architectures.rule import Rule
from potluck.models.files import Folder, read_range
from potluck.models.gguf.format import read_header
from potluck.models.shape import shape_of
from potluck.models.slicing import embedding_scale, slice_model, write_slice
from tests.support.blueprints import VARIANTS, WINDOW
from tests.support.random_models import random_header, random_model
from tests.support.reference import Reference

# A prompt well past the sliding window, then single steps.
TOKENS = np.random.default_rng(0).integers(4, 384, 3 * WINDOW + 3)
BATCHES = [list(range(3 * WINDOW)), *([position] for position in range(3 * WINDOW, len(TOKENS)))]
WHOLE_ONLY = ("gemma4-small", "internlm2")
LAYERS = {"smollm3": 11, "gemma4-shared": 9, "gemma4-small": 9, "gemma3": 7}
LAYERS |= {"qwen35": 13, "qwen35moe": 12}


class Model:
    """A random model on disk. A signal is a list with one array for each of BATCHES."""

    def __init__(self, folder, variant, **options):
        self.path = folder / "model.gguf"
        random_model(self.path, variant, **({"layers": LAYERS.get(variant, 6)} | options))
        self.header, self.offsets = read_header(Folder(folder), self.path.name)
        self.tensors = {tensor.name: tensor for tensor in self.header.tensors}
        shape = shape_of(self.header)
        self.count = len(shape.layers)
        self.bounds = (0, *shape.cuts, self.count)
        with Reference(self.path, threads=1, context=256) as whole:
            self.logits = [whole.logits(TOKENS[rows], rows[0])[None] for rows in BATCHES]
        assert np.isfinite(self.logits).all() and np.std(self.logits) > 0.05

    def embedded(self):
        table = self.tensors["token_embd.weight"]
        scale = embedding_scale(self.header)
        rows = EmbeddingRows(
            self.path, self.offsets[table.name], table.type, *table.dims, scale
        ).rows
        return [rows(TOKENS[batch]) for batch in BATCHES]

    def run(self, first, end, signal):
        part, path = slice_model(self.header, first, end), self.path.with_name("stage.gguf")

        def read(name):
            assert name in part.needs
            return read_range(self.path, self.offsets[name], self.tensors[name].nbytes)

        write_slice(path, part, read)
        head, whole = end == self.count, end - first == self.count
        options = StageOptions(threads=1, context=256, slots=1, head=head, whole=whole)
        if whole:
            signal = [TOKENS[rows] for rows in BATCHES]
        with closing(Stage(path, options)) as stage:
            return [
                stage.forward([0] * len(rows), rows, inputs, [len(rows) - 1])
                for rows, inputs in zip(BATCHES, signal, strict=True)
            ]

    def signals(self, *cuts):
        """What enters each stage, by its first layer; and the logits, by the layer count."""
        signals = {0: self.embedded()}
        for first, end in pairwise((0, *cuts, self.count)):
            signals[end] = self.run(first, end, signals[first])
        return signals

    def split(self, *cuts):
        return self.signals(*cuts)[self.count]

    def error(self, *cuts):
        return np.abs(np.subtract(self.split(*cuts), self.logits)).max()


def same(signal, other):
    return [rows.tobytes() for rows in signal] == [rows.tobytes() for rows in other]


def test_every_rule_has_a_random_model():
    assert {random_header(variant).architecture for variant in VARIANTS} > set(RULES)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in WHOLE_ONLY])
def test_every_legal_stage_is_exact(tmp_path, variant):
    model = Model(tmp_path, variant)
    assert len(model.bounds) > 4
    signals = model.signals(*model.bounds[1:-1])
    assert same(signals[model.count], model.logits)
    for first, end in combinations(model.bounds, 2):
        assert same(model.run(first, end, signals[first]), signals[end]), (first, end)


@pytest.mark.parametrize("variant", WHOLE_ONLY)
def test_a_model_without_cuts_runs_whole(tmp_path, variant):
    model = Model(tmp_path, variant)
    assert model.bounds == (0, model.count)
    assert same(model.split(), model.logits)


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
        ("smollm3", {"tied": False}),
        (
            "qwen35",
            {"keys": {"attention.recurrent_layers": [*[True, True, False] * 4, True, False]}},
        ),
        ("qwen3moe", {"keys": {"expert_feed_forward_length": [96] * 6}}),
        ("deepseek2", {"keys": {"expert_gating_func": 2, "expert_weights_norm": True}}),
        ("glm4moe", {"keys": {"rope.dimension_sections": [2, 1, 1, 0]}}),
    ],
)
def test_other_forms_are_exact(tmp_path, variant, options):
    model = Model(tmp_path, variant, **options)
    assert same(model.split(model.bounds[1], model.bounds[-3]), model.logits)


@pytest.mark.parametrize(
    ("layers", "cuts"), [(62, (1, 31)), (64, (62,)), (64, (1, 63)), (64, (2,))]
)
def test_gemma3_keeps_its_query_scale_at_62_layers(tmp_path, layers, cuts):
    # 64 numbers of width for each head of 16 make the two scales differ by exactly 2.
    model = Model(tmp_path, "gemma3", layers=layers, heads=1, kv_heads=1, head_size=16)
    assert same(model.split(*cuts), model.logits)


def test_gemma3_27b_proportions_agree_to_rounding(tmp_path, monkeypatch):
    model = Model(tmp_path, "gemma3", layers=62, width=84, heads=2, kv_heads=1, head_size=32)
    assert model.error(20, 41) < 0.01
    monkeypatch.setattr(RULES["gemma3"], "tensor_factors", Rule().tensor_factors)
    assert model.error(20, 41) > 0.5


@pytest.mark.parametrize("layers", [26, 27])
def test_deepseek_lite_stays_lite_at_any_length(tmp_path, layers):
    model = Model(tmp_path, "deepseek2-lite", layers=layers)
    assert model.bounds == tuple(range(layers + 1))
    assert same(model.split(1, 14), model.logits)
    assert same(model.split(1), model.logits)


def test_deepseek_has_no_stage_that_libllama_would_take_for_lite(tmp_path, monkeypatch):
    model = Model(tmp_path, "deepseek2", layers=61)
    assert not {end - first for first, end in combinations(model.bounds, 2)} & {26, 27}
    assert max(end - first for first, end in pairwise(model.bounds)) <= 5
    assert same(model.split(*model.bounds[1:-1]), model.logits)
    assert same(model.split(25, 54), model.logits)
    monkeypatch.setattr(RULES["deepseek2"], "cuts", Rule().cuts)
    with pytest.raises(BadModelError, match="libllama can't load"):
        model.split(27)


def test_glm_flash_keeps_the_gating_that_libllama_guesses(tmp_path, monkeypatch):
    options = {"layers": 47, "vocabulary": 154_880, "width": 32, "heads": 2, "tokenizer": False}
    model = Model(tmp_path, "deepseek2", tied=True, **options)
    assert same(model.split(24), model.logits)
    keys = RULES["deepseek2"].keys
    monkeypatch.setattr(
        RULES["deepseek2"], "keys", lambda *stage: keys(*stage) | {"expert_gating_func": None}
    )
    assert model.error(24) > 0.05


@pytest.mark.parametrize(
    ("variant", "part"),
    [
        ("gemma3", "keys"),
        ("gemma3", "embedding_scale"),
        ("gemma4", "embedding_scale"),
        ("gpt-oss", "keys"),
        ("granite", "keys"),
        ("granite", "embedding_scale"),
        ("smollm3", "cuts"),
    ],
)
def test_plain_renumbering_is_silently_wrong(tmp_path, monkeypatch, variant, part):
    model = Model(tmp_path, variant)
    monkeypatch.setattr(RULES[model.header.architecture], part, getattr(Rule(), part))
    assert model.error(3) > 0.01


@pytest.mark.parametrize(
    ("variant", "part"),
    [
        ("deepseek2", "keys"),
        ("gemma4", "rope_tensors"),
        ("gpt-oss", "ties_output"),
    ],
)
def test_plain_renumbering_does_not_load(tmp_path, monkeypatch, variant, part):
    model = Model(tmp_path, variant)
    monkeypatch.setattr(RULES[model.header.architecture], part, getattr(Rule(), part))
    with pytest.raises(BadModelError, match="libllama can't load"):
        model.split(2)
