"""Stages on a device other than the CPU: a ggml RPC server, and any real GPU.

An RPC device has its own memory and scheduling, but the CPU's kernels, and it never borrows work.
So only a real GPU shows its kernels' rounding, and that `prompt_gpu` computes anything.
"""

from pathlib import Path

import pytest

from potluck.core import memory
from potluck.core.errors import PotluckError
from potluck.engine import devices
from tests.engine.chain import Chain, Model, buffers_of, distance, layout_here, tokens_of
from tests.engine.child import in_child
from tests.stage.ring import Ring
from tests.support import rpc_server
from tests.support.random_models import random_model
from tests.support.reference import Reference

TOLERANCE = 0.02  # Of the logits' norm, with F16 weights.
SIZES = {"layers": 8, "width": 256, "feed_forward": 512, "quant": "F16"}
ROUNDING = 11_000  # libllama logs sizes in hundredths of a MiB.


@pytest.fixture(scope="module", params=["rpc", pytest.param("real", marks=pytest.mark.gpu)])
def beside_gpu(request):
    """Runs a function in a process whose last device is a GPU."""
    if request.param == "real":
        if len(devices.detect_devices().devices) == 1:
            pytest.skip("libllama sees no GPU")
        yield in_child
    else:
        if not rpc_server.available():
            pytest.skip("libllama was built without -DGGML_RPC=ON")
        with rpc_server.running() as endpoint:
            yield lambda *call: in_child(*call, POTLUCK_RPC_DEVICES=endpoint)


def trial(path, layouts):
    """For each pair of stages' options: the worst error, and where each stage's bytes are."""
    gpu, path, reports = devices.detect_devices().devices[-1].name, Path(path), []
    model, prompt = Model(path), tokens_of(64)
    feeds = [(prompt, 0), ([5], 64), ([6], 65), ([7, 8], 66)]
    with Reference(path) as reference:
        expected = [reference.logits(*feed) for feed in feeds]
    for layout in layouts:
        each = [{key: gpu if v == "GPU" else v for key, v in own.items()} for own in layout]
        with Chain(model, (3,), dict(enumerate(each))) as chain:
            errors = [distance(chain.logits(*f), e) for f, e in zip(feeds, expected, strict=True)]
            assert all(error < TOLERANCE for error in errors), errors
            reports.append([where(stage) for stage in chain.stages])
    return reports


def moves(path):
    """A conversation goes from the GPU to the CPU and back. Gives each turn's cached tokens."""
    gpu, path, cached = devices.detect_devices().devices[-1].name, Path(path), []
    with Ring(Model(path), (3,), path.parent / "caches", device=gpu) as ring:
        ring.ask(tokens_of(260), 1)
        for length, ring.device, cuts in ((360, "cpu", (5,)), (460, gpu, ())):
            ring.restart(cuts)
            cached.append(ring.cached[ring.ask(tokens_of(460)[:length], 1)])
        assert ring.worst_distance() < TOLERANCE
    return cached


@pytest.mark.parametrize("variant", ["llama", "qwen35"])
def test_a_saved_cache_moves_between_a_gpu_and_a_cpu(beside_gpu, tmp_path, variant):
    random_model(tmp_path / "model.gguf", variant, **SIZES)
    assert beside_gpu(moves, tmp_path / "model.gguf") == [260, 360]


def where(stage):
    places = {"ram": {}, "gpu": {}}
    for (kind, purpose), size in buffers_of(stage).items():
        place = places["ram" if kind.startswith("CPU") or kind.endswith("_Host") else "gpu"]
        place[purpose] = place.get(purpose, 0) + size
    return places


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen35"])
def test_a_gpu_stage_and_a_cpu_stage_match_the_whole_model(beside_gpu, tmp_path, variant):
    header = random_model(tmp_path / "model.gguf", variant, vocabulary=4000, **SIZES)
    shape = layout_here(header).shape
    layouts = [[{"device": "GPU"}, {}], [{}, {"device": "GPU"}]]
    (first, cpu_head), (cpu_first, head) = beside_gpu(trial, tmp_path / "model.gguf", layouts)
    assert not cpu_first["gpu"] and not cpu_head["gpu"]
    for stage, layers in ((first, shape.layers[:3]), (head, shape.layers[3:])):
        assert stage["gpu"]["model"] > sum(layer.weight_bytes for layer in layers) - ROUNDING
        assert "KV" in stage["gpu"] and "KV" not in stage["ram"]
        bound = sum(memory.layer_bytes(layer, 512, "f16", 4) for layer in layers)
        bound += memory.buffer_bytes(shape, 512)
        bound += memory.head_bytes(shape, whole=False, on_gpu=True) if stage is head else 0
        assert sum(stage["gpu"].values()) <= bound
        assert sum(stage["ram"].values()) <= memory.host_bytes(shape, 512, head=stage is head)


