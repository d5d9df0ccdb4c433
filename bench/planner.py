"""Decoding with our plan, over our own engine with layers in proportion to memory.

Of three nodes, none holds the model. The largest has one thread and is 20 ms away; the others have
every core and are 1 ms apart. Both clusters keep the head on a near node, and don't speculate.
"""

from statistics import median

from bench.rig import compare, machine, models
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import cluster, split_flag
from bench.rig.work import Work
from potluck.core.plan import Constraints

NAMES = ("far", "near1", "near2")
DELAYS_MS = [20, 1, 1]
MEMORY_SHARES = (0.9, 0.62, 0.62)  # Of what the whole model needs on one node.


def run(model: Size = "1.7B", quick=False):
    machine.two_cores()  # Or the far node would be no slower than the others.
    path, cores = models.path(model), machine.core_count()
    caps_mib = [models.share_cap_mib(path, share) for share in MEMORY_SHARES]
    # Predictions are for the typical request, so that is what is sent.
    prompt = models.long_prompt(path, 128 if quick else Constraints().prompt_tokens)
    works = [Work((prompt,), 16 if quick else 64, ignore_eos=True)] * (1 if quick else 5)
    with machine.network(len(NAMES)) as net:
        net.set_delay(DELAYS_MS)
        settings = zip(NAMES, net.hosts, caps_mib, (1, cores, cores), strict=True)
        members = {n: {"host": h, "memory": f"{m}M", "threads": t} for n, h, m, t in settings}
        with (
            cluster(members, fresh_probes=True) as planned,
            cluster(members, fresh_probes=True) as by_memory,
        ):
            planned.load(path, CONTEXT, "--no-speculation")
            split = split_flag(NAMES, models.layer_counts(path, MEMORY_SHARES))
            by_memory.load(path, CONTEXT, split, "--no-speculation")
            contenders = {"ours": planned, "baseline": by_memory}
            placements = {name: nodes.placement() for name, nodes in contenders.items()}
            result = compare.medians(contenders, works)
    errors = {
        name: {
            figure: placement["predicted"][figure] / median(r[figure] for r in result["runs"][name])
            for figure in ("tokens_per_s", "first_token_s")
        }
        for name, placement in placements.items()
    }
    caps = dict(zip(NAMES, caps_mib, strict=True))
    return result | {"predicted_over_measured": errors, "caps_mib": caps, "placements": placements}
