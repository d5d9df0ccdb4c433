"""Evolution on real nodes. `a` has two cores, `b` allows code, and `c` doesn't."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from potluck import Client
from tests.jobhost.rig import until
from tests.support.nodes import Nodes, without_settings

# It leans on every generator being seeded, and on a set's order. While `slow` exists it lingers,
# and a file `once-NODE` holds code for that node to run once.
TASK = """
import os, pathlib, random, time
import numpy, torch
from torch import nn

here, node = pathlib.Path(__file__).parent, os.environ["NODE"]
(here / f"ran-{node}-{os.getpid()}").touch()
X = torch.randn(64, 3) + torch.tensor([int(n) / 640 for n in set(map(str, range(64)))])[:, None]

def build():
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

def fitness(model, seed):
    print("A task may print.")
    time.sleep(0.5 if (here / "slow").exists() else 0.002)
    if (once := here / f"once-{node}").exists():
        code = once.read_text()
        once.unlink()
        exec(code)
    x = X + torch.randn(3) * random.random() * numpy.random.rand() / 10
    return -(model(x)[:, 0] - x.sum(1)).square().mean()
"""
SCRIPT = """
import potluck

with potluck.connect() as client:
    job = client.evolve("task.py", out="out", generations=30, population=16, seed=3)
    print(job.result["nodes"])
"""
FLAGS = ["--generations", 30, "--population", 16, "--seed", 3]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The weights that a script gets with no node running."""
    folder = tmp_path_factory.mktemp("alone")
    (folder / "task.py").write_text(TASK)
    env = without_settings()
    env |= {"NODE": "alone", "POTLUCK_HOME": str(folder / "home"), "POTLUCK_THREADS": "1"}
    env["POTLUCK_CACHE"] = str(Nodes(folder).cache)
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=folder, env=env)
    assert printed.split() == [b"1"]
    return (folder / "out" / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        a = nodes.start("a", threads=2, env={"NODE": "a"})
        b = nodes.start("b", env={"NODE": "b"}, flags=["--allow-code"])
        nodes.start("c", env={"NODE": "c"})
        nodes.wait_ready()
        yield SimpleNamespace(nodes=nodes, a=a, b=b)


@pytest.fixture
def task(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    return tmp_path / "task.py"


def test_every_core_that_may_works_and_gives_one_core_s_weights(cluster, alone, task, tmp_path):
    done = cluster.a.cli("evolve", task, "--out", tmp_path / "out", *FLAGS, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["nodes"] == 2 and result["best_fitness"] > result["first_fitness"] / 5
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == alone
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("ran-*")) == ["a", "a", "b"]
    assert "c is left out" in done.stderr and "--allow-code" in done.stderr

    again = cluster.a.cli("evolve", task, "--out", tmp_path / "out")
    assert again.returncode == 1 and "--resume" in again.stderr
    assert cluster.a.cli("evolve", task, "--out", tmp_path, "--population", 1).returncode == 2


def test_a_crash_a_hang_and_lost_nodes_change_nothing(cluster, alone, task, tmp_path):
    def shows(text):
        until(lambda: text in "\n".join(client.job(id).status.notes))

    (tmp_path / "slow").touch()
    (tmp_path / "once-b").write_text("os._exit(7)")
    with Client(cluster.a.url) as client:
        settings = {"generations": 30, "population": 16, "seed": 3, "checkpoint_every": 0}
        id = client.evolve(task, out=tmp_path / "out", wait=False, timeout=5, **settings).id
        shows("On b: The task's process ended. The worker on b crashed with status 7")
        (tmp_path / "once-b").write_text("time.sleep(1000)")
        shows("On b: A candidate of task.py timed out after 5 s")
        until(lambda: len(list(tmp_path.glob("ran-b-*"))) == 3)
        cluster.b.kill()
        shows("b is lost")
        until(lambda: list(tmp_path.glob("out/checkpoints/*-step-2")))
        cluster.a.kill()
        for node in (cluster.a, cluster.b):
            node.restart()
        cluster.nodes.wait_ready()
        until(lambda: any(each.node == "b" and each.done for each in client.job(id).status.shares))
        shows("Resuming at generation")
        (tmp_path / "slow").unlink()
        assert client.wait_job(id).result["failed_candidates"] == 0
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == alone
