"""The structures and functions of llama.h and ggml's headers, at the pinned version.

llama-cpp-python declares some of these too, but importing it always loads libllama and a chat
stack, and it has none of ggml's. Tests hold every structure to the binding or to the C source.
"""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
)
from typing import Any

LogCallback = CFUNCTYPE(None, c_int, c_char_p, c_void_p)
ProgressCallback = CFUNCTYPE(c_bool, c_float, c_void_p)
SamplerInit = CFUNCTYPE(c_bool, c_void_p, c_void_p, c_uint32)
SamplerApply = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)
AddRpcServer = CFUNCTYPE(c_void_p, c_char_p)
ThreadPoolCall = CFUNCTYPE(c_void_p, c_void_p)
ExtraBufferTypes = CFUNCTYPE(POINTER(c_void_p), c_void_p)

MAX_NAME = 64


def fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class ModelParams(Structure):
    """`llama_model_params`"""

    _fields_ = fields(
        (c_void_p, "devices tensor_buft_overrides"),
        (c_int, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (c_void_p, "tensor_split"),
        (ProgressCallback, "progress_callback"),
        (c_void_p, "progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams(Structure):
    """`llama_context_params`"""

    _fields_ = fields(
        (c_uint32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type"),
        (c_int, "attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor"),
        (c_float, "yarn_beta_fast yarn_beta_slow"),
        (c_uint32, "yarn_orig_ctx"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (c_float, "moe_cache_cpu_share"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers"),
        (c_size_t, "n_samplers"),
        (c_void_p, "ctx_other"),
    )


class LlamaBatch(Structure):
    """`llama_batch`"""

    _fields_ = fields((c_int, "n_tokens"), (c_void_p, "token embd pos n_seq_id seq_id logits"))


class Embedding(Structure):
    """`llama_embd`"""

    _fields_ = fields((c_void_p, "data"), (c_size_t, "n_rows n_embd"))


class ThreadPoolParams(Structure):
    """`ggml_threadpool_params`"""

    _fields_ = fields(
        (c_bool * 512, "cpumask"),
        (c_int, "n_threads prio"),
        (c_uint32, "poll"),
        (c_bool, "strict_cpu paused"),
    )


class BufferOverride(Structure):
    """`llama_model_tensor_buft_override`"""

    _fields_ = fields((c_char_p, "pattern"), (c_void_p, "buft"))


class SamplerInterface(Structure):
    """`llama_sampler_i`"""

    _fields_ = fields(
        (c_void_p, "name accept apply reset clone free"),
        (SamplerInit, "backend_init"),
        (c_void_p, "backend_accept"),
        (SamplerApply, "backend_apply"),
        (c_void_p, "backend_set_input backend_reset copy_state"),
    )


class SamplerConfig(Structure):
    """`llama_sampler_seq_config`"""

    _fields_ = fields((c_int, "seq_id"), (c_void_p, "sampler"))


class ChainParams(Structure):
    """`llama_sampler_chain_params`"""

    _fields_ = fields((c_bool, "no_perf"))


class InitParams(Structure):
    """`ggml_init_params`"""

    _fields_ = fields((c_size_t, "mem_size"), (c_void_p, "mem_buffer"), (c_bool, "no_alloc"))


class Tensor(Structure):
    """`ggml_tensor`"""

    _fields_ = fields(
        (c_int, "type"),
        (c_void_p, "buffer"),
        (c_int64 * 4, "ne"),
        (c_size_t * 4, "nb"),
        (c_int, "op"),
        (c_int * 16, "op_params"),
        (c_int, "flags"),
        (c_void_p * 10, "src"),
        (c_void_p, "view_src"),
        (c_size_t, "view_offs"),
        (c_void_p, "data"),
        (c_char * MAX_NAME, "name"),
    )


# The rest are internal to ggml. Each is declared only as far as Potluck reads it.


class Graph(Structure):
    """`ggml_cgraph`"""

    _fields_ = fields((c_int, "size n_nodes n_leafs"), (c_void_p, "nodes grads grad_accs leafs"))


class Device(Structure):
    """`ggml_backend_device`"""

    _fields_ = fields(
        (c_void_p, "get_name get_description get_memory get_type get_props init_backend"),
        (c_void_p, "get_buffer_type get_host_buffer_type buffer_from_host_ptr supports_op"),
        (c_void_p, "supports_buft offload_op event_new event_free event_synchronize reg context"),
    )


class BufferType(Structure):
    """`ggml_backend_buffer_type`"""

    _fields_ = fields(
        (c_void_p, "get_name alloc_buffer alloc_buffer_n get_alignment get_max_size"),
        (c_void_p, "get_alloc_size get_alloc_size_n is_host device context"),
    )


class BufferInterface(Structure):
    """`ggml_backend_buffer_i`"""

    _fields_ = fields(
        (c_void_p, "free_buffer get_base init_tensor memset_tensor set_tensor get_tensor"),
        (c_void_p, "set_tensor_2d get_tensor_2d cpy_tensor clear reset set_tensor_n get_tensor_n"),
        (c_void_p, "cpy_tensor_n"),
    )


class Backend(Structure):
    """`ggml_backend`"""

    _fields_ = fields(
        (c_void_p, "guid get_name free set_tensor_async get_tensor_async set_tensor_2d_async"),
        (c_void_p, "get_tensor_2d_async cpy_tensor_async synchronize graph_plan_create"),
        (c_void_p, "graph_plan_free graph_plan_update graph_plan_compute graph_compute"),
        (c_void_p, "event_record event_wait graph_optimize device context"),
    )


_P = c_void_p

# The result's type, then the arguments'.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "ggml_backend_alloc_ctx_tensors": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_buffer_get_type": (_P, _P),
    "ggml_backend_buffer_init": (_P, _P, BufferInterface, _P, c_size_t),
    "ggml_backend_buffer_is_host": (c_bool, _P),
    "ggml_backend_buft_alloc_buffer": (_P, _P, c_size_t),
    "ggml_backend_buft_alloc_buffer_n": (_P, _P, _P, c_int),
    "ggml_backend_buft_get_alloc_size": (c_size_t, _P, _P),
    "ggml_backend_buft_name": (c_char_p, _P),
    "ggml_backend_cpu_buffer_from_ptr": (_P, _P, c_size_t),
    "ggml_backend_cpu_buffer_type": (_P,),
    "ggml_backend_dev_backend_reg": (_P, _P),
    "ggml_backend_dev_buffer_type": (_P, _P),
    "ggml_backend_dev_by_type": (_P, c_int),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_description": (c_char_p, _P),
    "ggml_backend_dev_get": (_P, c_size_t),
    "ggml_backend_dev_host_buffer_type": (_P, _P),
    "ggml_backend_dev_init": (_P, _P, c_char_p),
    "ggml_backend_dev_memory": (None, _P, _P, _P),
    "ggml_backend_dev_name": (c_char_p, _P),
    "ggml_backend_dev_supports_op": (c_bool, _P, _P),
    "ggml_backend_dev_type": (c_int, _P),
    "ggml_backend_free": (None, _P),
    "ggml_backend_graph_compute": (c_int, _P, _P),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_by_name": (_P, c_char_p),
    "ggml_backend_reg_count": (c_size_t,),
    "ggml_backend_reg_get": (_P, c_size_t),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_reg_name": (c_char_p, _P),
    "ggml_backend_register": (None, _P),
    "ggml_backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_free": (None, _P),
    "ggml_guid_matches": (c_bool, _P, _P),
    "ggml_init": (_P, InitParams),
    "ggml_is_contiguous": (c_bool, _P),
    "ggml_mul_mat": (_P, _P, _P, _P),
    "ggml_nbytes": (c_size_t, _P),
    "ggml_new_graph": (_P, _P),
    "ggml_new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "ggml_op_name": (c_char_p, c_int),
    "ggml_threadpool_params_default": (ThreadPoolParams, c_int),
    "llama_attach_threadpool": (None, _P, _P, _P),
    "llama_backend_init": (None,),
    "llama_batch_ext_add_embd": (c_int, _P, c_int, Embedding),
    "llama_batch_ext_add_token": (c_int, _P, c_int, c_int),
    "llama_batch_ext_clear": (None, _P),
    "llama_batch_ext_free": (None, _P),
    "llama_batch_ext_init": (_P, _P),
    "llama_batch_ext_set_embd_state": (c_bool, _P, c_int, Embedding),
    "llama_batch_ext_set_embd_token": (c_bool, _P, c_int, Embedding),
    "llama_batch_ext_set_output_logits": (c_bool, _P, c_int, c_bool),
    "llama_batch_ext_set_pos": (c_bool, _P, c_int, _P),
    "llama_context_default_params": (ContextParams,),
    "llama_decode": (c_int, _P, LlamaBatch),
    "llama_free": (None, _P),
    "llama_get_embeddings_layer_inp": (_P, _P, c_uint32),
    "llama_get_embeddings_nextn": (_P, _P),
    "llama_get_embeddings_seq": (_P, _P, c_int),
    "llama_get_logits": (_P, _P),
    "llama_get_memory": (_P, _P),
    "llama_init_from_model": (_P, _P, ContextParams),
    "llama_log_set": (None, _P, _P),
    "llama_memory_clear": (None, _P, c_bool),
    "llama_memory_seq_cp": (None, _P, c_int, c_int, c_int, c_int),
    "llama_memory_seq_pos_max": (c_int, _P, c_int),
    "llama_memory_seq_rm": (c_bool, _P, c_int, c_int, c_int),
    "llama_model_default_params": (ModelParams,),
    "llama_model_free": (None, _P),
    "llama_model_get_vocab": (_P, _P),
    "llama_model_has_encoder": (c_bool, _P),
    "llama_model_is_diffusion": (c_bool, _P),
    "llama_model_load_from_file": (_P, c_char_p, ModelParams),
    "llama_model_meta_val_str": (c_int, _P, c_char_p, _P, c_size_t),
    "llama_model_n_embd": (c_int, _P),
    "llama_model_n_embd_inp": (c_int, _P),
    "llama_model_n_embd_out": (c_int, _P),
    "llama_model_n_layer": (c_int, _P),
    "llama_model_n_layer_nextn": (c_int, _P),
    "llama_model_n_swa": (c_int, _P),
    "llama_process": (c_int, _P, c_int, _P),
    "llama_sampler_chain_add": (None, _P, _P),
    "llama_sampler_chain_init": (_P, ChainParams),
    "llama_sampler_free": (None, _P),
    "llama_sampler_init": (_P, _P, _P),
    "llama_set_causal_attn": (None, _P, c_bool),
    "llama_set_embeddings_layer_inp": (None, _P, c_uint32, c_bool),
    "llama_set_embeddings_nextn": (None, _P, c_bool, c_bool),
    "llama_state_seq_get_data_ext": (c_size_t, _P, _P, c_size_t, c_int, c_uint32),
    "llama_state_seq_get_size_ext": (c_size_t, _P, c_int, c_uint32),
    "llama_state_seq_set_data_ext": (c_size_t, _P, _P, c_size_t, c_int, c_uint32),
    "llama_supports_mmap": (c_bool,),
    "llama_synchronize": (None, _P),
    "llama_token_to_piece": (c_int, _P, c_int, _P, c_int, c_int, c_bool),
    "llama_tokenize": (c_int, _P, c_char_p, c_int, _P, c_int, c_bool, c_bool),
    "llama_vocab_bos": (c_int, _P),
    "llama_vocab_fim_mid": (c_int, _P),
    "llama_vocab_fim_pre": (c_int, _P),
    "llama_vocab_fim_suf": (c_int, _P),
    "llama_vocab_get_add_bos": (c_bool, _P),
    "llama_vocab_is_eog": (c_bool, _P, c_int),
    "llama_vocab_mask": (c_int, _P),
    "llama_vocab_n_tokens": (c_int, _P),
    "llama_vocab_type": (c_int, _P),
}
