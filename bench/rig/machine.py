"""The machine that a benchmark runs on, and what it must offer."""

import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

from potluck.core.units import GIB
from potluck.engine import native
from tests.support.network import Network


def describe():
    return {
        "cpu": native.cpu_description(),
        "cores": core_count(),
        "memory_gib": round(psutil.virtual_memory().total / GIB, 1),
        "gpus": [gpu.description for gpu in native.gpus()],
        "system": platform.platform(),
        "llama_cpp_python": version("llama-cpp-python"),
        "busy_percent_before": psutil.cpu_percent(interval=0.5),
    }


def core_count():
    physical = psutil.cpu_count(logical=False)
    return min(physical, len(os.sched_getaffinity(0))) if sys.platform == "linux" else physical


def two_cores():
    """Two processors that don't share a physical core."""
    require_linux()
    first, *others = sorted(os.sched_getaffinity(0))
    apart = [cpu for cpu in others if _siblings(cpu) != _siblings(first)]
    if not apart:
        sys.exit("This benchmark needs two cores.")
    return first, apart[0]


def gpu_names():
    return [gpu.name for gpu in native.gpus()] or sys.exit(
        "This benchmark needs a GPU, and libllama sees none. Run `potluck doctor`."
    )


def network(count):
    if not Network.available():
        sys.exit("This benchmark makes network namespaces. Run it as root on Linux, with iproute2.")
    return Network(count)


def require_linux():
    if sys.platform != "linux":
        sys.exit("This benchmark runs on Linux only.")


def _siblings(cpu):
    return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
