"""A GGUF file loaded by libllama: its weights on their devices, and its tokenizer."""

import ctypes
import os
import re
import threading
import unicodedata
from collections.abc import Callable, Sequence
from ctypes import addressof, c_void_p, memmove
from pathlib import Path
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
from potluck.core.hardware import CPU
from potluck.core.memory import OUTPUT_ROWS
from potluck.core.shape import KvType
from potluck.engine.native.abi import (
    BufferOverride,
    ChainParams,
    LlamaBatch,
    ProgressCallback,
    SamplerApply,
    SamplerConfig,
    SamplerInit,
    SamplerInterface,
)
from potluck.engine.native.backends import device_handle, started
from potluck.engine.native.library import capture_log, llama

_LOAD_MODE_NONE = 0  # With mmap, repacked weights would be resident twice.
_LAZY_MODE_OFF = 0
_NO_TOKENIZER, _WORDPIECE = 0, 3
_HANGUL = re.compile("[\uac00-\ud7a3]+")
_MULTI_AXIS_ROPES = (8, 40)
_EXPERTS = rb"\.ffn_(up|down|gate|gate_up)_(ch)?exps"


class Model:
    """Any thread may tokenize, even while another computes or closes the model."""

    def __init__(
        self,
        path: Path,
        *,
        vocabulary_only: bool = False,
        device: str = CPU,
        experts_in_ram: bool = False,
        prompt_gpu: str | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        c = self._c = llama() if vocabulary_only else started()
        params = c.llama_model_default_params()
        params.vocab_only = vocabulary_only
        params.load_mode, params.lazy_mode = _LOAD_MODE_NONE, _LAZY_MODE_OFF

        # Always a list, if an empty one: without it libllama takes every GPU.
        gpu = prompt_gpu if device == CPU else device
        self._devices = (ctypes.c_void_p * 2)(device_handle(gpu) if gpu else None, None)
        params.devices = ctypes.addressof(self._devices)
        params.n_gpu_layers = 0 if device == CPU else -1
        # A GPU can't borrow weights that were repacked for the CPU.
        params.use_extra_bufts = not (device == CPU and prompt_gpu)
        self._overrides = (BufferOverride * 2)()
        if experts_in_ram:
            self._overrides[0] = BufferOverride(_EXPERTS, c.ggml_backend_cpu_buffer_type())
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)

        interruptions: list[BaseException] = []

        def report(fraction: float, _user: int | None) -> bool:
            try:
                if progress:
                    progress(fraction)
            except BaseException as error:  # It can't pass through C, so it is raised after.
                interruptions.append(error)
            return not interruptions

        params.progress_callback = ProgressCallback(report)
        log = capture_log()
        self.handle: int | None = c.llama_model_load_from_file(os.fsencode(path), params)
        if interruptions:
            c.llama_model_free(self.handle)
            raise interruptions[0]
        if not self.handle and log.out_of_memory:
            raise DoesNotFitError(
                f"{device} has no room for the weights ({log.problems()}). Close other programs, "
                "or lower this node's --memory."
            )
        if not self.handle:
            raise BadModelError(
                f"libllama can't load {path} ({log.problems()}). Fetch the model again, or "
                "choose another."
            )

        self._lock = threading.Lock()
        self._vocabulary = c.llama_model_get_vocab(self.handle)
        self.buffers = log.buffers
        self.uses_gpu = gpu is not None
        self.tokens: int = c.llama_vocab_n_tokens(self._vocabulary)
        self.has_tokenizer: bool = c.llama_vocab_type(self._vocabulary) != _NO_TOKENIZER
        self.added_bos: int | None = None
        if self.has_tokenizer and c.llama_vocab_get_add_bos(self._vocabulary):
            self.added_bos = c.llama_vocab_bos(self._vocabulary)
        strip = self._key("normalizer.strip_accents") or self._key("normalizer.lowercase")
        self._decomposes = c.llama_vocab_type(self._vocabulary) == _WORDPIECE and strip != b"false"

    @property
    def width(self) -> int:
        return int(self._c.llama_model_n_embd_inp(self.handle))

    @property
    def vector_width(self) -> int:
        return int(self._c.llama_model_n_embd_out(self.handle))

    @property
    def layers(self) -> int:
        return int(self._c.llama_model_n_layer(self.handle))

    @property
    def recurrent(self) -> bool:
        c = self._c
        return bool(c.llama_model_is_recurrent(self.handle) or c.llama_model_is_hybrid(self.handle))

    @property
    def sliding(self) -> bool:
        return bool(self._c.llama_model_n_swa(self.handle))

    @property
    def multi_axis_rope(self) -> bool:
        return self._c.llama_model_rope_type(self.handle) in _MULTI_AXIS_ROPES

    def tokenize(self, text: bytes, add_special: bool) -> list[int]:
        """`text` must be valid UTF-8, or libllama may abort."""
        if self._decomposes:  # libllama would keep only the first letter of each syllable.
            text = _HANGUL.sub(
                lambda run: unicodedata.normalize("NFD", run[0]), text.decode()
            ).encode()
        room = len(text) + 8
        with self._lock:
            while True:
                tokens = np.empty(room, np.int32)
                count = self._c.llama_tokenize(
                    self._open(), text, len(text), tokens.ctypes.data, room, add_special, True
                )
                if count >= 0:
                    found: list[int] = tokens[:count].tolist()
                    return found
                room = -count

    def piece(self, token: int, *, named: bool = False) -> bytes:
        """A control token gives its name if `named`, and otherwise nothing."""
        room = 64
        while True:
            text = ctypes.create_string_buffer(room)
            length = self._c.llama_token_to_piece(self._open(), token, text, room, 0, named)
            if length >= 0:
                return text.raw[:length]
            room = -length

    def is_end(self, token: int) -> bool:
        return bool(self._c.llama_vocab_is_eog(self._open(), token))

    def close(self) -> None:
        with self._lock:
            handle, self.handle = self.handle, None
            if handle:
                self._c.llama_model_free(handle)

    def _key(self, name: str) -> bytes:
        """The start of one of the tokenizer's settings, as text. Empty if it isn't there."""
        text = ctypes.create_string_buffer(16)
        key = f"tokenizer.ggml.{name}".encode()
        self._c.llama_model_meta_val_str(self.handle, key, text, len(text))
        return text.value

    def _open(self) -> int:
        if not self.handle:
            raise UnavailableError("The model was unloaded. Load it again.")
        return int(self._vocabulary)


