"""Whole-model libllama through llama-cpp-python's own binding: what stages are compared with.

It shares no code with the engine. Logits depend on how a prompt is batched, so it does as a ring
does: it cuts prompts every BATCH_ROWS tokens, and a response starts with the prompt's last token in
a batch of its own.
"""

import ctypes
import os

import llama_cpp
import numpy as np

from potluck.core.memory import BATCH_ROWS

KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}

_silence = llama_cpp.llama_log_callback(lambda level, text, user: None)


class Reference:
    """A whole model on the CPU, with one sequence."""

    def __init__(self, path, threads=2, context=1024, kv_type="f16"):
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        self._no_gpus = (ctypes.c_void_p * 1)()
        model_params = llama_cpp.llama_model_default_params()
        model_params.devices = ctypes.addressof(self._no_gpus)
        model_params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), model_params)
        assert self._model, f"libllama can't load {path}"

        params = llama_cpp.llama_context_default_params()
        params.n_ctx = context
        params.n_batch = params.n_ubatch = BATCH_ROWS
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = KV_TYPES[kv_type]
        if kv_type == "f32":  # Flash attention would round keys and values to F16 again.
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.op_offload = False
        params.kv_unified = True
        self._context = llama_cpp.llama_init_from_model(self._model, params)
        assert self._context, f"libllama can't make a context for {path}"
        self._batch = llama_cpp.llama_batch_ext_init(self._context)
        self.size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def logits(self, tokens, start_position=0):
        """Adds the tokens to the cache, and gives the last one's logits."""
        for start in range(0, len(tokens), BATCH_ROWS):
            llama_cpp.llama_batch_ext_clear(self._batch)
            for index, token in enumerate(tokens[start : start + BATCH_ROWS], start):
                row = llama_cpp.llama_batch_ext_add_token(self._batch, 0, int(token))
                assert row >= 0, f"libllama refused token {token}"
                position = (ctypes.c_int32 * 4)(start_position + index)
                llama_cpp.llama_batch_ext_set_pos(self._batch, row, position)
                llama_cpp.llama_batch_ext_set_output_logits(
                    self._batch, row, index == len(tokens) - 1
                )
            status = llama_cpp.llama_process(
                self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch
            )
            assert status == 0, f"llama_process gave {status}"
        last = llama_cpp.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(last, (self.size,)).copy()

    def greedy(self, prompt_tokens, n):
        """The `n` likeliest next tokens, from an empty cache. An end token doesn't stop it."""
        return [int(logits.argmax()) for logits in self.greedy_logits(prompt_tokens, n)]

    def greedy_logits(self, prompt_tokens, n):
        """The logits that each of those tokens is chosen from."""
        self.reset()
        *prefill, token = prompt_tokens
        if prefill:
            self.logits(prefill)
        for position in range(len(prefill), len(prefill) + n):
            logits = self.logits([token], position)
            token = logits.argmax()
            yield logits

    def reset(self):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)

    def close(self):
        if self._model:
            llama_cpp.llama_batch_ext_free(self._batch)
            llama_cpp.llama_free(self._context)
            llama_cpp.llama_model_free(self._model)
            self._model = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
