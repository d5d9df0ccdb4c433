"""Nothing that is stored is lost, damage is named, and what is removed stays so."""

import json
import shutil

import openai
import pytest

from potluck.core.jobs import JobSpec, JobView
from potluck.jobhost.store import JobRecord, JobStore
from tests.product.asking import eventually, load, placements, say, succeed
from tests.support.hub import StandInHub
from tests.support.nodes import Nodes
from tests.support.random_models import random_model

STORED = (
    "config.toml",
    "settings.json",
    "identity.json",
    "members.json",
    "roster.json",
    "contexts.json",
    "orders.json",
    "jobs/*.json",
    "models/version",
    "models/models/*/entry.json",
    "models/models/*/manifest",
    "models/models/*/tensors/*",
)
# A node that could only guess these refuses to start.
VITAL = ("config.toml", "identity.json", "models/version")


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A home with one of everything, and the hub that its model came from."""
    root = tmp_path_factory.mktemp("used")
    (root / "repo").mkdir()
    random_model(root / "repo" / "m-F32.gguf", layers=2)
    with StandInHub() as hub, Nodes(root / "nodes") as nodes:
        hub.publish("org/m", root / "repo")
        env = hub.environment(root / "none")
        a, b = (nodes.start(name, env=env, flags=["--no-standby"]) for name in "ab")
        nodes.wait_ready()
        load(a, "org/m", context=512, split=["a"])
        text = say(a, "org/m")
        for node in (a, b):
            node.stop()
        (a.home / "config.toml").write_text('version = 1\nallow-host = ["potluck.test"]\n')
        named = {"kind": "train", "name": "m", "out": str(root / "out")}
        view = JobView(id="ab12", submitter="a", state="running", started_at=1.0, **named)
        JobStore(a.home).cancel(JobRecord(JobSpec(settings={}, **named), view))
        yield a.home, env | {"POTLUCK_SECRET": nodes.secret}, text


def files_in(home):
    paths = (path for path in home.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(home) for path in paths}


def test_the_sweep_covers_every_file_in_a_home(used):
    home = used[0]
    assert files_in(home) == {p.relative_to(home) for each in STORED for p in home.glob(each)}


@pytest.mark.parametrize("damage", ["cut short", "zeroed"])
@pytest.mark.parametrize("pattern", STORED)
def test_a_damaged_file_is_named_and_costs_nothing_else(nodes, used, pattern, damage):
    source, env, text = used
    home = shutil.copytree(source, nodes.root / "a" / "home")
    file = max(home.glob(pattern), key=lambda path: path.stat().st_size)
    whole = file.read_bytes()
    file.write_bytes(
        whole[: len(whole) * 2 // 3 - 1] if damage == "cut short" else bytes(len(whole))
    )
    node = nodes.start("a", env=env)
    if pattern in VITAL:
        assert node.process.wait(60) != 0 and str(file) in node.log()
        file.write_bytes(whole)
        node.restart()
    nodes.wait_ready()
    if pattern.endswith("manifest"):
        assert "Pull org/m again" in eventually(lambda: "manifest" in node.log() and node.log())
        succeed(node, "pull", "org/m")
    assert say(node, "org/m") == text
    assert node.stop() == 0 and "Traceback" not in node.log()
    assert file.name in node.log()
    renamed = {path.with_name(path.name.removesuffix(".damaged")) for path in files_in(home)}
    assert files_in(source) <= renamed


def test_a_model_on_an_absent_node_is_named_and_is_removed_when_that_returns(nodes, tiny):
    a, b, c = (nodes.start(name) for name in "abc")
    nodes.wait_ready()
    load(c, tiny, context=512, split=["c"])
    succeed(c, "unload", tiny)
    for node in (a, b):
        eventually(lambda node=node: node.http.get("/v1/models").json()["data"])
    for node in (c, a):
        node.stop()
    a.restart()
    nodes.wait_ready()
    with pytest.raises(openai.InternalServerError, match="only on c, which is away") as refused:
        say(a, tiny)
    assert refused.value.status_code == 503
    assert "will delete it on returning: c." in a.cli("rm", tiny).stdout
    with pytest.raises(openai.NotFoundError):
        say(b, tiny)

    a.stop()  # Any member that was there can pass the removal on.
    c.restart()
    eventually(lambda: "is now deleted here" in c.log())
    assert not succeed(c, "models")["models"] and not placements(c)
    assert json.loads((c.home / "contexts.json").read_text())["data"] == {}
    succeed(c, "pull", tiny)
    a.restart()
    nodes.wait_ready()
    assert say(a, tiny) and c.log().count("is now deleted here") == 1


def test_models_that_came_and_went_leave_no_record(nodes, tiny, tmp_path):
    node = nodes.start("a")
    nodes.wait_ready()
    for number in range(3):
        copy = str(shutil.copy(tiny, tmp_path / f"{number}.gguf"))
        load(node, copy, context=512)
        for route in ("unload", "remove"):
            node.http.post(f"/v1/cluster/{route}", json={"model": copy}).raise_for_status()
    node.restart()
    for name in ("orders.json", "contexts.json"):
        eventually(lambda name=name: not json.loads((node.home / name).read_text())["data"])
