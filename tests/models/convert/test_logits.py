"""Converted models compute what transformers computes."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support import real_models
from tests.support.reference import Reference
from tests.support.safetensors_models import write_byte_tokenizer, write_json

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {
    "llama3-rope": ("llama", LLAMA3, {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {}, {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_type": "linear", "factor": 2.0}, {}),
    "llama-dynamic": ("llama", {"rope_type": "dynamic", "factor": 2.0}, {}),
    "llama-yarn-mscale": ("llama", YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, {}),
    "mistral": ("mistral", {}, {"head_dim": 32}),
    "qwen2": ("qwen2", {}, {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", YARN, {}),
    "qwen3": ("qwen3", {}, {"head_dim": 32}),
    "qwen3-yarn-gain": ("qwen3", YARN | {"attention_factor": 0.8}, {"head_dim": 16}),
}
TOKENS = np.random.default_rng(0).integers(0, 256, 48).tolist()
# Relative to the logits' spread. libllama rounds keys and values to F16 and transformers doesn't.
TOLERANCE = 0.01


def random_model(case):
    model_type, rope, settings = CASES[case]
    config = transformers.AutoConfig.for_model(
        model_type,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=272,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0} | rope,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # The usual start has zero biases, unit norms and flat attention, which would hide mistakes.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1.0 if "norm" in name else 0.0, std=0.15)
    return model


def assert_same_logits(model, folder):
    write_byte_tokenizer(folder)
    path = real_models.convert_folder(folder, "F32", folder / "model.gguf")
    with torch.no_grad():
        expected = model.float()(torch.tensor([TOKENS])).logits[0].numpy()
    with Reference(path) as reference:
        actual = reference.logits(TOKENS, 0)
    assert np.abs(actual - expected[-1]).max() < TOLERANCE * expected.std()


@pytest.mark.parametrize("case", CASES)
def test_logits(case, tmp_path):
    model = random_model(case)
    model.save_pretrained(tmp_path)
    assert_same_logits(model, tmp_path)


@pytest.mark.parametrize("case", ["llama3-rope", "llama-linear", "qwen2-yarn"])
def test_older_rope_spelling(case, tmp_path):
    model = random_model(case)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    write_json(tmp_path / "config.json", config)
    assert_same_logits(model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision(dtype, tmp_path):
    model = random_model("mistral")
    for parameter in model.parameters():  # Not model.to(), which would round the rope frequencies.
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(model, tmp_path)


def test_smollm2_gives_the_same_greedy_text():
    folder = real_models.folder("135M")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chat = [{"role": "user", "content": "Write a Python function that reverses a string."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    generated = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    expected = generated[0, len(prompt) :].tolist()
    assert len(expected) == 24
    with Reference(real_models.gguf_path("135M", "F16")) as reference:
        assert reference.greedy(prompt, 24) == expected
