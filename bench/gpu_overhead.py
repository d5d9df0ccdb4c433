"""Decoding with three stages on one GPU, over whole-model libllama on it. 7B has random weights."""

from bench.rig import baseline, compare, machine, models
from bench.rig.models import CONTEXT, GpuSize
from bench.rig.ours import cluster, split_flag

NAMES = "abc"


def run(model: GpuSize = "7B", quick=False):
    gpu = machine.gpu_names()[0]
    path, threads = models.path(model), machine.core_count()
    counts = models.layer_counts(path, [1, 1, 1])
    with (
        cluster({name: {"threads": threads} for name in NAMES}) as ours,
        baseline.whole(path, threads, CONTEXT, gpu_layers=sum(counts) + 1) as whole,
    ):
        split = split_flag([f"{name}:{gpu}" for name in NAMES], counts)
        ours.load(path, CONTEXT, split, "--no-speculation")
        best = whole.tuned(quick)
        works = compare.plain_decode(quick, tokens=256)
        result = compare.medians({"ours": ours, "baseline": best}, works)
        return result | {"placement": ours.placement(), "baseline": best.describe()}
