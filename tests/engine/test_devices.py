"""What a machine offers. Containers and GPUs that this one lacks are folders shaped like /sys."""

import math
import os
import sys

import pytest
from msgspec.structs import astuple

from potluck.core.errors import DiskError, UnavailableError
from potluck.core.units import GIB, MIB
from potluck.engine import cores, devices, host, native
from potluck.engine.probe import measure
from potluck.install.gpus import Gpus, cuda_version, gpu_vendors

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's files and calls")


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_the_cpu_is_surveyed_and_multiplies():
    survey = devices.detect_devices()
    cpu, ram = survey.devices[0], survey.pools["ram"]
    assert (cpu.name, cpu.kind, cpu.pool) == ("cpu", "cpu", "ram")
    assert 0 < ram.free_bytes < ram.total_bytes
    assert 0 < devices.check_kernel("cpu") < 0.02


@pytest.mark.parametrize("factor", [1.1, math.nan])
def test_a_wrong_kernel_is_caught(monkeypatch, factor):
    multiply = native.multiply
    monkeypatch.setattr(native, "multiply", lambda *given: factor * multiply(*given))
    with pytest.raises(UnavailableError, match="wrongly"):
        devices.check_kernel("cpu")


def test_unified_memory_is_ram_with_a_budget_of_its_own(monkeypatch):
    gpus = [
        native.Gpu("MTL0", "Apple M2", "MTL", False, 10 * GIB, 11 * GIB),
        native.Gpu("Vulkan0", "Iris", "Vulkan", True, 99 * GIB, 99 * GIB),
        native.Gpu("CUDA0", "RTX", "CUDA", False, 7 * GIB, 8 * GIB),
    ]
    monkeypatch.setattr(native, "gpus", lambda: gpus)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(devices, "free_ram", lambda: 14 * GIB)
    survey = devices.detect_devices()
    assert [device.pool for device in survey.devices] == ["ram", "ram", "ram", "CUDA0"]
    free = {name: pool.free_bytes // GIB for name, pool in survey.pools.items()}
    assert free == {"ram": 14, "MTL0 budget": 10, "Vulkan0 budget": 99, "CUDA0": 7}


def test_a_parents_cgroup_v2_limits_apply(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 100 * MIB,
        "sys/fs/cgroup/pod/memory.current": 90 * MIB,
        "sys/fs/cgroup/pod/memory.stat": f"active_file {5 * MIB}\ninactive_file {20 * MIB}",
        "sys/fs/cgroup/pod/cpu.max": "30000 100000",
    }
    root = tree(tmp_path, files)
    assert (host.free_ram(root), host.total_ram(root)) == (35 * MIB, 100 * MIB)
    assert cores.default_threads(root) == 1


def test_cgroup_v1_limits_apply_where_only_the_containers_group_is_mounted(tmp_path):
    files = {
        "proc/self/cgroup": "5:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {20 * MIB}",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    }
    root = tree(tmp_path, files)
    assert (host.free_ram(root), cores.default_threads(root)) == (50 * MIB, 1)


@linux
def test_threads_follow_cores_and_affinity(tmp_path):
    allowed = os.sched_getaffinity(0)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    shared = tree(tmp_path / "shared", {siblings.format(cpu): "0-999" for cpu in allowed})
    apart = tree(tmp_path / "apart", {siblings.format(cpu): cpu for cpu in allowed})
    assert (cores.default_threads(shared), cores.default_threads(apart)) == (1, len(allowed))
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert cores.default_threads(apart) == 1
    finally:
        os.sched_setaffinity(0, allowed)


@linux
def test_threads_are_bound_only_where_they_take_every_core(tmp_path):
    allowed = os.sched_getaffinity(0)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = tree(tmp_path, {siblings.format(cpu): cpu for cpu in allowed})
    counts = range(1, len(allowed) + 2)
    bound = [count for count in counts if "OMP_PROC_BIND" in cores.cpu_tuning(count, root)]
    assert bound == [len(allowed)] * (len(allowed) > 1)


@linux
@pytest.mark.parametrize("kind", ["intel", "arm"])
def test_efficiency_cores_are_left_out(tmp_path, monkeypatch, kind):
    cpus, allowed = "sys/devices/system/cpu/cpu", list(range(8))
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: allowed)
    siblings = ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7]
    files = {f"{cpus}{n}/topology/thread_siblings_list": each for n, each in enumerate(siblings)}
    if kind == "intel":
        files["sys/devices/cpu_atom/cpus"] = "4-6,7\n"
    else:
        files |= {f"{cpus}{n}/cpu_capacity": [1024, 800, 400, 400][n // 2] for n in range(8)}
    root = tree(tmp_path, files)
    assert cores.default_threads(root) == 2
    assert cores.cpu_tuning(2, root)["OMP_PLACES"] == "{0,1},{2,3}"
    allowed[:] = [5, 6, 7]  # Its owner has kept it to those.
    assert cores.default_threads(root) == 3


def test_windows_lists_its_processors_in_records_of_32_bytes():
    def record(processor, core, rank):
        return bytes([32, *[0] * 13, processor, core, 0, 0, rank, *[0] * 13])

    listed = [(0, 0, 1), (1, 0, 1), (2, 2, 0)]
    assert list(cores.cpu_sets(b"".join(record(*each) for each in listed))) == listed


@linux
def test_gpus_are_told_from_other_pci_devices(tmp_path):
    files = {"gpu/class": "0x030200", "gpu/vendor": "0x10de"}
    files |= {"nic/class": "0x020000", "nic/vendor": "0x8086"}
    tree(tmp_path / "sys/bus/pci/devices", files)
    assert gpu_vendors(tmp_path) == {"NVIDIA"}


@pytest.mark.parametrize("vendor", ["NVIDIA", "AMD", "Intel", "Apple"])
def test_a_cpu_build_beside_a_gpu_gets_the_command(vendor):
    assert "`potluck engine install`" in Gpus(vendor).advice(built=["CPU"], working=["RPC"])


def test_the_right_build_gets_no_command():
    built = ["CUDA", "CPU"]
    assert Gpus(None).advice(built, working=[]) is None
    assert Gpus("NVIDIA").advice(built, working=["CUDA"]) is None
    advice = Gpus("NVIDIA").advice(built, working=[])
    assert "driver" in advice and "potluck" not in advice


@linux
@pytest.mark.parametrize(
    ("driver", "cards", "newest"),
    [("13.0", "8.6 12.0", (13, 0)), ("13.0", "8.6 6.1", (12, 9)), ("12.2", "6.1", (12, 2))],
)
def test_an_old_card_keeps_to_cuda_12(tmp_path, monkeypatch, driver, cards, newest):
    script = f"[ $# = 0 ] && echo '| CUDA Version: {driver} |' || printf '%s\\n' {cards}"
    (tree(tmp_path, {"nvidia-smi": f"#!/bin/sh\n{script}"}) / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cuda_version() == newest


def test_the_probe_measures_every_family_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    speeds = measure("cpu", 2)
    assert set(speeds) == {"q4", "q8", "f16"}
    assert all(0 < figure < math.inf for speed in speeds.values() for figure in astuple(speed))
    assert not list(tmp_path.iterdir())


def test_the_probe_names_a_folder_that_it_cannot_use(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "file"))
    with pytest.raises(DiskError, match="file"):
        measure("cpu", 2)
