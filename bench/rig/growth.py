"""Whether nodes' memory, threads and descriptors stay flat."""

import contextlib
from statistics import median

import numpy as np
import psutil

from potluck.core.units import MIB

# What a process, or a whole node, may gain: the allocator and thread pools settle slowly.
ALLOWED = {"memory_mib": 10, "threads": 2, "descriptors": 2}


def sample(nodes):
    """The figures of each process, and under its bare name those of each node in all."""
    found = {}
    for node in nodes:
        own = {}
        for process in (psutil.Process(node.process.pid), *node.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                role = "node" if process.pid == node.process.pid else "child"
                figures = process.memory_info().rss / MIB, process.num_threads(), process.num_fds()
                own[f"{node.name} {role} {process.pid}"] = figures
        found |= own | {node.name: np.sum(list(own.values()), axis=0).tolist()}
    return found


def compare(samples):
    """Medians of the second quarter and the last. The first is for warming up."""
    quarter = len(samples) // 4
    periods = {"early": samples[quarter : 2 * quarter], "late": samples[-quarter:]}
    report, grown = {}, []
    for name in sorted(set.intersection(*map(set, periods["early"] + periods["late"]))):
        report[name] = {}
        for index, (figure, allowed) in enumerate(ALLOWED.items()):
            early, late = (median(s[name][index] for s in period) for period in periods.values())
            report[name][figure] = [round(early, 1), round(late, 1)]
            if late > early + allowed:
                grown.append(f"{name}: {figure} from {early:.0f} to {late:.0f}")
    return {"grown": grown, "early_and_late": report}
