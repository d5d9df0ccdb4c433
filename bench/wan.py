"""As `wifi`'s first part, with 50 ms one way: three nodes, over llama.cpp RPC."""

from bench import wifi
from bench.rig import models
from bench.rig.compare import Sampling
from bench.rig.versus_rpc import ring_and_star

DELAY_MS = 50


def run(sampling: Sampling = "greedy", with_draft=False, quick=False):
    with ring_and_star(models.path("1.7B"), 3, models.draft_path()) as (ours, rpc, set_delay):
        set_delay(DELAY_MS, wifi.JITTER_SHARE * DELAY_MS)
        return wifi.versus(ours, rpc, with_draft, sampling, quick)
