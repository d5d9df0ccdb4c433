"""Data files as an endless stream of rows of tokens.

It runs on the submitting machine alone, and needs no torch. The data passes through these modules:

    sources.py       the files of a folder or of a data set on the hub
    readers.py       a file's format and encoding, giving records, with json_stream.py, tables.py
                     and workbooks.py
    examples.py      what a record means: a text, or a conversation, by the names in fields.py
    tokenization.py  the model's tokenizer and chat template, giving tokens and their targets
    corpus.py        the one pass over the files, which leaves all tokens on disk
    packing.py       the rows' length, the validation set, and which examples share a row
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.core.train_settings import TrainSettings, several
from potluck.train.data.corpus import Corpus, read_corpus
from potluck.train.data.fields import Columns
from potluck.train.data.packing import MOST_DEFAULT_LENGTH, Layout, default_length, lay_out
from potluck.train.data.readers import Reading
from potluck.train.data.sources import files_of
from potluck.train.data.templates import TEMPLATE_FILE, read_template
from potluck.train.data.tokenization import Tokenizer
from potluck.train.rows import IGNORED, Rows

_VERSION = 1  # Raise it whenever the same file and settings would give other rows.


class Dataset:
    """Rows by their position in a stream that repeats the file, shuffled anew for each epoch.

    A row depends on its position alone, so a job can resume anywhere and any replica can take any
    batch. The tokens are in scratch files, which are freed with this object.
    """

    def __init__(
        self,
        corpus: Corpus,
        layout: Layout,
        length: int,
        seed: int,
        tokenizer: Tokenizer,
        template: str | None,
    ) -> None:
        """`template` is the one that the user chose, if any."""
        self._pairs = corpus.pairs
        self._layout = layout
        self._seed = seed % (1 << 32)
        self._order: tuple[int, NDArray[Any]] = (-1, np.empty(0))  # An epoch, and its shuffle.
        self.length = length
        self.rows_per_epoch = len(layout.bounds) - 1
        self.validation = self._fill(layout.validation)  # It may have no rows.
        self.notes = (*layout.notes, *corpus.notes)
        self.files: dict[str, bytes] = {}  # For the result, in place of the base model's.
        # Where two datasets have the same digest, each position holds the same row in both.
        facts = (_VERSION, corpus.digest, length, seed, sum(map(len, layout.validation)))
        self.digest = hashlib.sha256((repr(facts) + (template or "")).encode()).hexdigest()
        if corpus.has_chats and not tokenizer.templates.default:
            template = tokenizer.transcript
            self.notes += (
                'The model has no chat template, so it learns "User: ..." and "Assistant: ..." '
                "lines, and the result gets that template. --chat-template chooses another.",
            )
        if template:
            self.files[TEMPLATE_FILE] = template.encode()
        first = next(one for one in corpus.examples if one["prompt_tokens"] < length)
        pairs = self._pairs[first["start"] : first["start"] + min(first["size"], length)]
        self.example = tokenizer.show(pairs["token"].tolist(), pairs["target"].tolist())
        self.notes += (f"The first example, with what is learnt between « and »:\n{self.example}",)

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


def dataset_for(
    settings: TrainSettings,
    tokenizer_folder: Path,
    config: Mapping[str, Any],
    scratch: Path,
    report: Callable[[str], None],
    resumed_digest: str | None = None,
) -> Dataset:
    """The data of a job. `config` is its model's, and `resumed_digest` its checkpoint's."""
    config = config.get("text_config") or config
    reading = Reading(Columns(several(settings.columns)), settings.encoding, settings.skip_bad_rows)
    notes: list[str] = []
    paths = [path for each in several(settings.data) for path in files_of(each, notes, report)]
    held_out = [
        path
        for each in several(settings.validation_data)
        for path in files_of(each, notes, report, validation=True)
    ]
    if both := {*paths} & {*held_out}:
        raise InvalidRequestError(
            f"{min(both)} is in both --data and --validation-data. Give it to only one of them."
        )
    read = partial(
        open_dataset,
        paths,
        tokenizer_folder,
        length=settings.length,
        max_length=config.get("max_position_embeddings") or 2048,
        validation=settings.validation,
        seed=settings.seed,
        scratch=scratch,
        vocabulary=config.get("vocab_size"),
        report=report,
        held_out=held_out,
        template=read_template(settings.chat_template) if settings.chat_template else None,
    )
    failure = None
    try:
        data = read(reading=reading)
        data.notes = (*notes, *data.notes)
        if resumed_digest in (None, data.digest):
            return data
    except InvalidRequestError as error:
        failure = error
    with suppress(InvalidRequestError):
        if (
            resumed_digest
            and (old := read(reading=Reading(as_released=True))).digest == resumed_digest
        ):
            old.notes += (
                "An earlier release began this job, so the data is read as it was then. "
                "A new job would read more of it: see `potluck train --preview`.",
            )
            return old
    if failure:
        raise failure
    return data


def open_dataset(
    paths: Path | Sequence[Path],
    tokenizer_folder: Path,
    *,
    length: int | None,
    max_length: int,
    validation: float | None,
    seed: int,
    scratch: Path,
    vocabulary: int | None = None,
    report: Callable[[str], None] = lambda phase: None,
    held_out: Sequence[Path] = (),
    reading: Reading = Reading(),  # noqa: B008 - It is immutable.
    template: str | None = None,
) -> Dataset:
    """Reads, checks and packs the whole of each file.

    `max_length` is the model's. `report` is called often, and may raise to stop the work.
    """
    if length is not None and not 2 <= length <= max_length:
        raise InvalidRequestError(
            f"--length is {length:,}, and this model takes 2 to {max_length:,} tokens."
        )
    if validation is not None and not 0 <= validation < 1:
        raise InvalidRequestError("--validation is a share from 0 to below 1, such as 0.05.")
    tokenizer = Tokenizer(tokenizer_folder, vocabulary, template)
    paths = [paths] if isinstance(paths, Path) else paths
    most_tokens = max(length or 0, MOST_DEFAULT_LENGTH)
    corpus = read_corpus(paths, held_out, reading, tokenizer, most_tokens, scratch, report)
    length = length or default_length(corpus.examples, max_length)
    layout = lay_out(corpus, length, validation, seed, scratch, report)
    return Dataset(corpus, layout, length, seed, tokenizer, template)
