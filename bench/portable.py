"""A node on the portable engine, over one on the engine that was compiled for this machine.

The ratio is the worse of decode's and prefill's.
"""

from bench.rig import compare, machine, models
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import cluster
from bench.rig.work import Work, prompt_speed
from tests.support import releases


def run(model: Size = "1.7B", quick=False):
    machine.require_linux()
    path, node = models.path(model), {"threads": machine.core_count()}
    portable = {"LLAMA_CPP_LIB_PATH": releases.libraries(releases.engine("cpu"))}
    with cluster({"a": node | {"env": portable}}) as ours, cluster({"b": node}) as native:
        contenders = {"ours": ours, "baseline": native}
        for each in contenders.values():
            each.load(path, CONTEXT, "--no-speculation")
        prompts = [Work((models.long_prompt(path, 256),), 1)] * (3 if quick else 7)
        results = {
            "decode": compare.medians(contenders, compare.plain_decode(quick, tokens=32)),
            "prefill": compare.medians(contenders, prompts, prompt_speed),
        }
        mapped = (entry.path for child in ours.nodes[0].children() for entry in child.memory_maps())
        (variant,) = {each.rpartition("/")[2] for each in mapped if "ggml-cpu" in each}
    return {"ratio": min(each["ratio"] for each in results.values()), "variant": variant, **results}
