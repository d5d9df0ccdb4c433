"""Named tensors as bytes, in the safetensors format, so that nothing is ever unpickled."""

import random
import re
from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import CPU

# JOINED: From a node's name for a device to torch's.

# libllama's back ends that torch has too. A ROCm build of torch calls its GPUs cuda.
_TYPES = {"CUDA": "cuda", "ROCm": "cuda", "MTL": "mps"}


def torch_device(name: str, node: str) -> torch.device:
    if name == CPU:
        return torch.device("cpu")
    otherwise = f"start {node} with `potluck up --device cpu` to use its CPU"
    match = re.fullmatch(r"(\D+)(\d+)", name)
    if match is None or match[1] not in _TYPES:
        raise InvalidRequestError(
            f"PyTorch can't use {name} on {node}: it works on CUDA, ROCm and Metal. "
            f"Give the node one of those back ends, or {otherwise}."
        )
    kind, index = _TYPES[match[1]], int(match[2])
    if index >= torch.get_device_module(kind).device_count():
        raise InvalidRequestError(
            f"PyTorch {torch.__version__} on {node} doesn't see {name}. "
            f"Install a build of it for {match[1]} there, or {otherwise}."
        )
    return torch.device(kind, index)


# JOINED: Seeding the generators that a task file may draw from.

# While the file's top level runs, so that data which it draws or splits is the same everywhere.
IMPORT_SEED = 0


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # Seeding every kind of GPU as well takes longer than a quick fitness does.
    on_cpu = device is not None and device.type == "cpu"
    (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)


def pack(tensors: Mapping[str, torch.Tensor]) -> bytes:
    return safetensors.torch.save({k: v.detach().cpu().contiguous() for k, v in tensors.items()})


def unpack(body: bytes) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(body)
