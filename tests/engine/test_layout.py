"""Shapes against hand arithmetic, and against what libllama says that it allocated."""

from collections import Counter
from contextlib import closing

import pytest
from potluck.models.shape import shape_of
from potluck.models.slicing import slice_model, write_slice

from potluck.core.errors import BadModelError
from potluck.core.memory import buffer_bytes, sequence_slots
from potluck.engine.stage import Stage, StageOptions
from potluck.models.gguf.header import Header
from tests.support.blueprints import VARIANTS, WINDOW
from tests.support.random_models import random_header

LOG_ROUNDING_BYTES = 22_000  # The log gives each buffer in hundredths of a MiB.


def allocated(folder, header, first, end, context=256, kv_type="f16"):
    """Bytes by purpose, for a stage whose weights are all zero."""
    shape, sizes = shape_of(header), {tensor.name: tensor.nbytes for tensor in header.tensors}
    path, count = folder / "stage.gguf", len(shape.layers)
    write_slice(path, slice_model(header, first, end), lambda name: [bytes(sizes[name])])
    options = StageOptions(
        threads=1,
        context=context,
        kv_type=kv_type,
        slots=sequence_slots(shape),
        head=end == count,
        whole=end - first == count,
    )
    totals = Counter()
    with closing(Stage(path, options)) as stage:
        for (_, purpose), size in stage.buffers.items():
            totals[purpose] += size
    return totals


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_and_caches_are_what_libllama_allocates(tmp_path, variant):
    header = random_header(variant, layers=6, width=128, vocabulary=1024)
    shape = shape_of(header)
    first = shape.cuts[0] if shape.cuts else 0
    layers, real = shape.layers[first:], allocated(tmp_path, header, first, 6, context=2048)
    table = shape.embedding_bytes if first == 0 and not shape.tied else 0
    expected = {
        "model": sum(layer.weight_bytes for layer in layers) + shape.output_bytes + table,
        "KV": 2 * 2048 * sum(layer.kv_values for layer in layers),
        "RS": sequence_slots(shape) * sum(layer.state_bytes for layer in layers),
    }
    assert {key: real[key] for key in expected} == pytest.approx(expected, abs=LOG_ROUNDING_BYTES)
    whole = slice_model(header, 0, 6).header
    assert shape.weight_bytes == sum(tensor.nbytes for tensor in whole.tensors)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "sizes",
    [{"width": 256, "feed_forward": 1536, "kv_heads": 4}, {"width": 512, "feed_forward": 32}],
    ids=["wide feed-forward", "narrow feed-forward"],
)
def test_the_compute_buffer_is_within_its_bound(tmp_path, variant, sizes):
    header = random_header(variant, layers=6, quant="Q4_0", **sizes)
    shape = shape_of(header)
    real = allocated(tmp_path, header, 0, max(shape.cuts, default=6))["compute"]
    assert real <= buffer_bytes(shape, 256) <= 5 * real


@pytest.mark.parametrize("variant", ["llama", "gemma4", "deepseek2", "deepseek2-lite", "qwen35"])
@pytest.mark.parametrize("head_size", [16, 32, 64])
def test_cache_types_are_those_that_libllama_accepts(tmp_path, variant, head_size):
    header = random_header(variant, head_size=head_size)
    accepted = ["f16"]
    for kv_type in ("q8_0", "q4_0"):
        try:
            allocated(tmp_path, header, 0, 4, kv_type=kv_type)
        except BadModelError:
            continue
        accepted.append(kv_type)
    assert list(shape_of(header).kv_types) == accepted


def test_a_7b_llama():
    sizes = {"width": 4096, "heads": 32, "kv_heads": 32, "feed_forward": 11008}
    shape = shape_of(random_header(layers=32, vocabulary=32000, quant="Q4_K", **sizes))
    params = sum(layer.active_params for layer in shape.layers)
    assert params + 2 * 32000 * 4096 + 4096 == 6_738_415_616
    assert (shape.family, shape.tied, shape.cuts) == ("q4", False, tuple(range(1, 32)))
    assert (shape.layers[0].kv_values, shape.layers[0].attention_params) == (8192, 8192)


def test_only_the_chosen_experts_are_active():
    dense, routed = (shape_of(random_header(name)).layers[0] for name in ("llama", "mixtral"))
    expert, router = 3 * 64 * 96, 64 * 4
    assert (routed.expert_bytes, routed.active_expert_bytes) == (4 * 4 * expert, 2 * 4 * expert)
    assert routed.active_params == dense.active_params + expert + router


@pytest.mark.parametrize(
    ("variant", "sliding"),
    [("gemma3", [1, 1, 1, 1, 1, 0]), ("gpt-oss", [1, 0] * 3), ("phi3", [0] * 6)],
)
def test_windows(variant, sliding):
    layers = shape_of(random_header(variant, layers=6)).layers
    assert [layer.window for layer in layers] == [WINDOW * flag for flag in sliding]


@pytest.mark.parametrize(("quant", "family"), [("F16", "f16"), ("Q8_0", "q8"), ("Q4_0", "q4")])
def test_family(quant, family):
    assert shape_of(random_header(quant=quant)).family == family


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"block_count": None}, "can't generate text"),
        ({"attention.causal": False}, "can't generate text"),
        ({"pooling_type": 4}, "for ranking"),
        ({"block_count": 0}, "block_count is 0"),
        ({"block_count": 4_000_000_000}, "outside 1 to 512"),
        ({"block_count": 3}, "past its 3 layers"),
        ({"block_count": 5}, "layer 4 has no tensors"),
        ({"embedding_length": 2**31}, "embedding_length"),
        ({"context_length": 0}, "context_length"),
        ({"attention.head_count_kv": [2, 2]}, "each of 4 layers"),
        ({"expert_count": 2, "expert_used_count": 3}, "choose 3 of 2"),
    ],
)
def test_an_absurd_header_is_refused(keys, message):
    with pytest.raises(BadModelError, match=message):
        shape_of(random_header(keys=keys))


def test_a_file_without_weights_is_refused():
    with pytest.raises(BadModelError, match="no token table"):
        shape_of(Header(random_header().metadata, ()))
