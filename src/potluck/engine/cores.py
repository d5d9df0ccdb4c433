"""Which of a machine's cores should compute, and how a process is kept to them.

Every kernel waits for its slowest thread. So there is one thread for each physical core, and none
for an efficiency core.
"""

import ctypes
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from potluck.engine.host import HUGE_PAGES, ROOT, cpu_quotas, read_text

_EFFICIENT_BELOW = 0.6  # Of the best core's capacity. Middle cores, as in phones' chips, are above.
# The start of Windows's SYSTEM_CPU_SET_INFORMATION: its size and type, an id, and then the group,
# the processor, its core, its cache, its NUMA node and its efficiency class.
_CPU_SET = struct.Struct("<IIIHBBBBB")


def default_threads(root: Path = ROOT) -> int:
    return max(1, min([len(_fast_cores(root)), *map(round, cpu_quotas(root))]))


def cpu_tuning(threads: int, root: Path = ROOT) -> dict[str, str]:
    """Variables for a process that computes on the CPU, to be set before it starts."""
    # The system can leave two threads on one core for a second, and every barrier then waits
    # out a spin. With cores to spare they stay free, lest two nodes choose the same ones.
    if not 1 < threads == len(cores := _fast_cores(root)):
        return dict(HUGE_PAGES)
    places = ",".join(f"{{{','.join(map(str, core))}}}" for core in cores)
    return {**HUGE_PAGES, "OMP_PROC_BIND": "true", "OMP_PLACES": places if all(cores) else "cores"}


def _fast_cores(root: Path) -> list[list[int]]:
    """Each one's logical processors that this process may use. Empty where those aren't known."""
    logical = os.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    if sys.platform == "darwin":
        return [[]] * (_apple_performance_cores() or physical)
    allowed = psutil.Process().cpu_affinity() or range(logical)
    if sys.platform == "win32":
        sets = [each for each in cpu_sets(_windows_cpu_sets()) if each[0] in allowed]
        best = max((rank for _, _, rank in sets), default=0)
        return [[]] * (len({core for _, core, rank in sets if rank == best}) or physical)
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed}
    # Intel's hybrid chips list their efficiency cores, and ARM's give each core's capacity.
    atoms = set(_cpu_list(read_text(root / "sys/devices/cpu_atom/cpus")))
    capacity = {cpu: int(read_text(folders[cpu] / "cpu_capacity") or 1) for cpu in allowed}
    least = _EFFICIENT_BELOW * max(capacity.values())
    fast = [cpu for cpu in allowed if cpu not in atoms and capacity[cpu] >= least]
    cores: dict[str, list[int]] = {}
    for cpu in fast or allowed:
        cores.setdefault(read_text(folders[cpu] / "topology/thread_siblings_list"), []).append(cpu)
    return [[]] * min(physical, len(allowed)) if "" in cores else list(cores.values())


def _cpu_list(text: str) -> Iterator[int]:
    """Linux writes one as 0-3,8."""
    for part in text.replace(",", " ").split():
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def cpu_sets(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each processor of Windows's first group, with its core and class. Higher is faster."""
    while len(data) >= _CPU_SET.size:
        size, kind, _, group, processor, core, _, _, rank = _CPU_SET.unpack_from(data)
        if not (kind or group):
            yield processor, core, rank
        data = data[max(size, _CPU_SET.size) :]


def _windows_cpu_sets() -> bytes:
    data, length = ctypes.create_string_buffer(1 << 16), ctypes.c_ulong()
    if sys.platform == "win32":
        ask = ctypes.WinDLL("kernel32").GetSystemCpuSetInformation
        ask(data, len(data), ctypes.byref(length), None, 0)
    return data.raw[: length.value]


def _apple_performance_cores() -> int | None:
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    try:
        return int(subprocess.run(command, capture_output=True, timeout=5, check=True).stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
