"""What this machine offers the cluster, and the checks of `potluck doctor`."""

import contextlib
import hashlib
import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec
import psutil

from potluck.cluster.state import Cores
from potluck.core.errors import DiskError, InvalidRequestError, PotluckError
from potluck.core.hardware import CPU, RAM, Device, Speed, budget_pool
from potluck.core.shape import Family
from potluck.core.views import Check
from potluck.disk import Record, cache_folder
from potluck.engine import installation
from potluck.engine.cores import cpu_tuning, default_threads
from potluck.engine.devices import DetectedDevices
from potluck.ggml.location import PIN, library_folder
from potluck.mesh.diagnosis import Diagnosis
from potluck.mesh.mesh import Mesh
from potluck.node import device_query
from potluck.node.memory import MemoryBudget
from potluck.node.settings import Settings

SPEED_VERSION = 1
_MEASUREMENT_LIFE_S = 30 * 24 * 3600

log = logging.getLogger(__name__)


class Hardware:
    """This machine's devices with their measured speeds, and the memory that stages may take.

    A measurement is cached by everything that affects it. A GPU that computes wrongly or can't
    be measured is left out, unless `--device` names it.
    """

    def __init__(self, settings: Settings) -> None:
        """Blocks for some seconds the first time that a device is seen."""
        detected = _list_devices()
        self.cores = Cores(_host_id(), _allowed_cores(), settings.threads or default_threads())
        self.portable = _has_battery()
        self.left_out: dict[str, str] = {}  # Why each such GPU is, by its name.
        measured = []
        for device in _chosen_devices(detected, settings.device):
            optional = device.name != CPU and not settings.device
            try:
                if optional:  # At every start, since its driver may have changed.
                    device_query.query_devices(device_query.CheckDevice(device.name), float)
                speeds = self._speeds(device, again=settings.remeasure)
            except PotluckError as error:
                if not optional:
                    raise
                self.left_out[device.name] = str(error)
                log.warning("%s is left out: %s", device.name, error)
            else:
                measured.append(msgspec.structs.replace(device, speeds=speeds))
        self.devices = tuple(measured)
        used = {RAM, *(pool for d in measured for pool in (d.pool, budget_pool(d.name)))}
        pools = {name: pool for name, pool in detected.pools.items() if name in used}
        self.memory = MemoryBudget(settings.memory_bytes, pools, lambda: _list_devices().pools)

    def _speeds(self, device: Device, *, again: bool) -> dict[Family, Speed]:
        threads = self.cores.threads
        build = sorted((str(file), file.stat().st_size) for file in library_folder().glob("*"))
        facts = (PIN, build, device, threads, len(self.cores.allowed), cpu_tuning(threads))
        key = hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]
        path = cache_folder() / f"speed-{key}.json"
        record = Record(path, tuple[float, dict[Family, Speed]], SPEED_VERSION)
        with contextlib.ExitStack() as stack:
            # Nodes that start together on one machine would spoil each other's measurements.
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(cache_folder() / "speed.lock", timeout=120))
            known = None if again else record.read()
            if known and abs(time.time() - known[0]) < _MEASUREMENT_LIFE_S:
                return known[1]
            log.info("Measuring %s (%s)", device.name, device.description)
            query = device_query.MeasureSpeed(device.name, threads)
            speeds = device_query.query_devices(query, dict[Family, Speed])
            assert speeds is not None
            with contextlib.suppress(DiskError):
                record.write((time.time(), speeds))
            return speeds


def _list_devices() -> DetectedDevices:
    detected = device_query.query_devices(device_query.ListDevices(), DetectedDevices)
    assert detected is not None
    return detected


def _chosen_devices(detected: DetectedDevices, names: tuple[str, ...]) -> list[Device]:
    known = {device.name.lower(): device for device in detected.devices}
    for name in names:
        if name.lower() not in known:
            have = ", ".join(device.name for device in detected.devices)
            raise InvalidRequestError(
                f"--device {name}: this machine has {have}. If a GPU is missing, run "
                "`potluck doctor`."
            )
    return [known[name] for name in dict.fromkeys(map(str.lower, names or known))]


