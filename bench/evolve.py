"""Candidates a second on two one-core nodes with 20 ms one way, over a plain loop on one core.

Both run evolution strategies on a fitness that computes for about 50 ms. The ratio is for a model
of 4,096 weights, and one of 1,048,576 is reported too. The task itself notes the time, and the
bytes that have crossed its network interface, as each generation begins. Those bytes include
TLS, TCP and the nodes' own reports.
"""

import json
import os
import runpy
import statistics
import tempfile
import time
from pathlib import Path

import torch

from bench.rig import machine
from bench.rig.compare import say
from bench.rig.ours import cluster
from potluck.evolve.noise import derive

FITNESS_S = 0.05
WIDTHS = {"small": 64, "large": 1024}
SKIPPED = 2  # Generations in which workers may still be starting.

TASK = """
import os, time, torch

X = torch.randn(32, {width}, generator=torch.Generator().manual_seed(0))
seen = set()

def build():
    return torch.nn.Linear({width}, {width}, bias=False)

def fitness(model, seed):
    if seed not in seen and "GENERATIONS_LOG" in os.environ:
        seen.add(seed)
        with open("/proc/self/net/dev") as file:
            counts = file.read().split("eth0:")[1].split()
        with open(os.environ["GENERATIONS_LOG"], "a") as log:
            print(seed, time.monotonic(), int(counts[0]) + int(counts[8]), file=log)
    return -sum((model(X) - X).square().mean().item() for _ in range({repeats}))
"""


def run(population=64, generations=8, rounds=3, delay_ms=20):
    cores = machine.two_cores()
    with tempfile.TemporaryDirectory() as folder, machine.network(2) as network:
        log = Path(folder, "log")
        members = {
            name: {"host": host, "cores": [core], "flags": ["--allow-code"]}
            for name, host, core in zip("ab", network.hosts, cores, strict=True)
        }
        members["a"]["env"] = {"GENERATIONS_LOG": log}
        network.set_delay(delay_ms)
        with cluster(members) as ours:
            # From here on, which is after the nodes have started on cores of their own.
            os.sched_setaffinity(0, cores[:1])
            torch.set_num_threads(1)
            sizes = {}
            for size, width in WIDTHS.items():
                task = _calibrated(Path(folder, f"{size}.py"), width)
                plain, pooled = [], []
                for _ in range(rounds if size == "small" else 1):
                    plain.append(_plain_loop(task, population, max(1, generations // 3)))
                    pooled.append(_pooled(ours.nodes[0], task, log, population, generations))
                    say(f"{size}: {pooled[-1][0]:.1f} a second against {plain[-1]:.1f}")
                rate, traffic = (statistics.median(each) for each in zip(*pooled, strict=True))
                sizes[size] = {
                    "weights": width * width,
                    "ratio": rate / statistics.median(plain),
                    "ours_per_s": [each for each, _ in pooled],
                    "baseline_per_s": plain,
                    "bytes_per_generation": round(traffic),
                }
    growth = sizes["large"]["bytes_per_generation"] / sizes["small"]["bytes_per_generation"]
    return {"ratio": sizes["small"]["ratio"], "bytes_large_over_small": growth, **sizes}


@torch.no_grad()
def _calibrated(path, width):
    """A fixed amount of work, so that whatever else runs on a core slows it."""
    repeats = 20
    for _ in range(3):
        path.write_text(TASK.format(width=width, repeats=repeats))
        task = runpy.run_path(str(path))
        model, start = task["build"](), time.perf_counter()
        for seed in range(5):
            task["fitness"](model, seed)
        repeats = max(1, round(repeats * 5 * FITNESS_S / (time.perf_counter() - start)))
    path.write_text(TASK.format(width=width, repeats=repeats))
    return path


@torch.no_grad()
def _plain_loop(path, population, generations, sigma=0.02):
    task = runpy.run_path(str(path))
    model = task["build"]()
    weights = model.weight.detach().clone()
    optimiser = torch.optim.Adam([weights], lr=sigma, maximize=True)
    start = time.perf_counter()
    for generation in range(generations):
        noise, scores = torch.randn(population // 2, *weights.shape), []
        for each in noise:
            for sign in (1, -1):
                torch.add(weights, each, alpha=sign * sigma, out=model.weight)
                scores.append(task["fitness"](model, generation))
        ranks = torch.tensor(scores).argsort().argsort() / (len(scores) - 1)
        weights.grad = torch.tensordot(ranks[::2] - ranks[1::2], noise, dims=1)
        optimiser.step()
    return generations * len(scores) / (time.perf_counter() - start)


def _pooled(node, task, log, population, generations):
    """Candidates a second, without the champion that is scored besides; bytes a generation."""
    log.write_text("")
    flags = ["--population", population, "--generations", SKIPPED + generations + 1]
    done = node.cli("evolve", task, "--out", task.with_suffix(""), "--overwrite", "--json", *flags)
    if done.returncode:
        raise RuntimeError(f"potluck evolve failed: {done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["nodes"] == 2 and not result["failed_candidates"], result
    lines = log.read_text().splitlines()
    marks = {seed: rest for seed, *rest in (map(float, line.split()) for line in lines)}
    start, before = marks[derive(0, "fitness", SKIPPED)]
    end, after = marks[derive(0, "fitness", SKIPPED + generations)]
    return generations * population / (end - start), (after - before) / generations
