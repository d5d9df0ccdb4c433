"""Eight requests at once on two nodes pinned to one core each, over libllama batching on one core.

Speed is all tokens made over the whole time, prefill included. Three rounds, each with
two prompts of every kind, use each prompt twice.
"""

from bench.rig import baseline, compare, machine, models
from bench.rig.compare import Sampling
from bench.rig.libllama import ContextSettings
from bench.rig.models import Size
from bench.rig.ours import pinned_pair
from bench.rig.prompts import by_turns
from bench.rig.work import Work, total_speed

REQUESTS = 8
CONTEXT = 512 * REQUESTS
SETTINGS = [
    ContextSettings(),
    ContextSettings(unified_cache=False),
    ContextSettings(flash_attention=False, unified_cache=False),
]


def run(model: Size = "1.7B", sampling: Sampling = "both", quick=False):
    path, results = models.path(model), {}
    prompts = tuple(prompt for _, prompt in by_turns()) * 2
    rounds = [prompts[i : i + REQUESTS] for i in range(0, len(prompts), REQUESTS)]
    rounds, tokens = (rounds[:1], 32) if quick else (rounds, 128)
    with (
        pinned_pair(path, models.draft_path(), CONTEXT, 128) as ours,
        baseline.whole(path, 1, CONTEXT, machine.two_cores()[:1], sequences=REQUESTS) as whole,
    ):
        best = whole.tuned(quick, SETTINGS, [Work(rounds[0], tokens // 2)], total_speed)
        for name, temperature in compare.temperatures(sampling).items():
            works = [Work(group, tokens, temperature) for group in rounds]
            runs = compare.interleave({"ours": ours, "baseline": best}, works, total_speed)
            results[name] = compare.means(runs) | {"runs": runs}
        setup = {"placement": ours.placement(), "baseline": best.describe()}
    return compare.led_by_first(results) | setup
