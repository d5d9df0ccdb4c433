"""Layouts against hand arithmetic, and against what libllama says that it allocated."""

from collections import Counter
from contextlib import closing

import pytest
from gguf import GGUFValueType as Type

from potluck.core.errors import BadModelError
from potluck.core.memory import buffer_bytes, sequence_slots
from potluck.core.shape import EMBEDDING_MATRIX
from potluck.engine import layout
from potluck.engine.layout import layout_of, shape_of
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Header, Single, TensorInfo
from tests.engine.chain import Model, buffers_of, layout_here
from tests.support.blueprints import VARIANTS, WINDOW
from tests.support.random_models import random_header

LOG_ROUNDING_BYTES = 22_000  # The log gives each buffer in hundredths of a MiB.


def shape_here(header):
    return layout_here(header).shape


def names(header, *starts):
    return {tensor.name for tensor in header.tensors if tensor.name.startswith(starts or "")}


def zeros(folder, variant, **options):
    write_gguf(folder / "m.gguf", random_header(variant, **options), lambda t: [bytes(t.nbytes)])
    return Model(folder / "m.gguf")


def allocated(model, first, end, context=256, kv_type="f16"):
    """Bytes by purpose."""
    given = {"context": context, "kv_type": kv_type, "slots": sequence_slots(model.shape, context)}
    totals = Counter()
    with closing(model.stage(first, end, threads=1, windowed=False, **given)) as stage:
        for (_, purpose), size in buffers_of(stage).items():
            totals[purpose] += size
    return totals


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_and_caches_are_what_libllama_allocates(tmp_path, variant):
    model = zeros(tmp_path, variant, layers=6, width=128, vocabulary=1024)
    shape, first = model.shape, model.shape.cuts[0]
    layers, real = shape.layers[first:], allocated(model, first, 6, context=2048)
    expected = {
        "model": sum(layer.weight_bytes for layer in layers) + shape.output_bytes,
        "KV": 2 * 2048 * sum(layer.kv_values for layer in layers),
        "RS": sequence_slots(shape, 2048) * sum(layer.state_bytes for layer in layers),
    }
    assert {key: real[key] for key in expected} == pytest.approx(expected, abs=LOG_ROUNDING_BYTES)
    tensors = (tensor for tensor in model.header.tensors if not tensor.name.startswith("blk.6."))
    assert shape.weight_bytes == sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "sizes",
    [{"width": 256, "feed_forward": 1536, "kv_heads": 4}, {"width": 512, "feed_forward": 32}],
    ids=["wide feed-forward", "narrow feed-forward"],
)
def test_the_compute_buffer_is_within_its_bound(tmp_path, variant, sizes):
    model = zeros(tmp_path, variant, layers=6, quant="Q4_0", **sizes)
    real = allocated(model, 0, model.shape.cuts[-1])["compute"]
    assert real <= buffer_bytes(model.shape, 256) <= 5 * real


@pytest.mark.parametrize("variant", ["llama", "gemma4", "deepseek2", "deepseek2-lite", "qwen35"])
@pytest.mark.parametrize("head_size", [16, 32, 64])
def test_cache_types_are_those_that_libllama_accepts(tmp_path, variant, head_size):
    model, accepted = zeros(tmp_path, variant, head_size=head_size), ["f16"]
    for kv_type in ("q8_0", "q4_0"):
        try:
            allocated(model, 0, 3, kv_type=kv_type)
        except BadModelError:
            continue
        accepted.append(kv_type)
    assert list(model.shape.kv_types) == accepted


def test_a_7b_llama():
    sizes = {"width": 4096, "heads": 32, "kv_heads": 32, "feed_forward": 11008}
    shape = shape_here(random_header(layers=32, vocabulary=32000, quant="Q4_K", **sizes))
    params = sum(layer.active_params for layer in shape.layers)
    assert params + 2 * 32000 * 4096 + 4096 == 6_738_415_616
    assert (shape.family, shape.tied, shape.cuts) == ("q4", False, tuple(range(1, 32)))
    assert (shape.layers[0].kv_values, shape.layers[0].attention_params) == (8192, 8192)


def test_only_the_chosen_experts_are_active():
    dense, routed = (shape_here(random_header(name)).layers[0] for name in ("llama", "mixtral"))
    expert, router = 3 * 64 * 96, 64 * 4
    assert (routed.expert_bytes, routed.active_expert_bytes) == (4 * 4 * expert, 2 * 4 * expert)
    assert routed.active_params == dense.active_params + expert + router


