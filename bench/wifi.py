"""One request with pipelined speculation on slow, jittery links, over llama.cpp RPC.

The ratio is the greedy one on three nodes at 20 ms one way. That part also runs RPC with the same
draft model at its best depth. The other parts are three nodes at 5 ms, and five nodes at 20 ms.
"""

from typing import Literal

from bench.rig import compare, models
from bench.rig.compare import Sampling
from bench.rig.models import Size
from bench.rig.versus_rpc import ring_and_star

DELAYS_MS_BY_NODES = {3: {"three-nodes": 20, "5ms": 5}, 5: {"five-nodes": 20}}
JITTER_SHARE = 0.25


def run(
    model: Size = "1.7B",
    part: Literal["all", "three-nodes", "5ms", "five-nodes"] = "all",
    sampling: Sampling = "both",
    quick=False,
):
    path, draft, results = models.path(model), models.draft_path(), {}
    for count, delays_ms in DELAYS_MS_BY_NODES.items():
        if names := [name for name in delays_ms if part in ("all", name)]:
            with ring_and_star(path, count, draft) as (ours, rpc, set_delay):
                for name in names:
                    set_delay(delays_ms[name], JITTER_SHARE * delays_ms[name])
                    results[name] = versus(ours, rpc, name == "three-nodes", sampling, quick)
    return compare.led_by_first(results)


def versus(ours, rpc, with_draft, sampling, quick):
    results, plain = {}, rpc.tuned(quick)
    for name, temperature in compare.temperatures(sampling).items():
        peers = {"baseline": plain}
        if with_draft:
            peers["rpc_with_draft"] = plain.drafting(quick, temperature)
        results[name] = compare.prompt_set({"ours": ours, **peers}, temperature, quick)
        results[name]["settings"] = {label: peer.describe() for label, peer in peers.items()}
    return compare.led_by_first(results)
