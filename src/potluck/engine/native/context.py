"""A model's cache and compute buffers, and running one batch through them.

A batch lives in arrays that are made once, so that filling it takes a few slice assignments
whatever its size. (`llama_process`, the successor of `llama_decode`, takes three calls a row.)
"""

from collections.abc import Sequence
from ctypes import addressof, memmove
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import (
    BadModelError,
    ContextExceededError,
    DoesNotFitError,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.core.memory import OUTPUT_ROWS
from potluck.core.shape import KvType
from potluck.engine.native.abi import Batch
from potluck.engine.native.library import llama
from potluck.engine.native.log import listen
from potluck.engine.native.model import Model
from potluck.engine.native.tap import Tap

_KV_TYPES: dict[KvType, int] = {"f16": 1, "q4_0": 2, "q8_0": 8}
_CACHE_FULL, _BAD_BATCH, _NO_MEMORY = 1, -1, -2


class Context:
    """Takes token ids or hidden states; a head gives logits, any other its last layer's output.

    A head that is `pooled` gives a vector for each sequence instead.
    """

    def __init__(
        self,
        model: Model,
        *,
        cells: int,
        kv_type: KvType,
        slots: int,
        threads: int,
        takes_tokens: bool,
        head: bool,
        pooled: bool,
        rows: int,
    ) -> None:
        c = self._c = llama()
        params = c.llama_context_default_params()
        # libllama cuts a batch to the cells, and pooling aborts unless the slots divide a batch.
        params.n_ctx, params.n_seq_max = max(cells, rows) if pooled else cells, slots
        params.n_batch = params.n_ubatch = rows
        params.n_outputs_max = max(OUTPUT_ROWS, slots) if head and not pooled else rows
        params.embeddings = pooled
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = _KV_TYPES[kv_type]
        params.kv_unified = params.swa_full = params.no_perf = True
        params.op_offload = model.uses_gpu
        self._tap = None if head else Tap(f"l_out-{model.layers - 1}")
        if self._tap:
            params.samplers, params.n_samplers = addressof(self._tap.config), 1

        log = self._log = listen()
        self._handle: int | None = c.llama_init_from_model(model.handle, params)
        if not self._handle:
            self.close()
            if log.out_of_memory:
                raise DoesNotFitError(
                    f"There is no room for a context of {cells} tokens ({log.problems()}). "
                    "Load the model with a smaller --context."
                )
            step = "Choose another model" if kv_type == "f16" else "Try an f16 cache"
            raise BadModelError(f"libllama can't run this model ({log.problems()}). {step}.")
        self.buffers = log.buffers
        self._memory = c.llama_get_memory(self._handle)

        self._vector_width = model.vector_width
        self._axes = 4 if model.multi_axis_rope and not takes_tokens else 1
        self._inputs: NDArray[Any] = (
            np.zeros(rows, np.int32) if takes_tokens else np.zeros((rows, model.width), np.float32)
        )
        self._positions = np.zeros(self._axes * rows, np.int32)
        self._sequences = np.zeros(rows, np.int32)
        self._sequence_counts = np.ones(rows, np.int32)
        self._sequence_lists = self._sequences.ctypes.data + 4 * np.arange(rows, dtype=np.uintp)
        self._wanted = np.ones(rows, np.int8)
        self._batch = Batch(
            pos=self._positions.ctypes.data,
            n_seq_id=self._sequence_counts.ctypes.data,
            seq_id=self._sequence_lists.ctypes.data,
            logits=self._wanted.ctypes.data,
        )
        setattr(self._batch, "token" if takes_tokens else "embd", self._inputs.ctypes.data)

    def run(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        inputs: NDArray[Any],
        outputs: Sequence[int],
        into: NDArray[np.float32],
    ) -> None:
        """Fills `into`, which is contiguous and of exactly the result's shape."""
        if not self._tap:
            self._wanted[: len(inputs)] = 0
            for row in outputs:
                self._wanted[row] = 1
        self._decode(sequences, positions, inputs)
        if self._tap:
            self._tap.read(into)
        elif len(outputs):
            memmove(into.ctypes.data, self._c.llama_get_logits(self._handle), into.nbytes)

    def pool(
        self, sequences: Sequence[int], positions: Sequence[int], tokens: NDArray[np.int32]
    ) -> NDArray[np.float32]:
        """A vector for each sequence. They are numbered from 0, in the order of their rows."""
        self._decode(sequences, positions, tokens)
        vectors = np.empty((sequences[-1] + 1, self._vector_width), np.float32)
        for sequence, vector in enumerate(vectors):
            source = self._c.llama_get_embeddings_seq(self._handle, sequence)
            if not source:
                raise BadModelError("libllama gives no vector for this model. Choose another.")
            memmove(vector.ctypes.data, source, vector.nbytes)
        return vectors

    def remove(self, sequence: int, start: int) -> bool:
        """Drops positions from `start` on. False if the cache can't."""
        self._open()
        return bool(self._c.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def share(self, source: int, target: int, start: int, end: int) -> None:
        self._open()
        self._c.llama_memory_seq_cp(self._memory, source, target, start, end)

    def clear(self) -> None:
        """The cells are only marked as free, as in a trim."""
        self._open()
        self._c.llama_memory_clear(self._memory, False)

    def close(self) -> None:
        handle, tap = self._handle, self._tap
        self._handle = self._tap = None
        if handle:
            self._c.llama_free(handle)
        if tap:
            tap.close()

    def _decode(
        self, sequences: Sequence[int], positions: Sequence[int], inputs: NDArray[Any]
    ) -> None:
        c, handle, rows = self._c, self._open(), len(inputs)
        self._batch.n_tokens = rows
        self._inputs[:rows] = inputs
        self._sequences[:rows] = sequences
        self._positions[:rows] = positions
        if self._axes > 1:  # Text has its position on three axes and 0 on the fourth.
            by_axis = self._positions[: 4 * rows].reshape(4, rows)
            by_axis[1:3], by_axis[3] = by_axis[0], 0
        self._log.clear()
        if status := c.llama_decode(handle, self._batch):
            raise self._failure(status)
        c.llama_synchronize(handle)

    def _open(self) -> int:
        if not self._handle:
            raise UnavailableError("The model was unloaded. Load it again.")
        return self._handle

    def _failure(self, status: int) -> PotluckError:
        why = self._log.problems()
        if status == _CACHE_FULL:
            return ContextExceededError("The cache is full. Load the model with more --context.")
        if status == _BAD_BATCH:
            return InvalidRequestError(f"libllama refused a batch ({why}).")
        if status == _NO_MEMORY:
            return DoesNotFitError(f"A batch ran out of memory ({why}). Lower --context.")
        return UnavailableError(f"The device failed on a batch ({why}). Run `potluck doctor`.")
