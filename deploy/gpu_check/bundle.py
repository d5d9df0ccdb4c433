"""Packs Potluck, its GPU tests, llama.cpp's source and every package that they import.

python -m deploy.gpu_check.bundle FILE.tar.xz PYTHON_VERSION
"""

import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from deploy.engine.build import ROOT, VERSION, source

MOST_BYTES = 60 << 20
TESTING = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "openai", "diskcache")
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 35))]
LLAMA = ("CMakeLists.txt", "LICENSE", "cmake", "common", "ggml", "include", "src", "vendor")
LLAMA += ("tests/test-llama-archs.cpp", "tools/mtmd")
OTHER_GPUS = ("hexagon", "metal", "opencl", "openvino", "sycl", "vulkan", "webgpu")
UNUSED_PACKAGES = ("bin", "hf_xet", "pip")


def is_needed(member):
    parts = Path(member.name).parts
    if parts[1] == "packages" and parts[2:]:
        return parts[2] not in UNUSED_PACKAGES and "tests" not in parts
    return not any(
        part == "__pycache__" or part.removeprefix("ggml-") in OTHER_GPUS for part in parts
    )


def install_packages(target, python):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", target]
    wanted = [f"--platform={each}" for each in PLATFORMS]
    wanted += ["--python-version", python, "--only-binary", ":all:"]
    subprocess.run([*pip, *wanted, *project["dependencies"], *TESTING], check=True)
    for name, version in (("potluck", project["version"]), ("llama_cpp_python", VERSION)):
        (info := target / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def main(name, python):
    bundle, llama = Path(name), source(ROOT / "dist/work")
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    with tempfile.TemporaryDirectory() as work:
        install_packages(Path(work, "packages"), python)
        Path(work, "python-version").write_text(python)
        contents = {path.name: path for path in Path(work).iterdir()}
        contents |= {"check.py": Path(__file__).with_name("check.py")}
        contents |= {"packages/llama_cpp": llama.parents[1] / "llama_cpp"}
        contents |= {f"llama.cpp/{part}": llama / part for part in LLAMA}
        contents |= {f"potluck/{file}": ROOT / file for file in tracked if (ROOT / file).is_file()}
        partial = bundle.with_suffix(".partial")
        with tarfile.open(partial, "w:xz") as archive:
            for inside, path in contents.items():
                archive.add(
                    path, f"gpu-check/{inside}", filter=lambda m: m if is_needed(m) else None
                )
    if (size := partial.stat().st_size) > MOST_BYTES:
        sys.exit(
            f"{partial} has {size >> 20} MiB, and may have {MOST_BYTES >> 20}. Leave more out."
        )
    partial.replace(bundle)
    print(f"{bundle}: {size >> 20} MiB. On the GPU's machine, unpack it and repeat this until it")
    print(f"prints its report: python{python} gpu-check/check.py")


if __name__ == "__main__":
    main(*sys.argv[1:])
