"""One request on two nodes pinned to one core each, over whole-model libllama on one core."""

from bench.rig import baseline, compare, machine, models
from bench.rig.compare import Sampling
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import pinned_pair


def run(model: Size = "1.7B", sampling: Sampling = "both", quick=False):
    path = models.path(model)
    with (
        pinned_pair(path, models.draft_path(), CONTEXT, 128) as ours,
        baseline.whole(path, 1, CONTEXT, machine.two_cores()[:1]) as whole,
    ):
        best = whole.tuned(quick)
        results = {
            name: compare.prompt_set({"ours": ours, "baseline": best}, temperature, quick)
            for name, temperature in compare.temperatures(sampling).items()
        }
        setup = {"placement": ours.placement(), "baseline": best.describe()}
    return compare.led_by_first(results) | setup
