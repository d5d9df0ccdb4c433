"""What a trained drafter's file holds. It can't be opened without its model, so has no dry run."""

import math
import re

from potluck.core.errors import BadModelError
from potluck.core.memory import OUTPUT_ROWS
from potluck.core.shape import EMBEDDING_MATRIX, LayerShape, ModelShape, StateReader
from potluck.engine.partition import weight_layer
from potluck.models.gguf.header import Header, Single

_CACHED = re.compile(r"\.attn_(k|v|kv|qkv|kv_a_mqa)\.weight$")
_OUTPUT_MATRIX = "output.weight"


def reader_of(header: Header) -> StateReader | None:
    """None for a file that is a model in its own right."""
    names, kind = {tensor.name for tensor in header.tensors}, header.architecture
    if kind not in ("eagle3", "dflash"):
        has_mtp = any(name.endswith(".nextn.eh_proj.weight") for name in names)
        if not has_mtp or any(weight_layer(name) == 0 for name in names):
            return None
        return StateReader("mtp", (), header.get_int("{arch}.embedding_length"), borrows=False)
    layers = tuple(map(int, header.get_list("{arch}.target_layers")))
    width = header.get_int("{arch}.target_hidden_size", header.get_int("{arch}.embedding_length"))
    borrows = not names >= {EMBEDDING_MATRIX, _OUTPUT_MATRIX}
    if kind == "eagle3":
        return StateReader("eagle3", layers, width * len(layers), borrows)
    if "selector_hidden.weight" in names or any("lilicorr" in key for key in header.metadata):
        raise BadModelError("Of DFlash's variants, only DSpark can draft. Choose another drafter.")
    from_anchor = "markov_w1.weight" in names and _flag(header, "sample_from_anchor", default=True)
    block = min(max(2, header.get_int("{arch}.block_size", 16)), OUTPUT_ROWS)
    causal = _flag(header, "attention.causal", default=False)
    return StateReader(
        "dflash", layers, width * len(layers), borrows, block, 1 - from_anchor, causal
    )


def drafter_shape(header: Header, reader: StateReader) -> ModelShape:
    """All of its layers count as one."""
    sizes = {tensor.name: tensor.nbytes for tensor in header.tensors}
    output_bytes, embedding_bytes = (sizes.get(n, 0) for n in (_OUTPUT_MATRIX, EMBEDDING_MATRIX))
    inside = [t for t in header.tensors if t.name not in (_OUTPUT_MATRIX, EMBEDDING_MATRIX)]
    cached = sum(tensor.dims[-1] for tensor in inside if _CACHED.search(tensor.name))
    params = sum(math.prod(tensor.dims) for tensor in inside)
    return ModelShape(
        architecture=header.architecture,
        layers=(LayerShape(sum(tensor.nbytes for tensor in inside), params, cached, cached),),
        cuts=(),
        width=reader.width,
        vocabulary=len(header.get_list("tokenizer.ggml.tokens")),
        trained_context=header.get_int("{arch}.context_length", 1),
        family="q8",
        output_bytes=output_bytes or embedding_bytes * (reader.kind == "mtp"),
        embedding_bytes=embedding_bytes,
        tied=False,
        scratch_row_bytes=0,
        reader=reader,
    )


def _flag(header: Header, key: str, *, default: bool) -> bool:
    value = header.find(f"{{arch}}.{key}")
    return value.value in (True, "true") if isinstance(value, Single) else default
