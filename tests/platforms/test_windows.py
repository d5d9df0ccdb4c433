"""Windows under Wine: Potluck as install.ps1 leaves it, with an engine that MinGW built."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.platforms.mixed import TOKENS, check_a_kill, check_both_orders
from tests.platforms.wine import Wine, windows_path
from tests.product.asking import eventually, load, placements, say, succeed
from tests.product.test_recovery import MONTHS
from tests.support import releases
from tests.support.hub import StandInHub
from tests.support.nodes import Nodes

pytestmark = [pytest.mark.platforms, pytest.mark.timeout(3600)]

ONE_VARIANT = ["-DGGML_CPU_ALL_VARIANTS=OFF", *(f"-DGGML_{n}=ON" for n in ("AVX2", "FMA", "F16C"))]
LOCAL = ["--port", "0", "--mesh-port", "0", "--bind", "127.0.0.1", "--no-discovery"]
# Python under Wine can't take a Linux file for its output.
PIPED = ["bash", "-c", 'exec wine "$@" > >(cat) 2>&1 < <(:)', "-"]
RUN_KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run"


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    wheel = releases.engine("cpu", "windows", ONE_VARIANT)
    with releases.release(wheel) as (url, variables), Wine(tmp_path_factory.mktemp("w")) as wine:
        del variables["POTLUCK_RELEASE"]  # It follows from where the wheel came from.
        wine.variables |= variables | {"USER": "a user"}
        script = f"& ([scriptblock]::Create((irm {url}/install.ps1)))"
        installed = wine.powershell(script)
        (program,) = wine.prefix.glob("drive_c/users/*/AppData/Local/Programs/Potluck/bin/*.exe")

        def potluck(*words, **more):
            return wine.run(program, *words, **more)

        yield SimpleNamespace(
            wine=wine, script=script, installed=installed, program=program, potluck=potluck
        )


def test_the_install_line_leaves_a_tested_engine_on_the_path(windows):
    assert "portable cpu build" in windows.installed and "Self-test passed" in windows.installed
    assert r"Potluck\bin" in windows.wine.run("reg", "query", r"HKCU\Environment", "/v", "Path")
    assert "Windows" in windows.potluck("doctor", "--report")
    assert "add rule name=Potluck-" in windows.potluck("doctor")
    assert "Did you mean" in windows.potluck("statsu", status=2)


def test_a_path_with_a_drive_and_spaces_and_the_store(windows, whole, tmp_path):
    (folder := tmp_path / "drive/my modèls").mkdir(parents=True)
    (windows.wine.prefix / "dosdevices/d:").symlink_to(folder.parent)
    shutil.copy(whole.path, folder / "small.gguf")
    asking = [MONTHS, "--temperature", "0", "--max-tokens", TOKENS, "--json"]

    def answer(model, **more):
        text = windows.potluck("run", model, *asking, POTLUCK_HOME=r"D:\the home", **more)
        return json.loads(text[text.rindex('{"text"') :])["text"]

    assert answer(r"D:\my modèls\small.gguf") == whole.text
    with StandInHub() as hub:
        hub.publish("some/model", folder)
        own = hub.environment(r"D:\hub") | {"POTLUCK_HOME": r"D:\the home"}
        windows.potluck("pull", "some/model", **own)
    del own["POTLUCK_HOME"]
    assert answer("some/model", **own | {"HF_HUB_OFFLINE": "1"}) == whole.text
    stored = sum(f.stat().st_size for f in (folder.parent / "the home").rglob("*") if f.is_file())
    assert stored > (folder / "small.gguf").stat().st_size * 0.9
    windows.potluck("rm", "some/model", POTLUCK_HOME=r"D:\the home")
    assert "some/model" not in windows.potluck("models", POTLUCK_HOME=r"D:\the home")


def test_windows_and_linux_give_the_whole_models_text_and_survive_kills(windows, whole, tmp_path):
    wine = windows.wine
    with Nodes(tmp_path) as nodes:
        linux = nodes.start("linux", flags=["--no-standby"])
        own = wine.variables | {"POTLUCK_HOME": windows_path(tmp_path / "other")}
        other = nodes.start(
            "other", flags=["--no-standby"], env=own, potluck=[*PIPED, windows.program]
        )
        nodes.wait_ready(timeout_s=300)
        check_both_orders(linux, other, whole, layers=10)
        (stage,) = wine.processes("potluck.stage")  # With no launcher between it and its node.
        check_a_kill(linux, whole, stage.kill)

        load(linux, whole.path, split=["other=12", "linux"], context=512)
        check_a_kill(linux, whole, lambda: [each.kill() for each in wine.processes("--mesh-port")])
        eventually(lambda: not wine.processes("potluck."))


def test_ctrl_c_leaves_no_child(windows, whole, tmp_path):
    with Nodes(tmp_path) as nodes:
        linux = nodes.start("linux")
        nodes.wait_ready()
        code = succeed(linux, "invite")["code"]
        home = windows_path(tmp_path / "other")
        words = ["up", "--name", "other", "--join", code, *LOCAL]
        console = windows.wine.start(windows.program, *words, POTLUCK_HOME=home)
        eventually(lambda: len(linux.http.get("/v1/cluster").json()["links"]) == 2, 300)
        load(linux, whole.path, split=["linux=10", "other"], context=512)
        assert say(linux, whole.path, MONTHS, max_tokens=TOKENS) == whole.text
        assert windows.wine.processes("potluck.stage") and placements(linux)
        console.press_ctrl_c()
        assert console.wait(60) == 0 and "Traceback" not in console.text, console.text
        eventually(lambda: not windows.wine.processes("potluck."), 10)


def test_the_service_runs_outlives_a_crash_and_an_upgrade_and_goes_with_potluck(windows):
    wine, potluck = windows.wine, windows.potluck

    def is_up():
        return wine.start(windows.program, "status").wait() == 0

    assert "The node is up" in potluck("service", "install", "--name", "the attic", *LOCAL)
    assert "pythonw.exe" in wine.run("reg", "query", RUN_KEY, "/v", "Potluck")
    assert "the attic" in potluck("status") and "running" in potluck("service", "status")
    for process in wine.processes("--until-input-closes"):
        process.kill()
    eventually(is_up, 60)

    assert "Trying" not in wine.powershell(windows.script)
    eventually(is_up, 60)
    wine.powershell(f"{windows.script} -Uninstall")
    assert not wine.processes("potluck") and not windows.program.parent.parent.exists()
    wine.run("reg", "query", RUN_KEY, "/v", "Potluck", status=1)
    assert any(wine.prefix.glob("drive_c/users/*/AppData/Local/potluck/identity.json"))
