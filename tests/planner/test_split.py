import pytest

from potluck.core.errors import InvalidRequestError
from potluck.core.plan import Constraints
from potluck.core.shape import LayerShape, ModelShape
from potluck.planner.split import with_fixed_cuts

LAYERS = (LayerShape(1, 1, 1, 1),) * 12
SHAPE = ModelShape("smollm3", LAYERS, (4, 8), 64, 10, 512, "q8", 1, 1, True, 64)


def fixed(split):
    shape, constraints = with_fixed_cuts(SHAPE, Constraints(split=tuple(split.split(","))))
    return shape.cuts, constraints.split


@pytest.mark.parametrize("split", ["a=8,b:cpu=4", "a=8,b:cpu", "a,b:cpu=4"])
def test_counts_leave_only_the_cut_that_they_give(split):
    assert fixed(split) == ((8,), ("a", "b:cpu"))


@pytest.mark.parametrize("split", ["a=4,b=4", "a=12,b", "a=4,b,c", "a=0,b", "a=x,b", "a=20,b"])
def test_counts_that_do_not_share_out_the_layers_are_refused(split):
    with pytest.raises(InvalidRequestError, match="12 layers"):
        fixed(split)


def test_an_illegal_cut_lists_the_legal_ones():
    with pytest.raises(InvalidRequestError, match="before layers 4, 8"):
        fixed("a=5,b")
