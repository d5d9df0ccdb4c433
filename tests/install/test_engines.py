"""`potluck engine`, in an installation of its own, against a release on loopback.

The engines there are this environment's own libraries. `make test-platforms` uses portable ones.
"""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from deploy.engine import build
from potluck.core.errors import UnavailableError
from potluck.ggml import library_folder
from potluck.ggml.location import PIN
from potluck.install import engines, release, sources
from potluck.install.gpus import Gpus
from potluck.install.selftest import DeviceResult, SelfTest
from tests.support.nodes import POTLUCK
from tests.support.random_models import random_model
from tests.support.releases import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Packs Linux's libraries.")

TAG = build.platform_tag(None)
NVIDIA = "#!/bin/sh\n[ $# = 0 ] && echo 'CUDA Version: 12.8' || echo 8.6\n"
# The command, on a machine whose PCI bus has an NVIDIA card.
WITH_A_CARD = (
    "from potluck.install import gpus; gpus.gpu_vendors = lambda: {'NVIDIA'}\n"
    "from potluck.cli.main import main; main()"
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    files = {
        file.name: file.read_bytes()
        for file in library_folder().iterdir()
        if file.name.endswith(".so.1") or file.name in ("libllama.so", "libggml-base.so")
    }
    return build.write_wheel("cpu", TAG, files, tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def machine(tmp_path):
    """It has no compiler, and its llama-cpp-python is of no use."""
    site, served, programs = (tmp_path / name for name in ("site é", "release", "bin"))
    for name, version in (("potluck", "0.1.0"), ("llama_cpp_python", "0.0.1")):
        (info := site / f"{name}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    served.mkdir()
    programs.mkdir()
    (programs / "nvidia-smi").write_text(NVIDIA)
    (programs / "nvidia-smi").chmod(0o755)

    with serving(served) as url:
        own = {"PYTHONPATH": site, "PATH": programs, "POTLUCK_RELEASE": url}
        own |= {"POTLUCK_HOME": tmp_path / "home", "PIP_NO_INDEX": "1"}

        def run(*words, status=0, command=POTLUCK, **variables):
            environment = {k: str(v) for k, v in (os.environ | own | variables).items()}
            done = subprocess.run(
                [*command, *words], env=environment, capture_output=True, text=True
            )
            assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
            return done

        def publish(*wheels):
            for each in wheels:
                if each.parent != served:
                    (served / each.name).write_bytes(each.read_bytes())
            build.write_index(served)

        def folders():
            return {path.name for path in (site / "potluck-engines").iterdir() if path.is_dir()}

        yield SimpleNamespace(run=run, publish=publish, folders=folders, served=served, url=url)


def test_the_first_command_gets_an_engine_and_no_broken_one_replaces_it(machine, wheel, tmp_path):
    assert "No engine is installed" in machine.run("engine", status=1).stderr
    machine.publish(wheel)
    random_model(model := tmp_path / "model.gguf")
    first = machine.run("export", model, tmp_path / "copy.gguf")
    assert "portable cpu build. No GPU was found." in first.stderr
    (folder,) = machine.folders()
    engine = json.loads(machine.run("engine", "--json").stdout)
    assert folder in engine["folder"] and engine["test"]["devices"][0]["problem"] is None
    assert "in use already" in machine.run("engine", "install").stderr

    machine.publish(build.write_wheel("vulkan", TAG, {"libllama.so": b"junk"}, machine.served))
    refused = machine.run("engine", "install", "vulkan", status=1).stderr
    assert "can't be loaded" in refused and "no C++ compiler" in refused and "stays" in refused
    assert machine.folders() == {folder}


def test_each_failure_leads_to_the_next_engine(machine, wheel):
    """CUDA's wheel has been changed, and Vulkan's finds no GPU."""
    cuda = build.write_wheel("cuda", TAG, {"libllama.so": b"one"}, machine.served)
    files = {file.name: file.read_bytes() for file in library_folder().glob("*.so.1")}
    files |= {name.removesuffix(".1"): data for name, data in files.items()}
    machine.publish(wheel, build.write_wheel("vulkan", TAG, files, machine.served))
    assert cuda == build.write_wheel("cuda", TAG, {"libllama.so": b"two"}, machine.served)
    done = machine.run("engine", "install", command=[sys.executable, "-c", WITH_A_CARD])
    outcomes = [line for line in done.stderr.splitlines() if line.startswith("Not ")]
    reasons = ["DO NOT MATCH THE HASHES", "finds no device", "compiler", "compiler"]
    assert all(why in line for why, line in zip(reasons, outcomes, strict=True)), done.stderr
    assert "No engine that could be had works with the NVIDIA GPU" in done.stdout
    assert len(machine.folders()) == 1


@pytest.mark.parametrize(
    ("problems", "served"),
    [([None], ["vulkan", "cpu"]), ([None, "Wrong."], ["vulkan"]), (["Wrong."], [])],
)
def test_an_engine_is_kept_while_one_of_its_gpus_works(problems, served):
    gpus = [DeviceResult("Vulkan", "", "Vulkan", problem) for problem in problems]
    test = SelfTest(["CPU", "Vulkan"], [DeviceResult("cpu", "", "CPU", None), *gpus], None)
    assert [b for b in ("vulkan", "cpu") if engines._serves(test, b, exactly=False)] == served


def test_an_engine_that_another_setting_overrules_is_not_installed(machine, tmp_path):
    for name, value, why in (
        ("LLAMA_CPP_LIB_PATH", tmp_path, "Unset it"),
        ("POTLUCK_PACKAGING", "nix", "services.potluck.acceleration"),
    ):
        assert why in machine.run("engine", "install", status=1, **{name: value}).stderr


def test_only_a_hashed_wheel_for_this_system_and_version_is_taken(tmp_path):
    digest = f"#sha256={'0' * 64}"

    def found(*links):
        (tmp_path / "index.html").write_text("".join(f'<a href="{link}">' for link in links))
        return release.find_wheel((tmp_path / "index.html").as_uri(), "a-b", PIN)

    own, pure = f"a_b-{PIN}-py3-none-{TAG}.whl", f"a_b-{PIN}-py3-none-any.whl"
    others = [f"a_b-{PIN}-py3-none-win_amd64.whl", f"a_b-0.1-py3-none-{TAG}.whl", "../", "a.zip"]
    assert found(*(name + digest for name in (pure, own, *others))).endswith(f"/{own}{digest}")
    with pytest.raises(UnavailableError, match="for this system"):
        found(*(name + digest for name in others))
    with pytest.raises(UnavailableError, match="can't be verified"):
        found(own)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (Gpus("NVIDIA", (12, 8)), "cuda cu125 vulkan vulkan compile compile cpu cpu compile"),
        (Gpus("NVIDIA", (13, 1)), "cuda cu130 vulkan vulkan compile compile cpu cpu compile"),
        (Gpus("NVIDIA", (11, 8)), "vulkan vulkan compile cpu cpu compile"),
        (Gpus("AMD", None, True), "vulkan vulkan rocm rocm72 compile compile cpu cpu compile"),
        (Gpus("Apple"), "metal metal compile cpu cpu compile"),
        (Gpus(None), "cpu cpu compile"),
    ],
)
def test_sources_go_from_the_gpus_prebuilt_engines_to_compiling(monkeypatch, gpus, expected):
    monkeypatch.delenv("POTLUCK_RELEASE", raising=False)
    monkeypatch.setattr(sources, "release_url", lambda: "http://127.0.0.1:1")
    listed = list(sources.sources(gpus.backends(), gpus, prebuilt=True))
    names = [each.origin.split()[-2] if each.index else "compile" for each in listed]
    assert names == expected.split()
    for each, name in zip(listed, names, strict=True):
        assert bool(each.runtime) == name.startswith("cu")
        assert all(("cu12" in package) == (name != "cu130") for package in each.runtime)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("http://127.0.0.1:1/r/potluck-0.1.0-py3-none-any.whl", "http://127.0.0.1:1/r"),
        ("file:///r/potluck-1-py3-none-any.whl#sha256=00", "file:///r"),
        ("https://github.com/o/p.git", "https://github.com/o/p/releases/latest/download"),
        ("git@github.com:o/p", "https://github.com/o/p/releases/latest/download"),
        ("https://github.com/o/p/archive/a.zip", "https://github.com/o/p/releases/latest/download"),
        ("file:///nowhere", None),
    ],
)
def test_the_release_is_that_of_where_potluck_came_from(monkeypatch, origin, expected):
    monkeypatch.delenv("POTLUCK_RELEASE", raising=False)
    found = SimpleNamespace(read_text=lambda _: json.dumps({"url": origin}))
    monkeypatch.setattr(release, "distribution", lambda _: found)
    assert release.release_url() == expected
    unix, windows = release.install_lines("pl1code").values()
    assert unix.endswith("--join pl1code") and windows.endswith("-Join pl1code")
    served = expected if re.match(r"http(?!.*/latest/)", expected or "") else None
    assert (served or "sh install.sh") in unix and (served or "install.ps1") in windows


def test_the_pin_and_uv_have_one_version_everywhere():
    from tests.support.releases import UV_VERSION

    assert build.VERSION == PIN
    assert f"$uvVersion = '{UV_VERSION}'" in (build.ROOT / "install.ps1").read_text()
