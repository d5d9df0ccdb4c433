"""A tiny random model of each family beyond Llama's, built and saved by transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.safetensors_models import edit_json, write_byte_tokenizer

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 272,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 257,
}
ROPE = {"rope_type": "default", "rope_theta": 500.0}
GRANITE = {
    "rope_parameters": ROPE,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 4,
}
GRANITE_MOE = GRANITE | {"num_local_experts": 4, "shared_intermediate_size": 32}
GRANITE_4 = GRANITE_MOE | {"position_embedding_type": "rope", "layer_types": ["attention"] * 4}
MAMBA = GRANITE_MOE | {
    "layer_types": ["mamba", "mamba", "attention", "mamba"],
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
LONGROPE = ROPE | {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": ROPE | {"rope_type": "linear", "factor": 8.0},
        "sliding_attention": ROPE | {"rope_theta": 50.0},
    },
}
QWEN_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN_35 = {
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN_35_MOE = QWEN_35 | QWEN_MOE | {"shared_expert_intermediate_size": 64}
YARN = ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
GPT_OSS = {
    "head_dim": 32,
    "sliding_window": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_parameters": YARN,
}
CASES = {
    "smollm3": ("smollm3", {"rope_parameters": ROPE, "num_hidden_layers": 5}),
    "smolvlm": ("idefics3", {"rope_parameters": ROPE, "model_type": "llama"}),
    "smolvlm2": ("smolvlm", {"rope_parameters": ROPE, "model_type": "llama"}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | {"num_local_experts": 4, "tie_word_embeddings": True}),
    "granite-moe-shared": ("granitemoeshared", GRANITE_MOE),
    "granite-4": ("granitemoehybrid", GRANITE_4 | NO_EXPERTS),
    "granite-4-moe": ("granitemoehybrid", GRANITE_4),
    "granite-4-no-rope": (
        "granitemoehybrid",
        GRANITE_4 | NO_EXPERTS | {"position_embedding_type": "nope"},
    ),
    "granite-4-mamba": ("granitemoehybrid", MAMBA | NO_EXPERTS | {"mamba_n_groups": 2}),
    "granite-4-mamba-moe": ("granitemoehybrid", MAMBA),
    "phi3": ("phi3", {"rope_parameters": ROPE}),
    # The test's prompt and libllama's context are both within the first length, and over the next.
    "phi3-short": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 1024}),
    "phi3-long": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}),
    "gemma3": ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0}),
    "gemma3-multimodal": ("gemma3", GEMMA),
    "qwen3-moe": ("qwen3_moe", QWEN_MOE | {"rope_parameters": ROPE, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", QWEN_35 | {"tie_word_embeddings": True}),
    "qwen3.5-multimodal": ("qwen3_5", QWEN_35),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN_35_MOE),
    "qwen3.5-moe-multimodal": ("qwen3_5_moe", QWEN_35_MOE),
    "gpt-oss": ("gpt_oss", GPT_OSS),
}
_SMALL = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_VISION = _SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_SIGLIP = _SMALL | {"num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
VISION = {
    "gemma3": _SIGLIP,
    "idefics3": _SIGLIP | {"intermediate_size": 24},
    "smolvlm": _SIGLIP,
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
}


def random_model(case, **changes):
    model_type, settings = CASES[case]
    settings = json.loads(
        json.dumps(SIZES | settings | changes)
    )  # transformers edits what it gets.
    builder = transformers.AutoModelForCausalLM
    if model_type in VISION:
        settings = {"text_config": settings, "vision_config": VISION[model_type]}
        settings |= {"mm_tokens_per_image": 4} if model_type == "gemma3" else {}
        builder = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = builder.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    # The usual start has zero biases, unit norms and flat attention, which would hide mistakes.
    for name, parameter in model.named_parameters():
        mean = float(parameter.detach().mean()) if "norm" in name else 0.0
        torch.nn.init.normal_(parameter, mean, std=1.0 if "A_log" in name else 0.15)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_byte_tokenizer(folder)
    return folder


def save_mxfp4(model, folder):
    """Gives a gpt-oss random MXFP4 experts, which it holds as transformers unpacks them."""
    save(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = tensors.pop(name).shape
            shape = (experts, rows, columns // 32)
            blocks = torch.randint(0, 256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder
