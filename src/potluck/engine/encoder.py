"""A whole embedding model on one device: inputs of token ids in, a vector for each out."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.core.shape import ModelFile
from potluck.engine.stage import StageOptions, load
from potluck.engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from potluck.engine.ranking import PairVocabulary

CLASSIFIER = "cls."  # The names of the tensors that make a score begin so.
# A batch's attention costs the square of its rows, even between inputs that can't see each other.
_SHARED_ROWS = 512


def surrounding_tokens(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """What the tokenizer begins and ends every text with, such as [CLS] and [SEP]."""
    bare, sample = (vocabulary.tokenize(text, add_special=True) for text in ("", "a"))
    begins = int(bare[:1] == sample[:1])
    return bare[:begins], bare[begins:]


class Encoder:
    """Packs inputs into batches, and gives each a unit vector, or for a reranker one score.

    One thread drives it. Only `vocabulary.tokenize` may be called from another.
    """

    def __init__(
        self,
        file: ModelFile,
        options: StageOptions,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self._options = options
        self._model, self._context = load(file, options, progress, pooled=True)
        self._pairs: PairVocabulary | None = None
        if any(name.startswith(CLASSIFIER) for name in file.locations):
            from potluck.engine import ranking  # It imports the gguf package, which is large.

            self._pairs = ranking.read_pairs(file, self._model, options.context)
        self.vocabulary = self._pairs or Vocabulary(self._model)
        _, self._ending = surrounding_tokens(self.vocabulary)

    def truncated(self, tokens: Sequence[int]) -> list[int]:
        """As much as the context holds. The ending stays, since a model may pool on it."""
        kept, context = list(tokens), self._options.context
        ending = self._ending if kept[len(kept) - len(self._ending) :] == self._ending else []
        return kept if len(kept) <= context else (kept[: context - len(ending)] + ending)[:context]

    def check(self, tokens: Sequence[int]) -> None:
        if not tokens:
            raise InvalidRequestError("It is empty, and this model needs at least one token.")
        self.vocabulary.check(tokens, "It")

    def batch_size(self, waiting: Iterable[Sequence[int]]) -> int:
        """How many of the first of these to embed together."""
        count, room = 0, min(self._options.batch_rows, _SHARED_ROWS)
        for tokens in waiting:
            room -= len(tokens)
            if count and (room < 0 or count == self._options.slots):
                break
            count += 1
        return count

    def embed(self, inputs: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """A row for each input of one batch. It is not finite if the model overflowed."""
        lengths = [len(tokens) for tokens in inputs]
        assert self.batch_size(inputs) == len(inputs) and max(lengths) <= self._options.context
        sequences = np.repeat(range(len(inputs)), lengths).tolist()
        positions = [position for length in lengths for position in range(length)]
        tokens = [token for each in inputs for token in each]
        embeddings = self._pairs.embeddings(inputs) if self._pairs else None
        # Only a lone input to a model that pools on its last token is longer than a batch.
        for start in range(0, len(tokens), self._options.batch_rows):
            rows = slice(start, start + self._options.batch_rows)
            given = None if embeddings is None else embeddings[rows]
            batch = sequences[rows], positions[rows], tokens[rows]
            vectors = self._context.pool(*batch, given, scores=bool(self._pairs))
        self._context.clear()
        if self._pairs:
            return vectors
        with np.errstate(all="ignore"):
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def close(self) -> None:
        self._context.close()
        self._model.close()
