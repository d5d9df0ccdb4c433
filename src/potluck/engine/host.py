"""The RAM and the processor time that this process may really use. Needs no libllama."""

import ctypes
import gc
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # For weights and activations.
ROOT = Path("/")
_LARGE_REQUEST = 1 << 18  # Bytes, characters or tokens.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _KEPT_BYTES = -1, -3, 2 << 20
_RELEASE_AFTER_S = 1.0
_release_pending, _release_at = threading.Lock(), 0.0


def free_ram(root: Path = ROOT) -> int:
    """Bytes that can be taken without swapping or passing a container's limit."""
    return min([psutil.virtual_memory().available, *(free for free, _ in _memory_limits(root))])


def total_ram(root: Path = ROOT) -> int:
    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits(root))])


def release_freed_memory() -> None:
    """glibc keeps what each thread has freed, which a task manager still counts."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def keep_little_freed_memory() -> None:
    """After one large block, glibc would keep up to 64 MiB for each thread, beyond any trim."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)


def note_request_size(size: int) -> None:
    """Call it as a request arrives and as it ends, so that a large one's memory is given back."""
    global _release_at

    def release() -> None:
        while time.monotonic() < _release_at:
            time.sleep(_RELEASE_AFTER_S / 4)
        _release_pending.release()
        gc.collect()  # An exception's cycles may still refer to its text.
        release_freed_memory()

    if size <= _LARGE_REQUEST:
        return
    _release_at = time.monotonic() + _RELEASE_AFTER_S
    if _release_pending.acquire(blocking=False):
        keep_little_freed_memory()
        threading.Thread(target=release, daemon=True).start()


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """What is left of each limit on this process, and the limit."""
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            for limit in _numbers(group / limit_file):
                # Usage includes cached files, which the kernel drops when it needs the room.
                cached = sum(int(stat.get(f"{prefix}{x}_file", 0)) for x in ("active", "inactive"))
                used = max(0, sum(_numbers(group / usage_file)) - cached)
                yield max(0, limit - used), limit


def cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota_and_period = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota_and_period) == 2:
            yield quota_and_period[0] / quota_and_period[1]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our group and its ancestors. In a container only the topmost of them may be visible."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Without the "max" or "-1" that means no limit."""
    return [int(word) for word in _words(path) if word.isdigit()]


def _words(path: Path) -> list[str]:
    return read_text(path).split()


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
