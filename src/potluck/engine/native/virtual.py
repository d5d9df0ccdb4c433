"""Devices that exist only in Python, so that libllama can open a whole model and hold a part of it.

The layouts that this relies on are ggml's internal ones. A test holds them to the pinned source.
"""

from collections.abc import Callable
from ctypes import (
    CFUNCTYPE,
    addressof,
    c_bool,
    c_int,
    c_size_t,
    c_void_p,
    cast,
    create_string_buffer,
)
from typing import Any

from potluck.core.hardware import CPU
from potluck.engine.native import abi
from potluck.engine.native.backends import device_handle
from potluck.engine.native.library import llama

HIDDEN = b"~"  # The loader skips a tensor whose name isn't in the file, as one with this first.
ABSENT = "Absent"
_GPU = 1
_FAILED = -1
_ALIGNMENT = 32
_BASE = 0x1000  # Of every absent buffer. ggml wants an address, and nothing may read it.


def hide(tensor: abi.Tensor) -> None:
    tensor.name = HIDDEN + tensor.name[: abi.MAX_NAME - 2]


class VirtualDevice:
    """A copy of the CPU's device that never computes. It must outlive the model that lists it.

    While a context is being made it claims operations, since libllama switches a fused kernel off
    for all layers if one layer's device lacks it. Afterwards it claims none, so that ggml's
    scheduler can't give it a node. If it is given one all the same, the batch fails.
    """

    def __init__(self, name: str, buffer_type: int) -> None:
        self.buffer_type = buffer_type
        self._callbacks: list[object] = []
        self._empty: int | None = None  # A buffer of no bytes.
        self._name = create_string_buffer(name.encode())
        self._device = device = abi.Device.from_buffer_copy(
            abi.Device.from_address(device_handle(CPU))
        )
        self.handle = addressof(device)
        self._fail = self._callback(c_int, lambda: _FAILED)
        device.get_name = self._callback(c_void_p, lambda: addressof(self._name))
        device.get_type = self._callback(c_int, lambda: _GPU)
        device.init_backend = self._callback(c_void_p, self._start_backend)
        device.get_buffer_type = self._callback(c_void_p, lambda: buffer_type)
        device.get_host_buffer_type = device.buffer_from_host_ptr = None
        # ggml asks about every node of every graph, which is too often to call Python. So two of
        # its own functions stand in: one is always true, and one false for two different objects.
        self._supports_op = _address(llama().llama_supports_mmap)
        self._never = _address(llama().ggml_guid_matches)
        self._supports_type = self._callback(
            c_bool, lambda _, kind: kind == buffer_type, c_void_p, c_void_p
        )
        self.claim_operations(True)

    def claim_operations(self, claims: bool) -> None:
        self._device.supports_op = self._supports_op if claims else self._never
        self._device.supports_buft = self._supports_type if claims else self._never

    def take(self, node: abi.Tensor) -> None:
        """Ties a node that will never be computed to this device, if it claims the node."""
        c = llama()
        if c.ggml_backend_dev_supports_op(self.handle, addressof(node)):
            self._empty = self._empty or c.ggml_backend_buft_alloc_buffer(self.buffer_type, 0)
            node.buffer = self._empty

    def offer_host_memory(self, buffer_type: int | None) -> None:
        self._device.get_host_buffer_type = self._callback(c_void_p, lambda: buffer_type)

    def offer_uncleared_memory(self) -> None:
        """libllama takes its output buffer from its output device's host memory, and because of the
        graph's hook makes that four times the size of the logits. Untouched, it costs nothing."""
        c, ignore = llama(), self._callback(None, lambda: None)
        plain = c.ggml_backend_cpu_buffer_type()

        def allocate(_buffer_type: int, size: int) -> int | None:
            buffer: int | None = c.ggml_backend_buft_alloc_buffer(plain, size)
            if buffer:
                abi.BufferInterface.from_address(buffer).clear = ignore
            return buffer

        self._uncleared = abi.BufferType.from_buffer_copy(abi.BufferType.from_address(plain))
        self._uncleared.alloc_buffer = self._callback(c_void_p, allocate, c_void_p, c_size_t)
        self.offer_host_memory(addressof(self._uncleared))

    def _start_backend(self) -> int:
        handle = llama().ggml_backend_dev_init(device_handle(CPU), None)
        backend = abi.Backend.from_address(handle)
        backend.device, backend.graph_compute = self.handle, self._fail
        return int(handle)

    def _callback(self, result: Any, function: Callable[..., object], *arguments: Any) -> int:
        """A C function's address. It may leave out the trailing arguments that it ignores."""
        self._callbacks.append(callback := CFUNCTYPE(result, *arguments)(function))
        return _address(callback)


