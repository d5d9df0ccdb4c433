"""Tensor types come from the installed ggml, which has more of them than the gguf package."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType
from msgspec.structs import replace

from potluck import ggml
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Header, Single
from potluck.models.inspection import variant_of_file
from tests.engine.chain import Chain, Model, tokens_of
from tests.support.nodes import Nodes
from tests.support.random_models import random_model
from tests.support.reference import Reference

# Each one's number as a tensor's type, and as a file's.
NEW_TYPES = {"Q2_0": (42, 41), "F8_E4M3": (43, 42)}


def model_of_type(folder, name):
    """Every matrix has that type, the embedding matrix too."""
    (kind, file_type), path = NEW_TYPES[name], folder / f"model-{NEW_TYPES[name][0]}.gguf"
    header = random_model(folder / "floats.gguf", width=128, feed_forward=128)
    floats = {tensor.name: tensor.data for tensor in GGUFReader(folder / "floats.gguf").tensors}
    tensors = tuple(replace(t, type=kind) if len(t.dims) == 2 else t for t in header.tensors)
    metadata = header.metadata | {"general.file_type": Single(int(GGUFValueType.UINT32), file_type)}

    def chunks(tensor):
        return [ggml.quantise_rows(np.atleast_2d(floats[tensor.name]), tensor.type)]

    write_gguf(path, Header(metadata, tensors), chunks)
    return path


def test_the_types_that_both_know_have_the_same_names_and_sizes():
    # The package is wrong about Q8_1, which is never stored in a file.
    for kind in set(GGMLQuantizationType) - {GGMLQuantizationType.Q8_1}:
        assert ggml.tensor_type(kind) == (kind.name, *GGML_QUANT_SIZES[kind])


def test_a_removed_or_unknown_type_is_none_and_nothing_is_printed(capfd):
    ggml.tensor_type.cache_clear()
    for number in (4, 31, 200, 2**31 - 1, 2**32, -1):
        assert ggml.tensor_type(number) is None
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", NEW_TYPES)
def test_a_new_type_splits_bit_for_bit(tmp_path, name):
    model, tokens = Model(model_of_type(tmp_path, name)), tokens_of(20)
    with Reference(model.path) as whole, Chain(model, (1, 3)) as chain:
        expected = whole.logits(tokens)
        assert np.std(expected) > 0.05 and np.array_equal(chain.logits(tokens), expected)


@pytest.mark.parametrize("name", NEW_TYPES)
def test_a_files_name_gives_its_new_type_as_a_tag(name):
    file = f"Model-8B-{name}.gguf"
    assert variant_of_file(file, [file], "folder").quant == name


def test_files_of_new_types_are_planned_loaded_and_run_by_nodes(tmp_path):
    with Nodes(tmp_path / "nodes") as nodes:
        node, _ = nodes.start("a"), nodes.start("b")
        nodes.wait_ready()
        for name in NEW_TYPES:
            path = model_of_type(tmp_path, name)
            for command in ("plan", "load"):
                done = node.cli(command, path, "--split", "b,a", "--context", 256)
                assert done.returncode == 0, done.stderr
            body = {"model": str(path), "prompt": "a cab", "max_tokens": 4, "ignore_eos": True}
            response = node.http.post("/v1/completions", json=body).raise_for_status().json()
            assert response["usage"]["completion_tokens"] == 4
            shown = node.http.post("/api/show", json={"model": str(path)}).raise_for_status().json()
            assert shown["details"]["quantization_level"] == name
