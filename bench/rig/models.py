"""The model files, which every contender shares, and the ways of dividing them."""

import itertools
import math
from typing import Literal

import platformdirs

from bench.rig import prompts
from bench.rig.compare import say
from bench.rig.libllama import Model
from potluck.core import memory
from potluck.core.units import MIB
from potluck.engine.layout import shape_of
from potluck.models.files import Folder
from potluck.models.gguf.format import read_header
from tests.engine.chain import planned_bytes
from tests.support import real_models
from tests.support.random_models import random_model

Size = Literal["1.7B", "360M", "135M"]
GpuSize = Literal["7B", "1.7B", "360M", "135M"]
CONTEXT = 2048


def quant(size):
    return "Q4_K_M" if size == "1.7B" else "Q8_0"  # The small models' widths don't fit K-quants.


def path(size):
    say(f"Preparing the {size} model")
    return _random_7b() if size == "7B" else real_models.gguf_path(size, quant(size))


def draft_path():
    return path("135M")


def shape(model):
    header, _ = read_header(Folder(model.parent), model.name)
    return shape_of(header)


def layer_counts(model, shares):
    """Layers in proportion to `shares`."""
    layers = len(shape(model).layers)
    cuts = [round(layers * part / sum(shares)) for part in itertools.accumulate(shares, initial=0)]
    return [end - first for first, end in itertools.pairwise(cuts)]


def stage_bytes(model, first, end):
    """What is planned for these layers' weights, caches and buffers on a CPU."""
    return planned_bytes(shape(model), first, end, CONTEXT)


def cap_mib(model, room_bytes, head=True):
    """The `--memory` that leaves this much beside a node's own processes and its stage's."""
    whole = shape(model)
    process = whole.head_process_bytes if head else whole.process_bytes
    return math.ceil((memory.NODE_BYTES + memory.HELPER_BYTES + process + room_bytes) / MIB)


def share_cap_mib(model, share):
    """The `--memory` that has room for this share of the whole model."""
    return cap_mib(model, share * stage_bytes(model, 0, len(shape(model).layers)))


def spans(counts):
    return list(itertools.pairwise(itertools.accumulate(counts, initial=0)))


def tight_caps_mib(model, counts):
    """The least `--memory` that admits each stage."""
    return [
        cap_mib(model, stage_bytes(model, first, end), head=end == sum(counts))
        for first, end in spans(counts)
    ]


def long_prompt(model, tokens):
    """A prompt of exactly `tokens`, its chat template included."""
    words = Model(model, vocabulary_only=True)
    return prompts.long_prompt(tokens, lambda text: len(words.tokenize(text)))


def random_hybrid():
    """Qwen 3.5's layers, three recurrent to one of attention, in about 700 MiB."""
    sizes = {"layers": 24, "width": 1536, "feed_forward": 4608, "heads": 12, "vocabulary": 32000}
    return _random("hybrid-Q8_0", "qwen35", quant="Q8_0", **sizes)


def random_drafter():
    """A thirtieth of `random_hybrid`, with its vocabulary."""
    sizes = {"layers": 6, "width": 384, "feed_forward": 1024, "heads": 6, "vocabulary": 32000}
    return _random("drafter-Q8_0", "llama", quant="Q8_0", tied=True, **sizes)


def _random_7b():
    sizes = {"layers": 32, "width": 4096, "feed_forward": 11008, "vocabulary": 32000}
    return _random("7B-Q4_K", "llama", heads=32, kv_heads=32, quant="Q4_K", **sizes)


def _random(name, variant, **options):
    file = platformdirs.user_cache_path("potluck-tests", ensure_exists=True) / f"random-{name}.gguf"
    if not file.exists():
        random_model(file, variant, **options)
    return file
