"""One pass over the data, which checks every row and leaves its tokens on disk."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.disk import writing
from potluck.train.data.examples import Chat, examples_of
from potluck.train.data.fields import Account
from potluck.train.data.readers import Reading, read_records
from potluck.train.data.records import BadRow, Passage, Unsupported
from potluck.train.data.tokenization import ChatLabeller, Labelled, Tokenizer, Turn
from potluck.train.rows import IGNORED

PAIR = np.dtype([("token", np.int32), ("target", np.int32)])
EXAMPLE = np.dtype(
    [
        ("start", np.int64),
        ("size", np.int64),
        ("prompt_tokens", np.int32),  # Those before the first that has a target.
        ("text", np.bool_),  # It may be cut anywhere.
        ("follows", np.bool_),  # It is from the same conversation as the one before.
        ("source", np.int32),  # Its index in the corpus's sources.
        ("line", np.int64),
        ("item", np.int64),
    ]
)
_BATCH_CHARS = 1 << 18  # So much text goes to the tokenizer at once.
_MOST_PROBLEMS = 5
_MOST_FILE_NOTES = 10

ReportPhase = Callable[[str], None]  # It is told the phase, and may raise to stop the work.
_Rendered = tuple[tuple[int, int, int], Passage | list[Turn]]  # With its source, line and item.


@dataclass(frozen=True)
class Corpus:
    """The tokens of some data files, mapped from disk."""

    pairs: NDArray[Any]  # A PAIR for each token.
    examples: NDArray[Any]  # An EXAMPLE for each run of pairs.
    digest: str  # It covers what the rows say, however they were saved.
    notes: list[str]
    sources: list[str]  # The names of its files and sheets.
    trained: int  # So many examples are for training, and the rest from --validation-data.
    has_chats: bool


class Spool:
    """An array that is appended to on disk, and then read through a memory map.

    Its file has no name, so the system frees it however the process ends.
    """

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        self._folder = folder
        self._dtype = np.dtype(dtype)
        self.size = 0
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def add(self, items: NDArray[Any]) -> None:
        data = memoryview(items.astype(self._dtype, copy=False).tobytes())
        with writing(self._folder):
            while data:
                data = data[self._file.write(data) :]
        self.size += len(items)

    def array(self) -> NDArray[Any]:
        """Maps what has been added. The array stays valid once the spool is closed."""
        if not self.size:
            return np.empty(0, self._dtype)
        return np.memmap(self._file, self._dtype, "r", shape=(self.size,)).view(np.ndarray)

    def close(self) -> None:
        self._file.close()


def read_corpus(
    paths: Sequence[Path],
    held_out: Sequence[Path],
    reading: Reading,
    tokenizer: Tokenizer,
    most_tokens: int,
    scratch: Path,
    report: ReportPhase,
) -> Corpus:
    # Some templates show the date. The file's own date stays the same when a job resumes.
    now = datetime.fromtimestamp(paths[0].stat().st_mtime if paths[0].is_file() else 0)
    labeller = ChatLabeller(tokenizer, now, most_tokens)
    reader = _Reader(reading, labeller)
    with closing(Spool(scratch, PAIR)) as pairs, closing(Spool(scratch, EXAMPLE)) as examples:
        writer = _Writer(tokenizer, labeller, pairs, examples)

        def read(files: Sequence[Path]) -> int:
            start = examples.size
            for path in files:
                before = examples.size
                for batch in reader.batches(path):
                    writer.write(batch)
                    report(f"reading {path.name}: {pairs.size:,} tokens")
                if examples.size == before:
                    reader.notes.append(f"{path.name} has nothing to train on.")
            if files and examples.size == start:
                raise InvalidRequestError(
                    f"{files[0]} has nothing to train on. Add some rows or text."
                )
            return examples.size

        trained = read(paths)
        if held_out:
            reader.digest.update(b"\xfd")
            read(held_out)
        notes = [*_few(reader.notes), *reader.summary(), *sorted(labeller.notes)]
        digest, sources = reader.digest.hexdigest(), list(reader.sources)
        return Corpus(
            pairs.array(), examples.array(), digest, notes, sources, trained, reader.has_chats
        )


def _few(notes: list[str]) -> list[str]:
    more = len(notes) - _MOST_FILE_NOTES
    return notes[:_MOST_FILE_NOTES] + [f"{more:,} more notes on files aren't shown."] * (more > 0)


class _Reader:
    """Gives files' examples as rendered text, and reports several bad rows in one error."""

    def __init__(self, reading: Reading, labeller: ChatLabeller) -> None:
        self._reading = reading
        self._labeller = labeller
        self._account = Account()
        self._problems: list[str] = []  # The first few.
        self._skipped = 0
        self.digest = hashlib.sha256()
        self.notes: list[str] = []
        self.sources: dict[str, int] = {}
        self.has_chats = False

    def summary(self) -> Iterator[str]:
        account = self._account
        if unknown := [path for path in self._reading.columns.sources if path not in account.found]:
            raise InvalidRequestError(
                f"--columns names {unknown[0]}, which no row fills. {account.note()}"
            )
        if account.uses:
            yield account.note()
        if self._skipped:
            count = "1 bad row was" if self._skipped == 1 else f"{self._skipped:,} bad rows were"
            yield "\n".join([f"{count} skipped, beginning with:", *self._problems])

    def batches(self, path: Path) -> Iterator[list[_Rendered]]:
        batch: list[_Rendered] = []
        chars = 0
        for where, example in self._checked(path):
            batch.append((where, example))
            if (chars := chars + sum(len(text) + 16 for text in _texts(example))) > _BATCH_CHARS:
                yield batch
                batch, chars = [], 0
        yield batch

    def _checked(self, path: Path) -> Iterator[_Rendered]:
        problems: list[str] = []
        good = bad = 0
        skips, advice = self._reading.skip_bad_rows, ["--skip-bad-rows leaves such rows out."]
        try:
            for record in read_records(path, self._reading, self.notes):
                sheet = f", sheet {record.sheet}" if record.sheet else ""
                source = self.sources.setdefault(path.name + sheet, len(self.sources))
                try:
                    for example in examples_of(record, self._reading, self._account):
                        yield (source, *record.where), self._render(example)
                        good += 1
                except Unsupported as error:
                    raise InvalidRequestError(f"{path}{sheet}, {record.where}: {error}") from None
                except BadRow as error:
                    if (bad := bad + 1) <= _MOST_PROBLEMS:
                        problems.append(f"{path}{sheet}, {record.where}: {error}")
                if bad == _MOST_PROBLEMS and not skips:
                    problems.append("Later rows weren't checked.")
                    break
        except BadRow as error:
            problems.append(f"{path}, {error.where}: {error}")
            advice = ["The file can't be read past that, even with --skip-bad-rows."] * skips
            raise InvalidRequestError("\n".join(problems + advice)) from None
        if problems and not (skips and good):
            raise InvalidRequestError("\n".join(problems + advice * bool(good)))
        self._problems = (self._problems + problems)[:_MOST_PROBLEMS]
        self._skipped += bad

    def _render(self, example: Passage | Chat) -> Passage | list[Turn]:
        if isinstance(example, Passage):
            self.digest.update(example.text.encode() + b"\xff" * example.last)
            return example
        turns = list(self._labeller.turns(example))
        self.digest.update(example.text().encode() + b"\xfe")
        self.has_chats = True
        return turns


