"""Trying training settings without a network: whole runs, one on each core."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from bench.rig import ddp, machine, prose
from bench.rig.compare import say
from tests.train.leader.harness import RecordingContext, train


def sweep(folder, steps, seed, grid):
    """`grid` has a list of settings for each side. Gives them with their losses, best first."""
    spawning = multiprocessing.get_context("spawn")
    cores = spawning.SimpleQueue()
    for core in sorted(os.sched_getaffinity(0)):
        cores.put(core)
    tried = {side: [] for side in grid}
    with ProcessPoolExecutor(machine.core_count(), spawning, _pin_to_core, (cores,)) as pool:
        trials = [
            (side, settings, pool.submit(_loss, side, folder, steps, seed, settings))
            for side in grid
            for settings in grid[side]
        ]
        for side, settings, loss in trials:
            say(f"  {side} with {settings}: {loss.result():.4f}")
            tried[side].append((loss.result(), settings))
    return {side: sorted(pairs, key=lambda pair: pair[0]) for side, pairs in tried.items()}


def _pin_to_core(cores):
    os.sched_setaffinity(0, [cores.get()])
    torch.set_num_threads(1)


def _loss(side, folder, steps, seed, settings):
    if side == "ours":  # The real leader and workers, as threads.
        with tempfile.TemporaryDirectory(prefix="potluck-bench-") as root:
            flags = prose.flags(folder, steps, seed) | settings
            return train(RecordingContext("ab"), Path(root, "out"), **flags)["validation_loss"]
    rows = prose.BATCH_ROWS * (2 if side == "ddp" else 1)  # DDP's step is that of both ranks' rows.
    return ddp.train(folder, steps, seed, rows=rows, **settings)["validation_loss"]
