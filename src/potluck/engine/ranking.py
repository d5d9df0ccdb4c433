"""What a reranker is given: a query and a document as one input, laid out as it was trained."""

import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from potluck.chat.controls import ControlTokens
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import PLAIN_TEXT_MARK
from potluck.core.shape import EMBEDDING_MATRIX, EmbeddingMatrix, ModelFile
from potluck.engine import native
from potluck.engine.encoder import surrounding_tokens
from potluck.engine.vocabulary import EmbeddingRows, Vocabulary
from potluck.models.files import Folder
from potluck.models.gguf.format import read_header
from potluck.models.gguf.header import Header, Single

_BETWEEN = "\ufdd1"  # Unicode keeps this for a program's own use.
_MARKS = re.compile(f"[{_BETWEEN}{PLAIN_TEXT_MARK}]")
_PLACEHOLDER = re.compile(r"\{(query|document)\}")
_TOKEN_TYPES = "token_types.weight"


def pair_text(query: str, document: str) -> str:
    """The pair as it travels to a head, in the place of a prompt."""
    return _MARKS.sub("", query) + _BETWEEN + _MARKS.sub("", document)


def read_pairs(file: ModelFile, model: native.Model, context: int) -> "PairVocabulary | None":
    """None unless the model is a reranker."""
    path = Path(file.path)
    header, _ = read_header(Folder(path.parent), path.name)
    return PairVocabulary(model, header, file, context) if header.ranks else None


class PairVocabulary(Vocabulary):
    """Also tokenises a `pair_text`, cut to fit the context. Its texts make no control tokens."""

    def __init__(self, model: native.Model, header: Header, file: ModelFile, context: int) -> None:
        super().__init__(model)
        self._context = context
        self._template = header.get_str("tokenizer.chat_template.rerank", "")
        self._controls = ControlTokens(header.control_tokens() if self._template else ())
        self._opening, self._ending = surrounding_tokens(self)
        tokenizer = header.get_str("tokenizer.ggml.model")
        is_wordpiece = tokenizer == "bert"
        # RoBERTa has two end tokens between the texts. Early files of XLM-RoBERTa don't say so.
        stated = header.find("tokenizer.ggml.add_sep_token")
        doubles = stated.value if isinstance(stated, Single) else tokenizer == "t5"
        self._middle = self._ending * (2 if doubles and not is_wordpiece else 1)

        tensors = {tensor.name: tensor for tensor in header.tensors}

        def matrix(name: str) -> EmbeddingRows:
            tensor = tensors[name]
            return EmbeddingRows(EmbeddingMatrix(file.locations[name], tensor.type, *tensor.dims))

        self._second_type: NDArray[np.float32] | None = None
        if is_wordpiece and _TOKEN_TYPES in tensors and tensors[_TOKEN_TYPES].dims[1:] > (1,):
            first, second = matrix(_TOKEN_TYPES).rows([0, 1])
            self._second_type, self._matrix = second - first, matrix(EMBEDDING_MATRIX)

    def tokenize_in_steps(
        self, text: str, add_special: bool, picture: object = None
    ) -> Iterator[list[int]]:
        query, between, document = text.partition(_BETWEEN)
        if not between:
            return super().tokenize_in_steps(text, add_special)
        return (self._by_template if self._template else self._joined)(query, document)

    def embeddings(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32] | None:
        """The rows to run in place of these inputs' tokens, or None if the tokens will do.

        BERT gives a document's tokens the second token type, and libllama adds the first to all.
        """
        if self._second_type is None:
            return None
        parts = [self._matrix.rows(tokens) for tokens in inputs]
        for rows, tokens in zip(parts, inputs, strict=True):
            if self._middle and self._middle[-1] in tokens:
                rows[tokens.index(self._middle[-1]) + 1 :] += self._second_type
        return np.concatenate(parts)

    def _joined(self, query: str, document: str) -> Iterator[list[int]]:
        """The longer text is cut first, as in transformers."""
        first = yield from self._enough_of(PLAIN_TEXT_MARK + query)
        second = yield from self._enough_of(PLAIN_TEXT_MARK + document)
        room = max(2, self._context - len(self._opening + self._middle + self._ending))
        half = (room + (len(first) > len(second))) // 2
        first = first[: max(half, room - len(second))]
        yield self._opening + first + self._middle + second[: room - len(first)] + self._ending

    def _by_template(self, query: str, document: str) -> Iterator[list[int]]:
        """Only the document is cut. What follows it stays, since the score is the last token's."""

        def filled(template: str) -> str:
            text = _PLACEHOLDER.sub(lambda found: texts[found[1]], template)
            return self._controls.fenced(text)

        texts = self._controls.disguised({"query": query, "document": document})
        tokens = yield from self._enough_of(filled(self._template))
        if len(tokens) > self._context:
            before, _, after = self._template.rpartition("{document}")
            opening = yield from self._enough_of(filled(before))
            ending = yield from self._enough_of(filled(after))
            if len(opening) + len(ending) >= self._context:
                raise InvalidRequestError(
                    f"The query fills the context of {self._context:,} tokens. Shorten it."
                )
            tokens = tokens[: self._context - len(ending)] + ending
        yield tokens

    def _enough_of(self, text: str) -> Generator[list[int], None, list[int]]:
        """Returns the tokens, or more of them than the context holds. It yields only to pause."""
        tokens: list[int] = []
        for tokens in super().tokenize_in_steps(text, add_special=False):
            if len(tokens) > self._context:
                break
            yield []
        return tokens
