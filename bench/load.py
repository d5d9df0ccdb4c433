"""A stage's weights, over the bytes that its node reads and writes to load it from the store.

The model is converted into the stores first. It is then loaded whole on one node, and split over
two, and the ratio is the worst of those three stages'. The bytes are the kernel's counts for a node
and all of its children, so they include Python's imports and whatever crosses a pipe or a socket.

The whole model's load is also timed, from the request until it serves, against libllama's own load
and context in a process that is already running. Both read from the page cache.
"""

import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from bench.rig import machine, models
from bench.rig.compare import say
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import TIMEOUT_S, cluster
from potluck import Client
from potluck.core.units import MIB
from potluck.engine.layout import layout_of
from tests.engine.chain import header_of
from tests.support import real_models
from tests.support.reference import Reference


def run(model: Size = "1.7B", quick=False):
    machine.require_linux()
    path, threads, rounds = models.path(model), machine.core_count(), 1 if quick else 5
    name = f"{real_models.folder(model)}:{models.quant(model)}"
    middle, rest = models.layer_counts(path, [1, 1])
    members = {member: {"threads": threads, "flags": ["--no-standby"]} for member in "ab"}
    with cluster(members) as ours, Client(ours.nodes[-1].url, timeout_s=TIMEOUT_S) as client:
        whole, split = ["b"], [f"a={middle}", f"b={rest}"]
        say("Filling the stores")
        for placement in (whole, split):
            _load(client, ours.nodes, name, placement)
        _, split_traffic = _load(client, ours.nodes, name, split)
        seconds = {"ours": [], "libllama": []}
        for index in range(rounds):
            ours_s, whole_traffic = _load(client, ours.nodes, name, whole)
            seconds["ours"].append(ours_s)
            seconds["libllama"].append(_libllama_s(path, threads))
            say(f"  {index + 1}/{rounds}: {ours_s:.2f} s, libllama {seconds['libllama'][-1]:.2f} s")
    stages = {
        "whole": _figures(path, 0, middle + rest, *whole_traffic["b"]),
        "first": _figures(path, 0, middle, *split_traffic["a"]),
        "head": _figures(path, middle, middle + rest, *split_traffic["b"]),
    }
    medians = {contender: median(runs) for contender, runs in seconds.items()}
    return {
        "ratio": min(stage["ratio"] for stage in stages.values()),
        "stages": stages,
        "speed_ratio": medians["libllama"] / medians["ours"],
        "seconds": medians,
        "runs": seconds,
    }


def _load(client, nodes, name, split):
    """Loads and unloads. Gives the load's seconds, and each node's bytes read and written."""
    before, start = [_traffic(node) for node in nodes], time.perf_counter()
    client.load(name, context=CONTEXT, split=split, speculate=False)
    seconds = time.perf_counter() - start
    traffic = {
        node.name: [now - then for now, then in zip(_traffic(node), earlier, strict=True)]
        for node, earlier in zip(nodes, before, strict=True)
    }
    client.unload(name)
    deadline = time.monotonic() + 60
    while any(_has_stage(node) for node in nodes):
        assert time.monotonic() < deadline, "A stage outlived its model."
        time.sleep(0.05)
    return seconds, traffic


def _traffic(node):
    """The kernel adds a child's counts to its parent's once the parent has waited for it."""
    read = written = 0
    for pid in (node.process.pid, *(child.pid for child in node.children())):
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{pid}/io").read_text().splitlines()
            counts = dict(line.split(": ") for line in lines)
            read, written = read + int(counts["rchar"]), written + int(counts["wchar"])
    return read, written


def _has_stage(node):
    try:
        return any("potluck.stage" in child.cmdline() for child in node.children())
    except psutil.NoSuchProcess:  # It has ended, and its counts haven't reached the node's yet.
        return True


def _libllama_s(path, threads):
    start = time.perf_counter()
    with Reference(path, threads, CONTEXT):
        return time.perf_counter() - start


def _figures(path, first, end, read, written):
    header, _ = header_of(path)
    needed = layout_of(header).needed_by(first, end)
    weights = sum(tensor.nbytes for tensor in header.tensors if tensor.name in needed)
    assert read >= weights, "Some weights were loaded in a way that the counters don't see."
    return {
        "ratio": weights / (read + written),
        "weights_mib": weights / MIB,
        "read_mib": read / MIB,
        "written_mib": written / MIB,
    }
