"""A node's cap over the peak resident memory of all its processes, for the worst node and model.

The models are a dense one, one with experts, and a hybrid with random weights. For each, three new
nodes get the least cap that admits their stage. They convert and load the model (the hybrid is a
GGUF file already), prefill a prompt that nearly fills the context, and decode.

`predicted_over_allocated` is what the planner counts for a stage's weights, caches and buffers over
what libllama says that it allocated.
"""

from contextlib import ExitStack

from bench.rig import machine, models
from bench.rig.compare import say
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import cluster, split_flag
from bench.rig.peak import Peak
from bench.rig.work import Work
from potluck.core.units import MIB
from tests.engine.chain import Model
from tests.support import real_models

NAMES = "abc"
OUTPUT_TOKENS = 64


def run(model: Size = "1.7B", quick=False):
    machine.require_linux()
    hybrid, prompt_tokens = models.random_hybrid(), 300 if quick else CONTEXT - 2 * OUTPUT_TOKENS
    sources = {
        kind: (models.path(size), f"{real_models.folder(size)}:{models.quant(size)}")
        for kind, size in (("dense", model), ("experts", real_models.GRANITE_MOE))
    } | {"hybrid": (hybrid, hybrid)}
    figures = {kind: _measure(*source, prompt_tokens) for kind, source in sources.items()}
    nodes = [node for by_node in figures.values() for node in by_node.values()]
    margins = [node["predicted_over_allocated"] for node in nodes]
    return {
        "ratio": min(node["ratio"] for node in nodes),
        "predicted_over_allocated": {"least": min(margins), "most": max(margins)},
        "models": figures,
    }


def _measure(path, name, prompt_tokens):
    counts, threads = models.layer_counts(path, [1, 1, 1]), machine.core_count()
    caps_mib = dict(zip(NAMES, models.tight_caps_mib(path, counts), strict=True))
    prompt = models.long_prompt(path, prompt_tokens)
    members = {node: {"memory": f"{cap}M", "threads": threads} for node, cap in caps_mib.items()}
    with cluster(members, fresh_probes=True) as ours, ExitStack() as stack:
        peaks = {node.name: stack.enter_context(Peak(node.process.pid)) for node in ours.nodes}
        ours.load(name, CONTEXT, split_flag(NAMES, counts), "--no-speculation")
        loading_bytes = {node: peak.peak_bytes for node, peak in peaks.items()}
        say("Sending a long prompt")
        ours.generate(Work((prompt,), OUTPUT_TOKENS, ignore_eos=True))
    opened = Model(path)
    return {
        node: {
            "ratio": caps_mib[node] * MIB / peak.peak_bytes,
            "cap_mib": caps_mib[node],
            "peak_mib": peak.peak_bytes / MIB,
            "peak_while_loading_mib": loading_bytes[node] / MIB,
            "sum_of_high_water_marks_mib": peak.marks_bytes / MIB,
            "predicted_over_allocated": models.stage_bytes(path, *span)
            / opened.allocated_bytes(*span, CONTEXT),
        }
        for (node, peak), span in zip(peaks.items(), models.spans(counts), strict=True)
    }
