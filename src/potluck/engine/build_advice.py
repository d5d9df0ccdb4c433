"""Which GPUs a machine has, whatever libllama sees, and the build that would use them."""

import platform
import re
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from msgspec import Struct

from potluck.engine.installation import pip_install

_PACKAGE = "llama-cpp-python"
_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_WHEELS = ((11, 8), (12, 1), (12, 2), (12, 3), (12, 4), (12, 5), (13, 0), (13, 2))
_LAST_CUDA_12 = (12, 9)
_CUDA_13_CAPABILITY = 7.5
_PCI_VENDORS = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}

# The back ends that drive each vendor's GPUs. A build serves one vendor: the first one present.
_BACKENDS = {
    "Apple": {"MTL"},
    "NVIDIA": {"CUDA", "Vulkan"},
    "AMD": {"ROCm", "Vulkan"},
    "Intel": {"SYCL", "Vulkan"},
}


class BuildAdvice(Struct, frozen=True):
    """Why a GPU is unused, and what its owner can do about it."""

    finding: str
    step: str
    command: str | None  # None when the build is right and the driver is at fault.


def advise(
    vendors: Collection[str],
    *,
    built: Collection[str],
    working: Collection[str],
    cuda: tuple[int, int] | None,
) -> BuildAdvice | None:
    """`built` names the build's back ends, and `working` those that found a device."""
    vendor = next((vendor for vendor in _BACKENDS if vendor in vendors), None)
    if vendor is None or _BACKENDS[vendor] & set(working):
        return None
    if idle := _BACKENDS[vendor] & set(built):
        return BuildAdvice(
            f"This machine has an {vendor} GPU and libllama has {min(idle)}, but it finds no "
            "device.",
            "Install or update the GPU's driver; in a container, pass the GPU through.",
            None,
        )
    # Vulkan needs only the driver. ROCm needs its own runtime and supports fewer cards.
    wheel, needs = "metal" if vendor == "Apple" else "vulkan", ""
    supported = [wanted for wanted in _CUDA_WHEELS if cuda and wanted <= cuda]
    if vendor == "NVIDIA" and supported:
        major, minor = supported[-1]
        wheel, needs = f"cu{major}{minor}", f" It needs the CUDA {major} runtime and cuBLAS."
    # With a second index, pip could pick the same version's source and build it again.
    words = ["--force-reinstall", "--no-deps", "--no-cache-dir", f"{_PACKAGE}=={version(_PACKAGE)}"]
    return BuildAdvice(
        f"This machine has an {vendor} GPU that this build of libllama can't use.",
        f"Install the {wheel} build.{needs}",
        pip_install(*words, "--index-url", f"{_WHEELS}/{wheel}"),
    )


def gpu_vendors(root: Path = Path("/")) -> set[str]:
    if sys.platform == "darwin":
        return {"Apple"} if platform.machine() == "arm64" else set()
    found = {_PCI_VENDORS[code] for code in _display_vendor_codes(root) if code in _PCI_VENDORS}
    # WSL hides the PCI device, but passes NVIDIA's driver through.
    return found | ({"NVIDIA"} if (root / "usr/lib/wsl/lib/nvidia-smi").exists() else set())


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
    try:
        done = subprocess.run(["nvidia-smi", *words], capture_output=True, timeout=20, check=True)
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
