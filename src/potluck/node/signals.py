"""Reading whether a machine's owner wants it back, for `--yield`."""

import contextlib
import ctypes
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import psutil

from potluck.cluster.state import Member
from potluck.cluster.yielding import Cause, PoolUse, Signals
from potluck.core.hardware import RAM
from potluck.core.units import GIB
from potluck.engine.host import free_ram, total_ram
from potluck.process.supervisor import family_resident_bytes

_BUSY_PERCENT = 40  # Of a GPU's time, for one process. A desktop or a video takes less.
_USE_WINDOW_S = 2.0
_HEAT_MARGIN_C = 5  # Below the temperature at which a chip protects itself.
_D3D_FULL_SCREEN = 3  # Windows's QUNS_RUNNING_D3D_FULL_SCREEN.
# macOS's notifications, and the least state that counts: Game Mode on, and heavy thermal pressure.
_MACOS_STATES = {
    "com.apple.system.console_mode_changed": (1, Cause.GPU),
    "com.apple.system.thermalpressurelevel": (2, Cause.HEAT),
}


class MachineSignals:
    """Asks psutil, NVIDIA's driver and the system. A signal that a machine lacks is never given."""

    def __init__(self, low_ram_bytes: int | None) -> None:
        """Blocks."""
        import pynvml  # It takes some megabytes, which other nodes are spared.

        self._nvml: Any = pynvml
        self._low_ram_bytes = low_ram_bytes or _low_bytes(total_ram())
        self._processes: object = None
        self._pools: set[str] = set()
        self._gpus: list[tuple[str, object]] = []  # Each one's name and handle.
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            self._gpus = [(pynvml.nvmlDeviceGetName(handle), handle) for handle in handles]

    def read(self, member: Member) -> Signals:
        """Blocks. `member` is this node's latest report."""
        battery = psutil.sensors_battery() if member.portable else None
        if battery and battery.power_plugged is False:  # None means that the system can't tell.
            return Signals([Cause.BATTERY])  # Asking a laptop's GPU would keep it awake.
        promised = Counter[str]()
        for memory in (*(spec.stage.memory for spec in member.hot), *member.reserved.values()):
            promised.update(memory)
        if not any(pause.reason for pause in member.pauses.values()):
            self._pools = set(+promised)
        causes, pools = set(_system_causes()), {}
        if RAM in self._pools:
            pools[RAM] = PoolUse(free_ram(), family_resident_bytes(), self._low_ram_bytes)
        # The engine and the driver number GPUs differently, so those of one name count as one.
        for name in {device.description for device in member.devices}:
            handles = [handle for each, handle in self._gpus if each == name]
            ours = {device.pool for device in member.devices if device.description == name} - {RAM}
            causes.update(cause for handle in handles for cause in self._gpu_causes(handle))
            if handles and ours & self._pools:
                with contextlib.suppress(self._nvml.NVMLError):
                    sizes = [self._nvml.nvmlDeviceGetMemoryInfo(handle) for handle in handles]
                    free, low = sum(s.free for s in sizes), sum(_low_bytes(s.total) for s in sizes)
                    pools[name] = PoolUse(free, sum(promised[pool] for pool in ours), low)
        before, self._processes = self._processes, (member.hot, member.loading, member.reserved)
        return Signals(causes, pools, bool(member.loading) or before != self._processes)

    def _gpu_causes(self, handle: object) -> Iterator[Cause]:
        nvml = self._nvml
        with contextlib.suppress(nvml.NVMLError):  # It also raises when no process has run.
            since_us = int((time.time() - _USE_WINDOW_S) * 1e6)
            samples = nvml.nvmlDeviceGetProcessUtilization(handle, since_us)
            if any(each.smUtil >= _BUSY_PERCENT and _is_foreign(each.pid) for each in samples):
                yield Cause.GPU
        with contextlib.suppress(nvml.NVMLError):
            slowdown = nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
            limit_c = nvml.nvmlDeviceGetTemperatureThreshold(handle, slowdown)
            if _is_hot(nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU), limit_c):
                yield Cause.HEAT


def _low_bytes(total_bytes: int) -> int:
    return max(GIB, total_bytes // 20)


def _is_hot(now_c: float, limit_c: float | None) -> bool:
    """Sensors without a real limit give none, or one that is absurdly low."""
    return limit_c is not None and limit_c >= 70 and now_c >= limit_c - _HEAT_MARGIN_C


def _is_foreign(pid: int) -> bool:
    """In a container the driver gives the host's ids, so one that isn't found may be ours."""
    try:
        process = psutil.Process(pid)
        return psutil.Process() not in (process, *process.parents())
    except psutil.AccessDenied:
        return True
    except psutil.Error:
        return False


def _system_causes() -> Iterator[Cause]:
    if sys.platform == "win32":
        state = ctypes.c_int()
        ctypes.windll.shell32.SHQueryUserNotificationState(ctypes.byref(state))
        if state.value == _D3D_FULL_SCREEN:
            yield Cause.GPU
    elif sys.platform == "darwin":
        for name, (least, cause) in _MACOS_STATES.items():
            with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
                line = subprocess.check_output(["/usr/bin/notifyutil", "-g", name], timeout=5)
                if int(line.split()[-1]) >= least:
                    yield cause
    elif sys.platform == "linux":
        sensors = (each for chip in psutil.sensors_temperatures().values() for each in chip)
        if any(_is_hot(sensor.current, sensor.critical) for sensor in sensors):
            yield Cause.HEAT
