"""A model's cache and compute buffers, and running one batch through them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
from potluck.core.memory import OUTPUT_ROWS, cells_for
from potluck.core.shape import KvType
from potluck.engine.native.abi import LlamaBatch
from potluck.engine.native.backends import thread_pool
from potluck.engine.native.graph import GraphCutter, GraphHook, inbox_offsets
from potluck.engine.native.library import capture_log, llama
from potluck.engine.native.model import Model
from potluck.engine.native.state import CacheBuffers, Cells, LayerData

_KV_TYPES: dict[KvType, int] = {"f16": 1, "q4_0": 2, "q8_0": 8}
_FLASH_ATTENTION_ON = 1
_MTP = 1  # LLAMA_CONTEXT_TYPE_MTP.
_WINDOWS_AND_STATE = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY.
_CACHE_FULL, _BAD_BATCH, _NO_MEMORY = 1, -1, -2

Tensor = NDArray[Any]


class Context:
    """Runs batches of token ids through a whole model, or with a `cutter` through a part of one.

    A batch lives in arrays that are made once, so that filling it takes a few slice assignments
    whatever its size. (`llama_process`, the successor of `llama_decode`, takes three calls a row.)
    """

    FINAL = -1  # Stands for the state after the last layer.

    def __init__(
        self,
        model: Model,
        *,
        cells: int,
        kv_type: KvType,
        slots: int,
        threads: int,
        rows: int,
        pooled: bool = False,
        full_windows: bool = True,
        cutter: GraphCutter | None = None,
        hook: GraphHook | None = None,
        mtp: bool = False,
        other: "Context | None" = None,
        saves: bool = False,
    ) -> None:
        """One that is `pooled` gives a vector for each sequence. It takes the `cutter` over.
        Only one that `saves` can `save` and `load`."""
        c = self._c = llama()
        self.model = model
        params = c.llama_context_default_params()
        # libllama cuts a batch to the cells, and pooling aborts unless the slots divide a batch.
        params.n_ctx, params.n_seq_max = max(cells_for(cells), rows), slots
        params.n_batch = params.n_ubatch = rows
        params.n_outputs_max = rows if pooled else 1 if mtp else max(OUTPUT_ROWS, slots)
        params.ctx_type, params.ctx_other = _MTP if mtp else 0, other and other._handle
        params.n_outputs_max_per_seq = 1  # The hook is called this often for each graph.
        params.embeddings = pooled
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = _KV_TYPES[kv_type]
        params.kv_unified = params.no_perf = True
        params.swa_full = full_windows
        params.op_offload = model.device_map.uses_gpu
        if model.device_map.borrows_gpu:  # The probe's batch would go to the GPU, and so fail.
            params.flash_attn_type = _FLASH_ATTENTION_ON
        self._cutter, self._pool = cutter, ExitStack()
        if hook := cutter.hook if cutter else hook:
            params.samplers, params.n_samplers = addressof(hook.config), 1

        log = self._log = capture_log()
        self._cache_buffers = CacheBuffers()
        with self._cache_buffers.watching(model.device_map.cache_types if saves else ()):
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
        if cutter and cutter.error:
            self.close()
            raise cutter.error
        pool = self._pool.enter_context(thread_pool(threads, polls=model.device_map.alternates))
        c.llama_attach_threadpool(self._handle, pool, pool)
        self.cells, self.window_cells = cells, log.window_cells
        self.has_indexer = log.has_indexer  # Then libllama aborts on a copy of part of a sequence.
        self.buffers = log.buffers
        # An indexer's choice of cells may cross a cut, and then both stages must number them alike.
        crossing = [*cutter.received, *(layout for _, layout in cutter.sent)] if cutter else []
        self.shares_cell_numbers = any(dtype != np.float32 for dtype, _ in crossing)
        self._memory = c.llama_get_memory(self._handle)
        self.has_cache = bool(self._memory)

        self._vocabulary, self._vector_width = model.tokens, model.vector_width
        self._tokens = np.zeros(rows, np.int32)
        self._positions = np.zeros(4 * rows, np.int32)  # M-RoPE gives a picture's row four.
        self._sequences = np.zeros(rows, np.int32)
        self._sequence_counts = np.ones(rows, np.int32)
        self._sequence_lists = self._sequences.ctypes.data + 4 * np.arange(rows, dtype=np.uintp)
        self._wanted = np.full(rows, pooled, np.int8)
        self._tokens_address = self._tokens.ctypes.data
        self._batch = LlamaBatch(
            pos=self._positions.ctypes.data,
            n_seq_id=self._sequence_counts.ctypes.data,
            seq_id=self._sequence_lists.ctypes.data,
            logits=self._wanted.ctypes.data,
        )

    def run(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        tokens: Sequence[int],
        received: Sequence[Tensor],
        outputs: Sequence[int] | None,
        embeddings: Tensor | None = None,
    ) -> list[Tensor]:
        """Gives the logits of the rows in `outputs`, or with None what crosses the next cut.

        With `embeddings` the tokens are ignored, and `positions` has each of M-RoPE's in turn.
        """
        self._wanted[: len(tokens)] = 0
        for row in outputs or ():
            self._wanted[row] = 1
        if cutter := self._cutter:
            offsets = inbox_offsets(tensor.nbytes for tensor in received)
            if offsets[-1] > len(cutter.inbox):
                cutter.grow_inbox(offsets[-1])
            for tensor, offset in zip(received, offsets, strict=False):
                cutter.inbox[offset : offset + tensor.nbytes] = tensor.ravel().view(np.uint8)
        self._decode(sequences, positions, tokens, embeddings)
        if cutter:
            _check_received(cutter, len(tokens), received)
        if outputs is not None:
            return [self._logits(len(outputs))]
        assert cutter is not None
        sent = []
        for address, (dtype, shape) in cutter.sent:
            sent.append(tensor := np.empty(shape, dtype))
            self._c.ggml_backend_tensor_get(address, tensor.ctypes.data, 0, tensor.nbytes)
        return sent

    def pool(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        tokens: Sequence[int],
        embeddings: Tensor | None = None,
        *,
        scores: bool = False,
    ) -> NDArray[np.float32]:
        """A vector for each sequence. They are numbered from 0, in the order of their rows.

        A model that `scores` has a number for each label, and only the first is given.
        """
        self._decode(sequences, positions, tokens, embeddings)
        vectors = np.empty((sequences[-1] + 1, 1 if scores else self._vector_width), np.float32)
        for sequence, vector in enumerate(vectors):
            source = self._c.llama_get_embeddings_seq(self._handle, sequence)
            if not source:
                raise BadModelError("libllama gives no vector for this model. Choose another.")
            memmove(vector.ctypes.data, source, vector.nbytes)
        return vectors

    @contextmanager
    def attending(self, *, causally: bool) -> Iterator[None]:
        """Some models let a picture's rows attend to those after them."""
        self._c.llama_set_causal_attn(self._open(), causally)
        try:
            yield
        finally:
            self._c.llama_set_causal_attn(self._open(), True)

    def keep_states(self, layers: Iterable[int]) -> None:
        """From now on, each batch leaves every row's input to these layers for `states`."""
        for layer in layers:
            if layer == self.FINAL:
                self._c.llama_set_embeddings_nextn(self._open(), True, False)
            else:
                self._c.llama_set_embeddings_layer_inp(self._open(), layer, True)

    def states(self, layer: int, rows: int) -> NDArray[np.float32]:
        c, handle = self._c, self._open()
        if layer == self.FINAL:
            source, width = c.llama_get_embeddings_nextn(handle), self._vector_width
        else:
            source, width = c.llama_get_embeddings_layer_inp(handle, layer), self.model.width
        states = np.empty((rows, width), np.float32)
        memmove(states.ctypes.data, source, states.nbytes)
        return states

    def _logits(self, rows: int) -> NDArray[np.float32]:
        logits = np.empty((rows, self._vocabulary), np.float32)
        if rows:
            memmove(logits.ctypes.data, self._c.llama_get_logits(self._handle), logits.nbytes)
        return logits

    def remove(self, sequence: int, start: int, end: int = -1) -> bool:
        """Drops positions from `start` to `end`, or to the last. False if the cache can't."""
        self._open()
        return bool(self._c.llama_memory_seq_rm(self._memory, sequence, start, end))

    def share(self, source: int, target: int, start: int, end: int) -> None:
        """An `end` of -1 means all that there is."""
        self._open()
        self._c.llama_memory_seq_cp(self._memory, source, target, start, end)

    def unshare_window(self, sequence: int) -> None:
        """Gives a sequence a copy of its window, in place of the cells that it has there."""
        c, handle, part = self._c, self._open(), _WINDOWS_AND_STATE
        # Other stages' layers count towards the size, but their pages are never touched.
        state = np.empty(c.llama_state_seq_get_size_ext(handle, sequence, part), np.uint8)
        for move in (c.llama_state_seq_get_data_ext, c.llama_state_seq_set_data_ext):
            if not move(handle, state.ctypes.data, len(state), sequence, part):
                raise UnavailableError(f"libllama can't copy a cache ({self._log.problems()}).")

    def save(self, sequence: int) -> tuple[Cells, dict[int, LayerData]]:
        """Of a sliding layer, it has only the window."""
        return self._cache_buffers.save(self._open(), sequence)

    def load(self, sequence: int, cells: Cells) -> dict[int, LayerData]:
        return self._cache_buffers.load(self._open(), sequence, cells)

    def finish_copies(self, sequence: int) -> None:
        """libllama makes the copies that it has put off only when it starts a batch. This runs one
        of a single meaningless row, so the sequence given must be dropped afterwards."""
        if self._cutter:
            self._cutter.inbox[:] = 0
        self._wanted[0] = 0
        position = self._c.llama_memory_seq_pos_max(self._memory, sequence) + 1
        with suppress(ContextExceededError):  # The copies are made before it looks for a cell.
            self._decode([sequence], [position], [0])

    def clear(self) -> None:
        """The cells are only marked as free, as in a trim."""
        self._open()
        self._c.llama_memory_clear(self._memory, False)

    def close(self) -> None:
        handle, cutter = self._handle, self._cutter
        self._handle = self._cutter = None
        if handle:
            self._c.llama_free(handle)
        self._pool.close()
        if cutter:
            cutter.close()

    def _decode(
        self,
        sequences: Sequence[int],
        positions: Sequence[int],
        tokens: Sequence[int],
        embeddings: Tensor | None = None,
    ) -> None:
        c, handle, rows = self._c, self._open(), len(tokens)
        self._batch.n_tokens = rows
        if embeddings is None:
            self._tokens[:rows] = tokens
            self._batch.token, self._batch.embd = self._tokens_address, None
        else:
            embeddings = np.ascontiguousarray(embeddings, np.float32)
            if embeddings.size != rows * self.model.input_width:
                raise InvalidRequestError(f"A row needs {self.model.input_width} numbers.")
            self._batch.token, self._batch.embd = None, embeddings.ctypes.data
        self._sequences[:rows] = sequences
        self._positions[: len(positions)] = positions
        self._log.clear()
        status = c.llama_decode(handle, self._batch)
        if self._cutter and self._cutter.error:
            raise self._cutter.error
        if status:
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


def _check_received(cutter: GraphCutter, rows: int, received: Sequence[Tensor]) -> None:
    """Only the graph that has just run says what it took, so this comes after the batch."""
    if cutter.rows != rows:
        raise BadModelError(
            f"libllama divided a batch of {rows} rows, which a split model can't follow. Run this "
            "model whole on a device that it fits."
        )
    found = [(tensor.dtype, tensor.shape) for tensor in received]
    if cutter.received and found != cutter.received:
        ours, theirs = (
            ", ".join(f"{dtype} of shape {shape}" for dtype, shape in each) or "nothing"
            for each in (cutter.received, found)
        )
        raise InvalidRequestError(
            f"This stage takes {ours}, and was sent {theirs}. Run the same version of Potluck on "
            "every member, or cut the model elsewhere with --split."
        )
