"""A new model's weights, by transformers' scheme. Each depends on the seed and its name alone."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from potluck.models.convert.adapter import EMBEDDING_MATRIX
from potluck.models.convert.config import shapes_of
from potluck.models.convert.converter import read_text_config

_BLOCK_VALUES = 1 << 20


class _ConfigFile:
    label = "the configuration"

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._data = msgspec.json.encode(config)

    def sizes(self) -> Mapping[str, int]:
        return {"config.json": len(self._data)}

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        yield self._data[start : start + length]


def tensor_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Raises BadModelError for a configuration that can't be right."""
    return shapes_of(read_text_config(_ConfigFile(config)))


def initial_tensor(config: Mapping[str, Any], seed: int, name: str) -> torch.Tensor:
    """In float32, and the same on every machine."""
    shape = tensor_shapes(config)[name]
    if name.endswith(".bias"):
        return torch.zeros(shape, dtype=torch.float32)
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.float32)
    # torch's streams differ between devices, and numpy promises to keep only this class's.
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    random = np.random.RandomState(np.frombuffer(digest, "<u4"))
    spread = config.get("initializer_range") or 0.02
    values = np.empty(shape, np.float32)
    for start in range(0, values.size, _BLOCK_VALUES):
        block = values.reshape(-1)[start : start + _BLOCK_VALUES]
        block[:] = random.normal(0, spread, block.size)
    if name == EMBEDDING_MATRIX and config.get("pad_token_id") is not None:
        values[config["pad_token_id"]] = 0
    return torch.from_numpy(values)
