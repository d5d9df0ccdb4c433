"""From text to token ids, and from those to the first layer's input."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from potluck import ggml
from potluck.core import pictures
from potluck.core.errors import BadModelError, DiskError, InvalidRequestError
from potluck.core.requests import PLAIN_TEXT_MARK
from potluck.core.shape import EmbeddingMatrix
from potluck.engine import native
from potluck.scheduler.kv_cache import common_length

WINDOW_CHARS = 8192
OVERLAP_CHARS = 256
_MAX_OVERLAP_CHARS = 1 << 18
_AGREEING_TOKENS = 8
_SURROGATE = re.compile("[\ud800-\udfff]")


class Vocabulary:
    """Text to token ids and back, by the model's own tokenizer."""

    def __init__(self, model: native.Model) -> None:
        if not model.has_tokenizer:
            raise BadModelError("This model file has no tokenizer. Choose one that has.")
        self._model = model
        self.size = model.tokens

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        """Recognises control tokens, but between marks. Safe while another thread computes."""
        *_, tokens = self.tokenize_in_steps(text, add_special)
        return tokens

    def tokenize_in_steps(
        self, text: str, add_special: bool, picture: Callable[[str], list[int]] | None = None
    ) -> Iterator[list[int]]:
        """Gives one list again and again, each time for more of the text, and last for all.

        `picture` gives the tokens for the digest in a picture's mark.
        """
        if _SURROGATE.search(text):  # JSON can carry half of a surrogate pair; UTF-8 can't.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        tokens: list[int] = []
        parts = text.split(PLAIN_TEXT_MARK)
        first = int(len(parts) == 2 and not parts[0])  # All of it is plain.
        for index in range(first, len(parts)):
            special, controls = add_special and index == first, index % 2 == 0
            pieces = pictures.MARK.split(parts[index]) if picture else [parts[index]]
            for place, piece in enumerate(pieces):
                if picture and place % 2:
                    tokens += picture(piece)
                    continue
                for _ in self._extend(tokens, piece, special and not place, controls):
                    yield tokens
        # Many chat templates write the BOS that the tokenizer also adds.
        if add_special and tokens[:2] == [self._model.added_bos] * 2:
            del tokens[0]
        yield tokens

    def fill_in_steps(self, prefix: str, suffix: str) -> Iterator[list[int]]:
        """Like `tokenize_in_steps`, for a prompt that asks for what belongs between the two."""
        *markers, middle = self._model.fill_in_tokens()
        if min(*markers, middle) < 0:
            raise InvalidRequestError(
                "This model has no tokens for filling in the middle. Leave out the suffix, or "
                "choose a model for code."
            )
        tokens = [] if self._model.added_bos is None else [self._model.added_bos]
        for marker, text in zip(markers, (prefix, suffix), strict=True):
            own: list[int] = []
            plain = PLAIN_TEXT_MARK + text.replace(PLAIN_TEXT_MARK, "")
            for own in self.tokenize_in_steps(plain, False):
                yield own
            tokens += marker, *own
        yield [*tokens, middle]

    def _extend(
        self, tokens: list[int], text: str, add_special: bool, controls: bool
    ) -> Iterator[None]:
        """libllama's time grows with the square of the special tokens, so it is given windows.

        Each begins inside the text that is done. It is joined on only where the overlap alone, the
        window and the tokens so far all agree for a stretch. Otherwise the overlap grows.
        """

        def window(start: int, end: int) -> list[int]:
            return self._model.tokenize(text[start:end].encode(), add_special, controls)

        first, done, overlap = len(tokens), 0, OVERLAP_CHARS
        while True:
            start, end = max(0, done - overlap), done + max(WINDOW_CHARS, overlap // 4)
            new = window(start, end)
            if start == 0:
                tokens[first:] = new
            else:
                old = window(start, done)
                same = common_length(old, new, min(len(old), len(new)))
                tail = old[max(0, same - _AGREEING_TOKENS) :]
                if same < _AGREEING_TOKENS or tokens[-len(tail) :] != tail:
                    if (overlap := 2 * overlap) > _MAX_OVERLAP_CHARS:
                        raise InvalidRequestError(
                            "The text has a very long stretch that gives hardly any tokens, or "
                            "only repeats itself. Leave that out."
                        )
                    yield
                    continue
                tokens[-len(tail) :] = new[same - _AGREEING_TOKENS :]
            yield
            done, overlap = end, OVERLAP_CHARS
            if done >= len(text):
                return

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
