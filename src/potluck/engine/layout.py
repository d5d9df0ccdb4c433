"""What a model costs, where it can be cut and which tensors each part needs, from its header.

Everything comes from a dry run of libllama, so nothing here knows an architecture. A dry run takes
a process and most of a second, so its findings are kept in the machine's cache.
"""

import contextlib
import math
import re
import tempfile
import threading
from collections import Counter
from pathlib import Path

import msgspec
from gguf.constants import PoolingType
from msgspec import Struct
from xxhash import xxh3_128_hexdigest

from potluck.core.errors import (
    BadModelError,
    DiskError,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.core.memory import (
    BATCH_ROWS,
    CONTEXT_STEP,
    DRAFT_CONTEXT,
    KV_BYTES_PER_VALUE,
    LARGE_BATCH_ROWS,
    process_bytes,
    recurrent_slots,
)
from potluck.core.shape import (
    EMBEDDING_MATRIX,
    EXPERTS,
    Batching,
    Cut,
    Family,
    LargeBatches,
    LayerShape,
    ModelShape,
)
from potluck.disk import Record, cache_folder
from potluck.engine.drafter_shape import drafter_shape, reader_of
from potluck.engine.dry_run import Findings, Footprint, MtpFindings, Question
from potluck.engine.encoder import CLASSIFIER
from potluck.engine.partition import cache_layer, weight_layer
from potluck.engine.skeleton import write_skeleton
from potluck.ggml.location import PIN
from potluck.models.gguf.header import Array, Header, Single, TensorInfo, bad_key
from potluck.process.supervisor import Exit, Liveness, ask_once

FINDINGS_VERSION = 2  # Raise it with any change to what a dry run finds.
_MAX_INPUT_TOKENS = 8192  # Embedded in one pass, an input takes memory by the square of its length.
_MAX_LAYERS = 512  # libllama's own limit.
_MAX_CONTEXT = 1 << 30
_MAX_SIZE = 1 << 24  # Of a width or a vocabulary.
_MAX_BATCH_BYTES = 31 << 20  # What crosses a cut for a batch must fit one message of the mesh.
_KEPT_LAYOUTS = 64
_COMPARED_TOKENS = 1 << 14
# A dry run needs no GPU, whose driver would take time and memory, and might crash.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "GGML_DISABLE_VULKAN": "1", "GGML_METAL_DEVICES": "0"}
_LIVENESS = Liveness(silence_s=300, heartbeats=False, memory_bytes=4 << 30)

_layouts: dict[str, "ModelLayout"] = {}
_one_dry_run = threading.Lock()


class ModelLayout(Struct, frozen=True):
    """A model's shape, and its weights by the stages that need them."""

    shape: ModelShape
    blocks: int
    batching: Batching
    private_cells: bool
    weights: tuple[str, ...]  # All that the whole model loads.
    layer_weights: tuple[tuple[str, ...], ...]  # Each layer's own, and any others that it reads.
    shared: tuple[str, ...]  # Vectors outside the layers, which every stage gets.
    mtp_weights: tuple[str, ...] = ()  # What a head loads besides, to run the MTP layer.

    def cut(self, first: int, end: int) -> Cut | None:
        """None for the whole model."""
        layers, cuts = len(self.shape.layers), self.shape.cuts
        if (first, end) == (0, layers):
            return None
        if not (first < end and {first, end} <= {0, *cuts, layers}):
            step = f"Cut it before any of these layers: {', '.join(map(str, cuts))}."
            raise BadModelError(
                f"Layers {first} to {end} can't be a stage of this {layers}-layer "
                f"{self.shape.architecture} model. "
                + (step if cuts else "Run it whole on a device that it fits.")
            )
        others = (n for n in self.loaded_by(first, end) if weight_layer(n) not in range(first, end))
        return Cut(first, end, layers, self.blocks, tuple(others))

    def loaded_by(self, first: int, end: int) -> tuple[str, ...]:
        """The weights that a stage of these layers holds in memory."""
        if (first, end) == (0, len(self.shape.layers)):
            return self.weights
        in_layers = (name for names in self.layer_weights[first:end] for name in names)
        return tuple(dict.fromkeys([*self.shared, *in_layers]))

    def needed_by(self, first: int, end: int) -> tuple[str, ...]:
        """The same, and for a head the embedding matrix, whose rows it reads from its disk."""
        matrix = [EMBEDDING_MATRIX] * (end == len(self.shape.layers) and not self.shape.reader)
        return tuple(dict.fromkeys([*matrix, *self.loaded_by(first, end)]))


def shape_of(header: Header) -> ModelShape:
    return layout_of(header).shape


def layout_of(header: Header) -> ModelLayout:
    """Blocks. Raises BadModelError for a model that libllama can't serve."""
    if reader := reader_of(header):
        names = tuple(tensor.name for tensor in header.tensors)
        return ModelLayout(drafter_shape(header, reader), 1, "any", False, names, (names,), ())
    _check_header(header)
    key = xxh3_128_hexdigest(msgspec.msgpack.encode((PIN, header)))
    if (layout := _layouts.get(key)) is None:
        layout = build_layout(header, _findings(header, key))
        if len(_layouts) >= _KEPT_LAYOUTS:
            _layouts.clear()
        _layouts[key] = layout
    return layout


def check_states(header: Header, layers: tuple[int, ...]) -> None:
    """Blocks. Raises BadModelError unless libllama gives those layers' inputs for a drafter."""
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        question = question_for(header, Path(folder, "model.gguf"))
        try:
            _ask(msgspec.structs.replace(question, states=layers))
        except BadModelError:
            raise BadModelError(
                f"libllama doesn't give a {header.architecture} model's hidden states, which this "
                "drafter reads. Choose a small model as the drafter, or --draft none."
            ) from None


def question_for(header: Header, skeleton: Path) -> Question:
    """Writes the skeleton that the question names."""
    write_skeleton(skeleton, header, {}, tokenizes=False)
    in_steps = _pools_in_steps(header)
    return Question(str(skeleton), _longest_context(header), header.embeds, not in_steps)


def build_layout(header: Header, found: Findings) -> ModelLayout:
    if found.has_encoder:
        raise _unusable(header, "has a T5 encoder")
    if not header.embeds and (found.diffuses or not found.has_cache):
        raise _unusable(header, "is a diffusion model, or an encoder that names no pooling type")
    if found.graph and not found.graph.picks_outputs:
        raise BadModelError(
            f"libllama gives a {header.architecture} model's logits for the wrong tokens of a "
            "batch, so its text would be wrong. Choose another model."
        )
    loaded, graph, last = set(found.weights), found.graph, found.layers - 1
    tensors = {tensor.name: tensor for tensor in header.tensors if tensor.name in loaded}
    own: list[list[str]] = [[] for _ in range(found.layers)]
    for name in tensors:
        if (layer := weight_layer(name)) is not None:
            own[min(layer, last)].append(name)
    outside = [name for name in tensors if weight_layer(name) is None]
    shared = [name for name in outside if len(tensors[name].dims) == 1]
    read = graph.stored if graph else [set[str]() for _ in own]
    others = [sorted(names & tensors.keys() - {*own[i], *shared}) for i, names in enumerate(read)]

    # What no earlier layer reads is the head's, but for an embedding matrix that is only looked up.
    tied = EMBEDDING_MATRIX in others[last]
    earlier = {name for names in others[:last] for name in names} - {EMBEDDING_MATRIX}
    at_head = {name for name in outside if name not in earlier}
    at_head -= set() if tied else {EMBEDDING_MATRIX}
    counted = [
        own[i] + [n for n in others[i] if i < last or n not in at_head] for i in range(last + 1)
    ]
    # A stage can't be given tensors that libllama makes for itself, as it does to rotate weights.
    made = (name for names in read for name in names - tensors.keys() if cache_layer(name) is None)
    matrix = tensors[EMBEDDING_MATRIX]
    in_steps = found.has_cache and _pools_in_steps(header)
    layers = tuple(_layer(found, i, [tensors[n] for n in own]) for i, own in enumerate(counted))
    caches = any(layer.kv_values for layer in layers)
    scratch_bytes, growth = _scratch(found, max(layer.window_cells for layer in layers))
    shape = ModelShape(
        architecture=header.architecture,
        layers=layers,
        cuts=tuple(graph.cuts) if graph and not any(made) else (),
        width=max(matrix.dims[0], graph.width if graph else 0),
        vocabulary=matrix.dims[1],
        trained_context=_longest_context(header),
        family=_family([tensors[name] for names in own for name in names]),
        output_bytes=sum(tensors[name].nbytes for name in at_head),
        embedding_bytes=matrix.nbytes,
        tied=tied,
        scratch_row_bytes=math.ceil((scratch_bytes + _rotation_bytes(found)) / BATCH_ROWS),
        scratch_token_bytes=max(0, math.ceil(growth)),
        kv_types=("f16", "q8_0", "q4_0") if found.quantised and caches else ("f16",),
        embeds=header.embeds,
        one_pass=header.embeds and not in_steps,
        one_sequence=found.one_sequence,
        speculates=found.speculates,
    )
    listed = header.metadata.get("tokenizer.ggml.merges")
    merges = listed.count if isinstance(listed, Array) else 0
    extra = set(found.mtp.weights) - loaded if found.mtp and shape.speculates else ()
    mtp = [tensor for tensor in header.tensors if tensor.name in extra]
    shape = msgspec.structs.replace(
        shape,
        mtp=_mtp_layer(found, mtp) if mtp else None,
        large_batches=_large_batches(found, shape.width),
        hidden_width=matrix.dims[0],
        tokens_digest=_tokens_digest(header),
        process_bytes=process_bytes(shape, head=False),
        head_process_bytes=process_bytes(shape, head=True, merges=merges),
    )
    by_layer = tuple((*mine, *theirs) for mine, theirs in zip(own, others, strict=True))
    return ModelLayout(
        shape,
        found.blocks,
        found.batching,
        found.private_cells,
        tuple(tensors),
        by_layer,
        tuple(shared),
        tuple(tensor.name for tensor in mtp),
    )


def has_mtp_weights(header: Header, found: Findings) -> bool:
    """libllama's name for the matrix that joins a token to a state is the same in every family."""
    name = f"blk.{found.layers}.nextn.eh_proj.weight"
    return not header.embeds and any(tensor.name == name for tensor in header.tensors)


def _findings(header: Header, key: str) -> Findings:
    record = Record(cache_folder() / "layouts" / f"{key}.json", Findings, FINDINGS_VERSION)

    def read() -> Findings | None:
        with contextlib.suppress(InvalidRequestError):  # A later Potluck wrote it.
            return record.read()
        return None

    if found := read():
        return found
    with _one_dry_run:
        if not (found := read()):
            found = _dry_run(header)
            with contextlib.suppress(DiskError):
                record.write(found)
    return found


def _dry_run(header: Header) -> Findings:
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        question = question_for(header, Path(folder, "model.gguf"))
        found = msgspec.convert(_ask(question), Findings)
        if has_mtp_weights(header, found):
            with contextlib.suppress(PotluckError):  # The model is served without them.
                answer = _ask(msgspec.structs.replace(question, mtp=True))
                return msgspec.structs.replace(found, mtp=msgspec.convert(answer, MtpFindings))
    return found


def _ask(question: Question) -> object:
    result = ask_once("potluck.engine.dry_run", question, _LIVENESS, _NO_GPUS)
    if isinstance(result, Exit) and result.cause == "frozen":
        raise UnavailableError("libllama didn't finish reading this model's header. Try again.")
    if isinstance(result, Exit):
        raise BadModelError(
            f"libllama failed on this model's header ({result}). Download or convert it again, or "
            "choose another model."
        )
    return result


def _mtp_layer(found: Findings, tensors: list[TensorInfo]) -> LayerShape:
    """Its experts are taken to be chosen as the last layer's are."""
    assert found.mtp
    like = _layer(found, found.layers - 1, tensors)
    values = math.ceil(found.mtp.cache_bytes / 2 / DRAFT_CONTEXT)
    experts = like.expert_bytes, like.active_expert_bytes
    return LayerShape(like.weight_bytes, like.active_params, values, values, *experts)


def _large_batches(found: Findings, width: int) -> LargeBatches | None:
    rows = min(LARGE_BATCH_ROWS, _MAX_BATCH_BYTES // (4 * width) // BATCH_ROWS * BATCH_ROWS)
    if found.large is None or rows <= BATCH_ROWS:
        return None
    short, long = found.large
    growth = max(0, long.device_scratch_bytes - short.device_scratch_bytes) / (
        long.cells - short.cells
    )
    fixed = max(0, short.scratch_bytes - growth * (short.cells - CONTEXT_STEP)) + _rotation_bytes(
        found
    )
    share = rows / LARGE_BATCH_ROWS
    return LargeBatches(rows, math.ceil(fixed / LARGE_BATCH_ROWS), math.ceil(growth * share))


def _tokens_digest(header: Header) -> str:
    listed = "tokenizer.ggml.tokens" in header.metadata
    tokens = header.get_list("tokenizer.ggml.tokens")[:_COMPARED_TOKENS] if listed else []
    return xxh3_128_hexdigest(msgspec.msgpack.encode(tokens))


def _layer(found: Findings, index: int, tensors: list[TensorInfo]) -> LayerShape:
    graph, short, long = found.graph, found.shortest, found.longest
    tables = [
        t for t in tensors if graph and t.name in graph.tables and weight_layer(t.name) is None
    ]
    experts = [tensor for tensor in tensors if re.search(EXPERTS, tensor.name)]
    share = graph.expert_shares[index] if graph else 1.0
    params, table_params, expert_params = (
        sum(math.prod(tensor.dims) for tensor in each) for each in (tensors, tables, experts)
    )
    expert_bytes = sum(tensor.nbytes for tensor in experts)
    token_bytes = _growth(short, long, index)
    saved = token_bytes - _growth(*found.quantised, index) if found.quantised else token_bytes
    kv_values = min(round(token_bytes / 2), round(saved / (2 - KV_BYTES_PER_VALUE["q8_0"])))
    # A sliding layer is one whose cache shrinks when it may keep only its windows.
    window_cells = found.windowed.window_cells
    unkept_bytes = long.caches[index] - found.windowed.caches[index]
    slides = unkept_bytes > 0 and token_bytes > 0 and window_cells < long.cells
    # What doesn't grow with the context is recurrent state, or a rounding of the cells.
    state_bytes = max(0, short.caches[index] - token_bytes * short.cells) * found.recurrent
    return LayerShape(
        weight_bytes=sum(tensor.nbytes for tensor in tensors),
        active_params=round(params - table_params - expert_params * (1 - share)),
        kv_values=kv_values,
        attention_params=(graph.attention_params[index] if graph else 0) or kv_values,
        expert_bytes=expert_bytes,
        active_expert_bytes=round(expert_bytes * share),
        window=found.window if slides else 0,
        state_bytes=math.ceil(state_bytes / recurrent_slots(speculates=found.speculates)),
        index_bytes=max(0, math.ceil(token_bytes) - 2 * kv_values),
        table_bytes=sum(tensor.nbytes for tensor in tables),
        window_cells=window_cells if slides else 0,
        window_share=unkept_bytes / token_bytes / (long.cells - window_cells) if slides else 1.0,
    )


def _growth(short: Footprint, long: Footprint, layer: int) -> float:
    """The bytes that a layer caches for each token."""
    return (long.caches[layer] - short.caches[layer]) / (long.cells - short.cells)


def _scratch(found: Findings, window_cells: int) -> tuple[float, float]:
    """The compute buffers at the shortest context, and their growth for each further token.

    The mask of a cache of windows stops growing at its cells, so it is counted at that size.
    """
    short = found.shortest
    full, windowed = (
        (long.device_scratch_bytes - short.device_scratch_bytes) / (long.cells - short.cells)
        for long in (found.longest, found.windowed if window_cells else found.longest)
    )
    return short.scratch_bytes + max(0, full - windowed) * window_cells, windowed


def _rotation_bytes(found: Findings) -> int:
    """A quantised cache comes with matrices that rotate what goes into it, whatever its length."""
    if found.quantised is None:
        return 0
    fixed = [
        sum(short.caches[i] - short.cells * _growth(short, long, i) for i in range(found.layers))
        for short, long in ((found.shortest, found.longest), found.quantised)
    ]
    return max(0, math.ceil(fixed[1] - fixed[0]))


def _family(tensors: list[TensorInfo]) -> Family:
    params: Counter[Family] = Counter({"f16": 0})
    for tensor in tensors:
        bits = 8 * tensor.nbytes / (count := math.prod(tensor.dims))
        params["q4" if bits < 6 else "q8" if bits < 16 else "f16"] += count
    return params.most_common(1)[0][0]


def _check_header(header: Header) -> None:
    """The commonest wrong files get a plainer message than libllama's, and at once."""
    if header.find("{arch}.block_count") is None:
        raise _unusable(header, "has no layers")
    matrix = next((tensor for tensor in header.tensors if tensor.name == EMBEDDING_MATRIX), None)
    if matrix is None:
        raise _unusable(header, "has no embedding matrix")
    if len(matrix.dims) != 2 or not all(0 < size <= _MAX_SIZE for size in matrix.dims):
        raise bad_key("embedding matrix", f"has the impossible shape {matrix.dims}")
    if not header.embeds and header.pooling:
        raise _unusable(header, "has an unknown pooling type")
    if header.ranks and not any(tensor.name.startswith(CLASSIFIER) for tensor in header.tensors):
        raise bad_key("classifier", "is missing, though the model is for ranking")
    if not header.embeds and not _is_causal(header):
        raise _unusable(header, "is a diffusion model, or an encoder that names no pooling type")
    limits = {"block_count": _MAX_LAYERS, "embedding_length": _MAX_SIZE}
    for name, limit in (limits | {"context_length": _MAX_CONTEXT}).items():
        key = header.full_key(f"{{arch}}.{name}")
        if not 0 < (value := header.get_int(key)) <= limit:
            raise bad_key(key, f"is {value:,}, outside 1 to {limit:,}")


def _longest_context(header: Header) -> int:
    trained = header.get_int("{arch}.context_length")
    return min(trained, _MAX_INPUT_TOKENS) if header.embeds else trained


def _is_causal(header: Header) -> bool:
    key = header.find("{arch}.attention.causal")
    return not isinstance(key, Single) or bool(key.value)


def _pools_in_steps(header: Header) -> bool:
    """libllama pools a batch at a time. That is right in steps only for a decoder's last token."""
    return _is_causal(header) and header.pooling in (PoolingType.LAST, PoolingType.RANK)


def _unusable(header: Header, reason: str) -> BadModelError:
    return BadModelError(
        f"This {header.architecture} file {reason}, so it can't generate text or embed it. "
        "Choose a chat, completion or embedding model, not an adapter or projector."
    )
