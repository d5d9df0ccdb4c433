"""A GGUF file loaded by libllama: its weights on their devices, and its tokenizer."""

import ctypes
import os
import re
import threading
import unicodedata
from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np

from potluck.core.errors import BadModelError, DoesNotFitError, UnavailableError
from potluck.core.hardware import CPU
from potluck.core.shape import EMBEDDING_MATRIX, EXPERTS, Cut, ModelFile
from potluck.engine.native import abi
from potluck.engine.native.backends import device_handle, started
from potluck.engine.native.library import capture_log
from potluck.engine.native.virtual import AbsentDevice, StageDevices
from potluck.engine.native.weights import WeightLoader
from potluck.engine.partition import weight_layer

_LOAD_MODE_NONE = 0  # With mmap, repacked weights would be resident twice.
_LAZY_MODE_OFF = 0
_NO_TOKENIZER, _WORDPIECE = 0, 3
_HANGUL = re.compile("[\uac00-\ud7a3]+")


class DeviceMap:
    """Which device libllama gives each layer, and which memory each weight.

    `shares` lists the devices, each with its number of layers. The first of `overrides` whose
    pattern is found in a weight's name takes that weight from its layer's device.
    """

    def __init__(self) -> None:
        self.shares: list[tuple[int, int]] = []
        self.overrides: list[tuple[str, int]] = []
        self.real: list[int] = []  # The devices that hold weights.
        self.virtual: StageDevices | None = None
        self.on_devices = True  # Otherwise every layer stays with the CPU.
        self.borrows_gpu = False
        self.pins = True
        self.uses_gpu = False
        self.alternates = False  # The CPU and a GPU take turns in every layer, for its experts.
        self.looks_up = True  # Whether anything will ask for a row of the embedding matrix.
        self.loads_mtp = False  # Whether the layers for multi-token prediction are loaded too.
        self.allocates = True  # Otherwise libllama only works out the sizes, and reads nothing.

    @classmethod
    def nowhere(cls, absent: AbsentDevice) -> "DeviceMap":
        """For a dry run."""
        device_map = cls()
        device_map.shares, device_map.overrides = [(absent.handle, 1)], [(".", absent.buffer_type)]
        return device_map

    @classmethod
    def of_stage(
        cls,
        cut: Cut | None,
        device: str,
        prompt_gpu: str | None,
        *,
        experts_in_ram: range = range(0),
        mtp: bool = False,
        looks_up: bool = False,
    ) -> "DeviceMap":
        """Without a `cut` it is the whole model, which needs no virtual device."""
        device_map, ram = cls(), started().ggml_backend_cpu_buffer_type()
        device_map.loads_mtp, device_map.alternates = mtp, bool(experts_in_ram)
        experts = [(rf"^blk\.({_any_of(experts_in_ram)}){EXPERTS}", ram)] if experts_in_ram else []
        gpu = prompt_gpu if device == CPU else device
        gpus = [device_handle(gpu)] if gpu else []
        device_map.real, device_map.uses_gpu = [device_handle(CPU), *gpus], bool(gpus)
        device_map.borrows_gpu = device == CPU and bool(gpus)
        if cut is None:
            device_map.shares, device_map.on_devices = [(each, 1) for each in gpus], device != CPU
            device_map.overrides = experts
            return device_map
        device_map.looks_up, end = looks_up, cut.blocks if mtp else cut.end
        virtual = device_map.virtual = StageDevices(cut.first, end, cut.blocks, device, gpu)
        device_map.shares = virtual.shares
        device_map.pins = bool(virtual.pinned and (experts_in_ram or device == CPU))
        others = [*cut.others, *[EMBEDDING_MATRIX] * looks_up]
        own = "|".join([rf"blk\.({_any_of(range(cut.first, end))})\..*", *map(re.escape, others)])
        device_map.overrides = [(f"^(?!({own})$)", virtual.absent.buffer_type)]
        device_map.overrides += [(".", ram)] if device == CPU else experts
        device_map.overrides += [  # These would go with their own layers, which are absent.
            (f"^{re.escape(name)}$", virtual.stand_in.buffer_type)
            for name in cut.others
            if weight_layer(name) is not None
        ]
        return device_map

    @property
    def cache_types(self) -> list[int]:
        """The kinds of memory in which libllama may put a layer's cache."""
        c = started()
        kinds = [c.ggml_backend_dev_buffer_type(handle) for handle, _ in self.shares]
        return [c.ggml_backend_cpu_buffer_type(), *kinds]

    def apply(self, params: abi.ModelParams) -> None:
        """The arrays are kept here, for as long as the model."""
        # Always a list, if an empty one: without it libllama takes every GPU.
        handles = [handle for handle, _ in self.shares]
        self._devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
        # Each boundary lies half a layer early, so that rounding can't move a layer across it.
        edges = [max(0, edge - 0.5) for edge in accumulate(count for _, count in self.shares)]
        edges[-1:] = [edge + 0.5 for edge in edges[-1:]]
        self._split = (ctypes.c_float * 16)(*(b - a for a, b in pairwise([0, *edges])))
        self._overrides = (abi.BufferOverride * (len(self.overrides) + 1))(
            *(abi.BufferOverride(pattern.encode(), kind) for pattern, kind in self.overrides)
        )
        params.devices = ctypes.addressof(self._devices)
        params.tensor_split = ctypes.addressof(self._split)
        params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        params.n_gpu_layers = -1 if self.on_devices else 0
        params.use_extra_bufts = not self.borrows_gpu  # A GPU can't borrow repacked weights.
        params.no_host = not self.pins
        params.no_alloc = not self.allocates
        params.load_mtp = self.loads_mtp


