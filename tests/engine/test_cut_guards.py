"""A stage that would compute something wrong refuses instead."""

from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.shape import Cut
from potluck.engine.stage import Stage
from tests.engine.chain import Chain, Model, options
from tests.support import llama_source
from tests.support.generated_models import generated_model

pytestmark = pytest.mark.skipif(not llama_source.COMPILER, reason=llama_source.NO_COMPILER)

TOKENS = [5, 6, 7]
BATCH = ([0, 0, 0], range(3), TOKENS, [2])


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Several tensors cross each of its cuts, and its layers from 3 on share caches."""
    return Model(generated_model("gemma4-dense", tmp_path_factory.mktemp("gemma")))


def test_a_stage_refuses_a_graph_that_reads_an_absent_weight(gemma):
    cut = gemma.layout.cut(3, gemma.layers)
    lacking = replace(cut, others=tuple(n for n in cut.others if n != "output_norm.weight"))
    with pytest.raises(BadModelError, match=r"Layers 3-9 .* lack output_norm\.weight"):
        Stage(gemma.file(3), options(cut=lacking))


def test_a_stage_refuses_to_load_a_hole_as_a_weight(gemma):
    file = gemma.file(1, 3)
    del file.locations["blk.2.ffn_up.weight"]
    with pytest.raises(BadModelError, match="weights that this stage wasn't given"):
        Stage(file, options(cut=gemma.layout.cut(1, 3)))


def test_an_illegal_cut_is_refused_with_the_legal_ones(gemma):
    with pytest.raises(BadModelError, match="before any of these layers: 1, 2, 3"):
        gemma.layout.cut(0, 6)


@pytest.mark.parametrize(("first", "end"), [(0, 6), (6, 10), (2, 4)])
def test_a_stage_checks_its_cut_for_itself(gemma, first, end):
    others = tuple(name for name in gemma.layout.weights if not name.startswith("blk."))
    cut = Cut(first, end, gemma.layers, gemma.layout.blocks, others)
    with pytest.raises(BadModelError, match="share a cache"):
        Stage(gemma.file(), options(cut=cut))


def test_a_model_with_no_legal_cut_runs_only_whole(tmp_path):
    model = Model(generated_model("hrm_text-dense", tmp_path))  # It loops over its layers.
    with pytest.raises(BadModelError, match="Run it whole"):
        model.layout.cut(0, 3)
    with Chain(model) as whole:
        assert np.std(whole.logits(TOKENS)) > 0


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda sent: [], id="none"),
        pytest.param(lambda sent: sent[:-1], id="one too few"),
        pytest.param(lambda sent: [*sent, sent[0]], id="one too many"),
        pytest.param(lambda sent: sent[::-1], id="out of order"),
        pytest.param(lambda sent: [t.view(np.int32) for t in sent], id="another type"),
        pytest.param(lambda sent: [np.concatenate([t] * 400) for t in sent], id="too long"),
    ],
)
def test_wrong_tensors_are_refused_and_the_stage_goes_on(gemma, spoil):
    with Chain(gemma, (2,)) as chain:
        expected, (first, head) = chain.logits(TOKENS), chain.stages
        chain.clear()
        sent = first.forward(*BATCH, [gemma.embedded(TOKENS)])
        assert len(sent) > 1
        with pytest.raises(InvalidRequestError, match=r"This stage takes float32 .* and was sent"):
            head.forward(*BATCH, spoil(sent))
        head.clear()
        assert np.array_equal(head.forward(*BATCH, sent)[0][0], expected)


def test_a_batch_that_libllama_divides_is_refused(tmp_path):
    model = Model(generated_model("mamba2-dense", tmp_path))
    batch = ([0, 0, 1], [0, 1, 0], TOKENS, [])
    with (
        closing(model.stage(0, 3, batching="any")) as stage,
        pytest.raises(BadModelError, match="divided a batch of 3 rows"),
    ):
        stage.forward(*batch, [model.embedded(TOKENS)])
