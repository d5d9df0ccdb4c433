"""A GGUF file loaded by libllama: its weights on their devices, and its tokenizer."""

import ctypes
import os
import re
import threading
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from potluck.core.errors import BadModelError, DoesNotFitError, UnavailableError
from potluck.core.hardware import CPU
from potluck.engine.native.abi import BufferOverride, ProgressCallback
from potluck.engine.native.backends import device_handle, started
from potluck.engine.native.library import llama
from potluck.engine.native.log import listen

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
        log = listen()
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
