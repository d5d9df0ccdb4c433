"""Packs examples into rows of one length, and holds some out for validation.

A *segment* is a run of the corpus no longer than a row: a chat, truncated if it must be, or a
slice of a text. A *unit* is what is held out whole: one slice, or all of one chat's segments.
"""

import random
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.train.data.corpus import Corpus, Spool
from potluck.train.data.records import Where

_SEGMENT = np.dtype([("start", np.int64), ("size", np.int64)])
MOST_DEFAULT_LENGTH = 4096
_WINDOW = 1 << 15  # So many examples are handled together, which bounds the memory taken.

_TEXT_LENGTH = 512  # Plain text can be cut anywhere, so it never asks for longer rows.
_LENGTH_STEP = 8
_SAMPLE = 2048  # So many examples are packed to judge a length.
_LITTLE_PADDING = 0.15
_FEW_ROWS = 32  # With fewer, longer rows would only make every step repeat the file.

_USUAL_SHARE = 0.05
_FEWEST_TO_HOLD_OUT = 200
_USUAL_HELD_TOKENS = 1 << 14  # A small model evaluates so many in a minute on a CPU.
_MOST_HELD_TOKENS = 1 << 18


@dataclass(frozen=True)
class Layout:
    """Which segments of the corpus make up each row."""

    segments: NDArray[Any]  # They are in order of rows.
    bounds: NDArray[Any]  # Row n has segments[bounds[n]:bounds[n + 1]].
    validation: list[NDArray[Any]]  # The segments of each held-out row.
    notes: list[str]


