"""Decoding on three nodes without speculation, over llama.cpp RPC with the same split and links.

The ratio is that at 20 ms one way; 5 and 0 ms are reported too.
"""

from typing import Literal

from bench.rig import compare, models
from bench.rig.models import Size
from bench.rig.versus_rpc import ring_and_star

DELAYS_MS = {"20ms": 20, "5ms": 5, "0ms": 0}


def run(model: Size = "1.7B", part: Literal["all", "20ms", "5ms", "0ms"] = "all", quick=False):
    results = {}
    with ring_and_star(models.path(model), 3) as (ours, rpc, set_delay):
        for name in DELAYS_MS if part == "all" else [part]:
            set_delay(DELAYS_MS[name])
            best = rpc.tuned(quick)
            result = compare.medians(
                {"ours": ours, "baseline": best}, compare.plain_decode(quick, 5)
            )
            results[name] = result | {"baseline": best.describe()}
    return compare.led_by_first(results)