def test_weights_stay_in_ram_when_asked(beside_gpu, tmp_path):
    # With every expert chosen, rounding can't change the choice.
    keys = {"expert_used_count": 4}
    shape = layout_here(random_model(tmp_path / "model.gguf", "mixtral", keys=keys, **SIZES)).shape
    layouts = [[{"device": "GPU", "experts_in_ram": True}, {}], [{"prompt_gpu": "GPU"}, {}]]
    (mixed, _), (borrowing, _) = beside_gpu(trial, tmp_path / "model.gguf", layouts)
    experts = sum(layer.expert_bytes for layer in shape.layers[:3])
    weights = sum(layer.weight_bytes for layer in shape.layers[:3])
    assert mixed["ram"]["model"] == pytest.approx(experts, abs=ROUNDING)
    assert mixed["gpu"]["model"] == pytest.approx(weights - experts, abs=ROUNDING)
    assert "KV" in mixed["gpu"]
    assert sum(mixed["ram"].values()) <= experts + memory.host_bytes(shape, 512, head=False)
    assert borrowing["ram"]["model"] == pytest.approx(weights, abs=ROUNDING)
    assert "KV" in borrowing["ram"] and set(borrowing["gpu"]) <= {"compute"}


def large_batch(path):
    """The first stage's bytes after 1,500 rows at once, with one layer's experts on the GPU."""
    gpu, model = devices.detect_devices().devices[-1].name, Model(Path(path))
    prompt, own = tokens_of(1500), {"device": gpu, "experts_in_ram": True, "kept_experts": 1}
    with (
        Reference(model.path, context=2048) as reference,
        Chain(model, (3,), {0: own}, context=4096, batch_rows=2048, slots=memory.SLOTS) as chain,
    ):
        assert distance(chain.logits(prompt), reference.logits(prompt)) < TOLERANCE
        return where(chain.stages[0])


def test_a_large_batch_and_experts_kept_on_the_gpu_are_as_planned(beside_gpu, tmp_path):
    keys = {"expert_used_count": 4}
    header = random_model(tmp_path / "model.gguf", "mixtral", keys=keys, **SIZES)
    shape = memory.for_batches(layout_here(header).shape, 2048)
    found = beside_gpu(large_batch, tmp_path / "model.gguf")
    experts = shape.layers[0].expert_bytes
    assert found["ram"]["model"] == pytest.approx(2 * experts, abs=ROUNDING)
    planned = memory.buffer_bytes(shape, 4096) + experts
    assert planned / 3 < found["gpu"]["compute"] <= planned
    assert found["ram"]["compute"] <= memory.host_bytes(shape, 4096, head=False)


def inspect():
    survey = devices.detect_devices()
    gpu = survey.devices[-1]
    pool = survey.pools[gpu.pool]
    assert gpu.kind == "gpu" and 0 < pool.free_bytes <= pool.total_bytes
    return devices.check_kernel(gpu.name)


def test_a_gpu_is_surveyed_and_its_kernels_checked(beside_gpu):
    assert 0 < beside_gpu(inspect) < 0.03


def refusal():
    with pytest.raises(PotluckError) as refused:
        devices.detect_devices()
    return str(refused.value)


def test_a_malformed_rpc_address_is_refused():
    assert "HOST:PORT" in in_child(refusal, POTLUCK_RPC_DEVICES="127.0.0.1")
