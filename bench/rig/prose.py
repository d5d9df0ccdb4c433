"""What the training benchmarks learn: documentation and Python source, with a small new llama."""

import json
import os
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy
import torch.distributed
from tokenizers import ByteLevelBPETokenizer

TEXT = "text.txt"
LENGTH = 64
BATCH_ROWS = 8  # Of one node's step.
VALIDATION = 0.01
CONFIG = {
    "model_type": "llama",
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "max_position_embeddings": LENGTH,
    "vocab_size": 2048,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
}

_END = "<|endoftext|>"
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
_LEFT_OUT |= {"encodings"}  # Its modules are near copies of each other.


@contextmanager
def prose():
    """A folder with the text, a tokenizer made from it, and the model's configuration."""
    with tempfile.TemporaryDirectory(prefix="potluck-bench-") as name:
        folder = Path(name)
        documents = [*topics.values(), *_sources()]
        # Each paragraph once, or the held-out rows would be among those that are learnt.
        paragraphs = dict.fromkeys(" ".join(p.split()) for d in documents for p in d.split("\n\n"))
        (folder / TEXT).write_text("\n".join(paragraphs), encoding="utf-8", errors="replace")
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train(
            str(folder / TEXT), CONFIG["vocab_size"], show_progress=False, special_tokens=[_END]
        )
        tokenizer.save(str(folder / "tokenizer.json"))
        stated = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
        (folder / "tokenizer_config.json").write_text(json.dumps(stated))
        (folder / "config.json").write_text(json.dumps(CONFIG))
        yield folder


def flags(folder, steps, seed):
    """What `potluck train` is told, besides how to learn."""
    return {
        "model": str(folder / "config.json"),
        "data": str(folder / TEXT),
        "length": LENGTH,
        "batch_size": BATCH_ROWS,
        "validation": VALIDATION,
        "validate_every": steps,
        "checkpoint_every": 86_400,  # DDP saves none either.
        "mode": "average",
        "optimizer": "muon",
        "steps": steps,
        "seed": seed,
    }


def _sources():
    """The standard library alone has under two tokens for each of the model's parameters."""
    for root in (sysconfig.get_path("stdlib"), *numpy.__path__, *torch.distributed.__path__):
        for folder, folders, files in os.walk(root):
            folders[:] = sorted(set(folders) - _LEFT_OUT)
            for file in sorted(name for name in files if name.endswith(".py")):
                yield Path(folder, file).read_text(encoding="utf-8", errors="replace")
