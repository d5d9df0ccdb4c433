"""Trained drafters with random weights, for a model that `random_model` writes."""

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Header, Single, TensorInfo
from tests.support.random_models import random_header, random_weights

LAYERS = [1, 3, 5]  # Whose inputs they read.
BLOCK = 5
_MASK_TOKEN, _RANK, _REDUCED = 3, 8, 200


def random_drafter(path, kind, variant="qwen3", layers=6, **sizes):
    """`kind` is mtp, eagle3, dflash or dspark. `variant` and `sizes` are the model's."""
    if kind == "mtp":  # The model's own file, without the layers that it runs for a token.
        header = random_header(variant, layers=layers, **sizes)
        own = (
            t for t in header.tensors if t.name.startswith((f"blk.{layers}.", "output", "token"))
        )
        header = Header(header.metadata, tuple(own))
    else:
        edit = _eagle3 if kind == "eagle3" else _dflash
        header = random_header(edit, layers=1 if kind == "eagle3" else 2, tied=True, **sizes)
        width, vocabulary = next(t.dims for t in header.tensors if t.name == "token_embd.weight")
        tensors = [t for t in header.tensors if t.name != "token_embd.weight"]
        more = {"fc.weight": (len(LAYERS) * width, width)}
        if kind == "eagle3":  # As published ones do, it has a smaller vocabulary of its own.
            more["output.weight"] = (width, _REDUCED)
            tensors.append(TensorInfo("d2t", (_REDUCED,), int(GGMLQuantizationType.I64)))
        if kind == "dspark":
            more |= {f"markov_w{n}.weight": (_RANK, vocabulary) for n in (1, 2)}
        tensors += [TensorInfo(name, dims, 0) for name, dims in more.items()]
        mask = {"tokenizer.ggml.mask_token_id": Single(int(GGUFValueType.UINT32), _MASK_TOKEN)}
        header = Header(header.metadata | mask, tuple(tensors))
    ids = np.arange(150, 150 + _REDUCED, dtype="<i8").tobytes()
    write_gguf(path, header, lambda t: [ids] if t.name == "d2t" else random_weights(t, seed=0))
    return path


def _eagle3(plan):
    plan.architecture = "eagle3"
    plan.keys |= {"target_layers": LAYERS, "target_hidden_size": plan.width}
    plan.add_norms("attn_norm_2")
    for name in ("attn_q.weight", "attn_k.weight", "attn_v.weight"):
        plan.add({name: (2 * plan.width, plan.blocks[0][name][1])})


def _dflash(plan):
    plan.architecture = "dflash"
    plan.keys |= {"target_layers": LAYERS, "block_size": BLOCK}
    plan.shared["enc.output_norm.weight"] = (plan.width,)
    plan.add_head_norms()
