"""From text to token ids, and from those to the first layer's input."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from potluck import ggml
from potluck.core.errors import BadModelError, DiskError, InvalidRequestError
from potluck.core.requests import PLAIN_TEXT_MARK
from potluck.core.shape import EmbeddingMatrix
from potluck.engine import native


class Vocabulary:
    """Text to token ids and back, by the model's own tokenizer."""

    def __init__(self, model: native.Model) -> None:
        if not model.has_tokenizer:
            raise BadModelError("This model file has no tokenizer. Choose one that has.")
        self._model = model
        self.size = model.tokens

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        """Recognises control tokens, but between marks. Safe while another thread computes."""
        try:
            encoded = text.encode()
        except UnicodeEncodeError:  # JSON can carry half of a surrogate pair; UTF-8 can't.
            encoded = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
        tokens = []
        for index, part in enumerate(encoded.split(PLAIN_TEXT_MARK.encode())):
            tokens += self._model.tokenize(part, add_special and index == 0, index % 2 == 0)
        # Many chat templates write the BOS that the tokenizer also adds.
        if add_special and tokens[:2] == [self._model.added_bos] * 2:
            del tokens[0]
        return tokens

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. A control token has none."""
        return self._model.piece(self._known(token))

    def name(self, token: int) -> bytes:
        """The same as its piece, except that a control token has one: `[TOOL_CALLS]`."""
        return self._model.piece(self._known(token), named=True)

    def is_end(self, token: int) -> bool:
        return self._model.is_end(self._known(token))

    def check(self, tokens: Sequence[int], where: str) -> None:
        """libllama aborts on an id that it doesn't know."""
        if tokens:
            self._known(min(tokens), where)
            self._known(max(tokens), where)

    def _known(self, token: int, where: str = "The request") -> int:
        if not 0 <= token < self.size:
            raise InvalidRequestError(
                f"{where} has token {token}, but this model's are 0 to {self.size - 1}. Use ids "
                "from its own tokenizer."
            )
        return int(token)


class EmbeddingRows:
    """The embedding matrix, read from disk a row at a time so that it is never resident."""

    def __init__(self, matrix: EmbeddingMatrix) -> None:
        row_bytes = ggml.readable_row_bytes(matrix.type, matrix.width)
        if row_bytes is None:
            raise BadModelError(
                f"The embedding matrix in {matrix.at.path} has rows of {matrix.width} numbers of "
                f"ggml type {matrix.type}, which can't be read. Choose another quantisation."
            )
        self._matrix, self._row_bytes = matrix, row_bytes
        self.rows([0, matrix.count - 1])  # A short file fails now, not in the first request.

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """What ggml's get_rows would give, bit for bit."""
        matrix, at, blocks = self._matrix, self._matrix.at, []
        try:
            with Path(at.path).open("rb", buffering=0) as file:
                for token in tokens:
                    if not 0 <= token < matrix.count:
                        raise InvalidRequestError(f"Token {token} is not below {matrix.count}.")
                    file.seek(at.offset + int(token) * self._row_bytes)
                    blocks.append(file.read(self._row_bytes))
                has_changed = at.modified_ns not in (None, os.fstat(file.fileno()).st_mtime_ns)
        except OSError as error:
            raise DiskError(f"{at.path} can't be read ({error}). Load the model again.") from error
        data = b"".join(blocks)
        if has_changed or len(data) != len(tokens) * self._row_bytes:
            raise BadModelError(f"{at.path} has changed since it was opened. Load it again.")
        return ggml.dequantise_rows(data, matrix.type, matrix.width)