# JOINED: Reading one tensor out of libllama's graph, with no Python between the graph's nodes.
# JOINED: libllama's evaluation callback fires for every node of every batch. A back-end sampler is instead
# JOINED: shown the graph once, when it is built and before its memory is laid out. This one samples nothing:
# JOINED: it marks the tensor as an output, so that nothing overwrites or fuses it, and remembers it. The
# JOINED: graph built last is the one that runs, so the tensor remembered last is the one to read.

_UNUSED_SEQUENCE = 255  # libllama's last.


class TensorTap:
    def __init__(self, tensor_name: str) -> None:
        c = self._c = llama()
        self._name = tensor_name.encode()
        self._tensor: int | None = None
        self._interface = SamplerInterface(
            backend_init=SamplerInit(lambda *_: True), backend_apply=SamplerApply(self._mark)
        )
        self._chain = c.llama_sampler_chain_init(ChainParams(True))
        sampler = c.llama_sampler_init(addressof(self._interface), None)
        c.llama_sampler_chain_add(self._chain, sampler)
        self.config = SamplerConfig(_UNUSED_SEQUENCE, self._chain)

    def read(self, into: NDArray[np.float32]) -> None:
        if not self._tensor or self._c.ggml_nbytes(self._tensor) != into.nbytes:
            raise BadModelError(
                "This model's layers don't give one hidden state for each token, so it can't be "
                "split. Run it on one device."
            )
        self._c.ggml_backend_tensor_get(self._tensor, into.ctypes.data, 0, into.nbytes)

    def close(self) -> None:
        self._c.llama_sampler_free(self._chain)

    def _mark(self, _sampler: int, _arena: int, graph: int, data: int) -> None:
        self._tensor = self._c.ggml_graph_get_tensor(graph, self._name)
        if self._tensor:
            self._c.ggml_set_output(self._tensor)
            # Dropping the logits, the data's first field, keeps sampling's nodes out of the graph.
            c_void_p.from_address(data).value = None


# JOINED: A model's cache and compute buffers, and running one batch through them.
# JOINED: A batch lives in arrays that are made once, so that filling it takes a few slice assignments
# JOINED: whatever its size. (`llama_process`, the successor of `llama_decode`, takes three calls a row.)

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
        self._tap = None if head else TensorTap(f"l_out-{model.layers - 1}")
        if self._tap:
            params.samplers, params.n_samplers = addressof(self._tap.config), 1

        log = self._log = capture_log()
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
        self._batch = LlamaBatch(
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
