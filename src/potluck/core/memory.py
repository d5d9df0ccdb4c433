"""The memory that a stage takes: a sum over its layers, plus a part that ignores them.

The planner packs with these figures and a node admits stages by them, so they are upper bounds.
"""

from potluck.core.shape import KvType, LayerShape, ModelShape

BATCH_ROWS = 256  # The most rows that a stage of a text generator computes at once.
OUTPUT_ROWS = 32  # The most rows of one batch that get logits.
CONTEXT_STEP = 256  # libllama rounds a cache up to this many tokens.

_KV_BYTES_PER_VALUE: dict[KvType, float] = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}


def sequence_slots(shape: ModelShape) -> int:
    """Sequences that a placement holds at once. Only recurrent state makes them cost memory."""
    return 4 if shape.recurrent else 32


def batch_rows(shape: ModelShape, context: int) -> int:
    return _cells(context) if shape.one_pass else BATCH_ROWS


def layer_bytes(layer: LayerShape, context: int, kv_type: KvType, slots: int) -> int:
    """Weights and cache. With the experts in RAM, `layer.expert_bytes` of this moves there."""
    cache = int(layer.kv_values * _KV_BYTES_PER_VALUE[kv_type]) * _cells(context)
    return layer.weight_bytes + cache + layer.state_bytes * slots


def buffer_bytes(shape: ModelShape, context: int) -> int:
    """Compute buffers, which every stage needs on its device."""
    return batch_rows(shape, context) * shape.scratch_row_bytes + _mask_bytes(shape, context)


def head_bytes(shape: ModelShape, *, whole: bool, on_gpu: bool = False) -> int:
    """What the last stage holds on its device beside layers and buffers."""
    if on_gpu:
        return shape.output_bytes + _logit_bytes(shape)
    # A table that is also the output matrix is held twice only where the CPU repacks its type.
    # That varies with the CPU, and preventing it would change the logits, so it is always counted.
    return shape.output_bytes + _table_bytes(shape, whole=whole) + 3 * _logit_bytes(shape)


def host_bytes(shape: ModelShape, context: int, *, head: bool) -> int:
    """RAM that a stage on a GPU takes as well."""
    has_experts = any(layer.expert_bytes for layer in shape.layers)  # The CPU may run those.
    row_bytes = shape.scratch_row_bytes if has_experts else 8 * 4 * shape.width
    table = max(_table_bytes(shape, whole=True), _table_bytes(shape, whole=False))
    at_head = table + 2 * _logit_bytes(shape) if head else 0
    return batch_rows(shape, context) * row_bytes + _mask_bytes(shape, context) + at_head


def _cells(context: int) -> int:
    return -(-context // CONTEXT_STEP) * CONTEXT_STEP


def _mask_bytes(shape: ModelShape, context: int) -> int:
    """Sliding layers have a mask of their own. Measured: 2.5 bytes for each row and cell."""
    masks = 2 if shape.one_pass or any(layer.window for layer in shape.layers) else 1
    return 3 * masks * batch_rows(shape, context) * _cells(context)


def _table_bytes(shape: ModelShape, *, whole: bool) -> int:
    """libllama keeps a token table in RAM. A slice passes its output matrix off as that."""
    return shape.embedding_bytes if whole or shape.tied else shape.output_bytes


def _logit_bytes(shape: ModelShape) -> int:
    """One copy of a batch's logits. They are in the graph, an output buffer and the result."""
    return 4 * OUTPUT_ROWS * shape.vocabulary
