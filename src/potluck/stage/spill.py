"""Which of a stage's sequences are worth saving to disk or loading from it, and doing that."""

import contextlib
import math
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from potluck.core.errors import PotluckError
from potluck.engine.stage import Stage
from potluck.process.child import Buffer
from potluck.scheduler.catch_up import MIN_LOADED_TOKENS, usable_length
from potluck.scheduler.kv_cache import MIN_SAVED_TOKENS, common_length
from potluck.stage import saved
from potluck.stage.kept_outputs import KeptOutputs, KeptRows
from potluck.stage.protocol import Saving

# A sequence is written and read whole. So that is done only for a gain of this share of it, which
# bounds a growing conversation's writes to eight times its final size.
_LEAST_SHARE = 1 / 8
_ROWS_AT_ONCE = 256


@dataclass(eq=False)
class CachedSequence:
    """One of libllama's sequences."""

    id: int
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    floor: int = 0  # The least that it can be trimmed to, other than 0.
    kept: KeptRows = field(default_factory=KeptRows)
    used_at: float = 0.0
    is_private: bool = False  # Its request asked not to be cached.


@dataclass
class Found:
    """A saved sequence, of which `length` tokens can be used."""

    entry: saved.Entry
    header: saved.TokensHeader
    tokens: "array[int]"
    length: int = 0


