"""The planner's memory figures against what stages really take."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from potluck.models.shape import shape_of

from potluck.core import memory
from potluck.core.errors import DoesNotFitError
from potluck.core.units import MIB
from potluck.engine.stage import Stage
from tests.engine.chain import cut, header_of, options
from tests.engine.child import in_child
from tests.support.random_models import random_model
from tests.support.real_models import gguf_path

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's accounting of memory")
TOKENIZER_AND_LIBRARIES = 40 * MIB  # Counted as a process's own, not as its stage's.


def estimate(shape, first, end, context, kv_type="f16"):
    slots, head = memory.sequence_slots(shape), end == len(shape.layers)
    layers = shape.layers[first:end]
    return (
        sum(memory.layer_bytes(layer, context, kv_type, slots) for layer in layers)
        + memory.buffer_bytes(shape, context)
        + (memory.head_bytes(shape, whole=first == 0) if head else 0)
    )


@pytest.mark.parametrize(
    "variant",
    ["llama", "mixtral", "qwen35moe", "gemma3", "gemma4", "gpt-oss", "deepseek2", "phi3"],
)
def test_figures_bound_libllamas_buffers_closely(variant, tmp_path):
    path = tmp_path / "model.gguf"
    sizes = {"layers": 8, "width": 256, "feed_forward": 512, "vocabulary": 8000}
    shape = shape_of(random_model(path, variant, quant="Q4_K", **sizes))
    middle, slots = shape.cuts[len(shape.cuts) // 2], memory.sequence_slots(shape)
    for first, end in ((0, middle), (middle, 8), (0, 8)):
        piece, role = cut(path, first, end, tmp_path), {"head": end == 8, "whole": end - first == 8}
        for context, kv_type in ((300, "f16"), (16384, "f16"), (16384, shape.kv_types[-1])):
            stage = Stage(piece, options(context=context, kv_type=kv_type, slots=slots, **role))
            taken = sum(stage.buffers.values())
            stage.close()
            assert taken <= estimate(shape, first, end, context, kv_type) <= taken + 24 * MIB


def peak_growth(path, context, head):
    before = psutil.Process().memory_info().rss
    stage = Stage(Path(path), options(context=context, slots=32, head=head, whole=False))
    states = np.random.default_rng(0).standard_normal((256, 576), np.float32)
    stage.forward([0] * 256, range(256), states, range(32))
    status = Path("/proc/self/status").read_text().split()
    return 1024 * int(status[status.index("VmHWM:") + 1]) - before


@linux
@pytest.mark.parametrize(("first", "end", "context"), [(0, 8, 16384), (24, 30, 2048)])
def test_figures_bound_a_real_stages_resident_memory(tmp_path, first, end, context):
    path = gguf_path("135M", "Q8_0")
    predicted = estimate(shape_of(header_of(path)[0]), first, end, context)
    grown = in_child(peak_growth, cut(path, first, end, tmp_path), context, end == 30)
    assert 0.6 * predicted < grown < predicted + TOKENIZER_AND_LIBRARIES


def refusals(small, large):
    import resource

    Stage(Path(small), options()).close()
    room = psutil.Process().memory_info().vms + 100 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    messages = []
    for path, context in ((small, 1 << 19), (large, 256)):
        with pytest.raises(DoesNotFitError) as refusal:
            Stage(Path(path), options(context=context))
        messages.append(str(refusal.value))
    return messages


@linux
def test_a_failed_allocation_is_told_from_a_bad_file(tmp_path):
    random_model(tmp_path / "model.gguf")
    cache, weights = in_child(refusals, tmp_path / "model.gguf", gguf_path("135M", "Q8_0"))
    assert "smaller --context" in cache
    assert "no room for the weights" in weights