def _has_battery() -> bool:
    try:
        return psutil.sensors_battery() is not None
    except (AttributeError, OSError, ValueError):  # Not every system can tell.
        return False


def _host_id() -> str:
    """The same in every container of one running Linux system; elsewhere, close to it."""
    try:
        mark = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        mark = f"{round(psutil.boot_time())} {psutil.virtual_memory().total}"
    return hashlib.sha256(mark.encode()).hexdigest()[:16]


def _allowed_cores() -> tuple[int, ...]:
    everything = tuple(range(psutil.cpu_count() or 1))
    if sys.platform == "darwin":
        return everything
    return tuple(psutil.Process().cpu_affinity() or everything)


def examine(hardware: Hardware, mesh: Mesh) -> list[Check]:
    """Blocks while each device is tested."""
    return [
        _check_build(),
        *map(_check_device, hardware.devices),
        *(
            Check(name, "problem", f"It is left out: {why} Then restart this node.")
            for name, why in hardware.left_out.items()
        ),
        _check_extra(),
        *_check_network(mesh, mesh.diagnosis()),
    ]


def _check_build() -> Check:
    if advice := device_query.query_devices(device_query.CheckBuild(), str):
        return Check("build", "problem", advice)
    return Check("build", "ok", f"Engine {PIN} supports every GPU here.")


def _check_extra() -> Check:
    if installation.has_extra():
        return Check("training", "ok", "The `train` extra is installed.")
    lack = "Only training and evolution need the `train` extra, which is missing."
    return Check("training", "ok", f"{lack} {installation.adding_the_extra()}")


def _check_device(device: Device) -> Check:
    try:
        device_query.query_devices(device_query.CheckDevice(device.name), float)
    except PotluckError as error:
        return Check(device.name, "problem", str(error))
    rate = max(speed.decode_bytes_per_s for speed in device.speeds.values())
    detail = f"{device.description} computes correctly, and reads weights at {rate / 1e9:.1f} GB/s."
    return Check(device.name, "ok", detail)


def _check_firewall(mesh_port: int) -> Check:
    """Windows lets nothing in unless a rule says so."""
    firewall, name = "netsh advfirewall firewall", f"name=Potluck-{mesh_port}"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.check_output([*firewall.split(), "show", "rule", name], timeout=20)
        if str(mesh_port).encode() in shown:
            return Check("firewall", "ok", f"A rule lets port {mesh_port} in.")
    rules = (
        f"{firewall} add rule {name} dir=in action=allow profile=private "
        f"protocol={protocol} localport={port}"
        for protocol, port in (("TCP", mesh_port), ("UDP", 5353))
    )
    step = "If others can't dial it, mark the network as Private and run these as an administrator:"
    return Check("firewall", "warning", "\n".join([f"No rule opens this node. {step}", *rules]))


def _check_network(mesh: Mesh, diagnosis: Diagnosis) -> Iterator[Check]:
    yield Check("mesh port", "ok", f"Listening at {', '.join(diagnosis.addresses)}.")
    yield {
        "off": Check("multicast", "ok", "Discovery is off."),
        "works": Check("multicast", "ok", "mDNS hears other nodes."),
        "silent": Check("multicast", "warning", "mDNS can send, but has heard no other node."),
        "failed": Check("multicast", "warning", f"mDNS fails: {diagnosis.multicast_error}."),
    }[diagnosis.multicast]
    if sys.platform == "win32":
        yield _check_firewall(diagnosis.port)
    peers = mesh.peers()
    for reach in diagnosis.peers:
        ways = {(True, True): "in both directions", (True, False): "from here only"}
        detail = f"Can be dialled {ways.get((reach.outbound, reach.inbound), 'from there only')}"
        if peer := peers.get(reach.id):
            link = peer.link
            detail += f"; {link.latency_ms:.1f} ms one way, {link.bytes_per_s / 125e3:,.0f} Mbit/s"
        both = reach.inbound and reach.outbound
        yield Check(f"peer {reach.name}", "ok" if both else "warning", f"{detail}.")
    if advice := diagnosis.advice():
        yield Check("cluster", "warning", "\n".join(advice))
