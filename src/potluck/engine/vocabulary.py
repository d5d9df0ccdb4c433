"""Text to token ids and back, by the model's own tokenizer."""

import weakref
from collections.abc import Sequence
from pathlib import Path

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.engine import native


class Vocabulary:
    def __init__(self, model: native.Model) -> None:
        if not model.has_tokenizer:
            raise BadModelError("This model file has no tokenizer. Choose one that has.")
        self._model = model
        self.size = model.tokens

    @classmethod
    def from_file(cls, path: Path) -> "Vocabulary":
        """Reads no weights."""
        model = native.Model(path, vocabulary_only=True)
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
