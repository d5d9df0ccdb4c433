"""A header read the way libllama reads it: layers, their tensors, and per-layer settings."""

import re

from potluck.core.errors import BadModelError
from potluck.models.gguf.header import Array, Header, TensorInfo, bad_key

TABLE = "token_embd.weight"
OUTPUT = "output.weight"
OUTPUT_NORM = "output_norm.weight"

MAX_LAYERS = 512  # libllama's own limit.
MAX_SIZE = 1 << 24  # Of a width, a head count or a vocabulary.

_LAYER_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")


class Layout:
    """Keys are given without the architecture's prefix."""

    def __init__(self, header: Header) -> None:
        self.header = header
        if header.find("{arch}.block_count") is None:
            raise self.unusable("has no layers")
        self.block_count = self.size("block_count", low=1, high=MAX_LAYERS)
        # NextN layers come last. They draft tokens, and are no part of the model's own answer.
        drafting = self.size("nextn_predict_layers", 0, high=self.block_count - 1)
        self.layer_count = self.block_count - drafting

        self.globals: dict[str, TensorInfo] = {}
        blocks: list[dict[str, TensorInfo]] = [{} for _ in range(self.block_count)]
        for tensor in header.tensors:
            match = _LAYER_TENSOR.fullmatch(tensor.name)
            if match is None:
                self.globals[tensor.name] = tensor
            elif int(match[1]) < self.block_count:
                blocks[int(match[1])][match[2]] = tensor
            else:
                raise bad_key(f"tensor {tensor.name}", f"is past its {self.block_count} layers")
        self.layers = blocks[: self.layer_count]

        if TABLE not in self.globals:
            raise self.unusable("has no token table")
        self.table = self.globals[TABLE]
        self.width = self.size("embedding_length", low=1)
        dims = self.table.dims
        if len(dims) != 2 or not all(0 < size <= MAX_SIZE for size in dims):
            raise bad_key("token table", f"has the impossible shape {dims}")
        self.vocabulary = dims[1]

    def unusable(self, reason: str) -> BadModelError:
        return BadModelError(
            f"This {self.header.architecture} file {reason}, so it can't generate text or embed "
            "it. Choose a chat, completion or embedding model, not an adapter or projector."
        )

    def has(self, key: str) -> bool:
        return self.header.find(f"{{arch}}.{key}") is not None

    def is_list(self, key: str) -> bool:
        return isinstance(self.header.find(f"{{arch}}.{key}"), Array)

    def size(self, key: str, default: int | None = None, low: int = 0, high: int = MAX_SIZE) -> int:
        key = self.header.full_key(f"{{arch}}.{key}")
        value = self.header.get_int(key, default)
        if not low <= value <= high:
            raise bad_key(key, f"is {value:,}, outside {low:,} to {high:,}")
        return value

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A setting that is either one number for every layer, or a list."""
        if not self.is_list(key):
            return [self.size(key, default)] * self.layer_count
        key = self.header.full_key(f"{{arch}}.{key}")
        items = self.header.get_list(key)[: self.layer_count]
        sizes = [int(item) for item in items if isinstance(item, int) and 0 <= item <= MAX_SIZE]
        if len(sizes) != self.layer_count:
            raise bad_key(key, f"doesn't hold a size for each of {self.layer_count} layers")
        return sizes
