"""Each family beyond Llama's computes what transformers computes, however it was saved."""

import json

import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader, quants
from safetensors.torch import load_file, save_file

from potluck.core.errors import BadModelError
from potluck.engine.quantise import quantise
from potluck.models.convert import describe, streaming
from potluck.models.export import export_gguf
from potluck.models.files import Folder
from potluck.models.names import parse_name
from tests.models.convert.families import CASES, random_model, save, save_mxfp4
from tests.models.convert.test_logits import TOKENS
from tests.support.reference import Reference
from tests.support.safetensors_models import edit_json, write_json

# Relative to the logits' spread. The cache is F32, since rounding it could select another expert,
# but ggml computes GELU in F16.
TOLERANCE = 0.003


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """As in a real model, a matrix has several blocks, and they don't end where experts do."""
    monkeypatch.setattr(streaming, "_BLOCK_VALUES", 1500)


def assert_same_logits(model, folder, tolerance=TOLERANCE):
    path = folder.parent / f"{folder.name}.gguf"
    export_gguf(parse_name(f"{folder}:F32"), path, quantise, lambda progress: None)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0, -1].numpy()
    with Reference(path, kv_type="f32") as reference:
        actual = reference.logits(TOKENS, 0)
    assert np.abs(actual - expected).max() < tolerance * expected.std()
    return path


@pytest.mark.parametrize("case", CASES)
def test_logits(case, tmp_path):
    model = random_model(case)
    assert_same_logits(model, save(model, tmp_path, max_shard_size="200KB"))


@pytest.mark.parametrize(
    "case", ["granite-4-moe", "qwen3-moe", "qwen3.5-moe-multimodal", "gemma3-multimodal"]
)
def test_tensors_named_and_stacked_as_in_transformers_memory(case, tmp_path):
    model = random_model(case)
    assert_same_logits(model, save(model, tmp_path, save_original_format=False))


def test_mxfp4_experts_keep_their_exact_values(tmp_path):
    model = random_model("gpt-oss")
    # With MXFP4 weights libllama rounds the activations to eight bits.
    path = assert_same_logits(model, save_mxfp4(model, tmp_path), tolerance=0.1)
    ours = {tensor.name: tensor for tensor in GGUFReader(path).tensors}
    experts = model.model.layers[1].mlp.experts
    for role, theirs in {
        "gate": experts.gate_up_proj[..., 0::2],
        "up": experts.gate_up_proj[..., 1::2],
        "down": experts.down_proj,
    }.items():
        values = quants.dequantize(ours[f"blk.1.ffn_{role}_exps.weight"].data, Type.MXFP4)
        assert np.array_equal(values, theirs.detach().mT.numpy())


def test_gemma_config_as_published(tmp_path):
    """Those have the older names, and leave out whatever has its default."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0}}
    model = random_model(
        "gemma3-multimodal",
        **sizes,
        query_pre_attn_scalar=256,
        layer_types=None,
        rope_parameters=rope,
    )
    save(model, tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    kept = ("hidden_size", "intermediate_size", "num_hidden_layers", "sliding_window", "vocab_size")
    text = {key: text[key] for key in kept} | {"rope_scaling": rope["full_attention"]}
    write_json(tmp_path / "config.json", {"model_type": "gemma3", "text_config": text})
    assert_same_logits(model, tmp_path)


def test_phi3_config_as_published(tmp_path):
    model = random_model("phi3-long")
    config = json.loads((save(model, tmp_path) / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    config["rope_scaling"] = {"type": "su"} | {k: rope[k] for k in ("long_factor", "short_factor")}
    write_json(tmp_path / "config.json", config)
    assert_same_logits(model, tmp_path)


def test_qwens_drafting_layer_is_left_out(tmp_path):
    model = random_model("qwen3.5-multimodal")
    weights = save(model, tmp_path) / "model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": torch.zeros(64, 128)}, weights)
    assert_same_logits(model, tmp_path)


def test_known_difference_libllama_rounds_the_ends_of_gpt_oss_yarn(tmp_path):
    rope = CASES["gpt-oss"][1]["rope_parameters"]
    edit_json(
        save(random_model("gpt-oss"), tmp_path) / "config.json",
        rope_parameters=rope | {"truncate": False},
    )
    assert_same_logits(random_model("gpt-oss"), tmp_path)


@pytest.mark.parametrize("case", ["granite-4", "phi3", "qwen3.5", "gemma3-multimodal"])
def test_an_adapter_is_merged_before_rows_are_split_or_moved(case, tmp_path):
    model = random_model(case)
    base = save(model, tmp_path / "base")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(base))
    assert_same_logits(adapted, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("smollm3", "no_rope_layers", [1, 0, 1, 0, 1]),
        ("granite-moe", "num_experts_per_tok", 5),
        ("granite-4-moe", "position_embedding_type", "nope"),
        ("granite-4-mamba", "mamba_expand", 4),
        ("granite-4-mamba", "time_step_limit", [0.0, 0.1]),
        ("granite-4-mamba", "layer_types", ["mamba"]),
        ("gemma3", "query_pre_attn_scalar", 64),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("qwen3-moe", "norm_topk_prob", False),
        ("qwen3.5", "linear_value_head_dim", 32),
        ("gpt-oss", "swiglu_limit", 5.0),
    ],
)
def test_a_setting_that_libllama_would_ignore_is_refused(case, setting, value, tmp_path):
    edit_json(save(random_model(case), tmp_path) / "config.json", **{setting: value})
    with pytest.raises(BadModelError, match=setting):
        describe(Folder(tmp_path), "Q8_0")
