"""Our declarations of ggml's structures and constants, against the pinned C headers."""

import ctypes

import pytest

from potluck.engine.native import abi, context, drafting, graph, projector
from potluck.ggml import tensor_types
from tests.support import llama_source

pytestmark = pytest.mark.skipif(not llama_source.COMPILER, reason=llama_source.NO_COMPILER)

# Those that are copied, made or passed by value must be whole.
WHOLE = {
    abi.Backend: "ggml_backend",
    abi.BufferInterface: "ggml_backend_buffer_i",
    abi.BufferOverride: "llama_model_tensor_buft_override",
    abi.BufferType: "ggml_backend_buffer_type",
    abi.Device: "ggml_backend_device",
    abi.Embedding: "llama_embd",
    abi.InitParams: "ggml_init_params",
    abi.SamplerInterface: "llama_sampler_i",
    abi.ThreadPoolParams: "ggml_threadpool_params",
    projector.DecoderPosition: "mtmd_decoder_pos",
    projector.InputText: "mtmd_input_text",
    projector.ProjectorParams: "mtmd_context_params",
    tensor_types.GgufParams: "gguf_init_params",
}
PARTIAL = {
    abi.Graph: "ggml_cgraph",
    abi.Tensor: "ggml_tensor",
    tensor_types.TypeTraits: "ggml_type_traits",
}
# In C these keep their functions in a member, `iface`. Only the fields named here are outside it.
OUTSIDE_INTERFACE = {
    abi.Backend: ("guid", "device", "context"),
    abi.BufferType: ("device", "context"),
    abi.Device: ("reg", "context"),
}
CONSTANTS = {
    "GGML_MAX_NAME": abi.MAX_NAME,
    "GGML_OP_NONE": 0,
    "GGML_TENSOR_FLAG_COMPUTE": graph._COMPUTE,
    "GGML_TENSOR_FLAG_INPUT": graph._INPUT,
    "GGML_TENSOR_FLAG_OUTPUT": graph._OUTPUT,
    "LLAMA_CONTEXT_TYPE_MTP": context._MTP,
    "LLAMA_PROCESS_TYPE_DECODE": drafting._DECODE,
    "LLAMA_PROCESS_TYPE_ENCODE": drafting._ENCODE,
    "offsetof(ggml_backend_buffer, iface)": 0,
    "offsetof(llama_sampler_data, logits)": 0,
}
HEADERS = ("ggml-backend-impl.h", "ggml-impl.h", "gguf.h", "llama.h", "tools/mtmd/mtmd.h")


def our_values():
    """Each C expression, with the value that the Python code relies on."""
    values = dict(CONSTANTS)
    for ours, theirs in (WHOLE | PARTIAL).items():
        if ours in WHOLE:
            values[f"sizeof({theirs})"] = ctypes.sizeof(ours)
        for name, _ in ours._fields_:
            member = name if name in OUTSIDE_INTERFACE.get(ours, [name]) else f"iface.{name}"
            values[f"offsetof({theirs}, {member})"] = getattr(ours, name).offset
            values[f"sizeof((({theirs} *) 0)->{member})"] = getattr(ours, name).size
    return values


def test_structures_and_constants_equal_the_headers():
    ours = our_values()
    lines = [f'#include "{header}"' for header in HEADERS]
    lines += ["int main() {", *(f'printf("%zu\\n", (size_t) {each});' for each in ours), "}"]
    printed = llama_source.run_program("\n".join(lines)).stdout.split()
    assert ours == dict(zip(ours, map(int, printed), strict=True))


def test_every_structure_is_held_to_the_headers_or_to_the_binding():
    in_binding = {"ChainParams", "ContextParams", "LlamaBatch", "ModelParams", "SamplerConfig"}
    declared = {each for each in ctypes.Structure.__subclasses__() if "potluck" in each.__module__}
    assert {each.__name__ for each in declared - WHOLE.keys() - PARTIAL.keys()} == in_binding
