"""Trying an engine on every device, in a child process, since a wrong build crashes."""

from pathlib import Path

import msgspec
from msgspec import Struct

from potluck.core.errors import PotluckError, UnavailableError
from potluck.core.hardware import CPU
from potluck.ggml.location import PATH_VARIABLE
from potluck.process.child import answer_once
from potluck.process.supervisor import Exit, Liveness, ask_once

_LIVENESS = Liveness(silence_s=600, heartbeats=False)  # A driver may compile kernels for minutes.
_ILLEGAL_INSTRUCTION = (-4, 0xC000001D)
_GPU_LIBRARIES = ("ggml-cuda", "ggml-hip", "ggml-vulkan", "ggml-metal")


class DeviceResult(Struct, frozen=True):
    """How one device did."""

    name: str
    description: str
    backend: str  # As ggml names it, such as CPU, CUDA or MTL.
    problem: str | None
    kernel_error: float = 0.0  # Of a matrix product, relative to NumPy's.
    model_error: float = 0.0  # Of a small model's output, relative to the CPU's.


class SelfTest(Struct, frozen=True):
    """What an engine found here. It has passed on the CPU, which comes first."""

    backends: list[str]  # Those that loaded, with or without a device.
    devices: list[DeviceResult]
    load_error: str | None  # Why a GPU's back end didn't.

    @property
    def with_devices(self) -> set[str]:
        return {device.backend for device in self.devices}

    @property
    def working(self) -> set[str]:
        return {device.backend for device in self.devices if not device.problem}


def self_test(libraries: Path) -> SelfTest:
    """Raises if the engine is of no use at all."""
    result = ask_once("potluck.install.selftest", None, _LIVENESS, {PATH_VARIABLE: str(libraries)})
    if not isinstance(result, Exit):
        return msgspec.convert(result, SelfTest)
    if result.status in _ILLEGAL_INSTRUCTION:
        raise UnavailableError("It was built for another CPU, and crashes on this one.")
    raise UnavailableError(f"It crashed in its self-test ({result}).")


def _run(_: None) -> SelfTest:
    # Only the child needs these, and they are slow to import.
    import numpy as np

    from potluck import ggml
    from potluck.engine import devices, native, probe

    native.check_functions()
    kernel_error = devices.check_kernel(CPU)
    if not np.isfinite(probe.sample_outputs(CPU)).all():
        raise UnavailableError("It computes wrongly on the CPU.")
    results = [DeviceResult(CPU, native.cpu_description(), "CPU", None, kernel_error)]
    for gpu in native.gpus():
        problem, kernel_error, error = None, 0.0, 0.0
        try:
            kernel_error = devices.check_kernel(gpu.name)
            error = probe.check_model(gpu.name)
        except PotluckError as failure:
            problem = str(failure)
        results.append(
            DeviceResult(gpu.name, gpu.description, gpu.backend, problem, kernel_error, error)
        )
    load_error = None
    for name in _GPU_LIBRARIES:  # ggml skips in silence a back end that it can't load.
        if any(ggml.library_folder().glob(f"*{name}.*")):
            try:
                ggml.SharedLibrary({}, name)
            except PotluckError as failure:
                load_error = str(failure)
    return SelfTest(native.backend_names(), results, load_error)


if __name__ == "__main__":
    answer_once(None, _run)
