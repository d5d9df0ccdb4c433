"""A model that is trained from scratch: its configuration, and its random weights."""

import hashlib
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer, PreTrainedModel

from potluck.core.errors import BadModelError
from potluck.train.model import skeleton, swap

_BLOCK_VALUES = 1 << 20  # numpy samples in float64, so a tensor is filled a block at a time.
_USUAL_SPREAD = 0.02


class InitialWeights:
    """Tensors as the model's own code initialises them. Each depends on the seed and its name."""

    def __init__(self, config: dict[str, Any], seed: int) -> None:
        self._model, self._seed = skeleton(config), seed
        self.parameters: dict[str, nn.Parameter] = dict(self._model.named_parameters())
        self._lock = threading.Lock()

    @torch.no_grad()
    def tensor(self, name: str) -> Tensor:
        """Only this tensor is given memory, while its module and those around it initialise."""
        with self._lock:
            *path, key = name.split(".")
            modules = [self._model.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)]
            empty = getattr(modules[-1], key)
            values = torch.zeros_like(empty, device="cpu")
            held = nn.Parameter(values) if name in self.parameters else values
            swap(modules[-1], {empty: held})
            with _SeededSampling(f"{self._seed} {name}"):
                for depth in range(len(modules), 0, -1):
                    owners: list[Any] = [
                        m for m in modules[:depth] if isinstance(m, PreTrainedModel)
                    ]
                    owners[-1]._init_weights(modules[depth - 1])
                if values.dim() > 1 and not held._version and not values.any():
                    values.normal_(0, _USUAL_SPREAD)  # A few models fill it only as it is built.
            swap(modules[-1], {held: empty})
            return values


class _SeededSampling(TorchDispatchMode):
    """Draws torch's random numbers from numpy, since torch's streams differ between machines."""

    def __init__(self, seed: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # numpy promises to keep only this class's streams.
        digest = hashlib.sha256(seed.encode()).digest()
        self._random = np.random.RandomState(np.frombuffer(digest, "<u4"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        in_place = name in ("normal_", "uniform_")
        result = args[0] if in_place else func(*args, **kwargs or {})
        if (in_place or name in ("randn", "rand")) and not result.is_meta:
            sample = self._random.normal if name in ("normal_", "randn") else self._random.uniform
            given = list(args[1:]) if in_place else []
            one, other = given + [0, 1][len(given) :]  # torch leaves out the defaults.
            for block in result.view(-1).split(_BLOCK_VALUES):
                block.copy_(torch.from_numpy(sample(one, other, len(block))))
        return result


def complete_config(stated: dict[str, Any], folder: Path, *, borrowed: bool) -> dict[str, Any]:
    """Fills in the special tokens' ids and the vocabulary's size from the tokenizer in `folder`.

    If the tokenizer is `borrowed` from another model, its ids replace the stated ones.
    """
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises nothing more exact.
        raise BadModelError(
            f"the tokenizer in {folder} can't be read: {error}. Name another with --tokenizer."
        ) from error
    if isinstance(text := stated.get("text_config"), dict):  # Only the text model can be trained.
        stated = text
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
