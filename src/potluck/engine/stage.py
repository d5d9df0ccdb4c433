"""A run of layers kept hot on one device, with their cache.

Invariants:
- One thread drives a stage. Only `vocabulary.tokenize` may be called from another.
- Results come in the order of the rows given. libllama regroups a recurrent model's rows, so
  there it gets one sequence at a time.
- A position stays cached until it is trimmed. Even in a full-size cache, libllama reuses a cell
  that has slid out of its window, and a later trim or copy would then be silently wrong. It
  spares cells that two sequences share, so each sequence has a shadow that shares all of its own.
"""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import CPU
from potluck.core.memory import BATCH_ROWS, OUTPUT_ROWS
from potluck.core.shape import KvType
from potluck.engine import native
from potluck.engine.vocabulary import Vocabulary

MAX_SLOTS = 127  # libllama has 256 sequences: these, their shadows, and one for reading layers.


class StageOptions(Struct, frozen=True, kw_only=True):
    device: str = CPU
    threads: int
    context: int
    kv_type: KvType = "f16"
    slots: int  # Sequences are numbered from 0 up to this.
    head: bool  # Ends in the output matrix, and so gives logits.
    whole: bool  # Holds the token table and every layer, and so takes token ids.
    experts_in_ram: bool = False
    prompt_gpu: str | None = None
    batch_rows: int = BATCH_ROWS  # More only for an embedding model that reads in one pass.


def load(
    path: Path, options: StageOptions, progress: Callable[[float], None] | None, *, pooled: bool
) -> tuple[native.Model, native.Context]:
    if not (0 < options.slots <= MAX_SLOTS and options.threads > 0 and options.context > 0):
        raise InvalidRequestError(
            f"A stage needs a thread, a context and 1 to {MAX_SLOTS} slots, not {options}."
        )
    model = native.Model(
        path,
        device=options.device,
        experts_in_ram=options.experts_in_ram,
        prompt_gpu=options.prompt_gpu,
        progress=progress,
    )
    try:
        return model, native.Context(
            model,
            cells=options.context,
            kv_type=options.kv_type,
            slots=options.slots,
            threads=options.threads,
            takes_tokens=options.whole,
            head=options.head,
            pooled=pooled,
            rows=options.batch_rows,
        )
    except BaseException:
        model.close()
        raise


class Stage:
    def __init__(
        self, path: Path, options: StageOptions, progress: Callable[[float], None] | None = None
    ) -> None:
        """`progress` gets fractions from 0 to 1, and may raise to give the load up."""
        self._options = options
        model, self._context = load(path, options, progress, pooled=False)
        self._model = model
        self._recurrent = model.recurrent
        self._shadowed = model.sliding and not model.recurrent
        self._row_shape = () if options.whole else (model.width,)
        self._result_width = model.tokens if options.head else model.width

    @property
    def vocabulary(self) -> Vocabulary:
        assert self._options.head, "only a head has the tokenizer"
        return Vocabulary(self._model)

    @property
    def buffers(self) -> dict[tuple[str, str], int]:
        """Bytes that libllama allocated, by kind of memory and purpose: ("CUDA0", "KV")."""
        return self._model.buffers | self._context.buffers

    def forward(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        inputs: NDArray[Any],
        outputs: Sequence[int],
    ) -> NDArray[np.float32]:
        """A head's logits for the rows in `outputs`, or another stage's states for every row.

        A sequence's rows are adjacent, and carry on from the last position that it has cached.
        """
        self._check(sequences, positions, inputs, outputs)
        head = self._options.head
        result = np.empty((len(outputs) if head else len(inputs), self._result_width), np.float32)
        if self._recurrent:
            done = 0
            for start, end in _runs(sequences):
                wanted = [row - start for row in outputs if start <= row < end]
                count = len(wanted) if head else end - start
                rows, into = slice(start, end), result[done : done + count]
                self._context.run(sequences[rows], positions[rows], inputs[rows], wanted, into)
                done += count
        else:
            self._context.run(sequences, positions, inputs, outputs, result)
        if self._shadowed:
            for start, end in _runs(sequences):
                owner = sequences[start]
                self._context.share(
                    owner, self._shadow(owner), positions[start], positions[end - 1] + 1
                )
        return result

    def trim(self, sequence: int, keep: int) -> None:
        """Drops positions from `keep` on. Recurrent state can only be kept or dropped whole."""
        self._check_sequences(sequence)
        if not self._context.remove(sequence, keep):
            raise InvalidRequestError(
                f"This model's state can't go back to position {keep}. Replay from the start."
            )
        if self._shadowed:
            self._context.remove(self._shadow(sequence), keep)

    def copy(self, source: int, target: int, length: int) -> None:
        """Lets an empty `target` share the first `length` positions, which takes no more cells."""
        self._check_sequences(source, target)
        if length > 0:
            self._context.share(source, target, 0, length)
            if self._shadowed:
                self._context.share(source, self._shadow(target), 0, length)

    def clear(self) -> None:
        self._context.clear()

    def close(self) -> None:
        self._context.close()
        self._model.close()

    def _shadow(self, sequence: int) -> int:
        return self._options.slots + sequence

    def _check_sequences(self, *sequences: int) -> None:
        if min(sequences) < 0 or max(sequences) >= self._options.slots:
            raise InvalidRequestError(f"This stage has sequences 0 to {self._options.slots - 1}.")

    def _check(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        inputs: NDArray[Any],
        outputs: Sequence[int],
    ) -> None:
        """Batches come from peers, and libllama would abort on these faults or misread them."""
        rows = len(sequences)
        shape = (rows, *self._row_shape)
        if not (0 < rows <= BATCH_ROWS and len(positions) == rows and inputs.shape == shape):
            raise InvalidRequestError(
                f"A batch needs 1 to {BATCH_ROWS} rows, each with a position and an input; got "
                f"{rows} rows, {len(positions)} positions and inputs of shape {inputs.shape}."
            )
        self._check_sequences(*sequences)
        if min(positions) < 0:
            raise InvalidRequestError("A batch's positions can't be negative.")
        if len(outputs) > OUTPUT_ROWS or any(a >= b for a, b in pairwise((-1, *outputs, rows))):
            raise InvalidRequestError(
                f"A batch's outputs must be at most {OUTPUT_ROWS} of its rows, in ascending order."
            )


def _runs(sequences: Sequence[int]) -> list[tuple[int, int]]:
    """Where each sequence's rows start and end."""
    edges = [0]
    for _, rows in groupby(sequences):
        edges.append(edges[-1] + len(list(rows)))
    return list(pairwise(edges))
