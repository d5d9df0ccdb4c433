"""Models from llama.cpp's generator, cut everywhere. `python -m bench architectures` runs all."""

import re
from pathlib import Path

import numpy as np
import pytest

from potluck.core import memory
from potluck.core.errors import BadModelError
from potluck.engine import devices
from potluck.engine.stage import Stage
from tests.engine.chain import Model, buffers_of
from tests.engine.child import in_child
from tests.engine.equivalence import (
    CONTEXTS,
    Session,
    check_every_cut,
    contradicts_itself,
    opened,
    unnoticed_tensors,
)
from tests.support import llama_source, rpc_server
from tests.support.generated_models import LAYERS, architecture_of, generated_model, model_names

pytestmark = pytest.mark.skipif(not llama_source.COMPILER, reason=llama_source.NO_COMPILER)

EVERY = (1, 2, 3, 4, 5)
LEGAL_CUTS = {
    "deepseek4-moe": (1, 2, 3),  # It has four layers.
    "deepseek41-moe": (1, 2, 3, 4),  # Its last layer reads the cache of the one before.
    "gemma4-dense": (1, 2, 3),  # Of its ten layers, the last five read the caches of 3 and 4.
    "glm5-next-moe": (1, 2),
    "kimi-k3-moe": EVERY,
    "kimi-linear-moe": EVERY,
    "mamba2-dense": EVERY,
    "minimax-01-moe": EVERY,
    "minimax-m3-moe": EVERY,
    "nemotron_h-dense": EVERY,
    "qwen3next-moe": EVERY,
    "qwen4exp-moe": EVERY,
    "rwkv7-dense": EVERY,
}
FEWER_LAYERS = {"glm5-next-moe": 3}  # Each takes 30 MB, and these are all of its kinds.


def model_of(name, folder):
    return Model(generated_model(name, folder, FEWER_LAYERS.get(name, LAYERS)))


@pytest.fixture
def folder(tmp_path):
    """pytest would keep these models, which take some hundred megabytes, for three runs."""
    yield tmp_path
    for path in tmp_path.glob("*.gguf"):
        path.unlink()


@pytest.mark.parametrize("name", LEGAL_CUTS)
def test_every_legal_cut_equals_the_whole_model(folder, name):
    model = model_of(name, folder)
    assert model.shape.cuts == LEGAL_CUTS[name]
    assert check_every_cut(model) == []


def test_a_model_whose_logits_libllama_mixes_up_is_refused(folder):
    path = generated_model("cogvlm-dense", folder)
    assert contradicts_itself(path) and not contradicts_itself(
        generated_model("llama-dense", folder)
    )
    with pytest.raises(BadModelError, match="wrong tokens"):
        Model(path)


@pytest.mark.parametrize("name", ["deepseek4-moe", "gemma4-dense", "kimi-linear-moe"])
def test_a_quantised_cache_equals_the_whole_models(folder, name):
    check_every_cut(model_of(name, folder), "q8_0", singly=False)


def test_the_comparison_covers_caches_of_windows(folder):
    shape = model_of("gemma4-dense", folder).shape
    assert {memory.keeps_windows(shape, context) for context in CONTEXTS.values()} == {True, False}


def test_the_comparison_fails_for_a_small_error_at_a_cut(folder, monkeypatch):
    forward = Stage.forward

    def inexact(stage, sequences, positions, tokens, outputs, received=()):
        received = [tensor.astype(np.float16).astype(tensor.dtype) for tensor in received]
        return forward(stage, sequences, positions, tokens, outputs, received)

    monkeypatch.setattr(Stage, "forward", inexact)
    with pytest.raises(AssertionError, match="batch 0 differs"):
        check_every_cut(model_of("llama-dense", folder))


def test_the_comparison_finds_a_tensor_that_is_sent_in_vain(folder, monkeypatch):
    with opened(model_of("llama-dense", folder), (3,)) as (chain, _):
        first, head = chain.stages
        send, receive = first.forward, head.forward
        monkeypatch.setattr(first, "forward", lambda *batch: [*send(*batch), np.ones(3)])
        monkeypatch.setattr(head, "forward", lambda *batch: receive(*batch[:-1], batch[-1][:-1]))
        assert unnoticed_tensors(chain) == [1]


@pytest.mark.parametrize(
    ("name", "kernel"), [("deepseek4-moe", "HC post"), ("llama-dense", "Flash Attention")]
)
def test_no_stage_switches_a_fused_kernel_off(folder, name, kernel):
    model = model_of(name, folder)
    with opened(model, model.shape.cuts) as (chain, decisions):
        assert all(line.endswith(" enabled") for line in decisions), decisions
        assert sum(line.endswith(f"{kernel} enabled") for line in decisions) == len(chain.stages)


def test_only_a_model_that_libllama_would_degrade_has_one_slot(folder):
    shapes = (model_of(name, folder).shape for name in ("minimax-m3-moe", "minimax-m2-moe"))
    assert [memory.sequence_slots(shape, 4096) for shape in shapes] == [1, memory.SLOTS]


def compare_on_rpc(path, experts_in_ram):
    """Every other stage is on the device, and then the rest. Gives its bytes of weights."""
    model, gpu = Model(path), devices.detect_devices().devices[-1].name
    cuts, held = model.shape.cuts, 0
    with opened(model, ()) as (chain, _):
        whole = Session(chain).run()
    for first in (0, 1):
        own = {"device": gpu, "experts_in_ram": experts_in_ram}
        each = dict.fromkeys(range(first, len(cuts) + 1, 2), own)
        with opened(model, cuts, each) as (chain, decisions):
            assert all(line.endswith(" enabled") for line in decisions), decisions
            for ours, theirs in zip(Session(chain).run().logits, whole.logits, strict=True):
                assert np.array_equal(ours, theirs)
            for stage in chain.stages:
                buffers = buffers_of(stage).items()
                held += sum(n for (kind, use), n in buffers if "RPC" in kind and use == "model")
    return held


@pytest.fixture(scope="module")
def rpc_endpoint():
    if not rpc_server.available():
        pytest.skip("libllama was built without -DGGML_RPC=ON")
    with rpc_server.running(threads=1) as endpoint:
        yield endpoint


@pytest.mark.parametrize(
    ("name", "experts_in_ram"),
    [
        ("deepseek4-moe", True),
        ("gemma4-dense", False),
        ("kimi-k3-moe", False),
        ("qwen3next-moe", True),
    ],
)
def test_stages_on_an_rpc_device_equal_the_whole_model(rpc_endpoint, folder, name, experts_in_ram):
    model = model_of(name, folder)
    held = in_child(compare_on_rpc, model.path, experts_in_ram, POTLUCK_RPC_DEVICES=rpc_endpoint)
    layers = model.shape.layers
    in_ram = sum(layer.table_bytes + layer.expert_bytes * experts_in_ram for layer in layers)
    expected = sum(layer.weight_bytes for layer in layers) - in_ram + model.shape.output_bytes
    assert held == pytest.approx(expected, rel=0.05)


def test_the_manual_lists_every_architecture_that_the_generator_writes():
    page = (Path(__file__).parents[2] / "docs" / "support.md").read_text(encoding="utf-8")
    listing = page.partition("<!-- bench architectures -->")[2].partition("<!-- end -->")[0]
    written = set(map(architecture_of, model_names()))
    assert set(re.findall(r"`(.+?)`", listing)) == written, "See Raising the pin, in the manual."
