"""Prefill of a 1,024-token prompt on two nodes pinned to one core each, over libllama on one core.

Timed from sending the request to its first token.
"""

from bench.rig import baseline, compare, machine, models
from bench.rig.libllama import ContextSettings
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import pinned_pair
from bench.rig.work import Work, prompt_speed

SETTINGS = [ContextSettings(flash, rows) for flash in (True, False) for rows in (512, 128)]


def run(model: Size = "1.7B", quick=False):
    path = models.path(model)
    work = Work((models.long_prompt(path, 256 if quick else 1024),), tokens=1)
    with (
        pinned_pair(path, models.draft_path(), CONTEXT, 1024) as ours,
        baseline.whole(path, 1, CONTEXT, machine.two_cores()[:1]) as whole,
    ):
        best = whole.tuned(quick, SETTINGS, [work], prompt_speed)
        works = [work] * (1 if quick else 3)
        result = compare.medians({"ours": ours, "baseline": best}, works, prompt_speed)
        return result | {"placement": ours.placement(), "baseline": best.describe()}
