"""A short-lived process that runs one query about the machine's devices.

libllama runs only in such children and in stages, so a driver's crash can't take the node down.
"""

from typing import TypeVar

import msgspec

from potluck.core.errors import UnavailableError
from potluck.core.hardware import CPU
from potluck.core.protocol import WireMessage
from potluck.engine import devices, native
from potluck.engine.cores import cpu_tuning
from potluck.install.gpus import find_gpus
from potluck.process.child import answer_once
from potluck.process.supervisor import Exit, Liveness, ask_once

# A GPU's first start may compile its shaders, which takes minutes.
_LIVENESS = Liveness(silence_s=300, heartbeats=False)

T = TypeVar("T")


class ListDevices(WireMessage, frozen=True):
    """Which devices and memory pools there are."""


class MeasureSpeed(WireMessage, frozen=True):
    """How fast a device runs each family of tensor types."""

    device: str
    threads: int


class CheckDevice(WireMessage, frozen=True):
    """Whether a device computes correctly."""

    device: str


class CheckBuild(WireMessage, frozen=True):
    """Whether the engine leaves a GPU unused."""


Query = ListDevices | MeasureSpeed | CheckDevice | CheckBuild


def query_devices(query: Query, result_type: type[T]) -> T | None:
    tuning = {}
    if isinstance(query, MeasureSpeed) and query.device == CPU:
        tuning = cpu_tuning(query.threads)
    result = ask_once("potluck.node.device_query", query, _LIVENESS, tuning)
    if isinstance(result, Exit):
        raise UnavailableError(
            f"libllama failed on this machine ({result}). Run `potluck engine install`, which gets "
            "a build that suits its processor and GPU driver."
        )
    return None if result is None else msgspec.convert(result, result_type)


def _run(query: Query) -> object:
    if isinstance(query, ListDevices):
        return devices.detect_devices()
    if isinstance(query, CheckBuild):
        working = [gpu.backend for gpu in native.gpus()]
        return find_gpus().advice(native.backend_names(), working)
    from potluck.engine import probe  # It is slow to import, and only these queries need it.

    if isinstance(query, CheckDevice):
        error = devices.check_kernel(query.device)
        return error if query.device == CPU else probe.check_model(query.device)
    return probe.measure(query.device, query.threads)


if __name__ == "__main__":
    answer_once(Query, _run)
