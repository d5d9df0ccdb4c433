"""A model's stages run one after another in this process."""

from itertools import pairwise

import numpy as np

from potluck.engine.stage import EmbeddingRows, Stage, StageOptions
from potluck.models.files import Folder
from potluck.models.gguf.format import read_header
from potluck.models.shape import shape_of
from potluck.models.slicing import embedding_scale, slice_model, write_slice


def header_of(path):
    return read_header(Folder(path.parent), path.name)


def cut(path, first, end, folder):
    header, offsets = header_of(path)
    sizes = {tensor.name: tensor.nbytes for tensor in header.tensors}
    files, target = Folder(path.parent), folder / f"{path.stem}-{first}-{end}.slice"
    stage = slice_model(header, first, end)
    write_slice(target, stage, lambda name: files.stream(path.name, offsets[name], sizes[name]))
    return target


def options(**given):
    defaults = {"threads": 2, "context": 512, "slots": 4, "head": True, "whole": True}
    return StageOptions(**defaults | given)


class Chain:
    """`each` has options for single stages, by index; the other keywords are for all."""

    def __init__(self, path, cuts, folder, each=None, **shared):
        header, offsets = header_of(path)
        layers = len(shape_of(header).layers)
        table = next(tensor for tensor in header.tensors if tensor.name == "token_embd.weight")
        self.table = EmbeddingRows(
            path, offsets[table.name], table.type, *table.dims, embedding_scale(header)
        )
        self.stages = []
        for index, (first, end) in enumerate(pairwise((0, *cuts, layers))):
            own = shared | (each or {}).get(index, {}) | {"head": end == layers, "whole": not cuts}
            self.stages.append(
                Stage(cut(path, first, end, folder) if cuts else path, options(**own))
            )

    def forward(self, sequences, positions, tokens, outputs):
        values = self.table.rows(tokens) if len(self.stages) > 1 else np.array(tokens, np.int32)
        for stage in self.stages:
            values = stage.forward(sequences, positions, values, outputs)
        return values

    def logits(self, tokens, start=0, sequence=0):
        rows = len(tokens)
        return self.forward([sequence] * rows, range(start, start + rows), tokens, [rows - 1])[0]

    def trim(self, sequence, keep):
        for stage in self.stages:
            stage.trim(sequence, keep)

    def copy(self, source, target, length):
        for stage in self.stages:
            stage.copy(source, target, length)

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
