"""Where an engine can come from, best first, and fetching one into a folder.

Every engine is a wheel, so pip downloads, verifies, compiles and unpacks, with the user's settings.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from potluck.core.errors import UnavailableError
from potluck.ggml.location import PACKAGE, PIN, RUNTIME
from potluck.install.gpus import Backend, Gpus
from potluck.install.release import RELEASE_VARIABLE, find_wheel, release_url

UPSTREAM = "https://abetlen.github.io/llama-cpp-python/whl"

_UPSTREAM_CUDA = ((13, 2), (13, 0), (12, 5), (12, 4))
_CUDA_RUNTIMES = {
    12: ("nvidia-cuda-runtime-cu12>=12.8,<13", "nvidia-cublas-cu12>=12.8,<13"),
    13: ("nvidia-cuda-runtime>=13,<14", "nvidia-cublas>=13,<14"),
}
# The program that shows a back end's toolkit to be there, and the switch that builds with it.
_TOOLKITS: dict[Backend, tuple[str, str]] = {
    "cuda": ("nvcc", "-DGGML_CUDA=ON"),
    "vulkan": ("glslc", "-DGGML_VULKAN=ON"),
    "rocm": ("hipconfig", "-DGGML_HIP=ON"),
    "metal": ("xcrun", "-DGGML_METAL=ON"),
}
_COMPILERS = {
    "darwin": "xcode-select --install",
    "win32": "Visual Studio's build tools for C++",
    "linux": "apt install build-essential, or your system's equivalent",
}


class Source(Struct, frozen=True):
    """One way to get an engine."""

    backend: Backend
    origin: str  # Completes "The engine is …".
    index: str | None = None  # The page that lists its wheel. None to compile it.
    package: str = PACKAGE
    runtime: tuple[str, ...] = ()


def sources(backends: Sequence[Backend], gpus: Gpus, *, prebuilt: bool) -> Iterator[Source]:
    """Any prebuilt engine for the GPU, then compiling for it, and only then the CPU's."""
    for on_cpu in (False, True):
        group = [each for each in backends if (each == "cpu") == on_cpu]
        for backend in group if prebuilt else ():
            yield from _prebuilt(backend, gpus)
        yield from (Source(backend, f"compiled here for {backend}") for backend in group)


def _prebuilt(backend: Backend, gpus: Gpus) -> Iterator[Source]:
    if release := release_url():
        yield Source(
            backend,
            f"Potluck's portable {backend} build",
            f"{release}/index.html",
            f"potluck-engine-{backend}",
            _CUDA_RUNTIMES[12] if backend == "cuda" else (),
        )
    if os.environ.get(RELEASE_VARIABLE):
        return
    name: str = backend
    runtime: tuple[str, ...] = ()
    if backend == "cuda":
        # A driver runs every release of its major version.
        runs = (each for each in _UPSTREAM_CUDA if each <= (gpus.cuda or (0, 0)))
        major, minor = next(runs, _UPSTREAM_CUDA[-1])
        name, runtime = f"cu{major}{minor}", _CUDA_RUNTIMES[major]
    elif backend == "rocm":
        name = "hip-radeon" if sys.platform == "win32" else "rocm72"
    index = f"{UPSTREAM}/{name}/{PACKAGE}/"
    yield Source(backend, f"{PACKAGE}'s {name} build", index, PACKAGE, runtime)


def locate(source: Source) -> str | None:
    """The link to its wheel, or None to compile. Raises at once if it can't be had."""
    if source.index:
        return find_wheel(source.index, source.package, PIN)
    if not _has_compiler():
        step = _COMPILERS.get(sys.platform, "a C++ compiler")
        raise UnavailableError(f"There is no C++ compiler. To get one: {step}.")
    if (toolkit := _TOOLKITS.get(source.backend)) and not shutil.which(toolkit[0]):
        raise UnavailableError(f"Its toolkit is missing: there is no {toolkit[0]} on the path.")
    return None


def _has_compiler() -> bool:
    if named := os.environ.get("CXX", "").partition(" ")[0]:
        return bool(shutil.which(named))
    if sys.platform == "win32":  # CMake finds Visual Studio's through its installer.
        programs = Path(os.environ.get("PROGRAMFILES(X86)", ""))
        if (programs / "Microsoft Visual Studio/Installer/vswhere.exe").exists():
            return True
    if sys.platform == "darwin":  # Its `c++` is there even without the tools.
        return subprocess.run(["xcode-select", "-p"], capture_output=True).returncode == 0
    return bool(shutil.which("c++"))


def fetch(source: Source, link: str | None, folder: Path, log: Path) -> None:
    if link:
        _pip(folder, log, link)
    else:
        switches = ["-DGGML_RPC=ON", *_TOOLKITS.get(source.backend, ())[1:], *_without_amx()]
        arguments = " ".join([*switches, os.environ.get("CMAKE_ARGS", "")])
        # pip's cache ignores CMAKE_ARGS.
        wanted = ("--no-cache-dir", "--no-binary", PACKAGE, f"{PACKAGE}=={PIN}")
        _pip(folder, log, *wanted, CMAKE_ARGS=arguments)
    if source.runtime:
        _pip(folder / RUNTIME, log, "--only-binary", ":all:", *source.runtime)


def _without_amx() -> list[str]:
    """GCC 12 miscompiles the set-up of AMX's tiles, and libllama dies in its first prefill."""
    with suppress(OSError):
        if platform.machine() == "x86_64" and "amx_int8" in Path("/proc/cpuinfo").read_text():
            return ["-DCMAKE_CXX_FLAGS=-mno-amx-int8"]
    return []


def _pip(target: Path, log: Path, *words: str, **variables: str) -> None:
    command = [sys.executable, "-P", "-m", "pip", "install", "--disable-pip-version-check"]
    command += ["--no-input", "--no-user", "--no-deps", "--no-compile", "--target", str(target)]
    done = subprocess.run(
        [*command, *words],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr if sys.stderr.isatty() else subprocess.DEVNULL,  # Its progress bars.
        stderr=subprocess.PIPE,
    )
    if done.returncode:
        with log.open("ab") as file:
            file.write(done.stderr)
        errors = re.findall(
            r"(?im)^\s*(?:CMake )?error:? (.+)", done.stderr.decode(errors="replace")
        )
        first = errors[0].strip().partition(". ")[0].rstrip(".")[:200] if errors else "no reason"
        raise UnavailableError(f"pip failed: {first}. Its output is in {log}.")
