"""What every job needs of PyTorch: its devices and seeds, a task's model, and tensors as bytes."""

import random
import re
from collections.abc import Mapping

import numpy as np
import safetensors.torch
import torch

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import CPU
from potluck.jobs.task import TaskError, TaskFile

# The seed while a task file's top level runs, so that its random data is the same everywhere.
IMPORT_SEED = 0

# libllama's back ends that torch has too. A ROCm build of torch calls its GPUs cuda.
_DEVICE_TYPES = {"CUDA": "cuda", "ROCm": "cuda", "MTL": "mps"}


def torch_device(name: str, node: str) -> torch.device:
    """Translates a node's name for a device, such as CUDA0."""
    if name == CPU:
        return torch.device("cpu")
    otherwise = f"start {node} with `potluck up --device cpu` to use its CPU"
    match = re.fullmatch(r"(\D+)(\d+)", name)
    if match is None or match[1] not in _DEVICE_TYPES:
        raise InvalidRequestError(
            f"PyTorch can't use {name} on {node}: it works on CUDA, ROCm and Metal. "
            f"Give the node one of those back ends, or {otherwise}."
        )
    kind, index = _DEVICE_TYPES[match[1]], int(match[2])
    if index >= torch.get_device_module(kind).device_count():
        raise InvalidRequestError(
            f"PyTorch {torch.__version__} on {node} doesn't see {name}. "
            f"Install a build of it for {match[1]} there, or {otherwise}."
        )
    return torch.device(kind, index)


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Seeds every generator that a task file is likely to use."""
    random.seed(seed)
    np.random.seed(seed)
    # Seeding every kind of GPU as well takes longer than a quick fitness() does.
    on_cpu = device is not None and device.type == "cpu"
    (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)


def build_module(task: TaskFile, *arguments: object) -> torch.nn.Module:
    module = task.call("build", *arguments)
    if not isinstance(module, torch.nn.Module):
        raise TaskError(
            f"build() in {task.name} returned {type(module).__name__}. "
            "It must return a torch.nn.Module."
        )
    return module


def pack(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Uses the safetensors format, so that nothing is ever unpickled."""
    return safetensors.torch.save({k: v.detach().cpu().contiguous() for k, v in tensors.items()})


def unpack(body: bytes) -> dict[str, torch.Tensor]:
    return safetensors.torch.load(body)
