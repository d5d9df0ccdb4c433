"""The memory that a stage takes: a sum over its layers, plus a part that ignores them.

The figures in a shape come from libllama. The planner packs with these sums and a node admits
stages by them, so they are upper bounds.
"""

from msgspec.structs import replace

from potluck.core.shape import BATCH_ROWS as BATCH_ROWS
from potluck.core.shape import KvType, LayerShape, ModelShape, StateReader
from potluck.core.units import MIB

LARGE_BATCH_ROWS = 2048  # For a prefill in which weights are copied to a GPU for every batch.
OUTPUT_ROWS = 32  # The most rows of one batch that get logits.
CONTEXT_STEP = 256  # libllama rounds a cache up to this many tokens.
DRAFT_CONTEXT = 4096  # A drafter reads only the end of a longer text.
KEPT_STATES = 1024  # Positions whose hidden states a head keeps for a drafter to read.

# These are resident sizes, measured on Linux and rounded up. A stage checks its own as it starts.
NODE_BYTES = 160 * MIB  # A node's process, with a few models' headers.
HELPER_BYTES = 96 * MIB  # Its renderer, and a dry run or a conversion.
_LIBRARY_BYTES = 56 * MIB  # Python, NumPy, OpenSSL and libllama, in a stage's process.
_MODEL_BYTES = 12 * MIB  # An open model's graphs and tables.
_TOKENIZER_ENTRY_BYTES = 120  # For each token and each merge.
_GRAMMAR_BYTES, _GRAMMAR_TOKEN_BYTES = 8 * MIB, 384  # llguidance, and its trie of the tokens.
GPU_RUNTIME_BYTES = 448 * MIB  # An estimate of a GPU's libraries and of its staging copy.

KV_BYTES_PER_VALUE: dict[KvType, float] = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}


# Sequences that a placement holds at once. Few, where each costs a state or a window of its own.
SLOTS, RECURRENT_SLOTS, FEW_SLOTS = 32, 8, 4
_MOST_KEPT_OUTPUT_BYTES = 1024 * MIB  # That is 65,536 tokens of a model that is 4,096 wide.
_MOST_ROLLBACK = 64  # More draft tokens than this are seldom in flight.


