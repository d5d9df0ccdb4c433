"""Decoding on three loopback nodes, over whole-model libllama with the same threads."""

from statistics import median

from bench.rig import baseline, compare, machine, models
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import cluster, split_flag

NAMES = "abc"


def run(model: Size = "1.7B", quick=False, temperature=0.0, tokens=64):
    path, threads = models.path(model), machine.core_count()
    with (
        cluster({name: {"threads": threads} for name in NAMES}) as ours,
        baseline.whole(path, threads, CONTEXT) as whole,
    ):
        split = split_flag(NAMES, models.layer_counts(path, [1, 1, 1]))
        ours.load(path, CONTEXT, split, "--no-speculation")
        best = whole.tuned(quick)
        works = compare.plain_decode(quick, 11, tokens, temperature)
        result = compare.medians({"ours": ours, "baseline": best}, works)
    # Neighbouring runs met the same machine, so their difference is steadier than the medians'.
    pairs = zip(*(compare.speeds(result["runs"][n]) for n in ("ours", "baseline")), strict=True)
    added_s = median(1 / split_speed - 1 / whole_speed for split_speed, whole_speed in pairs)
    return result | {"added_us_a_hop": 1e6 * added_s / len(NAMES), "baseline": best.describe()}
