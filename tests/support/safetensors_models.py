"""Small safetensors models written directly, for the tests that need no transformers."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

END = "<|end|>"


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def write_byte_tokenizer(folder):
    """Ids 0-255 are bytes, 256 is a merged token and 257 ends a response."""
    texts = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(texts)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": END})


def write_llama(folder, width=32, ffn=64, layers=1, rows=272, tied=True):
    """Returns the weights, for a test to damage and save again."""
    folder.mkdir(exist_ok=True)
    keys = width // 2
    shapes = {"model.embed_tokens": (rows, width), "model.norm": (width,)}
    if not tied:
        shapes["lm_head"] = (rows, width)
    for layer in range(layers):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, width),
            "mlp.gate_proj": (ffn, width),
            "mlp.up_proj": (ffn, width),
            "mlp.down_proj": (width, ffn),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": random.standard_normal(shape, np.float32).astype(np.float16)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    write_json(
        folder / "config.json",
        {
            "model_type": "llama",
            "hidden_size": width,
            "intermediate_size": ffn,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": rows,
            "tie_word_embeddings": tied,
        },
    )
    write_byte_tokenizer(folder)
    return weights
