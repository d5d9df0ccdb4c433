"""Two GPU stages, each capped at half of the model, over libllama with the other half on the CPU.

Both stages share one GPU. 7B has random weights.
"""

from bench.rig import baseline, compare, machine, models
from bench.rig.models import CONTEXT, GpuSize
from bench.rig.ours import cluster, split_flag
from potluck.core import memory
from potluck.core.units import MIB

NAMES = "ab"


def run(model: GpuSize = "7B", quick=False):
    gpu = machine.gpu_names()[0]
    path, threads = models.path(model), machine.core_count()
    counts = models.layer_counts(path, [1, 1])
    # A GPU that shares RAM has these under the same cap. The split decides the layers either way.
    in_ram = memory.GPU_RUNTIME_BYTES + memory.host_bytes(models.shape(path), CONTEXT, head=True)
    cap_mib = max(models.tight_caps_mib(path, counts)) + in_ram // MIB
    with (
        cluster({name: {"threads": threads, "memory": f"{cap_mib}M"} for name in NAMES}) as ours,
        # libllama counts the output as a layer, so its GPU holds just what our head's does.
        baseline.whole(path, threads, CONTEXT, gpu_layers=counts[-1] + 1) as spilling,
    ):
        split = split_flag([f"{name}:{gpu}" for name in NAMES], counts)
        ours.load(path, CONTEXT, split, "--no-speculation")
        best = spilling.tuned(quick)
        result = compare.medians({"ours": ours, "baseline": best}, compare.plain_decode(quick))
        setup = {"cap_mib": cap_mib, "placement": ours.placement(), "baseline": best.describe()}
    return result | setup
