"""libmtmd makes of a picture what transformers makes of it."""

import ctypes
import os
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from llama_cpp import mtmd_cpp as mtmd
from safetensors.torch import load_file, save_file

from potluck.core.errors import BadModelError
from potluck.models.convert import describe, describe_projector
from potluck.models.files import Folder
from tests.models.convert.families import VISION, random_model, save
from tests.support.real_models import convert_folder, convert_projector
from tests.support.reference import Reference
from tests.support.safetensors_models import edit_json, write_json, write_llama

SIDE = VISION["gemma3"]["image_size"]
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def encoded(model_path, projector_path, pixels):
    """The rows of the last tile, which is the whole picture."""
    with Reference(model_path) as reference, ExitStack() as stack:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads = False, False, 1
        context = mtmd.mtmd_init_from_file(os.fsencode(projector_path), reference._model, params)
        assert context
        stack.callback(mtmd.mtmd_free, context)
        data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap, chunks = mtmd.mtmd_bitmap_init(SIDE, SIDE, data), mtmd.mtmd_input_chunks_init()
        stack.callback(mtmd.mtmd_bitmap_free, bitmap)
        stack.callback(mtmd.mtmd_input_chunks_free, chunks)
        marker = mtmd.mtmd_default_marker()
        text = ctypes.pointer(mtmd.mtmd_input_text(marker, len(marker), False, True))
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        assert mtmd.mtmd_tokenize(context, chunks, text, bitmaps, 1) == 0
        count = mtmd.mtmd_input_chunks_size(chunks)
        parts = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        tile = [part for part in parts if mtmd.mtmd_input_chunk_get_type(part)][-1]
        assert mtmd.mtmd_encode_chunk(context, tile) == 0
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(tile), 64)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()


@pytest.mark.parametrize("case", ["smolvlm", "smolvlm2", "gemma3-multimodal"])
def test_a_picture_gives_the_same_rows(case, tmp_path):
    model = random_model(case)
    save(model, tmp_path)
    settings = {"image_mean": MEAN, "image_std": DEVIATION}
    if case == "smolvlm2":
        write_json(tmp_path / "processor_config.json", {"image_processor": settings})
    else:
        write_json(tmp_path / "preprocessor_config.json", settings)
    pixels = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    values = torch.tensor((pixels / 255 - MEAN) / DEVIATION).float().permute(2, 0, 1)[None]
    with torch.no_grad():
        features = model.model.get_image_features(values if "gemma" in case else values[None])
    expected = features.pooler_output[0].numpy()
    actual = encoded(
        convert_folder(tmp_path, "F32", tmp_path / "model.gguf"),
        convert_projector(tmp_path, tmp_path / "mmproj.gguf"),
        pixels,
    )
    assert np.abs(actual - expected).max() < 0.02 * expected.std()


def test_a_model_for_text_has_no_projector(tmp_path):
    write_llama(tmp_path)
    assert describe_projector(Folder(tmp_path)) is None


def test_encoders_that_are_damaged_dropped_or_unsupported(tmp_path):
    save(random_model("smolvlm"), tmp_path)
    weights = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    edit_json(tmp_path / "config.json", scale_factor=3)
    assert describe_projector(Folder(tmp_path)) is None
    edit_json(tmp_path / "config.json", scale_factor=2)
    save_file({k: v for k, v in tensors.items() if "connector" not in k}, weights)
    with pytest.raises(BadModelError, match="lack the tensor modality_projection"):
        describe_projector(Folder(tmp_path))
    save_file({k: v for k, v in tensors.items() if "text_model" in k or "lm_head" in k}, weights)
    assert describe_projector(Folder(tmp_path)) is None
    write_json(tmp_path / "chat_template.json", {"chat_template": "{{ messages }}"})
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    assert describe(Folder(tmp_path), "F16").header.chat_format()[0] == "{{ messages }}"
