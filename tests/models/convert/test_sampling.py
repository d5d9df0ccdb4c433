"""The sampling that a model's author recommends goes through GGUF's own keys."""

import pytest
from gguf import GGUFReader, GGUFValueType

from potluck.models.files import Folder
from potluck.models.gguf.format import read_header
from potluck.models.gguf.header import Header, typed_metadata
from tests.support.real_models import convert_folder
from tests.support.safetensors_models import write_json, write_llama


def test_generation_config_is_kept(tmp_path):
    write_llama(tmp_path)
    stated = {"temperature": 0.6, "top_k": 20, "top_p": 1, "repetition_penalty": 1.05}
    write_json(tmp_path / "generation_config.json", stated | {"min_p": None})
    path = convert_folder(tmp_path, "F16", tmp_path / "model.gguf")
    header, _ = read_header(Folder(tmp_path), path.name)
    assert header.sampling() == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 1,
        "repeat_penalty": 1.05,
    }
    fields = GGUFReader(path).fields
    assert fields["general.sampling.top_k"].types == [GGUFValueType.INT32]
    assert fields["general.sampling.top_p"].types == [GGUFValueType.FLOAT32]


@pytest.mark.parametrize("value", [-2, 1e12, float("nan"), "high", True])
def test_unusable_values_are_left_out(value):
    keys = ("temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n")
    assert (
        Header(typed_metadata("general.sampling.", dict.fromkeys(keys, value)), ()).sampling() == {}
    )
