"""As `wifi`'s first part, on SmolLM3-3B, which has no small sibling. Potluck picks a drafter.

The model reasons first. Its opening tag has no text, so our clock starts about two tokens late.
"""

from bench import wifi
from bench.rig.compare import Sampling
from bench.rig.versus_rpc import ring_and_star
from tests.support import real_models

DELAY_MS = 20


def run(sampling: Sampling = "greedy", draft="", quick=False):
    path = real_models.gguf_path(real_models.SMOLLM3, "Q4_K_M")
    real_models.folder("135M")  # So that no node waits for the hub.
    flags = ("--draft", draft) if draft else ()
    with ring_and_star(path, 3, flags=flags) as (ours, rpc, set_delay):
        set_delay(DELAY_MS, wifi.JITTER_SHARE * DELAY_MS)
        result = wifi.versus(ours, rpc, False, sampling, quick)
        return result | {"draft": ours.placement()["draft"]}
