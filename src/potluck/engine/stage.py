"""A run of layers kept hot on one device, with their cache.

Invariants:
- One thread drives a stage. Only `vocabulary.tokenize` may be called from another.
- Each call to libllama runs one graph. Recurrent state needs as many rows from each sequence, so
  such a model's batch is divided into groups, which every stage forms alike.
- Its cache is edited only through a KVCache, which refuses to go back further than it can.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.hardware import CPU
from potluck.core.memory import BATCH_ROWS, OUTPUT_ROWS, windows_needed
from potluck.core.shape import Batching, Cut, KvType, ModelFile, StateReader
from potluck.engine import native
from potluck.engine.kv_cache import KVCache
from potluck.engine.positions import Positions, TileSpan
from potluck.engine.vocabulary import Vocabulary
from potluck.scheduler.protocol import PictureRows

MAX_SLOTS = 127  # libllama has 256 sequences: these, their shadows, and one for the graph's hook.

Tensor = NDArray[Any]


class StageOptions(Struct, frozen=True, kw_only=True):
    """Which part of a model to load, where, and with how much cache."""

    cut: Cut | None = None  # None for the whole model.
    device: str = CPU
    threads: int
    context: int
    kv_type: KvType = "f16"
    slots: int  # Sequences are numbered from 0 up to this.
    recurrent: bool = False  # It keeps state for each sequence, which can't go back.
    batching: Batching = "any"
    windowed: bool = False  # Sliding layers cache only their windows.
    private_cells: bool = False  # Each sequence has a whole cache of its own.
    experts_in_ram: tuple[int, int] = (0, 0)  # The range of layers that leave them there.
    prompt_gpu: str | None = None
    batch_rows: int = BATCH_ROWS  # The most of one batch.
    mtp: bool = False  # A head also holds the model's layer for multi-token prediction.
    reader: StateReader | None = None  # Of a drafter that reads its states, be it that layer.

    @property
    def head(self) -> bool:
        """Whether it ends in the output matrix, and so gives logits."""
        return self.cut is None or self.cut.end == self.cut.layers


def load(
    file: ModelFile,
    options: StageOptions,
    progress: Callable[[int, int], None] | None,
    *,
    pooled: bool,
    sizing: native.GraphHook | None = None,
) -> tuple[native.Model, native.Context]:
    """With `sizing`, no buffer is allocated, and that hook is shown each graph once it is cut."""
    if not (0 < options.slots <= MAX_SLOTS and options.threads > 0 and options.context > 0):
        raise InvalidRequestError(
            f"A stage needs a thread, a context and 1 to {MAX_SLOTS} slots, not {options}."
        )
    cut = options.cut
    devices = native.DeviceMap.of_stage(
        cut,
        options.device,
        options.prompt_gpu,
        experts_in_ram=range(*options.experts_in_ram),
        mtp=options.mtp,
        looks_up=bool(options.head and options.reader and options.reader.borrows),
    )
    devices.allocates = sizing is None
    if options.device.startswith("MTL"):
        # For kv_rows, Metal would reserve a copy of one layer's cache for every slot.
        os.environ.setdefault("LLAMA_KV_ROWS_DISABLE", "1")
    model = native.Model(file, devices, progress)
    try:
        cutter = None
        if cut and devices.virtual:
            cutter = native.GraphCutter(cut.first, cut.end, cut.layers, devices.virtual)
            cutter.hook.listeners += sizing.listeners if sizing else []
        slots = options.slots
        if options.windowed and not options.recurrent:
            slots = windows_needed(model.window, slots)
        return model, native.Context(
            model,
            cells=options.context,
            kv_type=options.kv_type,
            slots=slots,
            threads=options.threads,
            rows=options.batch_rows,
            pooled=pooled,
            full_windows=not options.windowed,
            cutter=cutter,
            hook=None if pooled else sizing,
            saves=not (pooled or sizing),
        )
    except BaseException:
        model.close()
        raise


class Stage:
    """Computes batches, and edits its cache as the scheduler says."""

    def __init__(
        self,
        file: ModelFile,
        options: StageOptions,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """`progress` gets the bytes read and their total, and may raise to give the load up."""
        self._options = options
        self._model, self._context = load(file, options, progress, pooled=False)
        self._cache = KVCache(
            self._context,
            slots=options.slots,
            window=self._model.window,
            recurrent=options.recurrent,
            windowed=options.windowed,
            private_cells=options.private_cells,
        )
        self.rollback, self.saves_all = self._cache.rollback, self._cache.saves_all
        # Whether a sequence can be kept, saved and loaded whatever the other stages do with theirs.
        self.is_independent = not self._context.shares_cell_numbers
        self.groups: list[
            list[int]
        ] = []  # The rows of each of the last batch's graphs, if several.
        self._positions = Positions()
        self.states: dict[int, Tensor] = {}  # Of the last batch: those that a drafter reads.
        self._drafter = ExitStack()
        layers, cut = self._model.layers, options.cut
        first, end = (cut.first, cut.end) if cut else (0, layers)
        self.layers = range(first, end)
        wanted = (options.reader.layers or (layers,)) if options.reader else ()
        # A layer's input is the output of the one before. The names are those of `states`.
        self.state_names = [native.Context.FINAL if each == layers else each for each in wanted]
        self._kept = [
            name for name, at in zip(self.state_names, wanted, strict=True) if first < at <= end
        ]
        self._context.keep_states(self._kept)

    def open_drafter(self, file: ModelFile | None) -> native.DraftContext:
        """The drafter that reads its states: that of the file, or else its own MTP layer."""
        options, model = self._options, self._model
        assert options.reader
        if file:
            is_mtp = options.reader.kind == "mtp"
            model = native.Model(
                file, native.DeviceMap.of_stage(None, options.device, None, mtp=is_mtp)
            )
            self._drafter.callback(model.close)
        context = native.DraftContext(model, options.reader, options.threads, self._context)
        return self._drafter.enter_context(closing(context))

    def open_projector(self, path: str) -> native.Projector:
        options = self._options
        return native.Projector(path, self._model, options.device, options.threads, BATCH_ROWS)

    @property
    def vocabulary(self) -> Vocabulary:
        assert self._options.head, "only a head has the tokenizer"
        return Vocabulary(self._model)

    def forward(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        tokens: Sequence[int],
        outputs: Sequence[int],
        received: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Gives what the next stage is to receive, or at a head the logits of `outputs`.

        The first of several stages receives the tokens' rows of the embedding matrix. A sequence's
        rows are adjacent, and carry on from the last position that it has cached.
        """
        self._check(sequences, positions, tokens, outputs)
        positions = self._positions.of_text(sequences, positions)
        self.groups = self._regroup(sequences) if self._options.batching != "any" else []
        if groups := self.groups:
            result = self._forward_groups(groups, sequences, positions, tokens, outputs, received)
        else:
            wanted = outputs if self._options.head else None
            result = self._context.run(sequences, positions, tokens, received, wanted)
            self.states = {name: self._context.states(name, len(tokens)) for name in self._kept}
        self._cache.note_computed(sequences, positions)
        return result

    def forward_picture(
        self, sequence: int, rows: Sequence[int], picture: PictureRows, received: Sequence[Tensor]
    ) -> list[Tensor]:
        """Like `forward`, for rows of embeddings at those positions. None of them gives logits."""
        sequences = [sequence] * len(rows)
        self._check(sequences, rows, rows, ())
        positions = self._positions.of_picture(sequence, rows, picture)
        embeddings = np.frombuffer(picture.embeddings, np.float32)
        with self._context.attending(causally=picture.causal):
            wanted = () if self._options.head else None
            result = self._context.run(sequences, positions, rows, received, wanted, embeddings)
        self.states, self.groups = {}, []
        self._cache.note_computed(sequences, positions[: len(rows)])
        return result

    def trim(self, sequence: int, keep: int) -> None:
        """Drops positions from `keep` on."""
        self._check_sequences(sequence)
        self._cache.trim(sequence, self._positions.of(sequence, keep))
        self._positions.copy(sequence, sequence, keep)

    def copy(self, source: int, target: int, length: int) -> None:
        """Lets an empty `target` share the first `length` positions."""
        self._check_sequences(source, target)
        if length > 0:
            self._cache.copy(source, target, self._positions.of(source, length))
            self._positions.copy(source, target, length)

    def snapshot(self, sequence: int, spare: int, length: int) -> None:
        """Keeps recurrent state, which is after `length` positions, in an empty sequence."""
        self._check_sequences(sequence, spare)
        self._cache.snapshot(sequence, spare, length)

    def restore(self, sequence: int, spare: int, length: int) -> None:
        """Goes back to a snapshot, which stays until `spare` is trimmed."""
        self._check_sequences(sequence, spare)
        self._cache.restore(sequence, spare, length)

    def save(
        self, sequence: int
    ) -> tuple[native.Cells, Sequence[TileSpan], Mapping[int, native.LayerData]]:
        """The first two are what `load` needs, on this stage or on any other of the model."""
        if sequence in self._cache.being_copied:
            raise UnavailableError("libllama has yet to make its copy of that sequence.")
        cells, layers = self._context.save(sequence)
        return cells, self._positions.tiles(sequence), layers

    def load(
        self, sequence: int, length: int, cells: native.Cells, tiles: Sequence[TileSpan]
    ) -> Mapping[int, native.LayerData]:
        """Into an empty sequence. The caller fills this stage's layers, or else trims it to 0."""
        self._positions.set_tiles(sequence, tiles)
        layers = self._context.load(sequence, cells)
        self._cache.note_loaded(sequence, self._positions.of(sequence, length))
        return layers

    def clear(self) -> None:
        self._cache.clear()
        self._positions.clear()

    def close(self) -> None:
        self._drafter.close()
        self._context.close()
        self._model.close()

    def _regroup(self, sequences: Sequence[int]) -> list[list[int]]:
        """The rows of each graph. Empty if the batch can run as it is."""
        batching = self._options.batching

        def joins(earlier: range, later: range) -> bool:
            follows = batching == "consecutive" and sequences[later[0]] == sequences[earlier[0]] + 1
            return len(earlier) == len(later) and (batching == "equal" or follows)

        runs = _runs(sequences)
        if all(joins(*pair) for pair in pairwise(runs)):
            return []
        # Stages may number their sequences differently, unless those have to be consecutive.
        runs.sort(key=lambda rows: (len(rows), batching == "consecutive" and sequences[rows[0]]))
        groups = [list(runs[0])]
        for earlier, later in pairwise(runs):
            if not joins(earlier, later):
                groups.append([])
            groups[-1] += later
        return groups

    def _forward_groups(
        self,
        groups: list[list[int]],
        sequences: Sequence[int],
        positions: Sequence[int],
        tokens: Sequence[int],
        outputs: Sequence[int],
        received: Sequence[Tensor],
    ) -> list[Tensor]:
        """Between stages, each group's tensors follow those of the group before."""
        cut, head = self._options.cut, self._options.head
        each, results, order = len(received) // len(groups), [], []
        states: dict[int, list[Tensor]] = {name: [] for name in self._kept}
        for index, rows in enumerate(groups):
            if cut and cut.first == 0:
                inputs: Sequence[Tensor] = [embeddings[rows] for embeddings in received]
            else:
                inputs = received[index * each : (index + 1) * each]
            wanted = [place for place, row in enumerate(rows) if row in outputs]
            order += [rows[place] for place in wanted]
            batch = ([column[row] for row in rows] for column in (sequences, positions, tokens))
            own_sequences, own_positions, own_tokens = batch
            results += self._context.run(
                own_sequences, own_positions, own_tokens, inputs, wanted if head else None
            )
            for name, parts in states.items():
                parts.append(self._context.states(name, len(rows)))
        places = np.argsort(np.concatenate(groups))
        self.states = {name: np.concatenate(parts)[places] for name, parts in states.items()}
        return [np.concatenate(results)[np.argsort(order)]] if head else results

    def _check_sequences(self, *sequences: int) -> None:
        if min(sequences) < 0 or max(sequences) >= self._options.slots:
            raise InvalidRequestError(f"This stage has sequences 0 to {self._options.slots - 1}.")

    def _check(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        tokens: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        """Batches come from peers, and libllama would abort on these faults or misread them."""
        rows, most = len(sequences), self._options.batch_rows
        if not 0 < rows == len(positions) == len(tokens) <= most:
            raise InvalidRequestError(
                f"A batch needs 1 to {most} rows, each with a position and a token; got "
                f"{rows} rows, {len(positions)} positions and {len(tokens)} tokens."
            )
        self._check_sequences(*sequences)
        if min(positions) < 0:
            raise InvalidRequestError("A batch's positions can't be negative.")
        if len(outputs) > OUTPUT_ROWS or any(a >= b for a, b in pairwise((-1, *outputs, rows))):
            raise InvalidRequestError(
                f"A batch's outputs must be at most {OUTPUT_ROWS} of its rows, in ascending order."
            )


def _runs(sequences: Sequence[int]) -> list[range]:
    """Each sequence's rows."""
    edges = [0]
    for _, rows in groupby(sequences):
        edges.append(edges[-1] + len(list(rows)))
    return [range(start, end) for start, end in pairwise(edges)]
