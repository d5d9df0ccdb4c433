"""`potluck service`, in a root of its own, with a script in place of the service manager."""

import getpass
import json
import os
import plistlib
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from typer.testing import CliRunner

from potluck.cli.main import app
from potluck.cli.services import commands, managers
from potluck.core.errors import PotluckError
from potluck.mesh.identity import Invitation
from potluck.node.home import Home
from tests.deploy.units import verify
from tests.support.nodes import Nodes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Needs a shell, and systemd.")

ODD = '100% "odd" $HOME ${x} \\ ; <é>'
KEY, SECRET, TOKEN = "key-0123456789", "secret-0123456789", "hf_0123456789"
MANAGER = """#!/bin/sh
cd "${0%/*}"; echo "$*" >> calls
[ -e broken ] && { echo "Failed to connect to bus" >&2; exit 1; }
case "$*" in
  *restart*|bootstrap*) [ -e crashes ] && echo auto-restart > state || echo running > state ;;
  *disable*|bootout*) echo dead > state ;;
  *SubState*) read state < state; echo $state ;;
  print*potluck) read state < state; [ $state = running ] && echo "\tpid = 42" ;;
esac
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("systemctl", "launchctl"):
        (programs / name).write_text(MANAGER)
        (programs / name).chmod(0o755)
    (programs / "state").write_text("dead\n")
    for name in [name for name in os.environ if name.startswith(("POTLUCK_", "XDG_", "SUDO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(managers, "ROOT", tmp_path / "root")
    monkeypatch.chdir(tmp_path)

    def answering():
        return "http://127.0.0.1:1" if "running" in (programs / "state").read_text() else None

    def run(*words, status=0):
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(programs))
            patch.setattr(commands, "_answering", answering)
            result = CliRunner().invoke(app, ["service", *words], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    def calls():
        lines = (programs / "calls").read_text().splitlines()
        return [line for line in lines if "show" not in line and not line.startswith("print")]

    unit = tmp_path / "user/.config/systemd/user/potluck.service"
    return SimpleNamespace(run=run, calls=calls, programs=programs, unit=unit)


def files_with(text, folder):
    return [p for p in folder.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


def pretend(monkeypatch, platform):
    monkeypatch.setattr(commands, "sys", SimpleNamespace(platform=platform, executable="python"))


def test_the_unit_starts_a_node_with_its_settings_and_secrets(machine, tmp_path, monkeypatch):
    with monkeypatch.context() as shell:
        shell.setenv("POTLUCK_HOME", ODD)
        shell.setenv("POTLUCK_CACHE", str(Nodes(tmp_path).cache))
        shell.setenv("POTLUCK_NAME", "50% $attic")
        shell.setenv("POTLUCK_SECRET", SECRET)
        shell.setenv("HF_TOKEN", TOKEN)
        local = ["--port", "0", "--mesh-port=0", "--bind", "127.0.0.1", "--no-discovery"]
        machine.run("install", *local, "--api-key", KEY, "--model-dir", ODD, "--drain", "100")
    assert machine.calls() == [
        f"--user {verb}"
        for verb in ("daemon-reload", "enable potluck.service", "restart potluck.service")
    ]
    for text in (KEY, SECRET, TOKEN):
        (file,) = files_with(text, tmp_path)
        assert file.stat().st_mode & 0o777 == 0o600

    unit = verify(machine.unit, user=True)
    assert "TimeoutStopSec: 1min 55s" in unit.dump and "KillMode: mixed" in unit.dump
    assert f"--model-dir={tmp_path / ODD}" in unit.argv
    assert Path(unit.environment["HF_TOKEN_PATH"]).read_text().strip() == TOKEN
    home = Home.at(tmp_path / ODD)
    monkeypatch.setenv("POTLUCK_HOME", str(home.path))
    with subprocess.Popen(unit.argv, env=unit.environment, cwd="/") as node:
        try:
            while not (url := commands._answering()):
                assert node.poll() is None
                time.sleep(0.2)
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.get("/v1/cluster").status_code == 401
                cluster = http.get("/v1/cluster", headers={"x-api-key": KEY}).json()
        finally:
            node.terminate()
    assert node.returncode == 0 and cluster["node"] == "50% $attic"
    assert json.loads((home.path / "identity.json").read_text())["secret"] == SECRET


def test_installing_again_replaces_all_and_uninstalling_keeps_the_home(machine, tmp_path):
    assert "No service is installed" in machine.run("status", status=1)
    invitation = Invitation(SECRET, ("127.0.0.1:1",)).code()
    machine.run("install", "--api-key", KEY, "--join", invitation)
    (key,), (secret,) = files_with(KEY, tmp_path), files_with(invitation, tmp_path)
    assert f"--secret-file={secret}" in machine.unit.read_text()
    assert json.loads(machine.run("status", "--json"))["state"] == "running"

    machine.run("install", "--api-key-file", str(key))
    assert key.exists() and not secret.exists()
    machine.run("uninstall")
    assert machine.calls()[-2:] == ["--user disable --now potluck.service", "--user daemon-reload"]
    assert not machine.unit.exists() and not key.exists() and Home.default().path.exists()
    assert "No service is installed" in machine.run("uninstall")


def test_an_invitation_in_the_secrets_variable_is_carried(machine, tmp_path, monkeypatch):
    invitation = Invitation(SECRET, ("127.0.0.1:1",)).code()
    monkeypatch.setenv("POTLUCK_SECRET", invitation)
    machine.run("install")
    (secret,) = files_with(invitation, tmp_path)
    assert f"--secret-file={secret}" in machine.unit.read_text()


def test_print_changes_nothing_and_reads_the_drain_from_the_file(machine, tmp_path, monkeypatch):
    python = tmp_path / "my 100% $env" / "python"
    python.parent.mkdir()
    python.touch(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("POTLUCK_HOME", str(tmp_path))
    (tmp_path / "config.toml").write_text("drain = 45")
    before = set(tmp_path.rglob("*"))
    text = machine.run("install", "--system", "--print", "--api-key", KEY)
    assert set(tmp_path.rglob("*")) == before and KEY not in text
    (tmp_path / "potluck.service").write_text(text)
    unit = verify(tmp_path / "potluck.service")
    key = tmp_path / "root/etc/potluck/service/api-key"
    assert unit.argv == [str(python), "-P", "-m", "potluck", "up", f"--api-key-file={key}"]
    assert "TimeoutStopSec: 1min\n" in unit.dump and f"User: {getpass.getuser()}" in unit.dump


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="Needs root.")
def test_under_sudo_the_node_and_its_secrets_are_the_callers(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "nobody")
    assert "at boot, as nobody" in machine.run("install", "--system", "--api-key", KEY)
    assert "\nUser=nobody\n" in (tmp_path / "root/etc/systemd/system/potluck.service").read_text()
    (key,) = files_with(KEY, tmp_path)
    assert (key.owner(), key.stat().st_mode & 0o777) == ("nobody", 0o600)
    assert machine.calls()[-1] == "--system restart potluck.service"


def test_launchd_gets_a_property_list(machine, tmp_path, monkeypatch):
    pretend(monkeypatch, "darwin")
    for _ in range(2):
        machine.run("install", "--model-dir", ODD, "--api-key", KEY, "--drain", "60")
    file = tmp_path / "user/Library/LaunchAgents/local.potluck.plist"
    job = plistlib.loads(file.read_bytes())
    assert f"--model-dir={tmp_path / ODD}" in job["ProgramArguments"]
    assert job["ExitTimeOut"] == 75 and KEY not in file.read_text()
    assert "is running" in machine.run("status")
    machine.run("uninstall")
    assert [call.split()[0] for call in machine.calls()] == ["enable", "bootstrap", "bootout"] * 2
    assert not file.exists()


def test_each_obstacle_is_named(machine, tmp_path, monkeypatch):
    def refused(advice, *words):
        with pytest.raises(PotluckError, match=advice):
            machine.run("install", *words)

    machine.run("install", "--memory", "6", status=2)
    machine.run("install", "--no-such-flag", status=2)
    refused("cut short", "--join", "pl1abc")
    refused("Can't read --secret-file", "--secret-file", "missing")
    refused("no user no-such-user", "--system", "--print", "--run-as", "no-such-user")
    (machine.programs / "broken").touch()
    refused("systemd doesn't run this machine")
    (tmp_path / "root/run/systemd/system").mkdir(parents=True)
    refused("no systemd of their own")
    assert not machine.unit.exists()

    (machine.programs / "broken").rename(machine.programs / "crashes")
    refused("hasn't come up. `journalctl --user-unit potluck`")
    assert "has failed" in machine.run("status", status=1)
    machine.unit.write_text("[Service]\n")
    refused("left alone")
    assert machine.unit.read_text() == "[Service]\n"
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    refused("needs root", "--system")
