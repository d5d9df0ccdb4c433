"""Default settings over speculation off, on three loopback nodes, for the worst kind of prompt.

The ratio is the lowest of any kind, greedy or sampled. `--draft` names the draft model instead of
leaving it to the default choice.
"""

from typing import Literal

from bench.rig import compare, machine, models
from bench.rig.compare import Sampling
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import cluster, split_flag

NAMES = "abc"


def run(
    model: Size = "1.7B",
    draft: Literal["default", "135M"] = "default",
    sampling: Sampling = "both",
    quick=False,
):
    path = models.path(model)
    members = {name: {"threads": machine.core_count()} for name in NAMES}
    split = split_flag(NAMES, models.layer_counts(path, [1, 1, 1]))
    flags = () if draft == "default" else ("--draft", models.draft_path())
    with cluster(members) as default, cluster(members) as plain:
        default.load(path, CONTEXT, split, *flags)
        plain.load(path, CONTEXT, split, "--no-speculation")
        results = {
            name: compare.prompt_set({"ours": default, "baseline": plain}, temperature, quick)
            for name, temperature in compare.temperatures(sampling).items()
        }
        placement = default.placement()
    ratio, worst = min(
        (figures["ratio"], f"{kind}, {name}")
        for name, result in results.items()
        for kind, figures in result["kinds"].items()
    )
    return {"ratio": ratio, "worst": worst, "placement": placement, **results}
