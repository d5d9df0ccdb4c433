"""Finding and loading the shared libraries that llama-cpp-python installs."""

import atexit
import ctypes
import os
import re
import sys
import threading
from collections import deque
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import PotluckError
from potluck.core.units import MIB
from potluck.engine.native.abi import PROTOTYPES, LogCallback, TypeTraits


class SharedLibrary:
    """C functions as attributes, each given its prototype on first use."""

    def __init__(self, *names: str) -> None:
        self._handles = [_open(name) for name in names]

    def __getattr__(self, name: str) -> Any:
        for handle in self._handles:
            if function := getattr(handle, name, None):
                function.restype, *arguments = PROTOTYPES[name]
                function.argtypes = arguments
                setattr(self, name, function)
                return function
        raise PotluckError(
            f"The libraries in {folder()} lack {name}. Reinstall Potluck, which needs one exact "
            "version of llama-cpp-python."
        )


@cache
def ggml_base() -> SharedLibrary:
    """Formats and tensors alone. It has no back end, so it can't start a GPU's driver."""
    return SharedLibrary("ggml-base")


@cache
def llama() -> SharedLibrary:
    """libllama, and the ggml that it is linked to."""
    # A wheel holds each library under several names. Looking through libllama's own handle is
    # the way to get the copy that it uses; Windows has one copy, and no such lookup.
    return (
        SharedLibrary("llama", "ggml", "ggml-base")
        if sys.platform == "win32"
        else SharedLibrary("llama")
    )


def folder() -> Path:
    if override := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return Path(override)
    package = find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise PotluckError("llama-cpp-python is not installed. Reinstall Potluck.")
    return Path(package.origin).parent / "lib"


def _open(name: str) -> ctypes.CDLL:
    where = folder()
    for file in (f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll", f"lib{name}.dll"):
        if (where / file).exists():
            try:
                return _load(where / file)
            except OSError as error:
                raise PotluckError(
                    f"{where / file} can't be loaded: {error}. A GPU build needs its driver and "
                    "runtime: install those, or the CPU build of llama-cpp-python."
                ) from error
    raise PotluckError(f"{where} has no {name} library. Reinstall llama-cpp-python.")


def _load(path: Path) -> ctypes.CDLL:
    if sys.platform == "win32":
        # GPU runtimes are found by PATH, which Windows reads only in its classic search (mode 0).
        folders = [str(path.parent)]
        for toolkit in filter(None, map(os.environ.get, ("CUDA_PATH", "HIP_PATH"))):
            folders += [str(Path(toolkit, part)) for part in ("bin", "bin/x64")]
        os.environ["PATH"] = os.pathsep.join([*folders, os.environ.get("PATH", "")])
        return ctypes.CDLL(str(path), winmode=0)
    return ctypes.CDLL(str(path))


_WARNING, _ERROR = 3, 4
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|output|compute) buffer size = +([\d.]+) MiB")
_WINDOW_CELLS = re.compile(rb"creating +SWA KV cache, size = (\d+) cells")
_NO_MEMORY = re.compile(
    r"(failed|unable) to allocate|bad.alloc|out ?of ?(device|host)? ?memory", re.IGNORECASE
)


class Log(threading.local):
    """libllama's log, which is never printed but is kept for the error that may follow.

    C has one log for the process. Lines are kept by thread, since a call logs on its caller's.
    """

    def __init__(self) -> None:
        self._problems: deque[str] = deque(maxlen=5)
        self.buffers: dict[tuple[str, str], int] = {}  # Bytes by buffer type and purpose.
        self.window_cells = 0
        self.out_of_memory = False

    def clear(self) -> None:
        self._problems.clear()
        self.buffers = {}
        self.window_cells = 0
        self.out_of_memory = False

    def problems(self) -> str:
        return "; ".join(self._problems) or "libllama gave no reason"

    def add(self, level: int, text: bytes, _user: int | None) -> None:
        if level in (_WARNING, _ERROR):
            line = text.decode(errors="replace").strip()
            self._problems.append(line[:300])
            self.out_of_memory |= level == _ERROR and bool(_NO_MEMORY.search(line))
        elif cells := _WINDOW_CELLS.search(text):
            self.window_cells = int(cells[1])
        elif b"buffer size =" in text and (found := _BUFFER.search(text.decode(errors="replace"))):
            key = found[1], found[2]
            known, size = self.buffers.get(key, 0), int(float(found[3]) * MIB)
            # Back ends share the compute buffer of one memory, but with no_alloc each reports it.
            self.buffers[key] = max(known, size) if key[1] == "compute" else known + size


def capture_log() -> Log:
    """The log, emptied for this thread."""
    log, callback = _listener()
    log.clear()
    llama().llama_log_set(callback, None)
    return log


@cache
def _listener() -> tuple[Log, object]:
    # Back ends log from their destructors, when there is no Python left to call.
    atexit.register(llama().llama_log_set, None, None)
    log = Log()
    return log, LogCallback(log.add)


# Rows of numbers to and from ggml's block formats, with libggml-base alone. ggml checks nothing,
# so callers pass a type that it knows and a width of whole blocks.

_F32 = 0
_TYPE_COUNT = 44


def quantise_rows(rows: NDArray[np.float32], ggml_type: int) -> bytes:
    c = ggml_base()
    rows = np.ascontiguousarray(rows, np.float32)
    count, width = rows.shape
    blocks = np.zeros(count * c.ggml_row_size(ggml_type, width), np.uint8)
    c.ggml_quantize_chunk(ggml_type, rows.ctypes.data, blocks.ctypes.data, 0, count, width, None)
    return blocks.tobytes()


def readable_row_bytes(ggml_type: int, width: int) -> int | None:
    """A row's size, or None if ggml can't turn such rows into floats."""
    if not 0 <= ggml_type < _TYPE_COUNT or width <= 0:
        return None
    traits = _traits(ggml_type)
    if not (traits.to_float or ggml_type == _F32) or width % traits.blck_size:
        return None
    return int(width // traits.blck_size * traits.type_size)


def dequantise_rows(blocks: bytes, ggml_type: int, width: int) -> NDArray[np.float32]:
    if ggml_type == _F32:
        return np.frombuffer(blocks, np.float32).reshape(-1, width).copy()
    rows = np.empty((len(blocks) // ggml_base().ggml_row_size(ggml_type, width), width), np.float32)
    _traits(ggml_type).to_float(blocks, rows.ctypes.data, rows.size)
    return rows


def _traits(ggml_type: int) -> TypeTraits:
    return TypeTraits.from_address(ggml_base().ggml_get_type_traits(ggml_type))
