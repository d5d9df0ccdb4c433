"""A model on stock libllama, through llama-cpp-python's low-level API and nothing of Potluck's."""

import ctypes
import logging
import os
import re
import time
from pathlib import Path

import llama_cpp as c
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

BATCH_ROWS = 2048
_POINTER = ctypes.c_void_p

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)


class ContextSettings(Struct, frozen=True):
    """The options of a libllama context that baselines are tuned over."""

    flash_attention: bool = True
    batch_rows: int = 512
    unified_cache: bool = True


def ggml(library, name, result, *arguments):
    """A function of ggml's, which the binding doesn't declare."""
    folder = Path(c.__file__).parent / "lib"
    paths = [*folder.glob(f"libggml-{library}.so"), *folder.glob(f"libggml-{library}.dylib")]
    if not paths:
        raise SystemExit(
            f"This libllama lacks ggml-{library}. Build it with CMAKE_ARGS=-DGGML_RPC=ON."
        )
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL(paths[0])))


def first_device(backend):
    get = ggml("base", "ggml_backend_reg_dev_get", _POINTER, _POINTER, ctypes.c_size_t)
    return get(backend, 0)


def rpc_device(endpoint):
    add = ggml("rpc", "ggml_backend_rpc_add_server", _POINTER, ctypes.c_char_p)
    server = add(endpoint.encode())
    assert server, f"No RPC server is at {endpoint}."
    return first_device(server)


def serve_rpc(endpoint, threads):
    """What llama.cpp's rpc-server does, for the CPU. Never returns."""
    cpu = _POINTER(first_device(ggml("cpu", "ggml_backend_cpu_reg", _POINTER)()))
    text, size = ctypes.c_char_p, ctypes.c_size_t
    serve = ggml("rpc", "ggml_backend_rpc_start_server", None, text, text, size, size, _POINTER)
    serve(endpoint.encode(), None, threads, 1, ctypes.addressof(cpu))
    raise SystemExit(f"Could not serve RPC at {endpoint}.")


class Model:
    """A loaded model and its tokenizer."""

    def __init__(self, path, workers=None, gpu_layers=0, mapped=False, vocabulary_only=False):
        """`workers` maps RPC endpoints to their numbers of layers; the rest stay here."""
        library = c.llama_cpp._lib
        if not library.ggml_backend_reg_count():  # A portable engine's are separate files.
            library.ggml_backend_load_all_from_path(os.fsencode(Path(library._name).parent))
        params = c.llama_model_default_params()
        params.vocab_only = vocabulary_only
        # Repacked weights are a copy in RAM, which a model that pages from disk has no room for.
        params.use_extra_bufts = not mapped
        params.load_mode = c.LLAMA_LOAD_MODE_MMAP if mapped else c.LLAMA_LOAD_MODE_NONE
        if gpu_layers:
            params.n_gpu_layers, params.split_mode = gpu_layers, c.LLAMA_SPLIT_MODE_NONE
        else:
            handles = [rpc_device(endpoint) for endpoint in workers or ()]
            self._devices = (_POINTER * (len(handles) + 1))(*handles)
            params.devices, params.n_gpu_layers = ctypes.addressof(self._devices), 0
        if workers:
            # libllama counts the output as one more layer of the last device. Its weights are
            # kept here instead, so that hidden states cross the network and logits don't.
            shares = list(workers.values())
            shares[-1] += 1
            params.n_gpu_layers = sum(shares)
            shares[0] -= 0.5  # Cuts between whole numbers are safe from rounding.
            shares[-1] += 0.5
            self._shares = (ctypes.c_float * c.llama_max_devices())(*shares)
            self._pattern = ctypes.create_string_buffer(b"^(token_embd|output)")
            here = ggml("base", "ggml_backend_cpu_buffer_type", _POINTER)()
            self._overrides = (_POINTER * 4)(ctypes.addressof(self._pattern), here)
            params.tensor_split = self._shares
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        self.handle = c.llama_model_load_from_file(os.fsencode(path), params)
        assert self.handle, f"libllama could not load {path}."
        self.vocab = c.llama_model_get_vocab(self.handle)
        template = c.llama_model_chat_template(self.handle, None).decode()
        # As transformers renders it, but for the tags that only mark what is learnt in training.
        template = re.sub(r"(\{%-? *)generation\b", r"\1if true", template)
        template = re.sub(r"(\{%-? *)endgeneration\b", r"\1endif", template)
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self._template = jinja.from_string(template)

    def tokenize(self, prompt, system=None):
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt})
        variables = {"add_generation_prompt": True, "strftime_now": time.strftime}
        text = self._template.render(messages=messages, **variables).encode()
        tokens = (c.llama_token * (len(text) + 2))()
        count = c.llama_tokenize(self.vocab, text, len(text), tokens, len(tokens), True, True)
        return tokens[:count]

    def piece(self, token):
        piece = ctypes.create_string_buffer(256)
        length = c.llama_token_to_piece(self.vocab, token, piece, len(piece), 0, False)
        return piece.raw[:length]

    def text(self, tokens):
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    @property
    def size(self):
        return c.llama_vocab_n_tokens(self.vocab)

    def ends(self, token):
        return c.llama_vocab_is_eog(self.vocab, token)


class Context:
    """A KV cache, and the batches that run against it."""

    def __init__(self, model, cells, sequences, threads, settings):
        params = c.llama_context_default_params()
        params.n_ctx, params.n_seq_max = cells, sequences
        params.n_batch, params.n_ubatch = BATCH_ROWS, settings.batch_rows
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(settings.flash_attention)
        params.kv_unified, params.no_perf = settings.unified_cache, True
        self.settings = settings
        self._handle = c.llama_init_from_model(model.handle, params)
        assert self._handle, "libllama could not make a context."
        self._vocabulary = c.llama_vocab_n_tokens(model.vocab)
        self._memory = c.llama_get_memory(self._handle)
        self._batch = c.llama_batch_init(BATCH_ROWS, 0, 1)
        for position in range(2):  # The first batches pay for starting threads and back ends.
            self.run([(0, position, 0, True)])

    def run(self, rows):
        """Rows are `(sequence, position, token, wanted)`. Logits last until the next call."""
        assert len(rows) <= BATCH_ROWS
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        status = c.llama_decode(self._handle, batch)
        assert status == 0, f"llama_decode returned {status}."
        return [
            np.ctypeslib.as_array(c.llama_get_logits_ith(self._handle, i), (self._vocabulary,))
            for i, row in enumerate(rows)
            if row[3]
        ]

    def trim(self, length):
        """Keeps the first `length` positions of every sequence."""
        if not length:  # Recurrent state can't be trimmed for all sequences at once.
            c.llama_memory_clear(self._memory, False)
            return
        trimmed = c.llama_memory_seq_rm(self._memory, -1, length, -1)
        assert trimmed

    def close(self):
        c.llama_batch_free(self._batch)
        c.llama_free(self._handle)
