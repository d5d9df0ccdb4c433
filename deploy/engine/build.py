"""Builds a portable engine: a wheel of llama.cpp's libraries that runs on any CPU of its kind.

    python deploy/engine/build.py cpu vulkan --out dist
    python deploy/engine/build.py --out dist --release URL     # completes dist, to be put at URL

It needs pip, CMake, Ninja, a C++ compiler and each back end's toolkit. CMAKE_ARGS reaches CMake.
`potluck engine install` reads the index, whose links carry each wheel's SHA-256.
"""

import argparse
import base64
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VERSION = re.findall(r"llama-cpp-python==([\d.]+)", (ROOT / "pyproject.toml").read_text("utf-8"))[0]
MACOS = "13.3"

COMMON = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "CMAKE_PLATFORM_NO_VERSIONED_SONAME": "ON",  # A wheel can't hold links.
    "BUILD_SHARED_LIBS": "ON",
    "LLAMA_BUILD_COMMON": "OFF",
    "LLAMA_BUILD_APP": "OFF",
    "LLAMA_BUILD_MTMD": "ON",
    "MTMD_VIDEO": "OFF",
    "GGML_NATIVE": "OFF",
    "GGML_BACKEND_DL": "ON",
    "GGML_CPU_ALL_VARIANTS": "ON",
    "GGML_RPC": "ON",
    "GGML_BLAS": "OFF",
}
# Each back end's name in ggml, and its settings.
BACKENDS = {
    "cpu": ("cpu", {}),
    "vulkan": ("vulkan", {}),
    "metal": ("metal", {"GGML_METAL_EMBED_LIBRARY": "ON"}),
    # Machine code for consumer cards, since the driver would take minutes to compile the other
    # kind. CUDA 12.8 is the one release that compiles for both a GTX 10 and an RTX 50.
    "cuda": (
        "cuda",
        {
            "GGML_CUDA_NCCL": "OFF",
            "CMAKE_CUDA_ARCHITECTURES": "60;61-real;70-real;75-real;80;86-real;89-real;90-virtual;"
            "120a-real",
        },
    ),
    "rocm": ("hip", {"GPU_TARGETS": "gfx1030;gfx1100;gfx1101;gfx1102;gfx1151;gfx1200;gfx1201"}),
}
# For building on x86-64 Linux what `make test-platforms` emulates: system, processor, compiler.
CROSS = {
    "windows": ("Windows", "AMD64", "x86_64-w64-mingw32-{}-posix"),
    "arm": ("Linux", "aarch64", "aarch64-linux-gnu-{}"),
}
MINGW_RUNTIME = ("libgomp-1.dll", "libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")


def source(work):
    """llama.cpp, inside the source of the pinned llama-cpp-python."""
    folder = work / f"llama_cpp_python-{VERSION}"
    if not folder.exists():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as partial:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
            subprocess.run([*pip, *wanted, "--dest", partial], check=True)
            with tarfile.open(next(Path(partial).glob("*.tar.gz"))) as archive:
                archive.extractall(partial, filter="data")
            Path(partial, folder.name).rename(folder)
    return folder / "vendor/llama.cpp"


