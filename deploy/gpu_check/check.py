"""Builds Potluck's engine for CUDA, runs the GPU tests and benchmarks, and prints a report.

It needs nvcc with cuBLAS, a C++ compiler, CMake and Ninja, and no network. Each call takes under
ten minutes and goes on from where the last one stopped. Its status is 3 while work is left.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
LOGS, BUILD, PYTHON = HERE / "logs", HERE / "build", HERE / "venv/bin/python"
CALL_S = 570
UNFINISHED = 3
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TRAINING = "training or adapter or evolution"
CMAKE = [
    *("-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_RPC=ON"),
    *("-DLLAMA_BUILD_COMMON=OFF", "-DLLAMA_BUILD_APP=OFF", "-DLLAMA_BUILD_MTMD=ON"),
    *("-DMTMD_VIDEO=OFF", "-DGGML_CUDA_NCCL=OFF"),
]


def steps(given):
    """Each step's command, and the seconds that it needs. One that needs none can be resumed."""
    cuda = [f"-DGGML_CUDA={'OFF' if given.cpu else 'ON'}", *cublas_from_pip() * (not given.cpu)]
    building = {
        "configure": (["cmake", "-S", HERE / "llama.cpp", "-B", BUILD, *CMAKE, *cuda], 120),
        "build": (["cmake", "--build", BUILD, "--target", "mtmd"], 0),
    }
    bench = [PYTHON, "-m", "bench"]
    size = ["--json", "--model", given.model, *["--quick"] * given.quick]
    return ({} if given.libraries else building) | {
        "doctor": ([PYTHON, "-m", "potluck", "doctor", "--report"], 120),
        "engine tests": ([*PYTEST, "tests/engine/test_gpu.py"], 200),
        "node tests": ([*PYTEST, "tests/product/test_gpu.py", "-k", f"not ({TRAINING})"], 400),
        "gpu-overhead": ([*bench, "gpu-overhead", *size], 400),
        "cpu-spill": ([*bench, "cpu-spill", *size], 400),
        "training tests": ([*PYTEST, "tests/product/test_gpu.py", "-k", TRAINING], 300),
    }


def cublas_from_pip():
    """Some machines have only nvcc, and cuBLAS in the wheels that PyTorch brings."""
    nvidia = Path(sysconfig.get_path("purelib"), "nvidia")
    found = {name: sorted(nvidia.rglob(f"lib{name}.so*")) for name in ("cublas", "cublasLt")}
    if not all(found.values()) or any(Path("/usr/local/cuda/include").glob("cublas_v2.h")):
        return []
    flags = [f"-DCUDA_{name}_LIBRARY={paths[-1]}" for name, paths in found.items()]
    return [*flags, f"-DCMAKE_CUDA_FLAGS=-isystem {found['cublas'][-1].parents[1] / 'include'}"]


def prepare():
    """The bundle's packages come first, and then this Python's own, for PyTorch if it has that."""
    wanted = (HERE / "python-version").read_text()
    if sysconfig.get_python_version() != wanted:
        sys.exit(f"This bundle is for Python {wanted}. Run it with that, or make another.")
    venv.create(HERE / "venv", symlinks=True)
    folders = (HERE / "packages", HERE / "potluck/src", sysconfig.get_path("purelib"))
    site = HERE / f"venv/lib/python{wanted}/site-packages"
    (site / "bundle.pth").write_text("".join(f"{folder}\n" for folder in folders))
    LOGS.mkdir(exist_ok=True)


def run(name, command, timeout_s, libraries):
    """The exit status, or None if the time ran out."""
    own = {"LLAMA_CPP_LIB_PATH": str(libraries), "HF_HUB_OFFLINE": "1"}
    with (LOGS / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            command,
            cwd=HERE / "potluck",
            env=os.environ | own,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(timeout_s)
    for number in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(subprocess.TimeoutExpired, ProcessLookupError):
            os.killpg(process.pid, number)
            process.wait(10)
    return None


def report(results):
    lines = []
    for name, (status, seconds) in results.items():
        outcome = {0: "passed", None: "RAN OUT OF TIME"}.get(status, "FAILED")
        lines.append(f"== {name}: {outcome} in {seconds} s")
        log = (LOGS / f"{name}.log").read_text(errors="replace").splitlines()
        shown = log[-40:] if status != 0 or name == "doctor" else log[-1:]
        lines += [line[:600] for line in shown]
    (HERE / "report.txt").write_text(text := "\n".join([*lines, ""]))
    print(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse, with a build for the CPU")
    parser.add_argument("--libraries", type=Path, help="check this engine, and build none")
    parser.add_argument("--model", default="7B", help="for the benchmarks; 7B needs no download")
    parser.add_argument("--quick", action="store_true", help="shorten the benchmarks")
    parser.add_argument("--only", action="append", metavar="STEP", help="run this step, again")
    given, deadline = parser.parse_args(), time.monotonic() + CALL_S
    prepare()
    saved = LOGS / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for name, (command, needed_s) in steps(given).items():
        builds = name in ("configure", "build")
        done = name in results and not (builds and results[name][0])
        if name not in given.only if given.only else done:
            continue
        began = time.monotonic()
        if deadline - began > max(needed_s, 10):
            print(f"{name}…", flush=True)
            status = run(
                name, command, deadline - began, (given.libraries or BUILD / "bin").resolve()
            )
            if status is not None or needed_s:
                results[name] = status, round(time.monotonic() - began)
                saved.write_text(json.dumps(results))
                if builds and status != 0:
                    break
                continue
        print(f"Next is {name}. Run this again.")
        sys.exit(UNFINISHED)
    report(results)
    sys.exit(any(status != 0 for status, _ in results.values()))


if __name__ == "__main__":
    main()
