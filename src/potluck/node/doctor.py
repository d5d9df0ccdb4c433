"""Checking that this machine's devices, ports and links work."""

from collections.abc import Iterator

from potluck.core.errors import PotluckError
from potluck.core.hardware import Device
from potluck.core.views import Check
from potluck.engine import installation
from potluck.engine.advice import Advice
from potluck.mesh.diagnosis import Diagnosis
from potluck.mesh.mesh import Mesh
from potluck.node.device_query import Build, Kernel, ask
from potluck.node.hardware import ENGINE


def examine(devices: tuple[Device, ...], mesh: Mesh) -> list[Check]:
    """Blocks while each device runs a kernel."""
    return [_build(), *map(_device, devices), _extra(), *_network(mesh, mesh.diagnosis())]


def _build() -> Check:
    advice = ask(Build(), Advice)
    if advice is None:
        return Check("build", "ok", f"llama-cpp-python {ENGINE} leaves no GPU here unused.")
    step = advice.step
    if advice.command:
        step = installation.adding_a_gpu() or f"{step}\n{advice.command}"
    return Check("build", "problem", f"{advice.finding} {step}")


def _extra() -> Check:
    if installation.has_extra():
        return Check("training", "ok", "The `train` extra is installed.")
    lack = "Only training and evolution need the `train` extra, which is missing."
    return Check("training", "ok", f"{lack} {installation.adding_the_extra()}")


def _device(device: Device) -> Check:
    try:
        ask(Kernel(device.name), float)
    except PotluckError as error:
        return Check(device.name, "problem", str(error))
    rate = max(speed.decode_bytes_per_s for speed in device.speeds.values())
    detail = f"{device.description} computes correctly, and reads weights at {rate / 1e9:.1f} GB/s."
    return Check(device.name, "ok", detail)


def _network(mesh: Mesh, diagnosis: Diagnosis) -> Iterator[Check]:
    yield Check("mesh port", "ok", f"Listening at {', '.join(diagnosis.addresses)}.")
    yield {
        "off": Check("multicast", "ok", "Discovery is off."),
        "works": Check("multicast", "ok", "mDNS hears other nodes."),
        "silent": Check("multicast", "warning", "mDNS can send, but has heard no other node."),
        "failed": Check("multicast", "warning", f"mDNS fails: {diagnosis.multicast_error}."),
    }[diagnosis.multicast]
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
