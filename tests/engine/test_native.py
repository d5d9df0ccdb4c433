"""Our declarations of libllama, and what is loaded when."""

import ctypes
import sys

import llama_cpp
import pytest

from potluck.engine.native import abi
from potluck.engine.native.library import llama
from tests.engine.child import run


def layout(structure):
    fields = {name: getattr(structure, name) for name, _ in structure._fields_}
    return ctypes.sizeof(structure), {name: (f.offset, f.size) for name, f in fields.items()}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (abi.ModelParams, llama_cpp.llama_model_params),
        (abi.ContextParams, llama_cpp.llama_context_params),
        (abi.LlamaBatch, llama_cpp.llama_batch),
        (abi.SamplerConfig, llama_cpp.llama_sampler_seq_config),
        (abi.ChainParams, llama_cpp.llama_sampler_chain_params),
    ],
)
def test_structures_equal_the_bindings(ours, theirs):
    assert layout(ours) == layout(theirs)


def test_every_declared_function_exists():
    assert all(getattr(llama(), name) for name in abi.PROTOTYPES)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_loads_nothing_and_quantising_only_ggml_base():
    loaded = run(
        "import re, numpy\n"
        "from potluck.engine import cores, devices, host, probe, quantise, stage\n"
        "def loaded():\n"
        "    maps = open('/proc/self/maps').read()\n"
        "    return sorted(set(re.findall(r'lib(llama|ggml[-a-z]*)', maps)))\n"
        "host.free_ram(), cores.default_threads()\n"
        "result = [loaded()]\n"
        "quantise.quantise(numpy.ones((1, 256), 'f'), 12)\n"
        "result.append(loaded())"
    )
    assert loaded == [[], ["ggml-base"]]


def test_a_missing_library_is_named(tmp_path):
    message = run(
        "from potluck.core.errors import PotluckError\n"
        "from potluck.engine.devices import detect_devices\n"
        "try: detect_devices()\n"
        "except PotluckError as error: result = str(error)",
        LLAMA_CPP_LIB_PATH=str(tmp_path),
    )
    assert "has no llama library" in message
