"""Embedding models for tests: the real MiniLM, and random ones of other architectures."""

from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from potluck.core import memory
from potluck.engine.encoder import Encoder
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Header, Single
from tests.engine.chain import Model, layout_here, options
from tests.support import blueprints
from tests.support.random_models import random_header

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MEAN, CLS, LAST, RANK = 1, 2, 3, 4


def minilm_folder(repository=MINILM):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))


def encoder_of(path, context=None):
    """As a node would open it."""
    model = Model(path)
    context = context or model.shape.trained_context
    rows, slots = (
        memory.batch_rows(model.shape, context),
        memory.sequence_slots(model.shape, context),
    )
    return Encoder(model.file(), options(context=context, slots=slots, batch_rows=rows, threads=1))


def gemma_embedding(plan):
    blueprints.gemma3(plan)
    plan.architecture = "gemma-embedding"
    plan.keys["attention.sliding_window_pattern"] = 2


def nomic_bert(plan):
    plan.architecture, plan.tied = "nomic-bert", True
    plan.keys |= {"attention.causal": False, "attention.layer_norm_epsilon": 1e-12}
    plan.shared |= {f"token_embd_norm.{part}": (plan.width,) for part in ("weight", "bias")}
    plan.remove(["attn_norm.weight", "ffn_norm.weight"])
    for name in ("attn_output_norm", "layer_output_norm"):
        plan.add({f"{name}.{part}": (plan.width,) for part in ("weight", "bias")})


def random_embedder(path, variant, pooling, keys=None, **sizes):
    more = {"gemma-embedding": gemma_embedding, "nomic-bert": nomic_bert}
    keys = {"pooling_type": pooling, **(keys or {})}
    header = random_header(more.get(variant, variant), keys=keys, **sizes)
    if variant == "nomic-bert":
        metadata = header.metadata | {"tokenizer.ggml.token_type_count": Single(4, 2)}
        header = Header(
            metadata, tuple(t for t in header.tensors if t.name != "output_norm.weight")
        )
    write_random(path, header)
    return layout_here(header).shape


def write_random(path, header):
    random = np.random.default_rng(0)

    def chunks(tensor):
        values = random.standard_normal(tensor.nbytes // 4, np.float32) / tensor.dims[0] ** 0.5
        if tensor.name.endswith("ssm_a"):  # A decay's logarithm.
            values = -abs(values)
        return [(values + tensor.name.endswith("norm.weight")).astype("<f4").tobytes()]

    write_gguf(path, header, chunks)
