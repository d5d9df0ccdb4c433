"""A run of layers kept hot on one device, with their cache.

Invariants:
- One thread drives a stage. Only `vocabulary.tokenize` may be called from another.
- Results come in the order of the rows given. libllama regroups a recurrent model's rows, so
  there it gets one sequence at a time.
- A position stays cached until it is trimmed. Even in a full-size cache, libllama reuses a cell
  that has slid out of its window, and a later trim or copy would then be silently wrong. It
  spares cells that two sequences share, so each sequence has a shadow that shares all of its own.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from potluck.core.errors import BadModelError, DiskError, InvalidRequestError
from potluck.core.hardware import CPU
from potluck.core.memory import BATCH_ROWS, OUTPUT_ROWS
from potluck.core.shape import KvType
from potluck.engine import native

# JOINED: Text to token ids and back, by the model's own tokenizer.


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


# JOINED: The token table, read from disk a row at a time so that it is never resident.


class EmbeddingRows:
    """`count` rows of `width` numbers, stored as `ggml_type` from `offset` of a file."""

    def __init__(
        self, path: Path, offset: int, ggml_type: int, width: int, count: int, scale: float = 1.0
    ) -> None:
        row_bytes = native.readable_row_bytes(ggml_type, width)
        if row_bytes is None:
            raise BadModelError(
                f"The token table in {path} has rows of {width} numbers of ggml type {ggml_type}, "
                "which can't be read. Choose another quantisation."
            )
        self._path, self._offset, self._row_bytes = path, offset, row_bytes
        self._type, self._width, self._count = ggml_type, width, count
        self._scale = np.float32(scale)
        self.rows([0, count - 1])  # A missing or short file fails now, not in the first request.

    def rows(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """What ggml's get_rows and then its scale would give, bit for bit."""
        blocks = []
        try:
            with self._path.open("rb", buffering=0) as file:
                for token in tokens:
                    if not 0 <= token < self._count:
                        raise InvalidRequestError(
                            f"Token {token} is not in 0 to {self._count - 1}."
                        )
                    file.seek(self._offset + int(token) * self._row_bytes)
                    blocks.append(file.read(self._row_bytes))
        except OSError as error:
            raise DiskError(
                f"{self._path} can't be read ({error}). Load the model again."
            ) from error
        data = b"".join(blocks)
        if len(data) != len(tokens) * self._row_bytes:
            raise BadModelError(f"{self._path} is truncated. Fetch the model again.")
        rows = native.dequantise_rows(data, self._type, self._width)
        if self._scale != 1:
            rows *= self._scale
        return rows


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