def window_slots(window: int) -> int:
    """As many as fit in about 4,096 cells."""
    return min(max(FEW_SLOTS, 4096 // window), SLOTS // 2)


def window_rollback(window: int) -> int:
    """How many positions before its window a sequence keeps, and so how far it can go back."""
    return min(window, _MOST_ROLLBACK)


def windows_needed(window: int, slots: int) -> int:
    """libllama sizes a cache of windows in whole ones, and the rollback needs some more."""
    return slots + -(-slots * window_rollback(window) // window)


def keeps_windows(shape: ModelShape, context: int) -> bool:
    """Whether sliding layers cache only their windows. They do wherever that takes less."""
    return any(0 < layer.window_cells < cells_for(context) for layer in shape.layers)


def recurrent_slots(*, speculates: bool) -> int:
    """Snapshots take slots too."""
    return RECURRENT_SLOTS if speculates else FEW_SLOTS


def sequence_slots(shape: ModelShape, context: int) -> int:
    if shape.one_sequence:
        return 1
    if shape.recurrent:
        return recurrent_slots(speculates=shape.speculates)
    return window_slots(shape.window) if keeps_windows(shape, context) else SLOTS


def rollback(shape: ModelShape, context: int) -> int | None:
    """How far back from its furthest position a sequence can be trimmed. None for any distance."""
    if shape.recurrent:
        return 0
    return window_rollback(shape.window) if keeps_windows(shape, context) else None


def cells_for(context: int) -> int:
    return -(-context // CONTEXT_STEP) * CONTEXT_STEP


def batch_rows(shape: ModelShape, context: int) -> int:
    return cells_for(context) if shape.one_pass else shape.batch_rows


def for_batches(shape: ModelShape, rows: int) -> ModelShape:
    """The shape of a model whose plan has that `batch_rows`."""
    large = shape.large_batches
    if rows == shape.batch_rows or large is None:
        return shape
    more = large.rows - shape.batch_rows  # A cache of windows has room for a batch too.
    changed = replace(
        shape,
        layers=tuple(
            replace(layer, window_cells=layer.window_cells and layer.window_cells + more)
            for layer in shape.layers
        ),
        batch_rows=large.rows,
        scratch_row_bytes=large.scratch_row_bytes,
        scratch_token_bytes=large.scratch_token_bytes,
    )
    extra = _working_bytes(changed, head=False) - _working_bytes(shape, head=False)
    return replace(
        changed,
        process_bytes=shape.process_bytes + extra,
        head_process_bytes=shape.head_process_bytes + extra,
    )


def layer_bytes(layer: LayerShape, context: int, kv_type: KvType, slots: int) -> int:
    """Weights and cache. With the experts in RAM, `layer.expert_bytes` of this moves there."""
    token_bytes = layer.kv_values * KV_BYTES_PER_VALUE[kv_type] + layer.index_bytes
    cells = float(cells_for(context))
    if layer.window_cells:  # One more window is held while a sequence is copied.
        cells -= layer.window_share * max(0, cells - layer.window_cells - layer.window)
    return layer.weight_bytes + int(token_bytes * cells) + layer.state_bytes * slots


def buffer_bytes(shape: ModelShape, context: int) -> int:
    """Compute buffers, which every stage needs on its device.

    They grow ever faster with the context, so the line between two measured sizes bounds them.
    """
    further = cells_for(context) - CONTEXT_STEP
    return shape.batch_rows * shape.scratch_row_bytes + further * shape.scratch_token_bytes


def head_bytes(shape: ModelShape, *, whole: bool, on_gpu: bool = False) -> int:
    """What the last stage holds on its device beside layers and buffers."""
    held = shape.output_bytes + shape.projector_bytes
    if on_gpu:
        return held
    # A tied matrix is held twice only where the CPU repacks its type. That varies with the CPU,
    # and preventing it would change the logits, so it is always counted.
    looks_up = whole or shape.lends_embeddings
    return held + shape.embedding_bytes * looks_up + 2 * _logit_bytes(shape)


def host_bytes(shape: ModelShape, context: int, *, head: bool) -> int:
    """RAM that a stage on a GPU takes as well."""
    at_head = shape.embedding_bytes + 2 * _logit_bytes(shape) if head else 0
    if any(layer.expert_bytes for layer in shape.layers):  # The CPU may run those.
        return buffer_bytes(shape, context) + at_head
    # The inputs: a few copies of the activations, and the masks.
    further = cells_for(context) * shape.scratch_token_bytes
    return batch_rows(shape, context) * 8 * 4 * shape.width + further + at_head


def kept_output_bytes(shape: ModelShape, context: int) -> int:
    """The RAM in which a stage before the head keeps its outputs, for when the next one is lost."""
    return min(4 * shape.width * cells_for(context), _MOST_KEPT_OUTPUT_BYTES)


def process_bytes(shape: ModelShape, *, head: bool, merges: int = 0) -> int:
    """The RAM that a stage's process takes beside its buffers. Only a head has the merges."""
    tokenizer = (shape.vocabulary + merges * head) * _TOKENIZER_ENTRY_BYTES
    return _LIBRARY_BYTES + _MODEL_BYTES + tokenizer + _working_bytes(shape, head=head)


def draft_slots(draft: ModelShape) -> int:
    """For its one text, and for snapshots of recurrent state."""
    return RECURRENT_SLOTS if draft.recurrent else 1


def draft_bytes(draft: ModelShape, target: ModelShape) -> int:
    """What a drafter takes on its device. It may go back far, so it keeps more than windows."""
    uncut = (replace(layer, window_cells=0) for layer in draft.layers)
    layers = sum(layer_bytes(layer, DRAFT_CONTEXT, "f16", draft_slots(draft)) for layer in uncut)
    # A trained drafter has no dry run, and its buffers are taken to be no larger than the model's.
    return (
        layers + draft.output_bytes + buffer_bytes(target if draft.reader else draft, DRAFT_CONTEXT)
    )


def draft_host_bytes(draft: ModelShape, target: ModelShape) -> int:
    """What it takes in RAM besides."""
    if reader := draft.reader:
        states = 4 * reader.width * (KEPT_STATES + 2 * LARGE_BATCH_ROWS * (not reader.layers))
        logits = 2 * _logit_bytes(target) // (OUTPUT_ROWS if reader.kind == "mtp" else 1)
        tokenizer = target.vocabulary * _TOKENIZER_ENTRY_BYTES
        return draft.embedding_bytes + states + logits + tokenizer + _MODEL_BYTES
    process = draft.process_bytes
    if not draft.has_vocabulary_of(target):  # It tokenises, and has a table of both spellings.
        process = draft.head_process_bytes
        process += (draft.vocabulary + target.vocabulary) * _TOKENIZER_ENTRY_BYTES
    return draft.embedding_bytes + 2 * _logit_bytes(draft) + max(0, process - _LIBRARY_BYTES)


def own_drafter(shape: ModelShape) -> ModelShape:
    """The model's own MTP layer, as a drafter that has neither of the two large matrices."""
    assert shape.mtp
    reader = StateReader("mtp", (), shape.width)
    return replace(shape, layers=(shape.mtp,), output_bytes=0, embedding_bytes=0, reader=reader)


def for_drafter(shape: ModelShape, draft: ModelShape | None) -> ModelShape:
    """The shape of a model that has this drafter. The states that it reads travel with batches."""
    if draft is None:
        return shape
    reader = draft.reader
    carried = BATCH_ROWS * 4 * 4 * reader.width if reader and reader.layers else 0
    return replace(
        shape,
        lends_embeddings=bool(reader and reader.borrows),
        large_batches=None if carried else shape.large_batches,
        process_bytes=shape.process_bytes + carried,
        head_process_bytes=shape.head_process_bytes + carried + draft_host_bytes(draft, shape),
    )


def later_bytes(shape: ModelShape, *, head: bool) -> int:
    """The part of a stage's planned RAM that it takes only once it serves."""
    return _working_bytes(shape, head=head) + 2 * _logit_bytes(shape) * (head and not shape.embeds)


def _working_bytes(shape: ModelShape, *, head: bool) -> int:
    """Queued batches, the CPU kernels' own copy of their input, and a head's grammars."""
    batches = shape.batch_rows * (8 * 4 * shape.width + shape.scratch_row_bytes // 4)
    grammars = _GRAMMAR_BYTES + _GRAMMAR_TOKEN_BYTES * shape.vocabulary
    return batches + grammars * (head and not shape.embeds)


def cache_copy_bytes(shape: ModelShape, context: int) -> int:
    """An f16 copy of one layer's cache. Metal keeps one, and so does CUDA of a quantised cache."""
    return 2 * max(layer.kv_values for layer in shape.layers) * cells_for(context)


def _logit_bytes(shape: ModelShape) -> int:
    """A batch's logits. Outside the compute buffer, they are in libllama's output and in ours."""
    return 4 * OUTPUT_ROWS * shape.vocabulary
