"""A process that opens a model with every tensor absent, and reports what libllama would allocate
and compute. It needs only the header. A header that makes libllama abort ends only this process."""

from collections import Counter
from contextlib import closing, suppress

import msgspec
from msgspec import Struct

from potluck.core import memory
from potluck.core.errors import BadModelError, PotluckError, UnavailableError
from potluck.core.memory import BATCH_ROWS, CONTEXT_STEP, LARGE_BATCH_ROWS, cells_for
from potluck.core.shape import Batching, KvType, ModelFile, StateReader
from potluck.engine import native
from potluck.engine.partition import Node, Partition, cache_layer
from potluck.process.child import answer_once

_LONGEST_CONTEXT = 1 << 17  # libllama's record of the cells is real memory, so no more is tried.
_LOG_ROUNDING_BYTES = 1 << 14  # The log gives each buffer in hundredths of a MiB.


class Question(Struct, frozen=True):
    """What to open, and how it will be run."""

    skeleton: str
    context: int  # The longest that it will be given.
    embeds: bool
    one_pass: bool  # Whether a batch is as long as the context even if the model has a cache.
    mtp: bool = False  # Only its layers for multi-token prediction are asked about.
    states: tuple[int, ...] = ()  # Only whether it gives these layers' inputs is asked.


class Footprint(Struct, frozen=True):
    """What one context allocated."""

    cells: int
    window_cells: int
    caches: list[int]  # Bytes of cache and state, by layer.
    scratch_bytes: int  # The compute buffers of the device and of the host.
    device_scratch_bytes: int  # The larger of them. It has copies of the other's masks.


class GraphFacts(Struct, frozen=True):
    """What the model's graphs show. Each list is by layer."""

    cuts: list[int]
    width: int  # The most numbers that cross a cut for one token.
    stored: list[set[str]]  # The weights and caches that are used.
    tables: set[str]  # The weights that are only looked up in.
    expert_shares: list[float]  # The share of the experts that one token goes through.
    attention_params: list[int]
    picks_outputs: bool  # Otherwise a batch's first rows get the logits, whichever were asked for.


class MtpFindings(Struct, frozen=True):
    """What libllama takes to run a model's layers for multi-token prediction."""

    weights: list[str]  # All that it then loads, the other layers' included.
    cache_bytes: int  # At DRAFT_CONTEXT.


class Findings(Struct, frozen=True):
    """All that a dry run learns."""

    layers: int
    blocks: int
    weights: list[str]  # Those of the file that libllama loads.
    has_cache: bool
    diffuses: bool
    has_encoder: bool
    recurrent: bool
    batching: Batching
    private_cells: bool  # Each sequence has a whole cache of its own.
    one_sequence: bool  # With room for more, libllama leaves a part of the model out.
    window: int
    shortest: Footprint  # These two are with an f16 cache.
    longest: Footprint
    windowed: Footprint  # The longest again, with sliding layers keeping only their windows.
    quantised: tuple[Footprint, Footprint] | None  # The first two with a q8_0 cache, if possible.
    graph: GraphFacts | None  # None for a model that gives no logits.
    large: tuple[Footprint, Footprint] | None = None  # The first two with large batches.
    mtp: MtpFindings | None = None  # From a dry run of its own, since more can go wrong in that.

    @property
    def speculates(self) -> bool:
        return self.graph is not None and not self.private_cells


