"""64-bit ARM Linux, under qemu-user."""

import tomllib

import pytest

from deploy.engine.build import ROOT
from tests.platforms.mixed import check_a_kill, check_both_orders
from tests.support import releases
from tests.support.nodes import Nodes

pytestmark = pytest.mark.platforms

# Debian's GCC is too old for the variants with SME.
ONE_VARIANT = ["-DGGML_CPU_ALL_VARIANTS=OFF"]
PLATFORMS = " ".join(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))


@pytest.fixture(scope="module")
def python():
    prefix = releases.conda("python-arm", "linux-aarch64", "python=3.12")
    site = prefix / "packages"
    if not site.exists():
        wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        releases.pip_install(site, f"{PLATFORMS} manylinux2014_aarch64", *wanted)
    (info := site / "potluck-0.1.0.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: potluck\nVersion: 0.1.0\n")
    (prefix / "lib/python3.12/site-packages/own.pth").write_text(f"{site}\n{ROOT / 'src'}\n")
    # With itself as argv[0], Python starts its children through this too, and needs no binfmt.
    (script := prefix / "bin/emulated").write_text(
        '#!/bin/sh\nexec qemu-aarch64-static -cpu cortex-a76 -L /usr/aarch64-linux-gnu -0 "$0" '
        '"${0%/*}/python3.12" "$@"\n'
    )
    script.chmod(0o755)
    return script


@pytest.mark.timeout(3600)
def test_arm_and_x86_give_the_whole_models_text_and_survive_a_kill(python, whole, tmp_path):
    own = {"LLAMA_CPP_LIB_PATH": releases.libraries(releases.engine("cpu", "arm", ONE_VARIANT))}
    own |= {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": releases.CACHE / "pycache"}
    with Nodes(tmp_path) as nodes:
        native = nodes.start("x86", flags=["--no-standby"])
        arm = nodes.start("arm", flags=["--no-standby"], env=own, potluck=[python, "-m", "potluck"])
        nodes.wait_ready(timeout_s=1500)
        check_both_orders(native, arm, whole, layers=1)
        check_a_kill(native, whole, arm.kill)
