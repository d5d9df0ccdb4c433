"""A model's stages run one after another in this process."""

import shutil
import tempfile
import weakref
from contextlib import closing
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from potluck.core import memory
from potluck.core.shape import EMBEDDING_MATRIX, EmbeddingMatrix, ModelFile, TensorLocation
from potluck.engine import native
from potluck.engine.drafter_shape import reader_of
from potluck.engine.dry_run import DryRun, mtp_findings
from potluck.engine.layout import build_layout, has_mtp_weights, layout_of, question_for
from potluck.engine.skeleton import write_skeleton
from potluck.engine.stage import Stage, StageOptions
from potluck.engine.vocabulary import EmbeddingRows, Vocabulary
from potluck.models.files import Folder
from potluck.models.gguf.format import read_header


def header_of(path):
    return read_header(Folder(path.parent), path.name)


def layout_here(header):
    """What `layout_of` gives, without its process or its cache."""
    if reader_of(header):
        return layout_of(header)
    with tempfile.TemporaryDirectory() as folder:
        question = question_for(header, Path(folder, "model.gguf"))
        found = DryRun(question).findings()
        if has_mtp_weights(header, found):
            found = replace(found, mtp=mtp_findings(question))
        return build_layout(header, found)


def options(**given):
    return StageOptions(**{"threads": 2, "context": 512, "slots": 4} | given)


def planned_bytes(shape, first, end, context, kv_type="f16"):
    """What the planner counts for a CPU stage, leaving out its process."""
    slots, head = memory.sequence_slots(shape, context), end == len(shape.layers)
    layers = shape.layers[first:end]
    return (
        sum(memory.layer_bytes(layer, context, kv_type, slots) for layer in layers)
        + memory.buffer_bytes(shape, context)
        + (memory.head_bytes(shape, whole=first == 0) if head else 0)
    )


@cache
def _absent():
    return native.AbsentDevice()


def buffers_of(stage):
    """What libllama allocated for a Stage or an Encoder, by memory and purpose: ("CUDA0", "KV")."""
    both = stage._model.buffers | stage._context.buffers
    return {key: size for key, size in both.items() if key[0] != native.ABSENT}


def vocabulary_of(path):
    """A GGUF file's tokenizer. No weight is read."""
    model = native.Model(ModelFile(str(path), {}), native.DeviceMap.nowhere(_absent()))
    weakref.finalize(vocabulary := Vocabulary(model), model.close)
    return vocabulary


class Model:
    """A GGUF file, whose stages are opened as a node opens them: each with its own tensors only."""

    def __init__(self, path):
        self.path = Path(path)
        self.header, self.offsets = header_of(self.path)
        self.layout = layout_here(self.header)
        self.shape = self.layout.shape
        self.layers = len(self.shape.layers)
        self._folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def file(self, first=0, end=None, extra=()):
        """What a node gives a stage's process. The skeleton lasts as long as this object."""
        end, modified_ns = end or self.layers, self.path.stat().st_mtime_ns
        locations = {
            name: TensorLocation(str(self.path), self.offsets[name], None, modified_ns)
            for name in self.layout.loaded_by(first, end) + extra
        }
        skeleton = self._folder / f"{first}-{end}.gguf"
        write_skeleton(skeleton, self.header, locations, tokenizes=end == self.layers)
        return ModelFile(str(skeleton), locations)

    def stage(self, first=0, end=None, **given):
        return Stage(*self.part(first, end, **given))

    def part(self, first=0, end=None, kept_experts=0, **given):
        """A stage's file and options."""
        facts = {
            "recurrent": self.shape.recurrent,
            "batching": self.layout.batching,
            "windowed": memory.keeps_windows(self.shape, options(**given).context),
            "private_cells": self.layout.private_cells,
        }
        end = end or self.layers
        in_ram = end - kept_experts if given.get("experts_in_ram") else first
        given["experts_in_ram"] = (first, in_ram)
        is_head, reader = end == self.layers, given.get("reader")
        given["mtp"] = bool(given.get("mtp")) and is_head
        extra = self.layout.mtp_weights * given["mtp"]
        extra += (EMBEDDING_MATRIX,) * bool(is_head and reader and reader.borrows)
        own = options(cut=self.layout.cut(first, end), **facts | given)
        return self.file(first, end, extra), own

    def allocated_bytes(self, first, end, context, kv_type="f16"):
        """libllama's buffers for a stage with the slots that a node would give it.

        A cut stage's output buffer is only address space, but for the quarter that has a head's
        logits.
        """
        slots = memory.sequence_slots(self.shape, context)
        stage = self.stage(first, end, context=context, kv_type=kv_type, slots=slots)
        used = {"output": 0 if end < self.layers else 1 / 4 if first else 1}
        with closing(stage):
            return int(sum(size * used.get(use, 1) for (_, use), size in buffers_of(stage).items()))

    def embedded(self, tokens):
        matrix = next(t for t in self.header.tensors if t.name == EMBEDDING_MATRIX)
        at = TensorLocation(str(self.path), self.offsets[matrix.name], None, None)
        return EmbeddingRows(EmbeddingMatrix(at, matrix.type, *matrix.dims)).rows(tokens)


class Chain:
    """`each` has options for single stages, by index; the other keywords are for all."""

    def __init__(self, model, cuts=(), each=None, **shared):
        self.model = model if isinstance(model, Model) else Model(model)
        self.stages = [
            self.model.stage(first, end, **shared | (each or {}).get(index, {}))
            for index, (first, end) in enumerate(pairwise((0, *cuts, self.model.layers)))
        ]

    def forward(self, sequences, positions, tokens, outputs):
        values = [self.model.embedded(tokens)] if len(self.stages) > 1 else []
        for stage in self.stages:
            values = stage.forward(sequences, positions, tokens, outputs, values)
        return values[0]

    def logits(self, tokens, start=0, sequence=0):
        rows = len(tokens)
        return self.forward([sequence] * rows, range(start, start + rows), tokens, [rows - 1])[0]

    def trim(self, sequence, keep):
        for stage in self.stages:
            stage.trim(sequence, keep)

    def copy(self, source, target, length):
        for stage in self.stages:
            stage.copy(source, target, length)

    def snapshot(self, sequence, spare, length):
        for stage in self.stages:
            stage.snapshot(sequence, spare, length)

    def restore(self, sequence, spare, length):
        for stage in self.stages:
            stage.restore(sequence, spare, length)

    def clear(self):
        for stage in self.stages:
            stage.clear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stage in self.stages:
            stage.close()


def tokens_of(count, seed=0):
    return np.random.default_rng(seed).integers(4, 380, count).tolist()


def distance(logits, expected):
    """The error's size beside the logits' own."""
    return float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
