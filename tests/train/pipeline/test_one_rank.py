"""A rank that has the whole model: its gradients, its types, and what it refuses."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.jobs.pytorch import torch_device
from potluck.train.model import head, resolve_targets, skeleton
from potluck.train.model.probe import check_loss, trace
from potluck.train.model.weights import import_bitsandbytes
from potluck.train.pipeline import Peers, build_runner
from potluck.train.planner.memory import Footprint
from potluck.train.rows import IGNORED
from tests.support.channels import channels
from tests.train.pipeline.reference import (
    ALL_LINEAR,
    FEATURES,
    LORA,
    Case,
    assert_same,
    base_weights,
    expected,
    gradients_of,
    packed_rows,
    randomise_adapters,
)

FOUR_BIT = replace(ALL_LINEAR, four_bit=True)


def build(case, weights=None):
    (channel,), fetch = channels(1), (weights or base_weights(case)).__getitem__
    return build_runner(case.spec, case.replica, Peers(channel, "t", ["p0"], 0), "mesh", fetch)


def compare(case, tolerance=1e-5, seen_as=None):
    runner, rows = build(case), packed_rows(4)
    check_loss(runner, case.spec)
    randomise_adapters(runner)
    loss, gradients = expected(case, rows, seen_as)
    runner.step(packed_rows(4, seed=1))
    assert runner.evaluate(rows) == (
        pytest.approx(loss * rows.counted, rel=tolerance),
        rows.counted,
    )
    assert runner.step(rows) == pytest.approx(loss, rel=tolerance)
    assert_same(gradients_of(runner), gradients, tolerance)
    assert {weight.dtype for weight in runner.section.trainable().values()} == {torch.float32}
    return runner


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", FEATURES)
def test_gradients_equal_plain_transformers(kind, lora):
    compare(Case(kind, tied=kind.startswith("qwen"), lora=lora, micro_rows=2))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3_text", "gpt_oss", "phi3", "gpt2"])
def test_other_families_adapters_have_pefts_gradients(kind):
    compare(Case(kind, tied=False, lora=ALL_LINEAR, micro_rows=4))


@pytest.mark.sweep
@pytest.mark.parametrize("lora", [None, ALL_LINEAR], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["granitemoehybrid", "gpt2"])
def test_other_families_run_in_mixed_precision(kind, lora):
    case, rows = Case(kind, lora=lora, precision="bf16", micro_rows=4), packed_rows(4)
    runner = build(case)
    check_loss(runner, case.spec)
    assert np.isfinite(runner.step(rows)) and np.any([*gradients_of(runner).values()][-1])


def test_all_linear_is_the_seven_projections_of_a_llama():
    assert Case(lora=ALL_LINEAR).workload.lora.targets == tuple(sorted(LORA.targets))


def test_only_models_whose_examples_would_leak_are_unpacked():
    kinds = "gpt_oss", "gpt2", "granitemoehybrid", "bloom"
    assert [Case(kind).spec.anatomy.packs for kind in kinds] == [True, True, False, False]


def test_a_model_whose_layers_share_keys_is_trained_uncut():
    shared = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 0}
    case = Case("gemma4_text", changes=shared | sizes, cuts=(0, 1), micro_rows=4)
    assert Footprint(trace(case.config, packed_rows(1))[1], case.workload).layers == 1
    compare(case, tolerance=1e-4)
    assert Case("gemma4_text", changes=sizes).spec.anatomy.divisible


def test_a_model_that_counts_positions_its_own_way_has_its_own_gradients():
    compare(Case("roberta", changes={"is_decoder": True}, micro_rows=4), tolerance=1e-4)


def test_a_model_whose_tokens_see_later_ones_is_refused():
    with pytest.raises(BadModelError, match="see those after them"):
        build(Case("bert"))


@pytest.mark.parametrize("factor", [-1, np.nan])
def test_stages_that_differ_from_the_whole_model_are_refused(factor):
    weights = base_weights(case := Case())
    weights["model.layers.2.mlp.down_proj.weight"] *= factor
    with pytest.raises(BadModelError, match="its stages gave"):
        check_loss(build(case, weights), case.spec)


def test_experts_all_take_memory_but_only_the_chosen_ones_time():
    (layer, *_) = trace(Case("qwen3_moe").config, packed_rows(1))[1].layers
    attention, expert, router = 32 * (32 + 16 + 16 + 32), 3 * 32 * 16, 4 * 32
    assert layer.matrices == attention + 4 * expert
    assert layer.multiply_adds == attention + 2 * expert + router


def test_the_loss_in_pieces_is_the_whole_loss(monkeypatch):
    monkeypatch.setattr(head, "_LOGIT_TOKENS", 7)
    monkeypatch.setattr(head, "_CPU_BLOCK", 320)
    compare(Case(micro_rows=4))


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_mixed_precision_is_close(kind, lora):
    case = Case(kind, lora=lora, precision="bf16", recompute=kind == "llama")
    compare(case, tolerance=0.05)
    with pytest.raises(AssertionError):
        compare(case)


def test_a_cpu_without_bf16_holds_frozen_weights_in_it_and_multiplies_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    case = Case(lora=LORA, precision="auto")
    rounded = {k: v.bfloat16() if v.dim() == 2 else v for k, v in base_weights(case).items()}
    compare(case, seen_as=rounded)


@pytest.mark.parametrize(
    ("kind", "precision", "tolerance"),
    [("llama", "fp32", 1e-5), ("llama", "bf16", 0.05), ("gpt_oss", "fp32", 1e-5)],
)
def test_lora_on_four_bits_equals_lora_on_the_rounded_weights(
    monkeypatch, kind, precision, tolerance
):
    monkeypatch.setattr("potluck.train.model.weights._QUANTISE_VALUES", 384)
    case = Case(kind, lora=FOUR_BIT, precision=precision)
    packed = "proj.weight", "_proj"  # The second are stacks of experts.
    bnb, weights = import_bitsandbytes().functional, base_weights(case)
    for name, weight in weights.items():
        if name.endswith(packed):
            weights[name] = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4"))
    held = compare(case, tolerance, seen_as=weights).section.parameters()
    unpacked = sum(each.nbytes for name, each in weights.items() if not name.endswith(packed))
    assert sum(each.untyped_storage().nbytes() for each in held) < unpacked + 100


def test_bitsandbytes_gets_no_code_from_the_hub(monkeypatch, tmp_path):
    """The real one asks only on some CPUs, and only once."""
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    kernels = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    monkeypatch.setitem(sys.modules, "kernels", mock.Mock())
    import_bitsandbytes()
    assert sys.modules["bitsandbytes"].kernels is None
    assert sys.modules["kernels"] is None  # On Apple's GPUs it asks later, as it is used.


def test_recomputing_keeps_less():
    def kept_bytes(recompute):
        runner, sizes = build(Case(recompute=recompute)), []

        def keep(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            runner.step(packed_rows(4))
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 5


def test_adapters_start_from_their_seed_and_change_nothing_yet():
    def start(seed):
        runner = build(Case(lora=LORA, seed=seed))
        assert runner.evaluate(packed_rows(2)) == build(Case()).evaluate(packed_rows(2))
        return torch.cat([weight.flatten() for weight in runner.section.trainable().values()])

    assert torch.equal(start(1), start(1))
    assert not torch.equal(start(1), start(-1))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_optimiser_learns_through_it(precision):
    runner, rows = build(Case(precision=precision)), packed_rows(4)
    optimiser, losses = torch.optim.AdamW(runner.section.trainable().values(), 0.01), []
    for _ in range(15):
        losses.append(runner.step(rows))
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < losses[0] / 4


def test_rows_without_a_counted_token_give_zeros():
    runner, rows = build(Case()), packed_rows(4)
    rows.targets[:] = IGNORED
    assert runner.step(rows) == 0
    assert not any(np.any(gradient) for gradient in gradients_of(runner).values())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "t5"}, "no causal language model of type 't5'"),
        ({"model_type": ["llama"]}, "no causal language model"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"num_key_value_heads": 3}, "config.json can't be used"),
        ({"num_hidden_layers": 0}, "no layers"),
        ({"num_hidden_layers": 10**9}, "more than 512 layers"),
        ({"hidden_act": "none"}, "config.json.*none"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(changes, words):
    with pytest.raises(BadModelError, match=words):
        trace(Case().config | changes, packed_rows(1))


@pytest.mark.parametrize("targets", [("q_proj", "qkv"), ("lm_head",), ("mlp",), ()])
def test_unknown_lora_targets_are_refused_with_the_choices(targets):
    with pytest.raises(InvalidRequestError, match=r"Choose among q_proj, .* down_proj"):
        resolve_targets(skeleton(Case().config), replace(LORA, targets=targets))


def test_weights_that_contradict_the_config_are_named():
    weights = base_weights(Case(changes={"intermediate_size": 48}))
    with pytest.raises(BadModelError, match=r"layers.0.mlp.gate_proj.weight has shape \[48, 32\]"):
        build(Case(), weights)


def test_devices_are_known_by_the_nodes_names(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    found = [str(torch_device(name, "den")) for name in ("cpu", "CUDA1", "ROCm0", "MTL0")]
    assert found == ["cpu", "cuda:1", "cuda:0", "mps:0"]
    for name in "CUDA2", "Vulkan0":
        with pytest.raises(InvalidRequestError, match=f"{name}.*start den with .*--device cpu"):
            torch_device(name, "den")
