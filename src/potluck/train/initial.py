"""A model that is trained from scratch: its configuration, and its random weights."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from potluck.core.errors import BadModelError
from potluck.core.training import ARCHITECTURES
from potluck.models.convert.adapter import EMBEDDING_MATRIX
from potluck.models.convert.families import read_config

_BLOCK_VALUES = 1 << 20  # numpy samples in float64, so a tensor is filled a block at a time.


class _ConfigFile:
    """A configuration in memory, as the folder of files that the converter reads."""

    label = "the configuration"

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._data = msgspec.json.encode(config)

    def sizes(self) -> Mapping[str, int]:
        return {"config.json": len(self._data)}

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        yield self._data[start : start + length]


def tensor_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Raises BadModelError for a configuration that can't be right."""
    return read_config(_ConfigFile(config), ARCHITECTURES).shapes()


def initial_tensor(config: Mapping[str, Any], seed: int, name: str) -> torch.Tensor:
    """A float32 tensor by transformers' scheme. It depends on the seed and its name alone."""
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


def complete_config(stated: dict[str, Any], folder: Path, *, borrowed: bool) -> dict[str, Any]:
    """Fills in the special tokens' ids and the vocabulary's size from the tokenizer in `folder`.

    If the tokenizer is `borrowed` from another model, its ids replace the stated ones.
    """
    from transformers import AutoTokenizer  # It takes seconds, and other jobs don't need it here.

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises nothing more exact.
        raise BadModelError(
            f"the tokenizer in {folder} can't be read: {error}. Name another with --tokenizer."
        ) from error
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = stated | ids | {"pad_token_id": None} if borrowed else ids | stated
    config.pop("quantization_config", None)  # It describes weights that aren't used.
    config["model_type"] = str(config.get("model_type", "")).lower()
    tokens = max(tokenizer.get_vocab().values()) + 1
    rows = config.setdefault("vocab_size", tokens)
    if not isinstance(rows, int) or rows < tokens:
        raise BadModelError(
            f"its vocab_size is {rows!r}, but the tokenizer in {folder} has {tokens} tokens. "
            "Raise it, or leave it out."
        )
    spread, padding = config.get("initializer_range", 0.02), config.get("pad_token_id") or 0
    if not isinstance(spread, int | float) or not 0 < spread <= 1:
        raise BadModelError(f"its initializer_range is {spread!r}. The usual one is 0.02.")
    if not isinstance(padding, int) or not -rows <= padding < rows:
        raise BadModelError(f"its pad_token_id is {padding!r}, which is no token. Leave it out.")
    return config
