"""A stage's file, made from the store."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from potluck.cluster.reconcile import Assignment
from potluck.cluster.state import ModelRef
from potluck.core.plan import LoadOptions, Plan, StagePlan
from potluck.stage.preparation import prepare


@pytest.mark.parametrize("tensor", ["blk.5.ffn_down.weight", "token_embd.weight"])
def test_a_damaged_tensor_is_fetched_again(tensor, library, tmp_path):
    """The head copies the first into its file, and reads the second where it is."""
    manifest = library.resolve("org/gguf")
    stages = (StagePlan("a", "cpu", 0, 3, {}), StagePlan("b", "cpu", 3, 6, {}))
    model = ModelRef(manifest.key, manifest.name)
    order = SimpleNamespace(model=model, options=LoadOptions(), draft=None)
    placement = SimpleNamespace(id="p", plan=Plan(stages, 256, "f16", 1.0, 1.0), cost=None)

    def files():
        setup = prepare(Assignment(order, placement, 1), library, tmp_path, 1, lambda _: None)
        return Path(setup.path).read_bytes(), Path(setup.head.embedding_matrix.path).read_bytes()

    sound = files()
    with library.locate(manifest, tensor)[0].open("r+b") as file:
        file.write(b"damage")
    assert files() == sound
