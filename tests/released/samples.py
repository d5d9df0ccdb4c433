"""Opening a release's samples.tar.gz, which `write_samples` made.

    a/, b/            the homes of two nodes
    base/, data.txt   a model and text to train on
    tasks/            task files
    out/NAME/         the --out of a half-finished job
    speed.json        a device's measurement
    browser.json      the dashboard's localStorage
    expected.json     what the release itself made of all these

In text files, ROOT stands for the folder that holds them, and PEER for b's mesh address.
"""

import contextlib
import json
import shutil
import tarfile
import time

import httpx
from safetensors.numpy import load_file

from tests.support.nodes import Nodes

ROOT, PEER = "@ROOT@", "@PEER@"
API_KEY = "sample-key"
ORIGIN = "http://localhost:3000"
RESUMED = {"lora": "train", "task": "train", "genomes": "evolve"}  # By --resume, with this command.


def read(path):
    return json.loads(path.read_text("utf-8"))


def substitute(folder, old, new):
    for path in (*folder.rglob("*.json"), *folder.rglob("*.toml")):
        if old.encode() in (data := path.read_bytes()):
            path.write_bytes(data.replace(old.encode(), new.encode()))


def unpack(release, root):
    with tarfile.open(release / "samples.tar.gz") as archive:
        for member in archive:
            (root / member.name).parent.mkdir(parents=True, exist_ok=True)
            (root / member.name).write_bytes(archive.extractfile(member).read())
    substitute(root, ROOT, root.as_posix())
    return root


def offline(root):
    return {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": root / "no-hub-cache"}


def give_key(node):
    node.http.headers = httpx.Headers({"Authorization": f"Bearer {API_KEY}"})


def until(look, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (found := look()):
        assert time.monotonic() < deadline, "It never came to that."
        time.sleep(0.2)
    return found


def get(node, path):
    return node.http.get(path).raise_for_status().json()


def printed(node, *words, status=(0,)):
    """What a command prints with --json."""
    done = node.cli(*words, "--json")
    assert done.returncode in status, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def restored_cluster(root):
    """Nodes on copies of the two homes. No flag or variable gives them a secret or a peer."""
    env = offline(root) | {"POTLUCK_SECRET": None}
    with Nodes(root / "nodes") as nodes:
        # Or b, which starts first, might load the models alone and without their --split.
        unloaded = shutil.ignore_patterns("orders.json")
        shutil.copytree(root / "b", nodes.root / "b" / "home", ignore=unloaded)
        b = nodes.start("b", env=env, peers=[])
        nodes.wait_ready()
        # A measurement's name depends on the machine, and it expires, so both come from b's.
        speed = read(root / "speed.json")
        speed["data"][0] = time.time()
        (root / "cache").mkdir()
        for path in nodes.cache.glob("speed-*.json"):
            (root / "cache" / path.name).write_text(json.dumps(speed))
        shutil.copytree(root / "a", nodes.root / "a" / "home")
        substitute(nodes.root / "a", PEER, b.mesh_address)
        a = nodes.start("a", env=env | {"POTLUCK_CACHE": root / "cache"}, peers=[])
        give_key(a)
        nodes.wait_ready()
        nodes.a, nodes.b, nodes.speed = a, b, speed
        yield nodes


def settled(node, placements):
    """The cluster's state, once its jobs have ended and so many placements serve."""

    def look():
        cluster = get(node, "/v1/cluster")
        ready = [each for each in cluster["placements"] if each["state"] == "ready"]
        ended = all(job["ended_at"] for job in cluster["jobs"])
        return ended and len(ready) >= placements and cluster

    return until(look)


def placed(cluster):
    """What the load options decide of each placement."""
    keys = ("model", "context", "kv_cache", "pinned", "draft")
    found = [{key: each[key] for key in keys} for each in cluster["placements"]]
    return sorted(found, key=lambda each: each["model"])


@contextlib.contextmanager
def lone_node(root):
    """With a second node, a job's arithmetic would depend on when that one joined."""
    with Nodes(root / "lone") as nodes:
        node = nodes.start("lone", env=offline(root))
        nodes.wait_ready()
        yield node


def resume(node, root, name):
    """Finishes a job with no flag that its --out should remember. Gives what --json prints."""
    task = [root / "tasks" / f"{name}.py"] if RESUMED[name] == "evolve" else []
    return printed(node, RESUMED[name], *task, "--out", root / "out" / name, "--resume")


def last_checkpoint(out):
    return max((out / "checkpoints").glob("*-step-*[0-9]"))


def step_of(out):
    return int(last_checkpoint(out).name.rpartition("-")[2])


def outcome(out, job):
    """The parts of a finished job that don't depend on the machine, beyond rounding."""
    timed = ("out", "seconds", "tokens_per_s", "examples_per_s", "candidates_per_s")
    (file,) = out.glob("*.safetensors")
    return {
        "result": {key: value for key, value in job["result"].items() if key not in timed},
        "curves": job["status"]["curves"],
        "weights": {name: value.ravel()[:8].tolist() for name, value in load_file(file).items()},
        "genome": read(out / "genome.json") if (out / "genome.json").exists() else None,
    }


def job_in(node, out):
    (job,) = (job for job in get(node, "/v1/jobs")["jobs"] if job["out"] == str(out))
    return get(node, f"/v1/jobs/{job['id']}")