@pytest.mark.parametrize(
    ("variant", "sliding"),
    [("gemma3", [1, 1, 1, 1, 1, 0]), ("gpt-oss", [1, 0] * 3), ("phi3", [0] * 6)],
)
def test_windows(variant, sliding):
    layers = shape_here(random_header(variant, layers=6)).layers
    assert [layer.window for layer in layers] == [WINDOW * flag for flag in sliding]


@pytest.mark.parametrize(("quant", "family"), [("F16", "f16"), ("Q8_0", "q8"), ("Q4_0", "q4")])
def test_family(quant, family):
    assert shape_here(random_header(quant=quant)).family == family


def test_a_stage_needs_only_its_layers_and_the_shared_vectors():
    header = random_header("llama3")
    found, shared = layout_here(header), names(header, "rope_freqs", "output_norm")
    assert set(found.needed_by(1, 3)) == names(header, "blk.1.", "blk.2.") | shared
    assert set(found.loaded_by(3, 4)) == names(header, "blk.3.", "output.") | shared
    assert set(found.needed_by(3, 4)) - set(found.loaded_by(3, 4)) == {EMBEDDING_MATRIX}


def test_layers_that_only_draft_are_left_out():
    header = random_header("glm4moe")
    left_out = names(header) - set(layout_here(header).needed_by(0, 4))
    assert left_out == names(header, "blk.4.") != set()


def test_a_model_in_parts_has_the_same_layout():
    header = random_header()
    in_parts = Header(header.metadata | {"split.count": Single(Type.UINT16, 3)}, header.tensors)
    assert layout_here(in_parts) == layout_here(header)


@pytest.mark.parametrize(("first", "end"), [(5, 9), (0, 8), (2, 2), (-1, 2), (2, 10)])
def test_an_illegal_cut_says_what_would_work(first, end):
    found = layout_here(random_header("gemma4-shared", layers=9))
    with pytest.raises(BadModelError, match=r"before any of these layers: 1, 2, 3, 4\."):
        found.cut(first, end)


def test_findings_are_kept_and_a_damaged_record_is_made_again(tmp_path, monkeypatch):
    header, runs, dry_run = random_header("qwen35"), [], layout._dry_run
    monkeypatch.setenv("POTLUCK_CACHE", str(tmp_path))
    monkeypatch.setattr(layout, "_dry_run", lambda header: runs.append(1) or dry_run(header))

    def after_a_restart():
        monkeypatch.setattr(layout, "_layouts", {})
        return layout_of(header)

    expected = layout_here(header)
    assert after_a_restart() == after_a_restart() == expected and len(runs) == 1
    (record,) = (tmp_path / "layouts").iterdir()
    record.write_text("{")
    assert after_a_restart() == expected and len(runs) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"block_count": None}, "can't generate text"),
        ({"attention.causal": False}, "can't generate text"),
        ({"pooling_type": 4}, "for ranking"),
        ({"block_count": 0}, "block_count is 0"),
        ({"block_count": 4_000_000_000}, "outside 1 to 512"),
        ({"block_count": 3}, "wrong number of tensors"),
        ({"block_count": 5}, "'blk.4.attn_norm.weight' not found"),
        ({"embedding_length": 2**31}, "embedding_length"),
        ({"context_length": 0}, "context_length"),
        ({"attention.head_count_kv": [2, 2]}, "head_count_kv has wrong array length"),
        (
            {"expert_count": 2, "expert_used_count": 3},
            "failed on .* header.*n_expert_used",
        ),
    ],
)
def test_an_absurd_header_is_refused(keys, message):
    """The last makes libllama abort."""
    with pytest.raises(BadModelError, match=message):
        shape_of(random_header(keys=keys))


def test_a_file_with_no_weights_or_unknown_ones_is_refused():
    header = random_header()
    with pytest.raises(BadModelError, match="no embedding matrix"):
        shape_of(Header(header.metadata, ()))
    extra = (*header.tensors, TensorInfo("position_embd.weight", (64, 16), 0))
    with pytest.raises(BadModelError, match="wrong number of tensors"):
        layout_here(Header(header.metadata, extra))
