"""A node's cap plus 250 MB, over the peak resident memory of its processes, for the worst node.

Three nodes with empty stores, each with the least cap that admits its stage, convert and load the
model from its hub name, then prefill a prompt that nearly fills the context and decode. Files in
the Hugging Face cache are used; point HF_HUB_CACHE at an empty folder to include the download.
"""

from contextlib import ExitStack

from bench.rig import machine, models
from bench.rig.compare import say
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import cluster, split_flag
from bench.rig.peak import Peak
from bench.rig.work import Work
from potluck.core.units import MIB
from tests.support.real_models import repository

NAMES = "abc"
ALLOWANCE_BYTES = 250_000_000
OUTPUT_TOKENS = 64


def run(model: Size = "1.7B", quick=False):
    machine.require_linux()
    path, threads = models.path(model), machine.core_count()
    counts = models.layer_counts(path, [1, 1, 1])
    caps_mib = dict(zip(NAMES, models.tight_caps_mib(path, counts), strict=True))
    prompt = models.long_prompt(path, 300 if quick else CONTEXT - 2 * OUTPUT_TOKENS)
    members = {name: {"memory": f"{cap}M", "threads": threads} for name, cap in caps_mib.items()}
    with cluster(members, fresh_probes=True) as ours, ExitStack() as stack:
        peaks = {node.name: stack.enter_context(Peak(node.process.pid)) for node in ours.nodes}
        name = f"{repository(model)}:{models.quant(model)}"
        ours.load(name, CONTEXT, split_flag(NAMES, counts), "--no-speculation")
        loading_bytes = {name: peak.peak_bytes for name, peak in peaks.items()}
        say("Sending a long prompt")
        ours.generate(Work((prompt,), OUTPUT_TOKENS, ignore_eos=True))
    nodes = {
        name: {
            "ratio": (caps_mib[name] * MIB + ALLOWANCE_BYTES) / peak.peak_bytes,
            "cap_mib": caps_mib[name],
            "peak_mib": peak.peak_bytes / MIB,
            "peak_while_loading_mib": loading_bytes[name] / MIB,
            "sampled_peak_mib": peak.sampled_bytes / MIB,
            "sum_of_high_water_marks_mib": peak.marks_bytes / MIB,
        }
        for name, peak in peaks.items()
    }
    return {"ratio": min(node["ratio"] for node in nodes.values()), "nodes": nodes}
