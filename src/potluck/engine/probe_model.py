"""Throwaway Llama stages with random weights, for timing a device."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from msgspec import Struct

from potluck.core.errors import DiskError
from potluck.core.shape import Family
from potluck.engine.quantise import quantise

_DISTINCT_ROWS = 8  # A kernel's speed doesn't depend on the values, so these few repeat.
_TYPES: dict[Family, Type] = {"q4": Type.Q4_K, "q8": Type.Q8_0, "f16": Type.F16}


class ProbeModel(Struct, frozen=True):
    family: Family
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def params(self) -> int:
        return sum(rows * width for _, rows, width, _ in self._matrices())

    @property
    def weight_bytes(self) -> int:
        return sum(
            rows * gguf.quant_shape_to_byte_shape((width,), kind)[0]
            for _, rows, width, kind in self._matrices()
        )

    @property
    def attention_params(self) -> int:
        return self.layers * 2 * self.heads * self.head_size

    def write(self, path: Path) -> None:
        """Not synced to disk, unlike a real model: it is read back at once and deleted."""
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(1)
        writer.add_context_length(1 << 16)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(1e-5)

        ones = np.ones(self.width, np.float32)
        writer.add_tensor("token_embd.weight", ones[None])
        writer.add_tensor("output_norm.weight", ones)
        for layer in range(self.layers):
            writer.add_tensor(f"blk.{layer}.attn_norm.weight", ones)
            writer.add_tensor(f"blk.{layer}.ffn_norm.weight", ones)
        made: dict[tuple[int, int, Type], np.ndarray] = {}
        random = np.random.default_rng(0)
        for name, rows, width, kind in self._matrices():
            if (rows, width, kind) not in made:
                values = random.standard_normal((_DISTINCT_ROWS, width), np.float32) / width**0.5
                blocks = np.frombuffer(quantise(values, kind), np.uint8)
                made[rows, width, kind] = np.tile(blocks, rows // _DISTINCT_ROWS).reshape(rows, -1)
            writer.add_tensor(name, made[rows, width, kind], raw_dtype=kind)
        try:
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
        except OSError as error:
            raise DiskError(f"{path} can't be written ({error}). Free some disk space.") from error

    def _matrices(self) -> list[tuple[str, int, int, Type]]:
        """Each one's name, rows, row length and type."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = {
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_gate": (self.feed_forward, self.width),
            "ffn_up": (self.feed_forward, self.width),
            "ffn_down": (self.width, self.feed_forward),
        }
        matrices = []
        for layer in range(self.layers):
            for name, (rows, width) in shapes.items():
                # Q4_K_M, the usual four-bit file, keeps these in six bits in half of its layers.
                finer = self.family == "q4" and layer % 2 and name in ("attn_v", "ffn_down")
                kind = Type.Q6_K if finer else _TYPES[self.family]
                matrices.append((f"blk.{layer}.{name}.weight", rows, width, kind))
        return matrices