@dataclass
class _Writer:
    """Tokenises batches of examples into the spools. A text's passages become one example."""

    _tokenizer: Tokenizer
    _labeller: ChatLabeller
    _pairs: Spool
    _examples: Spool
    _text_start: int = 0
    _waiting: Sequence[int] = ()  # A passage's last token, whose target is in the next.

    def write(self, batch: list[_Rendered]) -> None:
        encoded = iter(self._tokenizer.encode([text for _, one in batch for text in _texts(one)]))
        tokens: list[int] = []
        targets: list[int] = []
        examples = []
        for where, example in batch:
            if isinstance(example, Passage):
                if example.first:
                    self._text_start = self._pairs.size + len(tokens)
                part = self._label_passage(example, next(encoded))
                tokens += part.tokens
                targets += part.targets
                if example.last and (size := self._pairs.size + len(tokens) - self._text_start):
                    examples.append((self._text_start, size, 0, True, False, *where))
                continue
            for index, part in enumerate(self._labeller.label(example, encoded)):
                prompt_tokens = next(n for n, one in enumerate(part.targets) if one != IGNORED)
                start = self._pairs.size + len(tokens)
                examples.append((start, len(part.tokens), prompt_tokens, False, index > 0, *where))
                tokens += part.tokens
                targets += part.targets
        pairs = np.empty(len(tokens), PAIR)
        pairs["token"], pairs["target"] = tokens, targets
        highest = max(pairs["token"].max(initial=0), pairs["target"].max(initial=0))
        if (vocabulary := self._tokenizer.vocabulary) is not None and highest >= vocabulary:
            raise BadModelError(
                f"The tokenizer gives token {highest:,}, but the model has only "
                f"{vocabulary:,}. Use its own tokenizer, or raise vocab_size in config.json."
            )
        self._pairs.add(pairs)
        self._examples.add(np.array(examples, EXAMPLE))

    def _label_passage(self, passage: Passage, tokens: list[int]) -> Labelled:
        tokens = self._tokenizer.with_bos(tokens) if passage.first else [*self._waiting, *tokens]
        if passage.last and not (tokens and tokens[-1] == self._tokenizer.end_ids[0]):
            tokens = [*tokens, self._tokenizer.end_ids[0]]
        self._waiting = tokens[-1:]
        return Labelled(tokens[:-1], tokens[1:])


def _texts(example: Passage | list[Turn]) -> list[str]:
    if isinstance(example, Passage):
        return [example.text]
    return [text for turn in example for text in (turn.prompt, turn.prompt + turn.answer)]
