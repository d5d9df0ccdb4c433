"""The share of architectures whose stages on a GPU give the logits of the whole model.

The models and batches are those of `architectures`. Each model is cut at every legal place at once.
With all stages on the GPU it is compared with the whole model there. With every other stage on the
CPU, and with the experts in RAM, it is compared with the whole model on the CPU; a model is excused
from that if libllama's own GPU and CPU disagree on it. Nothing is timed.
"""

import re

from bench import architectures
from bench.rig import machine
from potluck.core.errors import BadModelError
from tests.engine.chain import Model, distance
from tests.engine.equivalence import ROUNDING, Session, opened
from tests.support.generated_models import model_names


def run(only=""):
    machine.gpu_names()
    names = [name for name in model_names() if re.search(only, name)]
    found = architectures.examine(names, _verdict)
    equal = len(found.pop("equal", ()))
    return {"ratio": equal / (len(names) - len(found["refused"])), "equal": equal, **found}


def _verdict(path):
    try:
        model = Model(path)
    except BadModelError as error:
        return "refused", str(error)
    gpu, cuts = {"device": machine.gpu_names()[0]}, model.shape.cuts
    stages = range(len(cuts) + 1)

    def logits(cuts, each):
        with opened(model, cuts, each) as (chain, _):
            return Session(chain).run().run_full_batch().logits

    def error(ours, theirs):
        return max(distance(*pair) for pair in zip(ours, theirs, strict=True))

    on_cpu, on_gpu = logits((), {}), logits((), {0: gpu})
    errors = {"split": error(logits(cuts, dict.fromkeys(stages, gpu)), on_gpu)}
    if (own := error(on_gpu, on_cpu)) < ROUNDING:
        layouts = {
            "even": dict.fromkeys(stages[::2], gpu),
            "odd": dict.fromkeys(stages[1::2], gpu),
            "borrowing": {stage: {"prompt_gpu": gpu["device"]} for stage in stages},
        }
        if any(layer.expert_bytes for layer in model.shape.layers):
            layouts["experts in RAM"] = dict.fromkeys(stages, gpu | {"experts_in_ram": True})
        errors |= {name: error(logits(cuts, each), on_cpu) for name, each in layouts.items()}
    detail = ", ".join(f"{name} {value:.1e}" for name, value in (errors | {"own": own}).items())
    return "equal" if all(value < ROUNDING for value in errors.values()) else "wrong", detail
