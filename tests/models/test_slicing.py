from itertools import combinations, pairwise

import pytest
from gguf import GGUFValueType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.core.errors import BadModelError
from potluck.models.gguf.header import Array, Header, Single, TensorInfo
from potluck.models.shape import shape_of
from potluck.models.slicing import embedding_scale, slice_model
from tests.support.blueprints import VARIANTS
from tests.support.random_models import random_header


def names(header):
    return {tensor.name for tensor in header.tensors}


def test_an_early_stage_needs_only_its_layers_and_what_they_share():
    header = random_header("llama3")
    stage = slice_model(header, 1, 3)
    wanted = {name for name in names(header) if name.startswith(("blk.1.", "blk.2.", "rope_"))}
    assert set(stage.needs) == wanted
    tokenizer = [key for key in stage.header.metadata if key.startswith("tokenizer.")]
    assert tokenizer == ["tokenizer.ggml.model"]


def test_the_head_needs_the_table_but_does_not_load_it():
    header = random_header("llama")
    head = slice_model(header, 3, 4)
    assert {"token_embd.weight", "output.weight"} < set(head.needs)
    assert head.sources["token_embd.weight"].name == "output.weight"
    assert "output.weight" not in names(head.header)
    assert head.header.chat_format() == header.chat_format()


def test_the_whole_model_is_unchanged_but_for_parts_and_drafting_layers():
    header = random_header("internlm2")
    in_parts = Header(header.metadata | {"split.count": Single(Type.UINT16, 3)}, header.tensors)
    assert slice_model(in_parts, 0, 4).header == header
    drafting = random_header("glm4moe")
    left_out = names(drafting) - set(slice_model(drafting, 0, 4).needs)
    assert left_out == {name for name in names(drafting) if name.startswith("blk.4.")} != set()


@pytest.mark.parametrize(
    ("variant", "first", "end", "message"),
    [
        ("internlm2", 0, 4, "internlm2 architecture can't be split"),
        ("gemma4-small", 0, 2, "can't be split exactly"),
        ("smollm3", 0, 3, "before any of these layers: 4, 8"),
        ("qwen35", 2, 9, "before any of these layers: 3, 6"),
        ("gemma4-shared", 5, 9, "before any of these layers: 1, 2, 3, 4"),
        ("llama", 2, 2, "can't be a stage"),
        ("llama", -1, 2, "can't be a stage"),
        ("llama", 2, 10, "can't be a stage"),
    ],
)
def test_an_illegal_cut_says_what_would_work(variant, first, end, message):
    with pytest.raises(BadModelError, match=message):
        slice_model(random_header(variant, layers=9), first, end)


def test_a_model_with_parts_that_no_rule_knows_has_no_cuts():
    header = random_header("llama")
    extra = (*header.tensors, TensorInfo("position_embd.weight", (64, 16), 0))
    rotated = header.metadata | {"prism.hadamard.version": Single(Type.UINT32, 1)}
    assert shape_of(Header(header.metadata, extra)).cuts == ()
    assert shape_of(Header(rotated, header.tensors)).cuts == ()
    assert shape_of(random_header("granite", keys={"deepstack_mapping": [0] * 4})).cuts == ()


def test_deepseek_cuts_compose_at_every_depth():
    for layers in range(28, 100):
        header = random_header("deepseek2", layers=layers, tokenizer=False)
        bounds = (0, *shape_of(header).cuts, layers)
        assert not {end - first for first, end in combinations(bounds, 2)} & {26, 27}
        assert max(end - first for first, end in pairwise(bounds)) <= 11


ODD_VALUES = st.sampled_from(
    [
        None,
        *(Single(Type.INT64, number) for number in (-1, 0, 1, 2, 7, 513, 2**40)),
        Single(Type.FLOAT32, float("nan")),
        Single(Type.STRING, "seven"),
        Single(Type.BOOL, False),
        *(Array.of(Type.INT32, items) for items in ([], [1], [0] * 7, [-1] * 7, [3] * 8)),
        Array.of(Type.STRING, ["a"] * 8),
    ]
)


@settings(max_examples=400)
@given(st.sampled_from(list(VARIANTS)), st.data())
def test_odd_metadata_is_refused_or_gives_stages_that_cover_the_model(variant, data):
    header = random_header(variant, layers=7, tokenizer=False)
    changes = data.draw(
        st.dictionaries(st.sampled_from(list(header.metadata)), ODD_VALUES, max_size=2)
    )
    metadata = {key: value for key, value in (header.metadata | changes).items() if value}
    header = Header(metadata, header.tensors)
    try:
        shape = shape_of(header)
        bounds = (0, *shape.cuts, len(shape.layers))
        stages = [slice_model(header, first, end) for first, end in pairwise(bounds)]
        assert embedding_scale(header) > 0
    except BadModelError:
        assert changes
        return
    whole = slice_model(header, 0, len(shape.layers))
    assert {name for stage in stages for name in stage.needs} == set(whole.needs)
