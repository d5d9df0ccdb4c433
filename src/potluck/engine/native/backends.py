"""ggml's devices. Anything here starts every back end of the build, GPU drivers included."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from ctypes import addressof, byref, c_size_t
from functools import cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from potluck.core.errors import DoesNotFitError, InvalidRequestError, UnavailableError
from potluck.core.hardware import CPU
from potluck.core.units import MIB
from potluck.engine.native.abi import AddRpcServer, InitParams, ThreadPoolCall
from potluck.engine.native.library import capture_log, llama
from potluck.ggml import SharedLibrary, library_folder

RPC_VARIABLE = "POTLUCK_RPC_DEVICES"
_CPU, _GPU, _INTEGRATED_GPU = 0, 1, 2
_TYPE_F32 = 0


class Gpu(Struct, frozen=True):
    """A GPU as its ggml back end describes it."""

    name: str
    description: str
    backend: str  # Such as CUDA, MTL or Vulkan.
    integrated: bool
    free_bytes: int
    total_bytes: int


def started() -> SharedLibrary:
    """libllama with its back ends registered."""
    start()
    return llama()


def backend_names() -> list[str]:
    """The back ends in this build, whether or not they found a device."""
    c = started()
    backends = map(c.ggml_backend_reg_get, range(c.ggml_backend_reg_count()))
    return [_text(c.ggml_backend_reg_name(backend)) for backend in backends]


def cpu_description() -> str:
    return _text(started().ggml_backend_dev_description(device_handle(CPU)))


def gpus() -> list[Gpu]:
    c = started()
    found = []
    for name, handle in _gpu_handles().items():
        free, total = c_size_t(), c_size_t()
        c.ggml_backend_dev_memory(handle, byref(free), byref(total))
        found.append(
            Gpu(
                name=name,
                description=_text(c.ggml_backend_dev_description(handle)),
                backend=_text(c.ggml_backend_reg_name(c.ggml_backend_dev_backend_reg(handle))),
                integrated=c.ggml_backend_dev_type(handle) == _INTEGRATED_GPU,
                free_bytes=free.value,
                total_bytes=total.value,
            )
        )
    return found


def device_handle(name: str) -> int:
    handles = {CPU: started().ggml_backend_dev_by_type(_CPU)}
    if name != CPU:
        handles |= _gpu_handles()
    if not handles.get(name):
        known = ", ".join(known for known, handle in handles.items() if handle) or "none"
        raise InvalidRequestError(
            f"libllama sees no device named {name!r}; it sees {known}. Run `potluck doctor`."
        )
    return int(handles[name])


class Product:
    """`rows @ weights.T` on a device, where `weights` is `count` rows of that ggml type."""

    def __init__(
        self, device: str, weights: bytes, ggml_type: int, count: int, shape: tuple[int, ...]
    ) -> None:
        """`shape` is that of the rows."""
        c, self._log, self._device = started(), capture_log(), device
        with ExitStack() as stack:
            self._backend = backend = c.ggml_backend_dev_init(device_handle(device), None)
            if not backend:
                raise self._failure("did not start")
            stack.callback(c.ggml_backend_free, backend)
            arena = c.ggml_init(InitParams(MIB, None, True))
            stack.callback(c.ggml_free, arena)
            left = c.ggml_new_tensor_2d(arena, ggml_type, shape[1], count)
            self._rows = c.ggml_new_tensor_2d(arena, _TYPE_F32, shape[1], shape[0])
            self._result, self._count = c.ggml_mul_mat(arena, left, self._rows), count
            self._graph = c.ggml_new_graph(arena)
            c.ggml_build_forward_expand(self._graph, self._result)
            if not (buffer := c.ggml_backend_alloc_ctx_tensors(arena, backend)):
                raise DoesNotFitError(
                    f"{device} has no free memory. Close the programs that use it."
                )
            stack.callback(c.ggml_backend_buffer_free, buffer)
            assert len(weights) == c.ggml_nbytes(left)
            c.ggml_backend_tensor_set(left, weights, 0, len(weights))
            self.close = stack.pop_all().close

    def run(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        c, rows = llama(), np.ascontiguousarray(rows, np.float32)
        product = np.empty((len(rows), self._count), np.float32)
        c.ggml_backend_tensor_set(self._rows, rows.ctypes.data, 0, rows.nbytes)
        if c.ggml_backend_graph_compute(self._backend, self._graph):
            raise self._failure("ran no kernel")
        c.ggml_backend_tensor_get(self._result, product.ctypes.data, 0, product.nbytes)
        return product

    def _failure(self, what: str) -> UnavailableError:
        return UnavailableError(
            f"{self._device} {what} ({self._log.problems()}). Check its driver."
        )


def multiply(
    device: str, weights: bytes, ggml_type: int, count: int, rows: NDArray[np.float32]
) -> NDArray[np.float32]:
    with closing(Product(device, weights, ggml_type, count, rows.shape)) as product:
        return product.run(rows)


@contextmanager
def thread_pool(threads: int, *, polls: bool) -> Iterator[int]:
    """Without one, a build that lacks OpenMP starts and joins its threads for every graph.

    Threads that poll stay awake for a few milliseconds after a graph.
    """
    c = started()
    backend = c.ggml_backend_dev_backend_reg(device_handle(CPU))
    new, free = (
        ThreadPoolCall(c.ggml_backend_reg_get_proc_address(backend, b"ggml_threadpool_" + name))
        for name in (b"new", b"free")
    )
    params = c.ggml_threadpool_params_default(threads)
    params.poll = polls
    pool = new(addressof(params))
    try:
        yield pool
    finally:
        free(pool)


def _gpu_handles() -> dict[str, int]:
    c = started()
    # Only now: an RPC server takes one client at a time, so a CPU stage must not dial it.
    for endpoint in os.environ.get(RPC_VARIABLE, "").replace(",", " ").split():
        _add_rpc_server(endpoint)
    return {
        _text(c.ggml_backend_dev_name(handle)): handle
        for handle in map(c.ggml_backend_dev_get, range(c.ggml_backend_dev_count()))
        if c.ggml_backend_dev_type(handle) in (_GPU, _INTEGRATED_GPU)
    }


@cache
def start() -> None:
    """Loads libllama and starts its back ends, which on a GPU can take seconds."""
    c = llama()
    capture_log()
    # A build with loadable back ends would look beside python and in the working folder.
    if not c.ggml_backend_reg_count():
        c.ggml_backend_load_all_from_path(os.fsencode(library_folder()))
    c.llama_backend_init()


@cache
def _add_rpc_server(endpoint: str) -> None:
    c = llama()
    host, _, port = endpoint.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65536):
        raise InvalidRequestError(f"{RPC_VARIABLE} holds {endpoint!r}. Write it as HOST:PORT.")
    rpc = c.ggml_backend_reg_by_name(b"RPC")
    if not rpc:
        raise InvalidRequestError(
            f"{RPC_VARIABLE} is set, but this libllama has no RPC back end. Unset it, or "
            "run `potluck engine install --compile`."
        )
    add = AddRpcServer(c.ggml_backend_reg_get_proc_address(rpc, b"ggml_backend_rpc_add_server"))
    server = add(endpoint.encode())
    if not server:
        raise UnavailableError(f"No RPC server is at {endpoint}. Start it or unset {RPC_VARIABLE}.")
    c.ggml_backend_register(server)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace").strip()
