"""libllama's functions, and its log."""

import atexit
import re
import sys
import threading
from collections import deque
from functools import cache

from potluck.core.units import MIB
from potluck.engine.native.abi import PROTOTYPES, LogCallback
from potluck.ggml import SharedLibrary, load_gpu_runtime


@cache
def llama() -> SharedLibrary:
    """libllama, and the ggml that it is linked to."""
    # A wheel holds each library under several names. Looking through libllama's own handle is
    # the way to get the copy that it uses; Windows has one copy, and no such lookup.
    names = ("llama", "ggml", "ggml-base") if sys.platform == "win32" else ("llama",)
    load_gpu_runtime()
    return SharedLibrary(PROTOTYPES, *names)


def load() -> None:
    """Opens libllama, which holds Python's lock for as long as a cold disk takes."""
    llama()


def check_functions() -> None:
    """Raises unless the engine has every function that Potluck calls."""
    for name in PROTOTYPES:
        getattr(llama(), name)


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
        self.has_indexer = self.out_of_memory = False

    def clear(self) -> None:
        self._problems.clear()
        self.buffers = {}
        self.window_cells = 0
        self.has_indexer = self.out_of_memory = False

    def problems(self) -> str:
        return "; ".join(self._problems) or "libllama gave no reason"

    def add(self, level: int, text: bytes, _user: int | None) -> None:
        if level in (_WARNING, _ERROR):
            line = text.decode(errors="replace").strip()
            self._problems.append(line[:300])
            self.out_of_memory |= level == _ERROR and bool(_NO_MEMORY.search(line))
        elif cells := _WINDOW_CELLS.search(text):
            self.window_cells = int(cells[1])
        elif b"creating indexer KV cache" in text:
            self.has_indexer = True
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


def log_callback() -> object:
    """For a library that has a log of its own."""
    return _listener()[1]


@cache
def _listener() -> tuple[Log, object]:
    # Back ends log from their destructors, when there is no Python left to call.
    atexit.register(llama().llama_log_set, None, None)
    log = Log()
    return log, LogCallback(log.add)