class AbsentDevice(VirtualDevice):
    """Where other stages' weights and caches are put. Its buffers have no memory, and the loader
    never reads its tensors, which may therefore be holes in the file."""

    def __init__(self) -> None:
        self.tensors: list[tuple[str, int]] = []  # The name and bytes of each that it was given.
        self._buffer_type = kind = abi.BufferType()
        super().__init__(ABSENT, addressof(kind))
        ignore = self._callback(None, lambda: None)
        self._buffers = abi.BufferInterface(
            get_base=self._callback(c_void_p, lambda: _BASE),
            init_tensor=self._callback(c_int, self._take, c_void_p, c_void_p),
            memset_tensor=ignore,
            set_tensor=ignore,
            get_tensor=ignore,
            clear=ignore,
        )
        kind.device, kind.get_name = self.handle, self._device.get_name
        kind.get_alignment = self._callback(c_size_t, lambda: _ALIGNMENT)
        kind.alloc_buffer = self._callback(c_void_p, self._allocate, c_void_p, c_size_t)

    def _allocate(self, buffer_type: int, size: int) -> int:
        return int(llama().ggml_backend_buffer_init(buffer_type, self._buffers, None, size))

    def _take(self, _buffer: int, address: int) -> int:
        tensor = abi.Tensor.from_address(address)
        if not tensor.view_src and not tensor.name.startswith(HIDDEN):
            name = tensor.name.decode(errors="replace")
            self.tensors.append((name, llama().ggml_nbytes(address)))
            hide(tensor)
        return 0


class StandIn(VirtualDevice):
    """Has libllama put tensors in a real device's memory, where that device computes on them."""

    def __init__(self, real: int) -> None:
        c = llama()
        super().__init__("StandIn", c.ggml_backend_dev_buffer_type(real))
        self._supports_op = self._callback(
            c_bool, lambda _, node: c.ggml_backend_dev_supports_op(real, node), c_void_p, c_void_p
        )
        self.claim_operations(True)
        self.offer_uncleared_memory()


class StageDevices:
    """The devices that a model is opened with, so that only layers `first` to `end` are real.

    libllama deals `blocks` layers and then the output layer out among its devices, in order. The
    layers before and after the stage share one absent device, or the probe of fused kernels fails.
    """

    def __init__(self, first: int, end: int, blocks: int, device: str, gpu: str | None) -> None:
        """`gpu` is the stage's own device, or the one that it borrows for prefill."""
        self.absent, self.stand_in = AbsentDevice(), StandIn(device_handle(device))
        own = self.stand_in.handle if device == CPU else device_handle(device)
        self.shares = [
            (self.absent.handle, first),
            (own, end - first),
            *([(device_handle(gpu), 0)] if gpu and device == CPU else []),
            (self.absent.handle, blocks - end),
            (self.stand_in.handle, 1),
        ]
        # libllama asks only its first device for the pinned memory that speeds a GPU's copies.
        self.pinned = llama().ggml_backend_dev_host_buffer_type(device_handle(gpu)) if gpu else None
        self.absent.offer_host_memory(self.pinned)

    def claim_operations(self, claims: bool) -> None:
        self.absent.claim_operations(claims)
        self.stand_in.claim_operations(claims)


def _address(function: Any) -> int:
    return cast(function, c_void_p).value or 0
