"""Stages against whole-model libllama."""

from pathlib import Path

import numpy as np
import pytest

from potluck.core.errors import (
    BadModelError,
    CancelledError,
    ContextExceededError,
    InvalidRequestError,
    UnavailableError,
)
from potluck.core.shape import ModelFile
from potluck.engine.stage import Stage
from tests.engine.chain import Chain, Model, distance, options, tokens_of, vocabulary_of
from tests.support.random_models import random_model
from tests.support.real_models import gguf_path
from tests.support.reference import Reference

# Another batch shape or cache layout sums in another order, in an f16 cache.
CLOSE = 0.01
STEPS = 6


@pytest.fixture(scope="module")
def real_run():
    path = gguf_path("135M", "Q8_0")
    text = "Each guest brings one dish to a potluck, and so nobody has to cook the whole meal. " * 4
    feeds, expected, position = [vocabulary_of(path).tokenize(text, True)], [], 0
    with Reference(path) as reference:
        for _ in range(STEPS):
            expected.append(reference.logits(feeds[-1], position))
            position += len(feeds[-1])
            feeds.append([int(expected[-1].argmax())])
    return Model(path), list(zip(feeds, expected, strict=False))


@pytest.fixture
def model(tmp_path):
    random_model(tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


@pytest.fixture(params=["llama", "gemma3", "qwen35"])
def any_model(request, tmp_path):
    """Plain, with sliding windows, and recurrent with M-RoPE."""
    random_model(tmp_path / "model.gguf", request.param, layers=8)
    return tmp_path / "model.gguf"


def alone(path, tokens):
    with Reference(path) as reference:
        return reference.logits(tokens)


@pytest.mark.parametrize("cuts", [(), (11,), (4, 21), (1, 8, 10, 29)])
def test_real_logits_equal_the_whole_models_bit_for_bit(real_run, cuts):
    model, steps = real_run
    position = 0
    with Chain(model, cuts) as chain:
        for feed, expected in steps:
            assert chain.logits(feed, position).tobytes() == expected.tobytes()
            position += len(feed)


@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
def test_a_quantised_cache_equals_the_whole_models(tmp_path, kv_type):
    path, prompt = tmp_path / "model.gguf", tokens_of(40)
    random_model(path, head_size=64)
    with (
        Chain(path, (1,), kv_type=kv_type) as chain,
        Reference(path, kv_type=kv_type) as reference,
    ):
        logits = chain.logits(prompt)
        assert np.array_equal(logits, reference.logits(prompt))
        assert np.array_equal(chain.logits([9], 40), reference.logits([9], 40))
    assert not np.array_equal(logits, alone(path, prompt))


def test_sequences_in_one_batch_stay_apart_and_in_order(any_model):
    a, b, c = tokens_of(9, 1), tokens_of(4, 2), tokens_of(17, 3)
    with Chain(any_model, (3,)) as chain:
        positions = [*range(9), *range(4), *range(17)]
        first = chain.forward([3] * 9 + [0] * 4 + [2] * 17, positions, a + b + c, [2, 8, 29])
        second = chain.forward([2, 0, 3], [17, 4, 9], [5, 6, 7], [0, 1, 2])
    texts = [a[:3], a, c, [*c, 5], [*b, 6], [*a, 7]]
    for logits, text in zip([*first, *second], texts, strict=True):
        assert distance(logits, alone(any_model, text)) < CLOSE


def test_a_full_batch_without_outputs_is_still_cached(any_model):
    prompt = tokens_of(300)
    with Chain(any_model, (3,)) as chain:
        assert chain.forward([0] * 256, range(256), prompt[:256], []).shape == (0, 384)
        assert np.array_equal(chain.logits(prompt[256:], 256), alone(any_model, prompt))


def test_a_copy_and_its_source_go_on_independently(any_model):
    prompt = tokens_of(30)
    with Chain(any_model, (3,)) as chain:
        chain.logits(prompt)
        chain.copy(0, 1, 30)
        chain.copy(0, 2, 30)
        assert distance(chain.logits([5, 6], 30), alone(any_model, [*prompt, 5, 6])) < CLOSE
        assert distance(chain.logits([7], 30, 1), alone(any_model, [*prompt, 7])) < CLOSE
        chain.trim(0, 0)
        chain.trim(1, 0)
        assert distance(chain.logits([8, 9]), alone(any_model, [8, 9])) < CLOSE
        assert distance(chain.logits([8], 30, 2), alone(any_model, [*prompt, 8])) < CLOSE
        chain.clear()
        assert np.array_equal(chain.logits(prompt), alone(any_model, prompt))


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
def test_old_positions_survive_the_cache_wrapping_round(tmp_path, variant):
    path, prompt = tmp_path / "model.gguf", tokens_of(100)
    random_model(path, variant, layers=8)
    expected = alone(path, [*prompt[:20], 7])
    with Chain(path, (4,), context=256) as chain:
        chain.logits(tokens_of(10), sequence=1)
        chain.logits(prompt)
        for _ in range(3):  # Each search for cells starts in the gap before the prompt's.
            chain.trim(1, 0)
            chain.logits(tokens_of(150, 1), sequence=1)
        chain.trim(1, 0)
        chain.copy(0, 2, 20)
        assert distance(chain.logits([7], 20, 2), expected) < CLOSE
        chain.trim(0, 20)
        assert distance(chain.logits([7], 20), expected) < CLOSE


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
def test_a_fragmented_cache_fills_to_its_last_cell(tmp_path, variant):
    path, prompt = tmp_path / "model.gguf", tokens_of(128)
    random_model(path, variant, layers=8)
    with Chain(path, (4,), context=256) as chain:
        for start in range(0, 128, 4):
            chain.forward([0] * 4 + [1] * 4, [*range(start, start + 4)] * 2, [5] * 8, [])
        chain.trim(0, 0)
        assert distance(chain.logits(prompt, sequence=2), alone(path, prompt)) < CLOSE
        with pytest.raises(ContextExceededError):
            chain.logits([5], 128, 2)
        chain.trim(1, 127)
        assert distance(chain.logits([5], 128, 2), alone(path, [*prompt, 5])) < CLOSE


def test_recurrent_state_refuses_to_go_back(tmp_path):
    random_model(tmp_path / "model.gguf", "qwen35")
    with Chain(tmp_path / "model.gguf") as chain:
        chain.logits(tokens_of(10))
        chain.trim(0, 10)
        with pytest.raises(InvalidRequestError, match="position 4"):
            chain.trim(0, 4)


@pytest.mark.parametrize(
    ("sequences", "positions", "tokens", "outputs"),
    [
        ([], [], [], []),
        ([0] * 257, range(257), [5] * 257, []),
        ([0, 0], [0], [5, 5], []),
        ([0, 0], [0, 1], [5], []),
        ([4], [0], [5], []),
        ([-1], [0], [5], []),
        ([0], [-1], [5], []),
        ([0, 0], [0, 2], [5, 5], []),
        ([0], [0], [384], []),
        ([0], [0], [5], [1]),
        ([0, 0], [0, 1], [5, 5], [1, 1]),
        ([0] * 33, range(33), [5] * 33, range(33)),
    ],
)
def test_a_bad_batch_is_refused_and_harms_nothing(model, sequences, positions, tokens, outputs):
    with Chain(model) as chain:
        with pytest.raises(InvalidRequestError):
            chain.forward(sequences, positions, tokens, outputs)
        assert np.array_equal(chain.logits([5, 6]), alone(model, [5, 6]))


def test_states_of_another_width_are_refused(model):
    stage = Model(model).stage(0, 2)
    with pytest.raises(InvalidRequestError, match="shape"):
        stage.forward([0], [0], [5], [], [np.zeros((1, 32), np.float32)])
    stage.close()
    stage.close()
    with pytest.raises(UnavailableError):
        stage.forward([0], [0], [5], [], [np.zeros((1, 64), np.float32)])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"<html>" + data, "magic"),
        (lambda data: b"", "magic"),
        (lambda data: data[:200], "failed to read"),
        (lambda data: data[:-1000], "corrupted or incomplete"),
        (lambda data: data.replace(b"llama", b"llamb"), "unknown model architecture"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "ffn_up"),
    ],
)
def test_a_bad_file_is_refused_with_libllamas_reason(model, damage, reason, capfd):
    opened = Model(model)
    file = opened.file()
    skeleton = Path(file.path)
    skeleton.write_bytes(damage(skeleton.read_bytes()))
    with pytest.raises(BadModelError, match=reason):
        Stage(file, options())
    assert capfd.readouterr() == ("", "")


def test_impossible_options_are_refused(model):
    opened = Model(model)
    with pytest.raises(BadModelError, match="No such file"):
        Stage(ModelFile(str(model.with_name("absent.gguf")), {}), options())
    with pytest.raises(InvalidRequestError, match="it sees cpu"):
        opened.stage(device="CUDA99")
    with pytest.raises(InvalidRequestError, match="slots"):
        opened.stage(slots=0)
    with pytest.raises(BadModelError, match="f16 cache"):
        opened.stage(kv_type="q8_0")  # Its heads are narrower than a block.


def test_progress_is_reported_and_can_stop_a_load(model):
    opened, seen = Model(model), []
    Stage(opened.file(), options(), lambda *both: seen.append(both)).close()
    assert len(seen) > 2 and seen == sorted(seen)
    assert seen[-1] == (opened.shape.weight_bytes,) * 2

    def cancel(*_):
        raise CancelledError("Stopped.")

    with pytest.raises(CancelledError):
        Stage(opened.file(), options(), cancel)
