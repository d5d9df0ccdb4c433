"""What `--yield` reads. The hardware that CI lacks is played by psutil's and NVML's own types."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from msgspec.structs import replace

from potluck.cluster.yielding import Cause
from potluck.core.units import GIB
from potluck.node.signals import MachineSignals
from tests.cluster.members import DEVICE, member

NAME = "NVIDIA GeForce RTX 4090"
GPU = replace(DEVICE, name="Vulkan1", kind="gpu", description=NAME, pool="Vulkan1")
GAMING = member("a", devices=(DEVICE, GPU), reserved={"job": {"Vulkan1": 20 * GIB}})


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(percent={}, celsius=60)

    def utilisation(*_):
        if not card.percent:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        sample = pynvml.c_nvmlProcessUtilizationSample_t
        return [sample(pid=pid, smUtil=percent) for pid, percent in card.percent.items()]

    for name, call in {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetName": lambda _: NAME,
        "DeviceGetMemoryInfo": lambda _: pynvml.c_nvmlMemory_t(total=24 * GIB, free=3 * GIB),
        "DeviceGetProcessUtilization": utilisation,
        "DeviceGetTemperature": lambda *_: card.celsius,
        "DeviceGetTemperatureThreshold": lambda *_: 95,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.setattr("potluck.node.signals._system_causes", tuple)
    return card


def test_a_gpu_is_wanted_only_by_a_busy_process_that_is_not_ours(card):
    read = MachineSignals(None).read
    assert not read(GAMING).causes and read(GAMING).pools[NAME][:2] == (3 * GIB, 20 * GIB)
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as stage:
        card.percent = {stage.pid: 99, os.getppid(): 15, 2**31 - 1: 99}
        causes = read(GAMING).causes
        stage.communicate(b"\n")
    assert not causes
    card.percent, card.celsius = {os.getppid(): 80}, 92
    assert read(GAMING).causes == {Cause.GPU, Cause.HEAT}
    assert not read(member("a")).causes, "This node doesn't offer that GPU."


@pytest.mark.parametrize("plugged", [True, False, None])
def test_only_a_battery_that_is_known_to_be_in_use_counts(monkeypatch, plugged):
    monkeypatch.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=plugged))
    causes = MachineSignals(None).read(member("a", portable=True)).causes
    assert (Cause.BATTERY in causes) == (plugged is False)
