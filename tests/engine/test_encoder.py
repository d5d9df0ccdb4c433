"""Embedding models of each kind, with random weights: their shapes, batches and memory."""

from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from potluck.core.errors import InvalidRequestError
from potluck.core.units import MIB
from tests.engine.chain import buffers_of, planned_bytes, tokens_of
from tests.support.embedding_models import CLS, LAST, MEAN, encoder_of, random_embedder

# The architecture, its pooling, further keys, and whether an input is read in one pass.
KINDS = {
    "nomic-bert": ("nomic-bert", MEAN, {}, True),
    "first token": ("nomic-bert", CLS, {}, True),
    "gemma-embedding": ("gemma-embedding", MEAN, {}, True),
    "qwen3": ("qwen3", LAST, {}, False),
    "recurrent": ("qwen35", LAST, {}, False),
    "decoder's mean": ("llama", MEAN, {}, True),
    "two-way decoder": ("qwen3", LAST, {"attention.causal": False}, True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_steps_equal_libllama_on_each_input_alone(kind, tmp_path):
    variant, pooling, keys, one_pass = KINDS[kind]
    path = tmp_path / "model.gguf"
    shape = random_embedder(path, variant, pooling, keys, kv_heads=4, context=640)
    assert (shape.embeds, shape.one_pass, shape.cuts) == (True, one_pass, ())
    inputs = [tokens_of(length, seed=length) for length in (640, 1, 30, 7, 100)]
    with closing(encoder_of(path)) as encoder:
        assert encoder.batch_size(inputs) == 1 and encoder.batch_size(inputs[1:]) == 4
        vectors = [*encoder.embed(inputs[:1]), *encoder.embed(inputs[1:])]

    sizes = {"n_ctx": 768, "n_batch": 768, "n_ubatch": 768, "n_threads_batch": 1}
    with closing(llama_cpp.Llama(str(path), embedding=True, verbose=False, **sizes)) as reference:
        for tokens, vector in zip(inputs, vectors, strict=True):
            reference.tokenize = lambda *_, tokens=tokens, **__: tokens
            assert np.linalg.norm(vector - reference.embed("", normalize=True)) < 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_figures_bound_libllamas_buffers(kind, tmp_path):
    variant, pooling, keys, _ = KINDS[kind]
    path = tmp_path / "model.gguf"
    sizes = {"width": 256, "kv_heads": 4, "feed_forward": 512, "vocabulary": 2000}
    shape = random_embedder(path, variant, pooling, keys, context=40_960, **sizes)
    assert shape.trained_context == 8192
    for context in (300, 8192):
        with closing(encoder_of(path, context)) as encoder:
            taken = sum(buffers_of(encoder).values())
        assert taken <= planned_bytes(shape, 0, 4, context) <= 3 * taken + 8 * MIB


def test_a_batch_has_bounded_inputs_and_bad_ones_are_refused(tmp_path):
    random_embedder(tmp_path / "model.gguf", "qwen3", LAST)
    with closing(encoder_of(tmp_path / "model.gguf")) as encoder:
        assert encoder.batch_size([[5]] * 100) == 32
        for tokens, message in (([], "empty"), ([5, 384], "0 to 383"), ([-1], "0 to 383")):
            with pytest.raises(InvalidRequestError, match=message):
                encoder.check(tokens)
