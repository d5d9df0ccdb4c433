"""A checkpoint's tensors for torch, one at a time, with any adapter merged in."""

from collections.abc import Sequence
from pathlib import Path

import torch

from potluck.core.errors import BadModelError
from potluck.core.units import MIB
from potluck.models import sources
from potluck.models.convert.adapter import (
    EMBEDDING_MATRIX,
    OUTPUT_MATRIX,
    AdaptedFiles,
    LoraFactors,
    Weights,
)
from potluck.models.convert.safetensors import TensorLocation, read_bytes
from potluck.models.files import Files, Folder

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Stored:
    """`folders` is a model's, or an adapter's and then its base's."""

    def __init__(self, folders: Sequence[Path], weights: Weights) -> None:
        own, *base = map(Folder, folders)
        self.files: Files = AdaptedFiles(own, base[0]) if base else own
        self._weights = weights
        self._watched = {
            folder.path: [file for file in folder.sizes() if file.endswith(".safetensors")]
            for folder in (own, *base)
        }
        self._stamps = self._stamp()

    def tensor(self, name: str) -> torch.Tensor:
        at = self._weights.stored[name]
        values = torch.frombuffer(self._bytes(at), dtype=_DTYPES[at.dtype]).view(at.shape)
        if delta := self._weights.deltas.get(name):
            change = LoraFactors(delta, bytes(self._bytes(delta.a) + self._bytes(delta.b)))
            values = torch.from_numpy(change.added_to(values.float().numpy(), 0))
        if self._stamp() != self._stamps:
            raise BadModelError(f"{self.files.label} has changed since the job began. Start again.")
        return values

    def is_tied(self) -> bool:
        """Some tied models store the matrix twice. If the two differ, both count."""
        stored, deltas = self._weights.stored, self._weights.deltas
        if not self._weights.config.tied or OUTPUT_MATRIX not in stored:
            return self._weights.config.tied
        table, head = stored[EMBEDDING_MATRIX], stored[OUTPUT_MATRIX]
        if {EMBEDDING_MATRIX, OUTPUT_MATRIX} & deltas.keys() or table.dtype != head.dtype:
            return False
        return all(
            self._bytes(table, start, MIB) == self._bytes(head, start, MIB)
            for start in range(0, table.length, MIB)
        )

    def _bytes(self, at: TensorLocation, start: int = 0, most: int | None = None) -> bytearray:
        length = min(at.length - start, most or at.length)
        return read_bytes(self.files, at.file, at.start + start, length)

    def _stamp(self) -> list[str]:
        return [sources.fingerprint(folder, files) for folder, files in self._watched.items()]
