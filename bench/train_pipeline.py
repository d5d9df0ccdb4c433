"""Tokens/s of full training on two nodes with a core each, over one such node.

Both run `potluck train` with the same rows and settings, as the planner arranges it. The first
step warms up and isn't timed. A node's peak memory is that of all its processes from start to
export, so the submitter's includes the job's leader.
"""

import math
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bench.rig.compare import say
from bench.rig.machine import two_cores
from bench.rig.models import Size
from bench.rig.ours import cluster
from bench.rig.peak import Peak
from bench.rig.prompts import by_turns
from potluck.core.units import MIB
from tests.support import real_models

# Polling takes time from the same two cores, and only the single node leaves one free.
POLL_S = 0.25
PEAK_EVERY_S = 1.0


def run(model: Size = "135M", batch_size=32, length=256, steps=3):
    cores = dict(zip("ab", two_cores(), strict=True))
    with tempfile.TemporaryDirectory(prefix="potluck-bench-") as folder:
        data = Path(folder, "data.txt")
        text = "\n\n".join(prompt for _, prompt in by_turns())
        data.write_text("\n\n".join([text] * (1 + steps * batch_size * length // 500)))
        flags = [real_models.folder(model), "--data", data, "--out", Path(folder, "out")]
        flags += ["--batch-size", batch_size, "--length", length, "--steps", steps]
        flags += ["--mode", "pipeline", "--validation", 0, "--overwrite", "--detach"]
        runs = {
            "ours": _train(cores, flags, batch_size * length),
            "baseline": _train({"a": cores["a"]}, flags, batch_size * length),
        }
    ours, baseline = runs.values()
    for loss in ("first_loss", "final_loss"):
        assert math.isclose(ours[loss], baseline[loss], rel_tol=0.01), f"They differ: {runs}"
    return {
        "ratio": ours["tokens_per_s"] / baseline["tokens_per_s"],
        "peak_over_single": {
            name: peak / baseline["peak_mib"]["a"] for name, peak in ours["peak_mib"].items()
        },
        **runs,
    }


def _train(cores, flags, step_tokens):
    say(f"Training on {' and '.join(cores)}")
    members = {name: {"cores": [core]} for name, core in cores.items()}
    with cluster(members) as ours, ExitStack() as stack:
        peaks = {n.name: stack.enter_context(Peak(n.process.pid, PEAK_EVERY_S)) for n in ours.nodes}
        submitter = ours.nodes[0]
        started = submitter.cli("train", *flags)
        assert not started.returncode, started.stderr
        job, ended_at = _follow(submitter)
    result = job["result"]
    assert result["nodes"] == len(cores), job["status"]["notes"]
    first, last = min(ended_at), max(ended_at)
    return {
        "tokens_per_s": (last - first) * step_tokens / (ended_at[last] - ended_at[first]),
        "first_loss": result["first_loss"],
        "final_loss": result["final_loss"],
        "roles": {share["node"]: share["role"] for share in job["status"]["shares"]},
        "peak_mib": {name: peak.peak_bytes / MIB for name, peak in peaks.items()},
    }


def _follow(node):
    """The finished job, and when each step was first seen to be done."""
    ended_at = {}
    while True:
        (job,) = node.http.get("/v1/jobs").raise_for_status().json()["jobs"]
        if (step := job["status"]["step"]) and step not in ended_at:
            ended_at[step] = time.perf_counter()
            say(f"  step {step}, {job['status']['rate']:.0f} tokens/s so far")
        if job["state"] == "done":
            return job, ended_at
        assert job["state"] == "running", job
        time.sleep(POLL_S)
