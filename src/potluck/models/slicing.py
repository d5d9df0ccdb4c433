"""A run of a model's layers as a GGUF model of its own.

- The whole model is left as it is, but for NextN layers, and takes token ids.
- Every other stage is fed rows: the first gets the token table's, times `embedding_scale`.
- A stage that isn't the head has no tokenizer, and one row of zeros for its output matrix.
- The head holds the output matrix under the table's name where libllama then ties the two, so
  that the real table stays on disk.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from gguf.constants import GGMLQuantizationType, GGUFValueType
from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import BadModelError
from potluck.models.architectures import HEAD_TENSORS, RULES, head_holds_table, legal_cuts
from potluck.models.architectures.layout import OUTPUT, OUTPUT_NORM, TABLE, Layout
from potluck.models.architectures.rule import WINDOW_PATTERN, Keys, Rule, uint32
from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Array, Header, Single, TensorInfo, Value

# The keys that libllama accepts as a list with an item for each layer.
_PER_LAYER_KEYS = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.recurrent_layers",
    "expert_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
    WINDOW_PATTERN,
)


class Source(Struct, frozen=True):
    """The tensor of the original model that a stage's tensor is copied from."""

    name: str  # In the original model.
    factor: float = 1.0


class Slice(Struct, frozen=True):
    """One stage as a GGUF model of its own, and the tensors that it is made from."""

    header: Header
    needs: tuple[str, ...]  # The original name of every tensor that the stage's node must have.
    sources: dict[str, Source]  # By name in `header`. A tensor without one is all zeros.


_Tensors = list[tuple[TensorInfo, Source | None]]


def slice_model(header: Header, first: int, end: int) -> Slice:
    """The stage that runs layers `first` to `end`, `end` exclusive."""
    model = Layout(header)
    head = end == model.layer_count
    if head and first == 0:
        metadata, tensors = _whole(model)
    else:
        _check_cuts(model, first, end)
        rule = RULES[header.architecture]
        metadata = _metadata(model, rule, first, end)
        tensors = _head_tensors(model) if head else _placeholders(model, rule)
        tensors += _layer_tensors(model, rule, first, end)
    # A slice is one file, however many parts its model came in.
    metadata = {key: value for key, value in metadata.items() if not key.startswith("split.")}
    sources = {tensor.name: source for tensor, source in tensors if source is not None}
    needs = [TABLE] * head + [source.name for source in sources.values()]
    stage = Header(metadata, tuple(tensor for tensor, _ in tensors))
    return Slice(stage, tuple(dict.fromkeys(needs)), sources)


def write_slice(path: Path, stage: Slice, read: Callable[[str], Iterable[bytes]]) -> None:
    """`read` gives the bytes of a tensor by its original name."""

    def chunks(tensor: TensorInfo) -> Iterable[bytes]:
        source = stage.sources.get(tensor.name)
        if source is None:
            return [bytes(tensor.nbytes)]
        if source.factor == 1:
            return read(source.name)
        values = np.frombuffer(b"".join(read(source.name)), "<f4")
        return [(values.astype(np.float64) * source.factor).astype("<f4").tobytes()]

    write_gguf(path, stage.header, chunks, durable=False)  # It goes once it is loaded.


def embedding_scale(header: Header) -> float:
    """The float32 factor between a row of the token table and the first stage's input."""
    rule = RULES.get(header.architecture)
    return 1.0 if rule is None else float(np.float32(rule.embedding_scale(Layout(header))))


def _check_cuts(model: Layout, first: int, end: int) -> None:
    cuts = legal_cuts(model)
    if first < end and {first, end} <= {0, *cuts, model.layer_count}:
        return
    name = model.header.architecture
    if name not in RULES:
        raise BadModelError(
            f"The {name} architecture can't be split. Run it whole on a device that it fits, "
            f"or choose a model of one of these: {', '.join(RULES)}."
        )
    if not cuts:
        raise BadModelError(
            f"This {name} model can't be split exactly. Run it whole on a device that it fits."
        )
    raise BadModelError(
        f"Layers {first} to {end} can't be a stage of this {model.layer_count}-layer {name} "
        f"model. Cut it before any of these layers: {', '.join(map(str, cuts))}."
    )


def _whole(model: Layout) -> tuple[dict[str, Value], _Tensors]:
    header = model.header
    metadata, tensors = header.metadata, header.tensors
    if header.architecture in RULES and model.layer_count < model.block_count:
        metadata = _metadata(model, Rule(), 0, model.layer_count)
        in_layers = (tensor for layer in model.layers for tensor in layer.values())
        tensors = (*model.globals.values(), *in_layers)
    return metadata, [(tensor, Source(tensor.name)) for tensor in tensors]


def _metadata(model: Layout, rule: Rule, first: int, end: int) -> dict[str, Value]:
    header = model.header
    metadata = dict(header.metadata)
    spare = int(rule.needs_spare_layer(model, first, end))
    keys: Keys = {
        "block_count": uint32(end - first + spare),
        "nextn_predict_layers": uint32(spare) if spare else None,
    }
    for key in _PER_LAYER_KEYS:
        value = header.find(f"{{arch}}.{key}")
        if isinstance(value, Array):
            items = model.per_layer(key)[first:end]
            keys[key] = Array.of(value.item_type, items + items[-1:] * spare)
    if end < model.layer_count:
        metadata = {key: item for key, item in metadata.items() if not key.startswith("tokenizer.")}
        metadata["tokenizer.ggml.model"] = Single(int(GGUFValueType.STRING), "none")
        keys["vocab_size"] = uint32(1)
    for key, value in (keys | rule.keys(model, first, end)).items():
        if value is None:
            metadata.pop(f"{header.architecture}.{key}", None)
        else:
            metadata[f"{header.architecture}.{key}"] = value
    return metadata


def _head_tensors(model: Layout) -> _Tensors:
    sources = {name: name for name in (TABLE, *HEAD_TENSORS) if name in model.globals}
    if OUTPUT in sources and not head_holds_table(model):
        sources[TABLE] = sources.pop(OUTPUT)
    return [
        (replace(model.globals[original], name=name), Source(original))
        for name, original in sources.items()
    ]


def _placeholders(model: Layout, rule: Rule) -> _Tensors:
    shapes = {TABLE: (model.width, 1), OUTPUT_NORM: (model.width,)}
    if not rule.ties_output:
        shapes[OUTPUT] = (model.width, 1)
    kind = int(GGMLQuantizationType.F32)
    return [(TensorInfo(name, dims, kind), None) for name, dims in shapes.items()]


def _layer_tensors(model: Layout, rule: Rule, first: int, end: int) -> _Tensors:
    shared = [name for name in rule.rope_tensors(model, first, end) if name in model.globals]
    tensors: _Tensors = [(model.globals[name], Source(name)) for name in shared]
    factors = rule.tensor_factors(model, first, end)
    for index, layer in enumerate(model.layers[first:end]):
        for name, tensor in layer.items():
            source = Source(tensor.name, factors.get(name, 1.0))
            tensors.append((replace(tensor, name=f"blk.{index}.{name}"), source))
    return tensors
