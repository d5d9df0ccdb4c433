"""How near `potluck plan` comes to the speed of the next answers, after one answer.

The ratio is the smaller of predicted over measured and its inverse, at worst over three models and
two splits. Every pair of them gets fresh nodes with fresh probes, and the default settings.
"""

from statistics import geometric_mean

from bench.rig import machine
from bench.rig.compare import say
from bench.rig.models import CONTEXT
from bench.rig.ours import cluster
from bench.rig.prompts import by_turns
from bench.rig.work import Work, decode_speed
from tests.support import real_models

MODELS = (("360M", "Q8_0"), ("1.7B", "Q4_K_M"), (real_models.GRANITE_MOE, "Q8_0"))
SPLITS = ("a", "a,b,c")


def run(quick=False):
    cases, (first, *others) = {}, [prompt for _, prompt in by_turns(2 if quick else 5)]
    for size, quant in MODELS:
        path = real_models.gguf_path(size, quant)
        for split in SPLITS:
            members = {name: {"threads": machine.core_count()} for name in split.split(",")}
            with cluster(members, fresh_probes=True) as ours:
                flags = ("--split", split, "--prompt-tokens", 64)
                ours.load(path, CONTEXT, *flags, warm=False)
                before = ours.placement()["predicted"]["tokens_per_s"]
                ours.generate(Work((first,), 96))
                predicted = ours.plan(CONTEXT, *flags)["predicted"]["tokens_per_s"]
                works = (Work((prompt,), 96) for prompt in others)
                measured = geometric_mean(decode_speed(ours.generate(work)) for work in works)
            case = {"before": before, "predicted": predicted, "measured": measured}
            case["ratio"] = min(predicted / measured, measured / predicted)
            say(f"  {case}")
            cases[f"{path.stem} on {split}"] = case
    return {"ratio": min(case["ratio"] for case in cases.values()), "tokens_per_s": cases}
