"""The memory that a stage takes: a sum over its layers, plus a part that ignores them.

The planner packs with these figures and a node admits stages by them, so they are upper bounds.
"""

from potluck.core.shape import KvType, LayerShape, ModelShape

BATCH_ROWS = 256  # The most rows that a stage computes at once.
OUTPUT_ROWS = 32  # The most rows of one batch that get logits.
CONTEXT_STEP = 256  # libllama rounds a cache up to this many tokens.

_KV_BYTES_PER_VALUE: dict[KvType, float] = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}


def sequence_slots(shape: ModelShape) -> int:
    """Sequences that a placement holds at once. Only recurrent state makes them cost memory."""
    return 4 if shape.recurrent else 32


def layer_bytes(layer: LayerShape, context: int, kv_type: KvType, slots: int) -> int:
    """Weights and cache. With the experts in RAM, `layer.expert_bytes` of this moves there."""
    cells = -(-context // CONTEXT_STEP) * CONTEXT_STEP
    cache = int(layer.kv_values * _KV_BYTES_PER_VALUE[kv_type]) * cells
    return layer.weight_bytes + cache + layer.state_bytes * slots


def buffer_bytes(shape: ModelShape, context: int) -> int:
    """Compute buffers, which every stage needs on its device."""
    return BATCH_ROWS * (shape.scratch_row_bytes + 6 * context)


def head_bytes(shape: ModelShape, *, whole: bool) -> int:
    """What the last stage holds on its device beside layers and buffers."""
    table = shape.embedding_bytes if whole and not shape.tied else 0
    return shape.output_bytes + table + 2 * 4 * OUTPUT_ROWS * shape.vocabulary


def host_bytes(shape: ModelShape, context: int, *, head: bool) -> int:
    """RAM that a stage on a GPU takes as well."""
    return BATCH_ROWS * (8 * shape.width + 4 * context) + (shape.embedding_bytes if head else 0)
