"""The token table, read from disk a row at a time so that it is never resident."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError, DiskError, InvalidRequestError
from potluck.engine import native


class EmbeddingRows:
    """`count` rows of `width` numbers, stored as `ggml_type` from `offset` of a file."""

    def __init__(
        self, path: Path, offset: int, ggml_type: int, width: int, count: int, scale: float = 1.0
    ) -> None:
        row_bytes = native.readable_row_bytes(ggml_type, width)
        if row_bytes is None:
            raise BadModelError(
                f"The token table in {path} has rows of {width} numbers of ggml type {ggml_type}, "
                "which can't be read. Choose another quantisation."
            )
        self._path, self._offset, self._row_bytes = path, offset, row_bytes
        self._type, self._width, self._count = ggml_type, width, count
        self._scale = np.float32(scale)
        self.rows([0, count - 1])  # A missing or short file fails now, not in the first request.

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """What ggml's get_rows and then its scale would give, bit for bit."""
        blocks = []
        try:
            with self._path.open("rb", buffering=0) as file:
                for token in tokens:
                    if not 0 <= token < self._count:
                        raise InvalidRequestError(
                            f"Token {token} is not in 0 to {self._count - 1}."
                        )
                    file.seek(self._offset + int(token) * self._row_bytes)
                    blocks.append(file.read(self._row_bytes))
        except OSError as error:
            raise DiskError(
                f"{self._path} can't be read ({error}). Load the model again."
            ) from error
        data = b"".join(blocks)
        if len(data) != len(tokens) * self._row_bytes:
            raise BadModelError(f"{self._path} is truncated. Fetch the model again.")
        rows = native.dequantise_rows(data, self._type, self._width)
        if self._scale != 1:
            rows *= self._scale
        return rows