class Spiller:
    """One stage's use of its model's folder. No failure of the disk gets past it."""

    def __init__(
        self, stage: Stage, outputs: KeptOutputs, saving: Saving, on_progress: Callable[[], None]
    ) -> None:
        self._stage, self._outputs, self._saving = stage, outputs, saving
        self._folder, self._cap_bytes = Path(saving.folder), saving.cap_bytes
        self._on_progress = on_progress
        self._known: dict[Path, tuple[saved.TokensHeader, array[int]]] = {}

    def find(self, tokens: "array[int]", cached: int, is_head: bool) -> Found | None:
        """The best of those that have enough more than the `cached` tokens."""
        best = None
        for found in self._saved():
            common = common_length(found.tokens, tokens, len(tokens))
            has_last = not is_head and saved.outputs_file(self._stage.layers) in found.entry.files
            floor = self._floor(found.tokens)
            found.length = usable_length(tokens, common, floor, has_last_output=has_last)
            least = max(MIN_LOADED_TOKENS, _LEAST_SHARE * len(found.tokens))
            if found.length - cached >= least and (best is None or found.length > best.length):
                best = found
        return best

    def load(self, found: Found, emptied: Callable[[], CachedSequence]) -> bool:
        """`emptied` is called once the files have been verified, and gives the sequence to fill.
        That must be emptied again if this fails."""
        stage, path, tokens = self._stage, found.entry.path, found.tokens
        try:
            with contextlib.ExitStack() as stack:
                files = []
                for layer in stage.layers:
                    self._on_progress()
                    opened = saved.verified(path / str(layer), saved.LayerHeader)
                    files.append(stack.enter_context(opened))
                cells = files[0][0].cells
                if not all(header.cells.has_order_of(cells) for header, _, _ in files):
                    raise saved.DamagedError(path)
                sequence = emptied()
                sequence.tokens, sequence.floor = tokens[:], self._floor(tokens)
                layers = stage.load(sequence.id, len(tokens), cells, found.header.tiles)
                for layer, (_, file, size) in zip(stage.layers, files, strict=True):
                    if layers[layer].nbytes != size:
                        raise saved.DamagedError(path)
                    self._on_progress()
                    layers[layer].fill(file.read)
        except (saved.DamagedError, PotluckError):
            found.entry.delete()
            return False
        except OSError:
            return False
        sequence.used_at = time.time()
        with contextlib.suppress(OSError), saved.adding(path, sequence.used_at):
            if (name := saved.outputs_file(stage.layers)) in found.entry.files:
                self._load_outputs(path / name, sequence.kept)
        return True

    def set_cap(self, cap_bytes: int) -> None:
        """It may have saved more since its node applied this one."""
        if cap_bytes < self._cap_bytes:
            saved.make_room(self._folder.parent, cap_bytes, 0, math.inf)
        self._cap_bytes = cap_bytes

    def save(
        self,
        sequence: CachedSequence,
        others: Sequence[CachedSequence],
        *,
        is_last_chance: bool = False,
    ) -> None:
        """Unless the disk, or the `others` that were used since, have nearly all of it."""
        tokens = sequence.tokens
        if len(tokens) < MIN_SAVED_TOKENS or sequence.is_private or not self._cap_bytes:
            return
        most_lost = max(MIN_SAVED_TOKENS, _LEAST_SHARE * len(tokens))
        enough = len(tokens) - (MIN_LOADED_TOKENS if is_last_chance else most_lost)
        newer = [
            other for other in others if other.used_at > sequence.used_at and not other.is_private
        ]
        covering = sum(common_length(each.tokens, tokens, len(tokens)) > enough for each in newer)
        # Where a saved sequence can't be trimmed, the next turn may need the prompt's checkpoint.
        if covering >= (1 if self._stage.saves_all else 2):
            return
        superseded = []
        for found in self._saved():
            common = common_length(found.tokens, tokens, len(tokens))
            if common >= self._floor(found.tokens) and common > enough:
                return
            if self._stage.saves_all and len(found.tokens) - common < MIN_LOADED_TOKENS:
                superseded.append(found.entry)
        with contextlib.suppress(OSError, PotluckError):
            if self._write(sequence):
                for entry in superseded:
                    self._delete_own_files(entry)

    def _floor(self, tokens: "array[int]") -> int:
        return 0 if self._stage.saves_all else len(tokens)

    def _saved(self) -> list[Found]:
        """Those that have all of this stage's layers."""
        known, self._known, found = self._known, {}, []
        for entry in saved.entries(self._folder, f"{self._saving.variant}-*"):
            if entry.has(self._stage.layers):
                try:
                    read = self._known[entry.path] = known.get(entry.path) or _read_tokens(entry)
                    found.append(Found(entry, *read))
                except saved.DamagedError:
                    entry.delete()
                except OSError:
                    continue
        return found

    def _write(self, sequence: CachedSequence) -> bool:
        stage, kept, shapes = self._stage, sequence.kept, self._outputs.shapes
        cells, tiles, layers = stage.save(sequence.id)
        nbytes = sum(layers[layer].nbytes + len(cells.description) for layer in stage.layers)
        nbytes += 4 * self._outputs.width * len(kept.places) + 8 * len(sequence.tokens)
        if not saved.make_room(self._folder.parent, self._cap_bytes, nbytes, sequence.used_at):
            return False
        path = self._folder / saved.entry_name(self._saving.variant, sequence.tokens)
        with saved.adding(path, sequence.used_at):
            tokens = sequence.tokens.tobytes()
            saved.write(path / saved.TOKENS, saved.TokensHeader(saved.VERSION, tiles), [tokens])
            if kept.places:
                header = saved.OutputsHeader(saved.VERSION, kept.first, len(kept.places), shapes)
                saved.write(path / saved.outputs_file(stage.layers), header, self._kept_data(kept))
            for layer in stage.layers:
                self._on_progress()
                data = layers[layer].read()
                saved.write(path / str(layer), saved.LayerHeader(saved.VERSION, cells), data)
        return True

    def _kept_data(self, kept: KeptRows) -> Iterator[Buffer]:
        for start in range(kept.first, kept.end, _ROWS_AT_ONCE):
            yield self._outputs.rows(kept, start, min(start + _ROWS_AT_ONCE, kept.end)).tobytes()

    def _load_outputs(self, path: Path, kept: KeptRows) -> None:
        with saved.verified(path, saved.OutputsHeader) as (header, file, _):
            if self._outputs.takes(header.shapes):
                width, end = self._outputs.width, header.first + header.rows
                for start in range(header.first, end, _ROWS_AT_ONCE):
                    data = file.read(4 * width * min(_ROWS_AT_ONCE, end - start))
                    self._outputs.append(kept, start, np.frombuffer(data, "<f4").reshape(-1, width))

    def _delete_own_files(self, entry: saved.Entry) -> None:
        """Another stage of this node may still need its own."""
        layers = self._stage.layers
        with saved.adding(entry.path, entry.used_at):
            for name in (*map(str, layers), saved.outputs_file(layers)):
                (entry.path / name).unlink(missing_ok=True)
        if [path.name for path in entry.path.iterdir()] == [saved.TOKENS]:
            entry.delete()


def _read_tokens(entry: saved.Entry) -> tuple[saved.TokensHeader, "array[int]"]:
    with saved.verified(entry.path / saved.TOKENS, saved.TokensHeader) as (header, file, size):
        return header, array("q", file.read(size))
