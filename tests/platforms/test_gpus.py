"""Vulkan on Mesa's software device, CUDA's build, and the workflows that build the rest."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.engine.build import ROOT
from tests.support import releases

pytestmark = [pytest.mark.platforms, pytest.mark.timeout(3 * 3600)]

NVIDIA = ("nvidia-cublas>=13,<14", "nvidia-nvml-dev>=13,<14")


def software_device(*disabled):
    """Debian 12's Mesa crashes on any model with experts, so this is conda-forge's."""
    mesa = releases.conda("lavapipe", "linux-64", "mesa-lavapipe=26.2")
    driver = str(mesa / "share/vulkan/icd.d/lvp_icd.x86_64.json")
    switches = {f"GGML_VK_DISABLE_{each}": "1" for each in disabled}
    return {"VK_ICD_FILENAMES": driver, "GGML_VK_VISIBLE_DEVICES": "0", **switches}


def vulkan_engine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VULKAN_SDK", str(releases.tools()))
        return releases.engine("vulkan")


def run_with(wheel, *words, **variables):
    own = {"LLAMA_CPP_LIB_PATH": str(releases.libraries(wheel)), **variables}
    command = [sys.executable, "-m", *words]
    done = subprocess.run(command, env=os.environ | own, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_self_test_tells_a_right_driver_from_a_wrong_one():
    """This Mesa multiplies experts wrongly with cooperative matrices."""

    def problem(*disabled):
        words = ["potluck", "engine", "--json"]
        shown = run_with(vulkan_engine(), *words, **software_device(*disabled))
        _, gpu = json.loads(shown)["test"]["devices"]
        assert gpu["backend"] == "Vulkan"
        return gpu["problem"]

    assert problem("COOPMAT") is None
    assert "runs a model wrongly" in problem()


def test_a_node_uses_the_right_driver_and_leaves_out_the_wrong_one(tmp_path):
    def is_measured(*disabled):
        variables = software_device(*disabled) | {"POTLUCK_HOME": str(tmp_path)}
        shown = run_with(vulkan_engine(), "potluck", "doctor", "--report", **variables)
        assert "cpu at four bits" in shown
        return "Vulkan0 at four bits" in shown

    assert is_measured("COOPMAT") and not is_measured()


def test_vulkan_passes_the_engines_gpu_tests():
    """Sums in F16 alone move these random models' logits by 2.5%, split or not."""
    words = ["pytest", "-m", "gpu", "tests/engine/test_gpu.py"]
    assert "skipped" not in run_with(vulkan_engine(), *words, **software_device("COOPMAT", "F16"))


def test_vulkan_nodes_give_the_whole_models_tokens():
    words = ["pytest", "tests/product/test_gpu.py", "-k", "doctor or (one_ring and llama)"]
    assert "2 passed" in run_with(vulkan_engine(), *words, **software_device("COOPMAT", "F16"))


def test_cudas_engine_compiles_and_says_why_it_cannot_run_here(monkeypatch):
    """For one architecture, against NVIDIA's wheels and a driver library that has no functions."""
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Ofc max")  # Optimising would take two hours more.
    wheels = releases.CACHE / "nvidia"
    if not wheels.exists():
        releases.pip_install(
            wheels, "manylinux_2_27_x86_64 manylinux2014_x86_64", "--no-deps", *NVIDIA
        )
    own, driver = wheels / "nvidia/cu13", wheels / "libcuda.so"
    if not driver.exists():
        empty = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", os.devnull, "-o", driver]
        subprocess.run(empty, check=True)
    settings = [f"-DCUDA_{n}_LIBRARY={own}/lib/lib{n}.so.13" for n in ("cublas", "cublasLt")]
    settings += [f"-DCUDA_cuda_driver_LIBRARY={driver}", f"-DCMAKE_CUDA_FLAGS=-I{own}/include"]
    wheel = releases.engine("cuda", extra=[*settings, "-DCMAKE_CUDA_ARCHITECTURES=75-virtual"])
    test = json.loads(run_with(wheel, "potluck", "engine", "--json"))["test"]
    assert "CUDA" in test["backends"] or "libggml-cuda.so can't be loaded" in test["load_error"]


def test_the_workflows_and_the_install_script_pass_their_linters():
    workflows = sorted(Path(ROOT, ".github/workflows").iterdir())
    subprocess.run([releases.tools() / "bin/actionlint", *workflows], check=True)
    subprocess.run(["shellcheck", ROOT / "install.sh"], check=True)
