"""The model files, which every contender shares, and the ways of dividing them."""

import itertools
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


def stage_mib(model, first, end):
    """The least `--memory` that admits these layers on a CPU. The last ones bring the head."""
    whole = shape(model)
    slots = memory.sequence_slots(whole, CONTEXT)
    size = sum(
        memory.layer_bytes(layer, CONTEXT, "f16", slots) for layer in whole.layers[first:end]
    )
    size += memory.buffer_bytes(whole, CONTEXT)
    if end == len(whole.layers):
        size += memory.head_bytes(whole, whole=first == 0)
    return -(-size // MIB)


def tight_caps_mib(model, counts):
    cuts = itertools.accumulate(counts, initial=0)
    return [stage_mib(model, first, end) for first, end in itertools.pairwise(cuts)]


def long_prompt(model, tokens):
    """A prompt of exactly `tokens`, its chat template included."""
    words = Model(model, vocabulary_only=True)
    return prompts.long_prompt(tokens, lambda text: len(words.tokenize(text)))


def _random_7b():
    file = platformdirs.user_cache_path("potluck-tests", ensure_exists=True) / "random-7B-Q4_K.gguf"
    if not file.exists():
        sizes = {"width": 4096, "feed_forward": 11008, "vocabulary": 32000}
        random_model(file, layers=32, heads=32, kv_heads=32, quant="Q4_K", **sizes)
    return file