def _windows(examples: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (examples[start : start + _WINDOW] for start in range(0, len(examples), _WINDOW))


def default_length(examples: NDArray[Any], most: int) -> int:
    """The shortest row that holds the examples and packs them well.

    Attention costs more in a long row, so a rare giant among chats doesn't decide the length.
    """
    most = min(most, MOST_DEFAULT_LENGTH)
    counts = np.zeros(most + 1, np.int64)
    needed = 1
    for window in _windows(examples):
        sizes = np.minimum(window["size"], most)
        counts += np.bincount(sizes[~window["text"]], minlength=most + 1)
        needed = max(needed, min(_TEXT_LENGTH, int(sizes[window["text"]].max(initial=0))))
    if counts.any():
        usual = int(np.searchsorted(counts.cumsum(), 0.99 * counts.sum()))
        needed = max(needed, min(int(counts.nonzero()[0][-1]), max(2 * usual, _TEXT_LENGTH)))

    sample = examples[:: -(-len(examples) // _SAMPLE)]
    padding: dict[int, float] = {}
    for stretch in (1, 1.25, 1.5, 2):
        length = min(most, -(-int(needed * stretch) // _LENGTH_STEP) * _LENGTH_STEP)
        full, rest = np.divmod(sample["size"], length)
        cut = np.where(sample["text"], rest, np.minimum(sample["size"], length))
        whole_rows = int(full[sample["text"]].sum())
        rows = whole_rows + len(_pack(cut[cut > 0], length))
        padding[length] = 1 - (whole_rows * length + int(cut.sum())) / (rows * length)
        if padding[length] <= _LITTLE_PADDING or rows < _FEW_ROWS:
            break
    return min(padding, key=padding.__getitem__)


def _pack(sizes: NDArray[Any], length: int) -> list[list[int]]:
    """The indexes in each row, by best fit: largest first, into the fullest row that has room."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # Each is a row's free room and its number, in sorted order.
    order = np.argsort(-sizes, kind="stable")
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        at = bisect_left(gaps, (size, 0))
        if at == len(gaps):
            room, row = length, len(rows)
            rows.append([])
        else:
            room, row = gaps.pop(at)
        rows[row].append(index)
        if room > size:
            insort(gaps, (room - size, row))
    return rows


def lay_out(
    corpus: Corpus,
    length: int,
    share: float | None,
    seed: int,
    scratch: Path,
    report: Callable[[str], None],
) -> Layout:
    """`share` is the part to hold out for validation, or None for the usual part."""
    examples, given = corpus.examples[: corpus.trained], corpus.examples[corpus.trained :]
    units, tokens = _count(examples, length)
    count, why = _held_count(units, tokens, 0 if len(given) else share)
    chosen = np.array(random.Random(seed).sample(range(units), count), np.int64)
    held = []
    with closing(Spool(scratch, _SEGMENT)) as packed, closing(Spool(scratch, np.int64)) as bounds:
        bounds.add(np.zeros(1))
        for segments, numbers in _segments(examples, length):
            report("packing rows")
            out = np.isin(numbers, chosen)
            held.append(segments[out])
            if rows := _pack((kept := segments[~out])["size"], length):
                bounds.add(packed.size + np.cumsum([len(row) for row in rows]))
                packed.add(kept[[index for row in rows for index in row]])
        held_out = np.concatenate(held)
        trained = tokens - int(held_out["size"].sum())
        if len(given):
            held_out, why = _given_validation(given, length, seed)
        summary = (
            f"Training on {_plural(units - count, 'example')}: {_plural(trained, 'token')} in "
            f"{_plural(bounds.size - 1, 'row')} of {length:,}. {why}"
        )
        held_rows = [held_out[row] for row in _pack(held_out["size"], length)]
        notes = [summary, *_truncation_note(corpus, length)]
        return Layout(packed.array(), bounds.array(), held_rows, notes)


def _given_validation(examples: NDArray[Any], length: int, seed: int) -> tuple[NDArray[Any], str]:
    """The segments of --validation-data, or a sample if they are too many, and a sentence."""
    units, tokens = _count(examples, length)
    count = max(1, min(units, _MOST_HELD_TOKENS * units // tokens))
    chosen = random.Random(seed).sample(range(units), count)
    held = [segments[np.isin(numbers, chosen)] for segments, numbers in _segments(examples, length)]
    sample = f"{count:,} of " if count < units else ""
    why = f"Validating on {sample}the {_plural(units, 'example')} of --validation-data."
    return np.concatenate(held), why


def _count(examples: NDArray[Any], length: int) -> tuple[int, int]:
    """The numbers of units and of tokens."""
    units = tokens = 0
    for segments, numbers in _segments(examples, length):
        units, tokens = int(numbers[-1]) + 1, tokens + int(segments["size"].sum())
    if not units:
        shortest = min(int(window["prompt_tokens"].min()) for window in _windows(examples)) + 1
        raise InvalidRequestError(
            f"No answer begins within a row of {length:,} tokens: the shortest prompt, with the "
            f"chat template, has {shortest:,}. Raise --length, or shorten the prompts."
        )
    return units, tokens


def _segments(examples: NDArray[Any], length: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Gives the segments a window at a time, with the number of each one's unit."""
    units = 0
    for window in _windows(examples):
        window = window[window["prompt_tokens"] < length]
        if not len(window):
            continue
        counts = np.where(window["text"], -(-window["size"] // length), 1)
        offsets = length * (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))
        segments = np.empty(len(offsets), _SEGMENT)
        segments["start"] = np.repeat(window["start"], counts) + offsets
        segments["size"] = np.minimum(np.repeat(window["size"], counts) - offsets, length)
        numbers = np.maximum(0, units - 1 + np.repeat(~window["follows"], counts).cumsum())
        units = int(numbers[-1]) + 1
        yield segments, numbers


def _held_count(units: int, tokens: int, share: float | None) -> tuple[int, str]:
    """How many units to hold out, and a sentence that says so."""
    if share == 0:
        return 0, "None is held out for validation."
    wanted = int(round(units * (share or _USUAL_SHARE), 6))
    if not wanted or units == 1 or (share is None and units < _FEWEST_TO_HOLD_OUT):
        return 0, "That is too few to hold any out for validation."
    most = (_MOST_HELD_TOKENS if share else _USUAL_HELD_TOKENS) * units // tokens
    count = max(1, min(wanted, most, units - 1))
    more = "1 more is" if count == 1 else f"{count:,} more are"
    return count, f"{more} held out for validation, and never learnt (--validation 0 keeps all)."


def _truncation_note(corpus: Corpus, length: int) -> Iterator[str]:
    """It counts rows of the file, though a conversation may have become several examples."""
    rows = dropped = longest = 0
    first = last = None
    for window in _windows(corpus.examples):
        long = window[~window["text"] & (window["size"] > length)]
        longest = max(longest, int(long["size"].max(initial=0)))
        dropped += int((~long["follows"] & (long["prompt_tokens"] >= length)).sum())
        for source, line, item in long[["source", "line", "item"]].tolist():
            rows += (where := f"{Where(line, item)} of {corpus.sources[source]}") != last
            first, last = first or where, where
    if rows:
        left_out = f" That left {dropped:,} with no answer to learn." if dropped else ""
        yield (
            f"{_plural(rows, 'row')} of the data {'was' if rows == 1 else 'were'} truncated to "
            f"{length:,} tokens, the first at {first}.{left_out} The longest has {longest:,}: "
            "raise --length to keep more."
        )


def _plural(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
