"""The Nix files under the real evaluator. nixpkgs is a stand-in, so nothing is built."""

import base64
import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement

from potluck.cli.main import app
from potluck.ggml.location import PIN
from potluck.node.settings import Settings, with_secret
from tests.deploy.units import verify
from tests.support.settings import load_settings

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
FOLDER = '/srv/50% "of" $HOME/${models}'

pytestmark = pytest.mark.skipif(not shutil.which("nix-instantiate"), reason="Needs Nix.")


def nix(*words):
    command = ["nix-instantiate", "--store", "dummy://", "--readonly-mode", *map(str, words)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise ValueError(done.stderr)
    return done.stdout


def evaluate(given, **rest):
    arguments = json.dumps({"given": {"enable": True} | given, "store": "/store"} | rest)
    expression = "{ file, json }: import file (builtins.fromJSON json)"
    file = Path(__file__).parent / "nix" / "evaluate.nix"
    words = ["--argstr", "file", file, "--argstr", "json", arguments]
    return json.loads(nix("--eval", "--strict", "--json", "--expr", expression, *words))


def package(given, **rest):
    return evaluate(given, **rest)["environment"]["systemPackages"][0]


def dependencies(given, **rest):
    found = package(given, **rest)["dependencies"]
    return {Path(each["path"]).name.replace("_", "-"): each for each in found}


def unit_text(service):
    lines = ["[Unit]", f"Description={service['description']}"]
    lines += [f"{key.title()}={' '.join(service[key])}" for key in ("wants", "after")]
    lines += ["[Service]", *(f'Environment="{k}={v}"' for k, v in service["environment"].items())]
    for key, values in service["serviceConfig"].items():
        for value in values if isinstance(values, list) else [values]:
            lines.append(f"{key}={str(value).lower() if isinstance(value, bool) else value}")
    return "\n".join([*lines, "[Install]", f"WantedBy={' '.join(service['wantedBy'])}", ""])


def test_every_file_parses():
    nix("--parse", ROOT / "flake.nix", *(ROOT / "deploy" / "nix").glob("*.nix"))


@pytest.mark.parametrize("system", ["x86_64-linux", "aarch64-linux"])
def test_the_package_has_what_pyproject_asks_for(system):
    found = dependencies({"training": True}, system=system)
    for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["train"]:
        wanted = Requirement(line)
        if pin := found[wanted.name].get("src"):
            assert pin["version"] in wanted.specifier
            assert len(base64.b64decode(pin["hash"].removeprefix("sha256-"))) == 32
    assert found["llama-cpp-python"]["version"] == PIN
    assert system.split("-")[0] in found["eclipse-zenoh"]["src"]["platform"]
    fast = "-DGGML_AVX2:BOOL=TRUE" in found["llama-cpp-python"]["env"]["CMAKE_ARGS"]
    assert fast == (system == "x86_64-linux")


def test_a_dependency_that_is_too_old_is_named():
    assert "torch" not in dependencies({}, versions={"torch": "2.1"})
    with pytest.raises(ValueError, match=r"needs torch>=.*has 2\.1\."):
        package({"training": True}, versions={"torch": "2.1"})


def test_children_find_the_pinned_packages_before_any_other():
    _, name, value, *rest = package({})["makeWrapperArgs"]
    assert rest == ["--set", "POTLUCK_PACKAGING", "nix"]
    path = [Path(folder).name for folder in value.split(":")]
    assert name == "PYTHONPATH" and path[0] == "site-packages"
    assert path.index("typer") < path.index("huggingface-hub")


@pytest.mark.parametrize("acceleration", [None, "cuda", "vulkan"])
def test_acceleration_reaches_the_build_and_the_sandbox(acceleration):
    given = {"acceleration": acceleration}
    engine = dependencies(given)["llama-cpp-python"]
    built = re.findall(r"-DGGML_(CUDA|VULKAN|NATIVE):BOOL=TRUE", engine["env"]["CMAKE_ARGS"])
    assert built == ([acceleration.upper()] if acceleration else [])
    assert ("ARCHITECTURES=61-real;" in engine["env"]["CMAKE_ARGS"]) == (acceleration == "cuda")
    hooks = [Path(each["path"]).name for each in engine["nativeBuildInputs"]]
    assert ("autoAddDriverRunpath" in hooks) == (acceleration == "cuda")
    service = evaluate(given)["systemd"]["services"]["potluck"]["serviceConfig"]
    assert ("DeviceAllow" in service) == bool(acceleration)


def test_systemd_accepts_the_unit_and_the_node_accepts_its_settings(tmp_path, monkeypatch):
    program = tmp_path / "potluck" / "bin" / "potluck"
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    settings = {"host": "::", "mesh_port": 9000, "drain": 90.5, "model-dir": [FOLDER, "/b"]}
    settings |= {"no-standby": True, "no-restore": False}
    files = {"secretFile": "/run/secrets/100% ours", "apiKeyFile": "/run/secrets/key"}
    config = evaluate({"acceleration": "cuda", "settings": settings} | files, store=str(tmp_path))
    assert all(each["assertion"] for each in config["assertions"])
    service = config["systemd"]["services"]["potluck"]
    (tmp_path / "potluck.service").write_text(unit_text(service))
    unit = verify(tmp_path / "potluck.service")
    for line in ("TimeoutStopSec: 1min 46s", "KillMode: mixed", "DeviceAllow: char-nvidia* rw"):
        assert line in unit.dump

    for credential in service["serviceConfig"]["LoadCredential"]:
        name, _, source = credential.partition(":")
        assert unit.environment[name] == f"/run/credentials/potluck.service/{name}"
        (tmp_path / name).write_text(f"from {source.replace('%%', '%')}")
        monkeypatch.setenv(name, str(tmp_path / name))
    words = [word.replace("$$", "$") for word in unit.argv[2:]]  # systemd does so as it starts it.
    flags = typer.main.get_command(app).commands["up"].make_context("up", words).params
    read, secret = with_secret(
        load_settings(tmp_path / "none", {k: v or None for k, v in flags.items()})
    )
    assert (secret, read.api_key) == tuple(f"from {file}" for file in files.values())
    assert (read.mesh_port, read.drain, read.model_dir) == (9000, 90.5, (FOLDER, "/b"))
    assert read.no_standby and not read.no_restore


def test_the_defaults_are_the_nodes_and_the_firewall_opens_only_what_is_used():
    def ports(**settings):
        return evaluate({"openFirewall": True, "settings": settings})["networking"]["firewall"]

    node, plain = Settings(), evaluate({})
    assert plain["networking"]["firewall"] == {}
    assert plain["systemd"]["services"]["potluck"]["serviceConfig"]["TimeoutStopSec"] > node.drain
    assert ports() == {"allowedTCPPorts": [node.mesh_port], "allowedUDPPorts": [5353]}
    assert ports(host="0.0.0.0", mesh_port="9000", no_discovery=True) == {
        "allowedTCPPorts": [9000, node.port],
        "allowedUDPPorts": [],
    }
    assert evaluate({"enable": False}) == {}


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"settings": {"api_key": "hunter2"}}, "Use apiKeyFile"),
        ({"settings": {"join": "pl1abc"}}, "secretFile in place of join"),
        ({"secretFile": "/nix/store/abc-secret"}, "Name a file outside it"),
        ({"settings": {"host": "0.0.0.0"}}, "needs services.potluck.apiKeyFile"),
    ],
)
def test_secrets_stay_out_of_the_store_and_an_open_api_needs_a_key(given, advice):
    (failed,) = [each for each in evaluate(given)["assertions"] if not each["assertion"]]
    assert advice in failed["message"]