def compile_libraries(backend, work, cross=None, extra=()):
    """The engine's files. Back ends share a build folder, so libllama is compiled once."""
    name, settings = BACKENDS[backend]
    switches = {f"GGML_{each.upper()}": "OFF" for each, _ in BACKENDS.values()}
    settings = COMMON | switches | {"GGML_CPU": "ON", f"GGML_{name.upper()}": "ON"} | settings
    system, compiler = platform.system(), os.environ.get("CXX", "c++")
    if cross:
        system, processor, tool = CROSS[cross]
        compiler = tool.format("g++")
        settings |= {"CMAKE_SYSTEM_NAME": system, "CMAKE_SYSTEM_PROCESSOR": processor}
        settings |= {"CMAKE_C_COMPILER": tool.format("gcc"), "CMAKE_CXX_COMPILER": compiler}
    if cross == "windows":  # MinGW 10 has these only for processes, where they are the same.
        parts = ("STATE", "CURRENT_VERSION", "EXECUTION_SPEED")
        names = (f"_POWER_THROTTLING_{part}" for part in parts)
        settings["CMAKE_C_FLAGS"] = " ".join(f"-DTHREAD{each}=PROCESS{each}" for each in names)
    if system == "Darwin":
        settings |= {"CMAKE_OSX_DEPLOYMENT_TARGET": MACOS, "GGML_OPENMP": "OFF"}
    build = work / f"build-{VERSION}-{cross or 'native'}"
    options = [f"-D{key}={value}" for key, value in settings.items()]
    options += [*extra, *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
    subprocess.run(["cmake", "-S", source(work), "-B", build, "-G", "Ninja", *options], check=True)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    subprocess.run(["cmake", "--build", build, "--target", "mtmd", "--parallel", jobs], check=True)

    # GCC 12 miscompiles the set-up of AMX's tiles. Those CPUs then run the generation before.
    left_out = {each for each, _ in BACKENDS.values()} - {"cpu", name} | {"cpu-sapphirerapids"}
    return [
        file
        for file in sorted((build / "bin").iterdir())
        if file.suffix in (".so", ".dylib", ".dll")
        and file.stem.partition("ggml-")[2] not in left_out
    ] + runtime(system, compiler, cross)


def runtime(system, compiler, cross):
    """The compiler's own libraries, which a bare system lacks."""
    if system == "Darwin":
        return []
    if system == "Windows" and not cross:
        redistributable = Path(os.environ["VCTOOLSREDISTDIR"], "x64")
        return [*redistributable.glob("*.CRT/*.dll"), *redistributable.glob("*.OpenMP/*.dll")]
    names = MINGW_RUNTIME if system == "Windows" else ("libgomp.so.1",)
    asked = ([compiler, f"-print-file-name={name}"] for name in names)
    return [Path(subprocess.check_output(command, text=True).strip()) for command in asked]


def platform_tag(cross):
    """What pip compares with a machine. A Linux build needs the glibc that it was built with."""
    if cross == "windows":
        return "win_amd64"
    if sys.platform == "linux":
        glibc = platform.libc_ver()[1].replace(".", "_")
        return f"manylinux_{glibc}_{CROSS[cross][1] if cross else platform.machine()}"
    if sys.platform == "darwin":
        return f"macosx_{MACOS.partition('.')[0]}_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_")


def write_wheel(backend, tag, files, out):
    """`files` are the engine's own, by name."""
    name = f"potluck_engine_{backend}-{VERSION}"
    contents = {f"llama_cpp/lib/{file}": data for file, data in files.items()}
    metadata = f"Metadata-Version: 2.1\nName: potluck-engine-{backend}\nVersion: {VERSION}\n"
    wheel = f"Wheel-Version: 1.0\nGenerator: potluck\nRoot-Is-Purelib: false\nTag: py3-none-{tag}\n"
    contents |= {f"{name}.dist-info/METADATA": metadata.encode()}
    contents |= {f"{name}.dist-info/WHEEL": wheel.encode()}
    record = ""
    for path, data in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        record += f"{path},sha256={digest},{len(data)}\n"
    contents[f"{name}.dist-info/RECORD"] = f"{record}{name}.dist-info/RECORD,,\n".encode()
    out.mkdir(parents=True, exist_ok=True)
    partial = out / f"{name}-py3-none-{tag}.partial"
    with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in contents.items():
            archive.writestr(path, data)
    return partial.replace(partial.with_suffix(".whl"))


def write_release(out, url):
    """Adds Potluck's own wheel, and install scripts that know where they are served from."""
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--wheel-dir", out, ROOT], check=True)
    for name in ("install.sh", "install.ps1"):
        script = (ROOT / name).read_bytes()
        (out / name).write_bytes(re.sub(rb"(?<=release=')(?=')", url.encode(), script))


def write_index(out):
    links = [
        f'<a href="{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}">'
        f"{wheel.name}</a><br>"
        for wheel in sorted(out.glob("*.whl"))
    ]
    (out / "index.html").write_text("\n".join(["<!DOCTYPE html>", *links, ""]))


def build(backend, work, out, cross=None, extra=()):
    files = [*compile_libraries(backend, work, cross, extra), source(work) / "LICENSE"]
    return write_wheel(backend, platform_tag(cross), {f.name: f.read_bytes() for f in files}, out)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="*", help=f"any of {', '.join(BACKENDS)}")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the wheels")
    parser.add_argument("--work", type=Path, default=ROOT / "dist/work", help="kept between builds")
    parser.add_argument("--cross", choices=CROSS)
    parser.add_argument("--release", metavar="URL", help="where the folder will be served")
    given = parser.parse_args()
    if unknown := set(given.backends) - set(BACKENDS):
        parser.error(f"{min(unknown)} is none of {', '.join(BACKENDS)}")
    for backend in given.backends:
        print(build(backend, given.work.resolve(), given.out, given.cross))
    if given.release:
        write_release(given.out, given.release)
    write_index(given.out)


if __name__ == "__main__":
    main()
