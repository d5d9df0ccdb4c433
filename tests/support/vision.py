"""Projectors with random weights, and libmtmd's own way to read a picture on a whole model."""

import ctypes
import io
import os
from contextlib import ExitStack

import numpy as np
from gguf import GGUFValueType
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Array, Header, TensorInfo, typed_metadata
from tests.support.blueprints import qwen3
from tests.support.random_models import random_weights

_WIDTH, _PATCH, _SIDE = 32, 4, 64


def qwen3vl(plan):
    qwen3(plan)
    plan.architecture = "qwen3vl"
    size = plan.head_size
    sections = [size // 4, size // 8, size // 8, 0]
    plan.keys |= {"rope.dimension_sections": sections, "n_deepstack_layers": 2}


def random_projector(path, kind, width, deep_layers=0):
    """`kind` is gemma3 or qwen3vl_merger. Qwen's deep layers feed the model's first ones."""
    keys = {"image_size": _SIDE, "patch_size": _PATCH, "embedding_length": _WIDTH}
    keys |= {"feed_forward_length": 2 * _WIDTH, "block_count": 2, "projection_dim": width}
    keys |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6}
    keys |= dict.fromkeys(("image_mean", "image_std"), Array.of(GGUFValueType.FLOAT32, [0.5] * 3))
    shapes = {"v.patch_embd.weight": (_PATCH, _PATCH, 3, _WIDTH), "v.patch_embd.bias": (_WIDTH,)}
    shapes["v.position_embd.weight"] = (_WIDTH, (_SIDE // _PATCH) ** 2)

    def add(name, *dims):
        shapes.update({f"{name}.weight": dims, f"{name}.bias": dims[-1:]})

    add("v.post_ln", _WIDTH)
    attention = {"qkv": 3} if kind != "gemma3" else dict.fromkeys("qkv", 1)
    for block in ("v.blk.0", "v.blk.1"):
        for name, times in (attention | {"out": 1}).items():
            add(f"{block}.attn_{name}", _WIDTH, times * _WIDTH)
        add(f"{block}.ln1", _WIDTH)
        add(f"{block}.ln2", _WIDTH)
        add(f"{block}.ffn_up", _WIDTH, 2 * _WIDTH)
        add(f"{block}.ffn_down", 2 * _WIDTH, _WIDTH)
    if kind == "gemma3":
        shapes["mm.input_projection.weight"] = (width, _WIDTH)
        shapes["mm.soft_emb_norm.weight"] = (_WIDTH,)
    else:
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
        add("mm.0", 4 * _WIDTH, 4 * _WIDTH)
        add("mm.2", 4 * _WIDTH, width)
        for layer in range(deep_layers):
            add(f"v.deepstack.{layer}.norm", 4 * _WIDTH)
            add(f"v.deepstack.{layer}.fc1", 4 * _WIDTH, 4 * _WIDTH)
            add(f"v.deepstack.{layer}.fc2", 4 * _WIDTH, width)
    general = {"general.architecture": "clip", "clip.projector_type": kind}
    general |= {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    metadata = typed_metadata("", general) | typed_metadata("clip.vision.", keys)
    tensors = tuple(TensorInfo(name, dims, 0) for name, dims in shapes.items())
    write_gguf(path, Header(metadata, tensors), lambda tensor: random_weights(tensor, 0))


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def read_pictures(reference, projector, text, images):
    """Has a `Reference` read the text, with a picture at each {}. Gives the next position."""
    reference.reset()
    with ExitStack() as stack:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads = False, False, 2
        context = mtmd.mtmd_init_from_file(os.fsencode(projector), reference._model, params)
        stack.callback(mtmd.mtmd_free, context)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * len(images))()
        for index, image in enumerate(images):
            pixels = (ctypes.c_uint8 * len(image.tobytes())).from_buffer_copy(image.tobytes())
            bitmaps[index] = mtmd.mtmd_bitmap_init(*image.size, pixels)
            stack.callback(mtmd.mtmd_bitmap_free, bitmaps[index])
        stack.callback(mtmd.mtmd_input_chunks_free, chunks := mtmd.mtmd_input_chunks_init())
        marked = text.encode().replace(b"{}", mtmd.mtmd_default_marker())
        given = ctypes.pointer(mtmd.mtmd_input_text(marked, len(marked), True, True))
        assert mtmd.mtmd_tokenize(context, chunks, given, bitmaps, len(images)) == 0
        after = ctypes.pointer(ctypes.c_int32())
        asked = (context, reference._context, chunks, 0, 0, 256, False, after)
        assert mtmd.mtmd_helper_eval_chunks(*asked) == 0
        return after[0]
