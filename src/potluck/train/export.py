"""A job's result: a folder that transformers loads, or an adapter that peft does.

Tensors go to disk one at a time, in float32. In 16 bits, a short fine-tune's changes would round
back to the weights that it started from.
"""

import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec
import torch
from huggingface_hub import split_state_dict_into_shards_factory

from potluck.core.training import Lora
from potluck.core.units import GIB
from potluck.jobs.out import publishing
from potluck.models.convert.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from potluck.models.names import parse_name
from potluck.train.base import GENERATION_CONFIG, TOKENIZER_FILES, BaseModel
from potluck.train.model import factor_names, factor_shapes
from potluck.train.stored import as_saved

SHARD_BYTES = 4 * GIB

_Read = Callable[[str], torch.Tensor]
_Shapes = Mapping[str, tuple[int, ...]]


def export(
    base: BaseModel,
    lora: Lora | None,
    names: Iterable[str],
    tensor: _Read,
    out: Path,
    more: Mapping[str, bytes] = {},
) -> None:
    """Writes the result. `names` are the trained tensors, and `tensor` is asked for each once.

    An adapter that has no base model to name, such as one over another adapter, is merged in.
    `more` has other files for the folder, by name.
    """
    trained = set(names)
    as_adapter = lora is not None and base.adaptable
    shapes = factor_shapes(base.model, lora) if lora else base.shapes()
    assert trained and trained <= shapes.keys()

    def whole(name: str) -> torch.Tensor:
        a, b = factor_names(name.removesuffix(".weight"))
        if lora and a in trained:
            change = tensor(b).cpu().float() @ tensor(a).cpu().float()
            return change.mul_(lora.alpha / lora.rank).add_(base.tensor(name))
        return tensor(name) if name in trained else base.tensor(name)

    with publishing(out, last=ADAPTER_CONFIG if as_adapter else "config.json") as folder:
        if lora and as_adapter:
            _write_tensors(folder / ADAPTER_WEIGHTS, shapes, tensor)
            _write_json(folder / ADAPTER_CONFIG, _adapter_config(base, lora))
        else:
            _write_shards(folder, *as_saved(base.model, whole))
            _write_json(folder / "config.json", _model_config(base))
        for file in TOKENIZER_FILES:
            if (base.folder / file).is_file():
                shutil.copyfile(base.folder / file, folder / file)
        if base.generation_config:
            shutil.copyfile(base.generation_config, folder / GENERATION_CONFIG)
        else:
            ids = {f"{role}_token_id" for role in ("bos", "eos", "pad")} & base.config.keys()
            _write_json(folder / GENERATION_CONFIG, {key: base.config[key] for key in sorted(ids)})
        for file, data in more.items():
            (folder / file).write_bytes(data)


def _adapter_config(base: BaseModel, lora: Lora) -> dict[str, object]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": None if parse_name(base.name).is_path else base.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": sorted(lora.targets),
        "bias": "none",
        "inference_mode": True,
    }


def _model_config(base: BaseModel) -> dict[str, object]:
    stale = ("_name_or_path", "auto_map")
    config = {key: value for key, value in base.config.items() if key not in stale}
    return config | {"dtype": "float32", "torch_dtype": "float32"}


def _write_shards(folder: Path, shapes: _Shapes, tensor: _Read) -> None:
    split = split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        _write_tensors(folder / file, {name: shapes[name] for name in names}, tensor)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def header_of(shapes: _Shapes) -> tuple[bytes, int]:
    """The start of a safetensors file of these tensors, and how many bytes follow it."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + _bytes(shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": (start, end)}
    header = msgspec.json.encode(entries)
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, end


def _write_tensors(path: Path, shapes: _Shapes, tensor: _Read) -> None:
    """The safetensors library would want all of a file's tensors in memory at once."""
    with path.open("wb") as file:
        file.write(header_of(shapes)[0])
        for name, shape in shapes.items():
            values = tensor(name).detach().to("cpu", torch.float32).contiguous()
            assert values.shape == shape, name
            file.write(values.numpy().data)
            del values


def _bytes(shape: tuple[int, ...]) -> int:
    return 4 * math.prod(shape)


def _write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
