"""Types and bytes equal those of llama.cpp's own quantiser."""

import ctypes
import os

import llama_cpp
import pytest

from potluck.models.convert import QUANTS
from potluck.models.files import Folder
from potluck.models.gguf.format import read_header
from tests.models.convert.families import random_model, save
from tests.support.real_models import convert_folder
from tests.support.safetensors_models import write_llama

SHAPES = {
    "wide": {"width": 256, "ffn": 32, "layers": 1, "tied": False},
    "deep": {"width": 32, "ffn": 256, "layers": 11},
    "odd-width": {"width": 48, "ffn": 80, "layers": 1},
    "eighty-layers": {"width": 32, "ffn": 32, "layers": 80},
}


def tensors(path):
    header, starts = read_header(Folder(path.parent), path.name)
    data = path.read_bytes()
    return {
        t.name: (t.type, data[starts[t.name] : starts[t.name] + t.nbytes]) for t in header.tensors
    }


@pytest.mark.parametrize(
    ("shape", "quant"),
    [(shape, quant) for shape in ("wide", "deep", "odd-width") for quant in QUANTS]
    + [("eighty-layers", "Q4_K_M")],
)
def test_equals_llama_model_quantize(shape, quant, tmp_path):
    write_llama(tmp_path, **SHAPES[shape])
    assert_equals_llama_model_quantize(quant, tmp_path)


@pytest.mark.parametrize(
    "case", ["granite-4-mamba-moe", "phi3", "gemma3", "qwen3.5-moe", "gpt-oss"]
)
def test_other_families_equal_llama_model_quantize(case, tmp_path):
    sizes = {"query_pre_attn_scalar": 64} if case == "gemma3" else {}
    save(random_model(case, hidden_size=256, head_dim=64, **sizes), tmp_path)
    assert_equals_llama_model_quantize("Q4_K_M", tmp_path)


def assert_equals_llama_model_quantize(quant, tmp_path):
    full = convert_folder(tmp_path, "F32", tmp_path / "full.gguf")
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.nthread = 1
    name = "ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{name}")
    theirs = tmp_path / "theirs.gguf"
    paths = os.fsencode(full), os.fsencode(theirs)
    assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)) == 0

    expected = tensors(theirs)
    actual = tensors(convert_folder(tmp_path, quant, tmp_path / "ours.gguf"))
    assert {n: t[0] for n, t in actual.items()} == {n: t[0] for n, t in expected.items()}
    assert [name for name in actual if actual[name] != expected[name]] == []
