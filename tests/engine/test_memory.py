"""The planner's memory figures against what stages really take."""

import sys
from pathlib import Path

import psutil
import pytest

from potluck.core import memory
from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import CPU, RAM
from potluck.core.units import MIB
from potluck.engine.sizing import sized
from potluck.stage.confirmation import excess_of
from potluck.stage.protocol import SizeCheck
from tests.engine.chain import Model, options, planned_bytes
from tests.engine.child import in_child
from tests.support.random_models import random_model
from tests.support.real_models import gguf_path

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's accounting of memory")
VARIANTS = ["llama", "mixtral", "qwen35moe", "gemma3", "gemma4", "gpt-oss", "deepseek2", "phi3"]
SIZES = {"layers": 8, "width": 256, "feed_forward": 512, "vocabulary": 8000, "quant": "Q4_K"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_figures_bound_libllamas_buffers_closely(variant, tmp_path):
    random_model(tmp_path / "model.gguf", variant, context=65536, **SIZES)
    model = Model(tmp_path / "model.gguf")
    shape = model.shape
    middle = shape.cuts[len(shape.cuts) // 2]
    for first, end in ((0, middle), (middle, 8), (0, 8)):
        for context, kv_type in (
            (300, "f16"),
            (1024, "f16"),
            (65536, "f16"),
            (16384, shape.kv_types[-1]),
        ):
            taken = model.allocated_bytes(first, end, context, kv_type)
            assert taken <= planned_bytes(shape, first, end, context, kv_type) <= taken + 8 * MIB


@pytest.mark.parametrize("variant", ["llama", "mixtral", "qwen35moe"])
def test_a_stage_learns_its_buffers_without_allocating_them(variant, tmp_path):
    random_model(tmp_path / "model.gguf", variant, **SIZES)
    model = Model(tmp_path / "model.gguf")
    given = {"context": 16384, "slots": memory.sequence_slots(model.shape, 16384)}
    for first, end in ((0, 4), (4, 8), (0, 8)):
        own = options(cut=model.layout.cut(first, end), recurrent=model.shape.recurrent, **given)
        with sized(model.file(first, end), own, pooled=False) as size:
            foreseen = size.buffers[CPU]
        # Only the buffer of the logits, which grows as it is used, is left out.
        assert foreseen == pytest.approx(model.allocated_bytes(first, end, 16384), abs=1.1 * MIB)


def excess_at(path, first, end, spare_bytes):
    """What a stage's process would report, with this much more than the planner's figure."""
    model = Model(path)
    shape, head = model.shape, end == model.layers
    own = options(cut=model.layout.cut(first, end), context=4096, slots=memory.SLOTS)
    # This process holds more than a stage's does, so its present size stands in for the libraries.
    planned = planned_bytes(shape, first, end, 4096) + psutil.Process().memory_info().rss
    planned += memory.process_bytes(shape, head=head) - memory.later_bytes(shape, head=head)
    budget = {RAM: planned - memory._LIBRARY_BYTES + spare_bytes}
    return excess_of(SizeCheck(((model.file(first, end), own),), False, budget))


@linux
@pytest.mark.parametrize(("first", "end"), [(0, 2), (2, 4), (0, 4)])
def test_a_stage_confirms_its_plan_and_reports_a_real_excess(first, end, tmp_path):
    path = tmp_path / "model.gguf"
    random_model(path, vocabulary=150_000, tied=False, quant="Q8_0")
    assert in_child(excess_at, path, first, end, 0) == {}
    assert 50 * MIB < in_child(excess_at, path, first, end, -100 * MIB)[RAM] <= 104 * MIB


def peak_bytes(path, first, end, context):
    """Of a process that runs a stage's largest batch."""
    model, tokens = Model(path), list(range(256))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the dry run's peak.
    before = psutil.Process().memory_info().rss
    stage = model.stage(first, end, context=context, slots=32)
    stage.forward([0] * 256, range(256), tokens, range(32), [model.embedded(tokens)])
    status = Path("/proc/self/status").read_text().split()
    return 1024 * int(status[status.index("VmHWM:") + 1]) - before


@linux
@pytest.mark.parametrize(("first", "end", "context"), [(0, 8, 16384), (24, 30, 2048)])
def test_figures_bound_a_real_stages_resident_memory(first, end, context):
    path = gguf_path("135M", "Q8_0")
    shape = Model(path).shape
    predicted = planned_bytes(shape, first, end, context)
    beside = shape.process_bytes - memory._LIBRARY_BYTES  # libllama is loaded already.
    assert 0.6 * predicted < in_child(peak_bytes, path, first, end, context) < predicted + beside


def refusals(small, large):
    import resource

    small, large = Model(small), Model(large)
    small.stage().close()
    room = psutil.Process().memory_info().vms + 60 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    messages = []
    for model, context in ((small, 1 << 19), (large, 256)):
        with pytest.raises(DoesNotFitError) as refusal:
            model.stage(context=context)
        messages.append(str(refusal.value))
    return messages


@linux
def test_a_failed_allocation_is_told_from_a_bad_file(tmp_path):
    random_model(tmp_path / "model.gguf")
    cache, weights = in_child(refusals, tmp_path / "model.gguf", gguf_path("135M", "Q8_0"))
    assert "smaller --context" in cache
    assert "no room for the weights" in weights
