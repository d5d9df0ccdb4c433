"""Which GPUs a machine has, whatever its engine sees, and the back ends that would use them."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from potluck.engine.installation import adding_a_gpu

Backend = Literal["cuda", "vulkan", "rocm", "metal", "cpu"]
GGML_NAMES: dict[Backend, str] = {
    "cuda": "CUDA",
    "vulkan": "Vulkan",
    "rocm": "ROCm",
    "metal": "MTL",
    "cpu": "CPU",
}

_LAST_CUDA_12 = (12, 9)
_CUDA_13_CAPABILITY = 7.5
_ON_WSL = "usr/lib/wsl/lib/nvidia-smi"
_PCI_VENDORS = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}
# Each vendor's back ends, best first. An engine serves one vendor: the first one present.
_BACKENDS: dict[str, tuple[Backend, ...]] = {
    "Apple": ("metal",),
    "NVIDIA": ("cuda", "vulkan"),
    "AMD": ("vulkan", "rocm"),  # Vulkan needs only the driver, and supports more cards.
    "Intel": ("vulkan",),
}


class Gpus(Struct, frozen=True):
    """The vendor whose GPUs an engine should serve, and the runtimes that this machine has."""

    vendor: str | None
    cuda: tuple[int, int] | None = None  # The newest release that the driver and every card run.
    has_rocm: bool = False

    def backends(self) -> list[Backend]:
        """Those worth trying, best first."""
        usable = {"cuda": bool(self.cuda and self.cuda >= (12, 0)), "rocm": self.has_rocm}
        own = _BACKENDS.get(self.vendor or "", ())
        return [*(each for each in own if usable.get(each, True)), "cpu"]

    def advice(self, built: Collection[str], working: Collection[str]) -> str | None:
        """Why a GPU is unused, if one is. The back ends go by ggml's names."""
        suitable = {GGML_NAMES[each] for each in _BACKENDS.get(self.vendor or "", ())}
        if self.vendor == "Intel":
            suitable.add("SYCL")
        if not suitable or suitable & set(working):
            return None
        if idle := suitable & set(built):
            return (
                f"This machine has an {self.vendor} GPU and the engine has {min(idle)}, but it "
                "finds no device. Install or update the GPU's driver; in a container, pass the GPU "
                "through."
            )
        step = adding_a_gpu() or "Run `potluck engine install`, which tests before it switches."
        return f"This machine has an {self.vendor} GPU that this engine can't use. {step}"


def find_gpus() -> Gpus:
    present = gpu_vendors()
    vendor = next((vendor for vendor in _BACKENDS if vendor in present), None)
    has_rocm = bool(os.environ.get("HIP_PATH") or shutil.which("hipconfig"))
    return Gpus(vendor, cuda_version() if vendor == "NVIDIA" else None, has_rocm)


def gpu_vendors(root: Path = Path("/")) -> set[str]:
    if sys.platform == "darwin":
        return {"Apple"} if platform.machine() == "arm64" else set()
    found = {_PCI_VENDORS[code] for code in _display_vendor_codes(root) if code in _PCI_VENDORS}
    # WSL hides the PCI device, but passes NVIDIA's driver through.
    return found | ({"NVIDIA"} if (root / _ON_WSL).exists() else set())


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the installed driver and every card run."""
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d+)", _nvidia_smi())
    if not found:
        return None
    newest = int(found[1]), int(found[2])
    # The last driver for a GTX 10 card reports CUDA 13, which has no code for that card.
    cards = re.findall(r"\d+\.\d+", _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader"))
    if any(float(card) < _CUDA_13_CAPABILITY for card in cards):
        return min(newest, _LAST_CUDA_12)
    return newest


def _nvidia_smi(*words: str) -> str:
    program = shutil.which("nvidia-smi") or f"/{_ON_WSL}"
    try:
        done = subprocess.run([program, *words], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _display_vendor_codes(root: Path) -> list[str]:
    codes = []
    if sys.platform == "win32":
        import winreg

        displays = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
        for index in range(32):
            name = rf"{displays}\{index:04}"
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
                identity = str(winreg.QueryValueEx(key, "MatchingDeviceId")[0])
                codes += re.findall(r"ven_(\w{4})", identity.lower())
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            if (device / "class").read_text().startswith("0x03"):
                codes.append((device / "vendor").read_text().strip().removeprefix("0x"))
    return codes