def _any_of(layers: range) -> str:
    return "|".join(map(str, layers))


class Model:
    """An open model. Any thread may tokenize, even while another computes or closes it."""

    def __init__(
        self,
        file: ModelFile,
        device_map: DeviceMap,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        c = self._c = started()
        self.device_map = device_map
        self.handle: int | None = None
        self._lock = threading.Lock()
        params = c.llama_model_default_params()
        params.load_mode, params.lazy_mode = _LOAD_MODE_NONE, _LAZY_MODE_OFF
        self.device_map.apply(params)
        try:
            self._load(file, params, progress or (lambda *_: None))
        except BaseException:
            self.close()
            raise

        self._vocabulary = c.llama_model_get_vocab(self.handle)
        self.tokens: int = c.llama_vocab_n_tokens(self._vocabulary)
        self.has_tokenizer: bool = c.llama_vocab_type(self._vocabulary) != _NO_TOKENIZER
        self.added_bos: int | None = None
        if self.has_tokenizer and c.llama_vocab_get_add_bos(self._vocabulary):
            self.added_bos = c.llama_vocab_bos(self._vocabulary)
        strip = self._key("normalizer.strip_accents") or self._key("normalizer.lowercase")
        self._decomposes = c.llama_vocab_type(self._vocabulary) == _WORDPIECE and strip != b"false"

        self.width: int = c.llama_model_n_embd(self.handle)
        self.input_width: int = c.llama_model_n_embd_inp(self.handle)
        self.vector_width: int = c.llama_model_n_embd_out(self.handle)
        self.layers: int = c.llama_model_n_layer(self.handle)
        self.blocks: int = self.layers + c.llama_model_n_layer_nextn(self.handle)
        self.window: int = c.llama_model_n_swa(self.handle)
        self.diffuses: bool = c.llama_model_is_diffusion(self.handle)
        self.has_encoder: bool = c.llama_model_has_encoder(self.handle)

    def _load(
        self, file: ModelFile, params: abi.ModelParams, progress: Callable[[int, int], None]
    ) -> None:
        loader = WeightLoader(file.locations, looks_up=self.device_map.looks_up)
        fractions: list[float] = []  # One comes before each tensor that libllama reads, and then 1.

        def report(fraction: float, _user: int | None) -> bool:
            fractions.append(fraction)
            return True

        params.progress_callback = abi.ProgressCallback(report)
        log = capture_log()
        with loader.intercepting(self.device_map.real):
            self.handle = self._c.llama_model_load_from_file(os.fsencode(file.path), params)
        self.buffers = log.buffers
        if not self.handle and log.out_of_memory:
            raise DoesNotFitError(
                f"There is no room for the weights ({log.problems()}). Close other programs, "
                "or lower this node's --memory."
            )
        if not self.handle:
            raise BadModelError(
                f"libllama can't load this model ({log.problems()}). Fetch the model again, or "
                "choose another."
            )
        if sum(fraction < 1 for fraction in fractions) > loader.tiny_tensors:
            raise BadModelError(
                "libllama wants weights that this stage wasn't given, or keeps them in a kind of "
                "memory that Potluck can't fill. Try another --device, or another model."
            )
        loader.fill(progress)

    def tokenize(self, text: bytes, add_special: bool, controls: bool) -> list[int]:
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
                    self._open(), text, len(text), tokens.ctypes.data, room, add_special, controls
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

    def fill_in_tokens(self) -> list[int]:
        """Those before the prefix, the suffix and the middle. One that it lacks is negative."""
        c = self._c
        asked = (c.llama_vocab_fim_pre, c.llama_vocab_fim_suf, c.llama_vocab_fim_mid)
        return [ask(self._open()) for ask in asked]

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