class DryRun:
    """Makes contexts of several sizes for one model, and compares what they allocate."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self._absent = native.AbsentDevice()
        self._absent.offer_uncleared_memory()
        self._hooks: list[native.GraphHook] = []  # Each must outlive its one context.
        file = ModelFile(question.skeleton, {})
        self._model = native.Model(file, native.DeviceMap.nowhere(self._absent))
        self._weights = list(dict(self._absent.tensors))
        self._has_cache = True
        self._graphs: dict[bytes, GraphFacts] = {}
        self._errors: list[BaseException] = []

    def findings(self) -> Findings:
        model, measure = self._model, self._footprint
        cells = cells_for(min(max(self._question.context, 2 * CONTEXT_STEP), _LONGEST_CONTEXT))
        one, two = (measure(self._context(CONTEXT_STEP, slots)) for slots in (1, 2))
        recurrent = one.caches != two.caches
        private_cells = recurrent and (
            sum(measure(self._context(cells, 2)).caches) - sum(two.caches)
            > sum(measure(self._context(cells, 1)).caches) - sum(one.caches)
        )
        speculates = not (private_cells or self._question.embeds)
        slots = memory.recurrent_slots(speculates=speculates) if recurrent else memory.SLOTS
        # libllama drops MiniMax M3's sparse attention if several sequences share a cache.
        one_sequence = not recurrent and self._weights_read(1) > self._weights_read(slots)
        if one_sequence:
            slots = 1
        with closing(native.GraphHook(self._on_graph)) as hook:
            shortest = measure(self._context(CONTEXT_STEP, slots, hook=hook))
        if self._errors:
            raise self._errors[0]
        longest = windowed = measure(self._context(cells, slots))
        if longest.window_cells and not self._question.embeds and (recurrent or model.window):
            windows = slots
            if not recurrent:
                windows = memory.windows_needed(model.window, memory.window_slots(model.window))
            windowed = measure(self._context(cells, windows, full_windows=False))
        quantised = None
        with suppress(BadModelError):
            short, long = (measure(self._context(n, slots, "q8_0")) for n in (CONTEXT_STEP, cells))
            quantised = short, long
        large = None
        if cells > LARGE_BATCH_ROWS and not self._question.embeds:
            with suppress(PotluckError):
                rows = LARGE_BATCH_ROWS
                short, long = (measure(self._context(n, slots, rows=rows)) for n in (rows, cells))
                large = short, long
        return Findings(
            layers=model.layers,
            blocks=model.blocks,
            weights=self._weights,
            has_cache=self._has_cache,
            diffuses=model.diffuses,
            has_encoder=model.has_encoder,
            recurrent=recurrent,
            batching=self._batching() if self._graphs and self._has_cache else "any",
            private_cells=private_cells,
            one_sequence=one_sequence,
            window=model.window or windowed.window_cells,
            shortest=shortest,
            longest=longest,
            windowed=windowed,
            quantised=quantised,
            graph=_merged(list(self._graphs.values())) if self._graphs else None,
            large=large,
        )

    def keep_states(self) -> None:
        """libllama aborts here if this architecture's graph doesn't name them."""
        with closing(self._context(CONTEXT_STEP, 1)) as context, suppress(UnavailableError):
            context.keep_states(each for each in self._question.states if each < self._model.layers)
            context.run([0], [0], [0], (), ())

    def _weights_read(self, slots: int) -> set[str]:
        """By the graphs of a context for so many sequences."""
        read: set[str] = set()
        with closing(native.GraphHook(lambda at: read.update(native.Graph(at).stored))) as hook:
            self._context(CONTEXT_STEP, slots, hook=hook).close()
        return read.intersection(self._weights)

    def _batching(self) -> Batching:
        """A batch fails in its first graph here, which shows how many of the rows it was given."""
        trials: dict[Batching, tuple[list[int], list[int]]] = {
            "any": ([2, 2, 0], [0, 1, 0]),
            "equal": ([2, 0], [0, 0]),
            "consecutive": ([0, 1], [0, 0]),
        }
        rows: list[int] = []
        for batching, (sequences, positions) in trials.items():
            with (
                closing(native.GraphHook(lambda at: rows.append(native.Graph(at).rows))) as hook,
                closing(self._context(CONTEXT_STEP, 3, hook=hook)) as context,
                suppress(UnavailableError),
            ):
                context.run(sequences, positions, [0] * len(sequences), (), ())
            if rows[-1] == len(sequences):
                return batching
        return "single"

    def _context(
        self,
        cells: int,
        slots: int,
        kv_type: KvType = "f16",
        *,
        rows: int = BATCH_ROWS,
        full_windows: bool = True,
        hook: native.GraphHook | None = None,
    ) -> native.Context:
        question = self._question
        one_pass = question.embeds and (question.one_pass or not self._has_cache)
        self._absent.tensors.clear()
        if hook is None:  # Any hook makes room in ggml's table of tensors for a second device.
            self._hooks.append(hook := native.GraphHook(lambda _: None))
        return native.Context(
            self._model,
            cells=cells,
            kv_type=kv_type,
            slots=slots,
            threads=1,
            rows=cells if one_pass else rows,
            pooled=question.embeds,
            full_windows=full_windows,
            hook=None if question.embeds else hook,
        )

    def _footprint(self, context: native.Context) -> Footprint:
        """Closes the context, which must be the last one made."""
        context.close()
        self._has_cache = context.has_cache
        caches = [0] * self._model.layers
        for name, size in self._absent.tensors:
            caches[min(cache_layer(name) or 0, len(caches) - 1)] += size
        scratch = [size for (_, purpose), size in context.buffers.items() if purpose == "compute"]
        # An embedding model's outputs grow with its context, and the host's buffer covers those.
        totals = sum(scratch), sum(scratch) if self._question.embeds else max(scratch)
        sizes = (total + _LOG_ROUNDING_BYTES for total in totals)
        return Footprint(context.cells, context.window_cells, caches, *sizes)

    def _on_graph(self, address: int) -> None:
        """The small graphs that come before the first full batch only probe for kernels."""
        try:
            graph = native.Graph(address)
            if (self._graphs or graph.rows >= BATCH_ROWS) and graph.topology() not in self._graphs:
                self._graphs[graph.topology()] = _facts(graph, self._model.layers)
        except BaseException as error:  # It can't pass through C, so it is raised after.
            self._errors.append(error)


def mtp_findings(question: Question) -> MtpFindings:
    absent = native.AbsentDevice()
    device_map = native.DeviceMap.nowhere(absent)
    device_map.loads_mtp = True
    with closing(native.Model(ModelFile(question.skeleton, {}), device_map)) as model:
        weights = list(dict(absent.tensors))
        absent.tensors.clear()
        native.DraftContext(model, StateReader("mtp", (), 0), 1, None).close()
    return MtpFindings(weights, sum(size for _, size in absent.tensors))


def _facts(graph: native.Graph, layers: int) -> GraphFacts:
    nodes: list[Node] = graph.operations
    partition = Partition(nodes, layers)
    shares, attention = [1.0] * layers, [0] * layers
    reads: Counter[str] = Counter()
    lookups: Counter[str] = Counter()
    for index, node in enumerate(nodes):
        operation, dimensions = graph.describe(index)
        reads.update(node.stored)
        lookups.update(node.stored if operation == "GET_ROWS" else ())
        if (layer := partition.layer_of(index)) is None:
            continue
        if operation == "MUL_MAT_ID":
            _, experts, _, chosen = dimensions
            shares[layer] = chosen[0] / experts[2]
        elif operation.startswith("FLASH_ATTN"):
            _, queries, _, values, *_ = dimensions
            attention[layer] += queries[2] * (queries[0] + values[0])
    crossing = (sum(map(graph.nbytes, partition.crossing(cut))) for cut in partition.cuts)
    _, ((_, logit_rows, *_), *_) = graph.describe(len(nodes) - 1)
    return GraphFacts(
        cuts=list(partition.cuts),
        width=max(crossing, default=0) // (4 * graph.rows),
        stored=partition.stored_by_layer(),
        tables={name for name, count in lookups.items() if count == reads[name]},
        expert_shares=shares,
        attention_params=attention,
        picks_outputs=logit_rows < graph.rows,
    )


def _merged(graphs: list[GraphFacts]) -> GraphFacts:
    """Prefill and decode may take different branches. The first graph is that of prefill."""
    return msgspec.structs.replace(
        graphs[0],
        cuts=[cut for cut in graphs[0].cuts if all(cut in graph.cuts for graph in graphs)],
        stored=[set().union(*each) for each in zip(*(g.stored for g in graphs), strict=True)],
    )


def _answer(question: Question) -> object:
    if question.mtp:
        return mtp_findings(question)
    if question.states:
        DryRun(question).keep_states()
        return None
    return DryRun(question).findings()


if __name__ == "__main__":
    answer_once(Question, _answer)
