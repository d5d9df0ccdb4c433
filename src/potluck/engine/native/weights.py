"""Loading weights from wherever they lie, so that no second copy of a stage is ever written.

libllama loads only from one GGUF file, or from all parts of a split one. It is given a skeleton:
a sparse file with the model's header and holes for its weights. Each tensor that it allocates is
hidden from its loader, and is then filled straight from the store or from the user's own file.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from ctypes import CFUNCTYPE, POINTER, c_char, c_int, c_void_p, cast
from itertools import count, takewhile
from pathlib import Path
from typing import IO

from xxhash import xxh3_128

from potluck.core.errors import BadModelError, DamagedTensorError, DiskError
from potluck.core.shape import EMBEDDING_MATRIX, TINY_TENSOR_BYTES, TensorLocation
from potluck.core.units import MIB
from potluck.engine.native import abi
from potluck.engine.native.library import llama
from potluck.engine.native.virtual import hide

_Allocate = CFUNCTYPE(c_void_p, c_void_p, POINTER(c_void_p), c_int)
_Tensor = abi.Tensor.from_address
_UPLOAD_BYTES = 64 * MIB
_FSCTL_SET_SPARSE = 0x900C4


def allow_holes(file: IO[bytes]) -> None:
    """NTFS stores the zeros of a file unless it is told not to. Raises OSError."""
    if sys.platform == "win32":
        import msvcrt

        handle, returned = c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        control = ctypes.WinDLL("kernel32", use_last_error=True).DeviceIoControl
        if not control(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None):
            raise ctypes.WinError(ctypes.get_last_error())


class WeightLoader:
    """Fills one model's tensors from `locations`, which are by the tensors' names.

    libllama reads a few tiny tensors on the host before its load returns. A skeleton holds those
    for real, and they are left to libllama.
    """

    def __init__(self, locations: Mapping[str, TensorLocation], *, looks_up: bool) -> None:
        """Without `looks_up`, the model is never asked for a row of its embedding matrix."""
        self.tiny_tensors = 0  # How many the loader should read itself.
        self._locations = locations
        self._looks_up = looks_up
        self._hidden: list[tuple[int, str]] = []  # Each tensor's address and real name.

    @contextlib.contextmanager
    def intercepting(self, devices: list[int]) -> Iterator[None]:
        """Hides the tensors that are allocated meanwhile in any memory of these real devices."""
        kinds = {kind for device in devices for kind in _buffer_types(device)}
        originals = {kind: abi.BufferType.from_address(kind).alloc_buffer_n for kind in kinds}

        def allocate(kind: int, tensors: list[int], count: int) -> int | None:
            interface = abi.BufferType.from_address(kind)
            ours, interface.alloc_buffer_n = interface.alloc_buffer_n, originals[kind]
            buffer: int | None = llama().ggml_backend_buft_alloc_buffer_n(kind, tensors, count)
            interface.alloc_buffer_n = ours
            for address in tensors[:count]:
                self._take(address)
            return buffer

        callback = _Allocate(allocate)
        for kind in originals:
            abi.BufferType.from_address(kind).alloc_buffer_n = cast(callback, c_void_p)
        try:
            yield
        finally:
            for kind, original in originals.items():
                abi.BufferType.from_address(kind).alloc_buffer_n = original

    def fill(self, progress: Callable[[int, int], None]) -> None:
        """Call once the model is open."""
        size = llama().ggml_nbytes
        # Memory that isn't the host's is filled through a copy, which is cheapest at the start.
        wanted = sorted(self._hidden, key=lambda entry: (_is_on_host(entry[0]), -size(entry[0])))
        # libllama keeps a tied embedding matrix a second time for lookups, on the host, if the
        # output's copy is repacked or on a GPU. Left hidden and untouched, that takes no memory.
        tied = [entry for entry in wanted if entry[1] == EMBEDDING_MATRIX]
        if not self._looks_up and len(tied) == 2 and not _is_on_host(tied[0][0]):
            wanted.remove(tied[1])
        done_bytes, total_bytes = 0, sum(size(address) for address, _ in wanted)
        for address, name in wanted:
            _Tensor(address).name = name.encode()
            _read(name, self._locations[name], address)
            done_bytes += size(address)
            progress(done_bytes, total_bytes)

    def _take(self, address: int) -> None:
        name = _Tensor(address).name.decode(errors="replace")
        if name not in self._locations:
            return  # libllama makes a few tensors of its own, and fills those itself.
        if llama().ggml_nbytes(address) <= TINY_TENSOR_BYTES:
            self.tiny_tensors += 1
        else:
            self._hidden.append((address, name))
            hide(_Tensor(address))


def _buffer_types(device: int) -> Iterator[int]:
    """Its own memory, its pinned host memory, and extras such as the CPU's for repacked weights."""
    c = llama()
    yield c.ggml_backend_dev_buffer_type(device)
    yield from filter(None, [c.ggml_backend_dev_host_buffer_type(device)])
    backend = c.ggml_backend_dev_backend_reg(device)
    function = c.ggml_backend_reg_get_proc_address(backend, b"ggml_backend_dev_get_extra_bufts")
    if function and (extras := abi.ExtraBufferTypes(function)(device)):
        yield from takewhile(bool, (extras[index] for index in count()))


def _is_on_host(address: int) -> bool:
    return bool(llama().ggml_backend_buffer_is_host(_Tensor(address).buffer))


def _takes_parts(address: int) -> bool:
    """libllama, too, uploads a tensor in parts to a device that has events, and whole otherwise."""
    kind = abi.BufferType.from_address(
        llama().ggml_backend_buffer_get_type(_Tensor(address).buffer)
    )
    return bool(kind.device and abi.Device.from_address(kind.device).event_new)


def staging_bytes(address: int) -> int:
    """The size of the copy through which a tensor is filled. 0 if it is filled in place."""
    size: int = llama().ggml_nbytes(address)
    return (
        0 if _is_on_host(address) else min(size, _UPLOAD_BYTES if _takes_parts(address) else size)
    )


def _read(name: str, location: TensorLocation, address: int) -> None:
    c, on_host, digest, done = llama(), _is_on_host(address), xxh3_128(), 0
    size = c.ggml_nbytes(address)
    step = staging_bytes(address) or size
    memory = (c_char * step).from_address(_Tensor(address).data) if on_host else (c_char * step)()
    try:
        with Path(location.path).open("rb") as file:
            file.seek(location.offset)
            for start in range(0, size, step):
                part = memoryview(memory)[: size - start]
                done += file.readinto(part)
                if location.digest is not None:
                    digest.update(part)
                if not on_host:
                    c.ggml_backend_tensor_set(address, memory, start, len(part))
            modified_ns = os.fstat(file.fileno()).st_mtime_ns
    except OSError as error:
        raise DiskError(
            f"{location.path} can't be read ({error}). Load the model again."
        ) from error
    if location.digest is not None:
        if done != size or digest.digest() != location.digest:
            raise DamagedTensorError(
                f"The stored tensor {name} is damaged, in {location.path}. Check that disk, and "
                "load the model again."
            )
    elif done != size or modified_ns != location.modified_ns:
        raise BadModelError(
            f"{location.path} has changed since it was opened. Load it again to use what is there "
            "now."
        )
