"""From text to token ids, and from those to the first layer's input."""

import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from potluck import ggml
from potluck.core.errors import BadModelError, DiskError, InvalidRequestError
from potluck.core.shape import ModelFile
from potluck.engine import native


class Vocabulary:
    """Text to token ids and back, by the model's own tokenizer."""

    def __init__(self, model: native.Model) -> None:
        if not model.has_tokenizer:
            raise BadModelError("This model file has no tokenizer. Choose one that has.")
        self._model = model
        self.size = model.tokens

    @classmethod
    def from_file(cls, path: Path) -> "Vocabulary":
        """Reads no weights."""
        model = native.Model(ModelFile(str(path), {}), None)
        try:
            vocabulary = cls(model)
        except BadModelError:
            model.close()
            raise
        weakref.finalize(vocabulary, model.close)
        return vocabulary

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        """Special tokens in the text are recognised. Safe while another thread runs the stage."""
        try:
            encoded = text.encode()
        except UnicodeEncodeError:  # JSON can carry half of a surrogate pair; UTF-8 can't.
            encoded = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
        tokens = self._model.tokenize(encoded, add_special)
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
    """The embedding matrix, read from disk a row at a time so that it is never resident.

    It is `count` rows of `width` numbers, stored as `ggml_type` from `offset` of a file.
    """

    def __init__(self, path: Path, offset: int, ggml_type: int, width: int, count: int) -> None:
        row_bytes = ggml.readable_row_bytes(ggml_type, width)
        if row_bytes is None:
            raise BadModelError(
                f"The embedding matrix in {path} has rows of {width} numbers of ggml type "
                f"{ggml_type}, which can't be read. Choose another quantisation."
            )
        self._path, self._offset, self._row_bytes = path, offset, row_bytes
        self._type, self._width, self._count = ggml_type, width, count
        self.rows([0, count - 1])  # A missing or short file fails now, not in the first request.

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """What ggml's get_rows would give, bit for bit."""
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
        return ggml.dequantise_rows(data, self._type, self._width)
