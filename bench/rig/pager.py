"""Keeps half of a mapped model file out of memory, as on a machine with room for only half."""

import ctypes
import mmap
import os
import time
from pathlib import Path

import psutil


class Pager:
    """No other process may map the file: the kernel doesn't drop pages that are mapped."""

    def __init__(self, path):
        self._path = str(Path(path).resolve())
        self._file = os.open(path, os.O_RDONLY)
        os.fsync(self._file)  # Nor does it drop dirty ones.
        self._half = Path(path).stat().st_size // 2 // mmap.PAGESIZE * mmap.PAGESIZE
        self._read_before = None
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def evict(self):
        """Unmaps the second half and drops it from the page cache. Returns the seconds taken."""
        start = time.perf_counter()
        for line in Path("/proc/self/maps").read_text().splitlines():
            if line.endswith(self._path):
                addresses, _, offset = line.split()[:3]
                low, high = (int(address, 16) for address in addresses.split("-"))
                low += max(0, self._half - int(offset, 16))
                if low < high and self._madvise(low, high - low, mmap.MADV_DONTNEED):
                    raise OSError("madvise failed.")
        os.posix_fadvise(self._file, self._half, 0, os.POSIX_FADV_DONTNEED)
        if self._read_before is None:
            self._read_before = _bytes_read()
        return time.perf_counter() - start

    def take_bytes_read(self):
        """What came from the disk since the first eviction after the last call."""
        before, self._read_before = self._read_before, None
        return 0 if before is None else _bytes_read() - before


def _bytes_read():
    return psutil.Process().io_counters().read_bytes
