"""Dry runs at libllama's own limits."""

from potluck.models.convert import describe
from potluck.models.files import Folder
from tests.engine.chain import layout_here
from tests.support import real_models


def test_a_graph_that_all_but_fills_ggmls_table_of_tensors():
    header = describe(Folder(real_models.folder(real_models.GRANITE_MOE)), "Q8_0").header
    assert layout_here(header).shape.cuts == tuple(range(1, 24))
