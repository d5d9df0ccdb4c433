"""A data file as an endless stream of rows of tokens.

It runs on the submitting machine alone, and needs no torch. A file passes through these modules:

    readers.py       the file's format and encoding, giving records
    examples.py      what a record means: a text, or a conversation
    tokenization.py  the model's tokenizer and chat template, giving tokens and their targets
    corpus.py        the one pass over the file, which leaves all tokens on disk
    packing.py       the rows' length, the validation set, and which examples share a row
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.train.data.corpus import Corpus, read_corpus
from potluck.train.data.packing import MOST_DEFAULT_LENGTH, Layout, default_length, lay_out
from potluck.train.data.tokenization import Tokenizer
from potluck.train.rows import IGNORED, Rows

_VERSION = 1  # Raise it whenever the same file and settings would give other rows.


class Dataset:
    """Rows by their position in a stream that repeats the file, shuffled anew for each epoch.

    A row depends on its position alone, so a job can resume anywhere and any replica can take any
    batch. The tokens are in scratch files, which are freed with this object.
    """

    def __init__(self, corpus: Corpus, layout: Layout, length: int, seed: int) -> None:
        self._pairs = corpus.pairs
        self._layout = layout
        self._seed = seed % (1 << 32)
        self._order: tuple[int, NDArray[Any]] = (-1, np.empty(0))  # An epoch, and its shuffle.
        self.length = length
        self.rows_per_epoch = len(layout.bounds) - 1
        self.validation = self._fill(layout.validation)  # It may have no rows.
        self.notes = (*corpus.notes, *layout.notes)
        # Where two datasets have the same digest, each position holds the same row in both.
        facts = (_VERSION, corpus.digest, length, seed, sum(map(len, layout.validation)))
        self.digest = hashlib.sha256(repr(facts).encode()).hexdigest()

    def rows(self, start: int, count: int) -> Rows:
        """The `count` rows from this position on. They may span several epochs."""
        return self._fill([self._row(position) for position in range(start, start + count)])

    def _row(self, position: int) -> NDArray[Any]:
        epoch, index = divmod(position, self.rows_per_epoch)
        known, order = self._order
        if known != epoch:
            # numpy promises never to change the stream of this older generator.
            order = np.random.RandomState([self._seed, epoch]).permutation(self.rows_per_epoch)
            self._order = epoch, order
        first, end = self._layout.bounds[order[index] : order[index] + 2]
        return self._layout.segments[first:end]

    def _fill(self, rows: Sequence[NDArray[Any]]) -> Rows:
        """Copies each row's segments out of the corpus, and pads the rest."""
        shape = (len(rows), self.length)
        tokens, positions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        targets = np.full(shape, IGNORED, np.int32)
        for row, segments in enumerate(rows):
            at = 0
            for start, size in segments.tolist():
                pairs, cells = self._pairs[start : start + size], (row, slice(at, at + size))
                tokens[cells], targets[cells] = pairs["token"], pairs["target"]
                positions[cells] = np.arange(size)
                at += size
            positions[row, at:] = np.arange(self.length - at)  # Padding is its own example.
        return Rows(tokens, targets, positions)


def open_dataset(
    path: Path,
    tokenizer_folder: Path,
    *,
    length: int | None,
    max_length: int,
    validation: float | None,
    seed: int,
    scratch: Path,
    vocabulary: int | None = None,
    report: Callable[[str], None] = lambda phase: None,
) -> Dataset:
    """Reads, checks and packs the whole file.

    `max_length` is the model's. `report` is called often, and may raise to stop the work.
    """
    if length is not None and not 2 <= length <= max_length:
        raise InvalidRequestError(
            f"--length is {length:,}, and this model takes 2 to {max_length:,} tokens."
        )
    if validation is not None and not 0 <= validation < 1:
        raise InvalidRequestError("--validation is a share from 0 to below 1, such as 0.05.")
    tokenizer = Tokenizer(tokenizer_folder, vocabulary)
    corpus = read_corpus(path, tokenizer, max(length or 0, MOST_DEFAULT_LENGTH), scratch, report)
    length = length or default_length(corpus.examples, max_length)
    layout = lay_out(corpus.examples, length, validation, seed, scratch, report)
    return Dataset(corpus, layout, length, seed)
