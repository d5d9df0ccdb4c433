"""Seeing libllama's graph before it is allocated, and cutting it down to one stage's nodes.

libllama shows each new graph to its back-end samplers, once, before its memory is laid out. A
sampler that samples nothing can therefore edit the graph, and no Python runs between its nodes.
"""

from collections.abc import Callable, Iterable
from ctypes import addressof, c_uint64, c_void_p, memset, sizeof
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from potluck.core.errors import BadModelError, PotluckError
from potluck.core.memory import BATCH_ROWS
from potluck.core.shape import EMBEDDING_MATRIX
from potluck.engine.native import abi
from potluck.engine.native.library import llama
from potluck.engine.native.virtual import HIDDEN, StageDevices
from potluck.engine.native.weights import staging_bytes
from potluck.engine.partition import Node, Partition, cache_layer, node_layer

_ALIGNMENT = 64  # Of each tensor in a stage's inbox.
_UNUSED_SEQUENCE = 255  # libllama's last.
_INPUT, _OUTPUT, _COMPUTE = 1, 2, 16  # A tensor's flags.
_VIEWS = (b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE")
_TOKEN_IDS, _OUTPUT_IDS = b"inp_tokens", b"out_ids"  # libllama's names for two of its inputs.
_DTYPES = {0: np.float32, 1: np.float16, 26: np.int32, 27: np.int64}  # By ggml's type.
_KEPT_TOPOLOGIES = 32
# libllama sizes ggml's table of tensors for one device, and some models all but fill it. Each
# further device adds its copies of the inputs, and ggml aborts when the table is full.
_SPARE_TENSORS = 512
_Tensor = abi.Tensor.from_address
# The words of a tensor that make up a graph's topology: its operation, flags and sources.
_TOPOLOGY_WORDS = np.array(
    [
        abi.Tensor.op.offset // 8,
        abi.Tensor.flags.offset // 8,
        *range(abi.Tensor.src.offset // 8, abi.Tensor.view_src.offset // 8),
    ]
)

Layout = tuple[np.dtype[Any], tuple[int, ...]]  # A tensor's type and shape, as NumPy has them.


class GraphHook:
    """Has libllama call `on_graph` with the address of each graph that one context builds."""

    def __init__(self, on_graph: Callable[[int], None]) -> None:
        c = llama()
        self.listeners = [on_graph]

        def apply(_sampler: int, arena: int, graph: int, data: int) -> None:
            # Dropping the logits, the data's first field, keeps sampling's nodes out of the graph.
            c_void_p.from_address(data).value = None
            if abi.Graph.from_address(graph).n_nodes:
                for listener in self.listeners:
                    listener(graph)
            else:  # A sampler is first tried on an empty graph, to count the tensors that it adds.
                for _ in range(_SPARE_TENSORS):
                    c.ggml_new_tensor_2d(arena, 0, 1, 1)

        self._interface = abi.SamplerInterface(
            backend_init=abi.SamplerInit(lambda *_: True), backend_apply=abi.SamplerApply(apply)
        )
        self._chain = c.llama_sampler_chain_init(abi.ChainParams(True))
        sampler = c.llama_sampler_init(addressof(self._interface), None)
        c.llama_sampler_chain_add(self._chain, sampler)
        self.config = abi.SamplerConfig(_UNUSED_SEQUENCE, self._chain)

    def close(self) -> None:
        llama().llama_sampler_free(self._chain)


class StoredTensor(NamedTuple):
    """A weight, cache or state, as its back end would allocate it."""

    memory: str  # The name of its kind of memory, such as CUDA0 or CPU_REPACK.
    nbytes: int
    staging_bytes: int  # The copy in RAM through which it is loaded, if it needs one.


class Graph:
    """A view of a ggml graph, which is valid until libllama builds the next in its place."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._graph = graph = abi.Graph.from_address(address)
        self._nodes = _words(graph.nodes, graph.size)
        self._leaves = _words(graph.leafs, graph.size)
        self.nodes = self._nodes[: graph.n_nodes].copy()
        self.leaves = self._leaves[: graph.n_leafs].copy()

    @property
    def rows(self) -> int:
        """The batch's size, or 0 if the model takes no token ids."""
        leaves = map(_Tensor, map(int, self.leaves))
        return next((leaf.ne[0] for leaf in leaves if leaf.name == _TOKEN_IDS), 0)

    @property
    def stored(self) -> set[str]:
        """The weights and caches that it names."""
        return {_stored_name(_Tensor(leaf)) for leaf in self.leaves.tolist()} - {""}

    def topology(self) -> bytes:
        """Equal for two graphs that differ only in their tensors' sizes.

        libllama builds each graph in an arena, in which the same steps give the same offsets.
        """
        start, end = self._address, int(self.nodes.max()) + sizeof(abi.Tensor)
        offsets = (self.nodes - np.uint64(start)).astype(np.int64) // 8
        words = _words(start, (end - start) // 8)[offsets[:, None] + _TOPOLOGY_WORDS]
        words[:, 0] &= 0xFFFFFFFF  # The other halves of these two words are parameters.
        words[:, 1] >>= 32
        every = np.concatenate((self.nodes, self.leaves, words.ravel()))
        every[(every >= start) & (every < end)] -= np.uint64(start)
        return xxh3_128_digest(every.data)

    @cached_property
    def operations(self) -> list[Node]:
        """For `Partition`. A node on a branch that this batch doesn't take reads nothing."""
        addresses: list[int] = self.nodes.tolist()
        index_of = {address: index for index, address in enumerate(addresses)}
        operations = []
        for address in addresses:
            tensor = _Tensor(address)
            if not tensor.flags & _COMPUTE:
                operations.append(Node())
                continue
            sources = _sources(address)
            leaves = [_Tensor(source) for source in sources if source not in index_of]
            stored = set(filter(None, map(_stored_name, leaves)))
            # The result of writing into a cache is that cache, to whoever reads the result.
            results = (_stored_name(_Tensor(source)) for source in sources if source in index_of)
            stored.update(name for name in results if cache_layer(name) is not None)
            inputs = [leaf.name for leaf in leaves if not _stored_name(leaf)]
            operation = _operation_name(tensor.op)
            operations.append(
                Node(
                    sources=tuple(index_of[source] for source in sources if source in index_of),
                    stored=frozenset(stored),
                    is_view=operation in _VIEWS,
                    reads_input=bool(inputs),
                    picks_outputs=any(_OUTPUT_IDS in name for name in inputs),
                    is_lookup=operation == b"GET_ROWS"
                    and (stored, inputs) == ({EMBEDDING_MATRIX}, [_TOKEN_IDS]),
                )
            )
        return operations

    def describe(self, index: int) -> tuple[str, list[tuple[int, ...]]]:
        """A node's operation, and the dimensions of its result and then of each source."""
        address = int(self.nodes[index])
        dimensions = [tuple(_Tensor(each).ne) for each in (address, *_sources(address))]
        return _operation_name(_Tensor(address).op).decode(), dimensions

    def nbytes(self, index: int) -> int:
        return int(llama().ggml_nbytes(int(self.nodes[index])))

    def stored_tensors(self) -> dict[int, StoredTensor]:
        """By address. A leaf that has a buffer this early is not one of the graph's own."""
        c, found = llama(), {}
        for leaf in self.leaves.tolist():
            if buffer := _Tensor(leaf).buffer:
                kind = c.ggml_backend_buffer_get_type(buffer)
                is_cache = cache_layer(_stored_name(_Tensor(leaf))) is not None
                found[leaf] = StoredTensor(
                    c.ggml_backend_buft_name(kind).decode(errors="replace"),
                    c.ggml_backend_buft_get_alloc_size(kind, leaf),
                    0 if is_cache else staging_bytes(leaf),
                )
        return found

    def replace(self, nodes: NDArray[np.uint64], leaves: NDArray[np.uint64]) -> None:
        self._nodes[: len(nodes)], self._leaves[: len(leaves)] = nodes, leaves
        self._graph.n_nodes, self._graph.n_leafs = len(nodes), len(leaves)


class _Plan(NamedTuple):
    """How graphs of one topology are cut. Each number is an index among the nodes or leaves."""

    nodes: NDArray[np.intp]
    leaves: NDArray[np.intp]
    received: NDArray[np.intp]
    sent: NDArray[np.intp]
    aliases: list[tuple[int, int]]  # Views of a received tensor's memory, each with that tensor.


class GraphCutter:
    """Cuts each of a context's graphs down to layers `first` to `end` of `layers`.

    What the stage receives becomes data in `inbox`, and what it sends is marked as an output. The
    graph built last is the one that runs, so the public attributes always describe that one. A
    graph that can't be cut is left whole, which fails on the absent device, and `error` says why.

    A new context first probes its fused kernels on small graphs. Those are left whole, or it
    would switch the kernels off. Cutting begins with the full batch that it reserves memory for.
    """

    def __init__(self, first: int, end: int, layers: int, devices: StageDevices) -> None:
        self.hook = GraphHook(self._on_graph)
        self.error: BaseException | None = self._refusal(first, end, "it gives no logits")
        self.rows = 0
        self.received: list[Layout] = []
        self.sent: list[tuple[int, Layout]] = []
        self.inbox = np.empty(0, np.uint8)
        self._first, self._end, self._layers = first, end, layers
        self._devices = devices
        self._plans: dict[bytes, _Plan] = {}
        self._buffer: int | None = None

    def grow_inbox(self, size: int) -> None:
        """Keeps the contents. A graph that is reused has the same sizes, and so never needs it."""
        c, old = llama(), self.inbox
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        self.inbox = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        self.inbox[: len(old)] = old
        c.ggml_backend_buffer_free(self._buffer)
        self._buffer = c.ggml_backend_cpu_buffer_from_ptr(self.inbox.ctypes.data, size)

    def close(self) -> None:
        self.hook.close()
        llama().ggml_backend_buffer_free(self._buffer)

    def _on_graph(self, address: int) -> None:
        try:
            graph = Graph(address)
            if not self.rows and graph.rows < BATCH_ROWS:
                self._keep_nodes_with_their_layers(graph)
                return
            self.rows = graph.rows
            if (plan := self._plans.get(topology := graph.topology())) is None:
                if len(self._plans) >= _KEPT_TOPOLOGIES:
                    self._plans.clear()
                plan = self._plans[topology] = self._plan(graph)
            self._cut(graph, plan)
            self.error = None
        except BaseException as error:  # It can't pass through C, so the context raises it after.
            self.error = error
        self._devices.claim_operations(self.error is not None)

    def _keep_nodes_with_their_layers(self, graph: Graph) -> None:
        """A probe fails if ggml gives a fused node at a layer's edge to the neighbour's device.

        A node that has a buffer stays on that buffer's device, and a probe never allocates.
        """
        tensors = [_Tensor(address) for address in graph.nodes.tolist()]
        viewed = {tensor.view_src for tensor in tensors}
        for tensor in tensors:
            layer = node_layer(tensor.name.decode(errors="replace"))
            if layer is not None and not tensor.view_src and addressof(tensor) not in viewed:
                is_own = self._first <= layer < self._end
                (self._devices.stand_in if is_own else self._devices.absent).take(tensor)

    def _plan(self, graph: Graph) -> _Plan:
        first, end, partition = self._first, self._end, Partition(graph.operations, self._layers)
        if not {first, end} <= {0, *partition.cuts, self._layers}:
            raise self._refusal(first, end, "they share a cache or a result with another layer")
        nodes, received = partition.nodes_of(first, end), partition.crossing(first)
        addresses: list[int] = graph.nodes.tolist()
        read = {source for node in nodes for source in _sources(addresses[node])}
        leaves = []
        for index, leaf in enumerate(graph.leaves.tolist()):
            tensor = _Tensor(leaf)
            if leaf in read and not self._is_held(_Tensor(tensor.view_src or leaf)):
                raise self._refusal(first, end, f"they lack {_stored_name(tensor)}")
            if leaf in read or tensor.flags & _INPUT:  # libllama fills every input, read or not.
                leaves.append(index)
        # Views of an in-place result point at the tensor that was overwritten, which isn't here.
        viewed = [_Tensor(address).view_src for address in addresses]
        overwritten = {viewed[node]: node for node in received if viewed[node]}
        aliases = [
            (node, overwritten[viewed[node]]) for node in nodes if viewed[node] in overwritten
        ]
        indices = (nodes, leaves, received, partition.crossing(end))
        kept_nodes, kept_leaves, inputs, outputs = (np.array(each, np.intp) for each in indices)
        return _Plan(kept_nodes, kept_leaves, inputs, outputs, aliases)

    def _is_held(self, tensor: abi.Tensor) -> bool:
        kind = tensor.buffer and llama().ggml_backend_buffer_get_type(tensor.buffer)
        return kind != self._devices.absent.buffer_type and not tensor.name.startswith(HIDDEN)

    def _cut(self, graph: Graph, plan: _Plan) -> None:
        received: list[int] = graph.nodes[plan.received].tolist()
        sizes = [llama().ggml_nbytes(address) for address in received]
        offsets = inbox_offsets(sizes)
        self.received = [_layout(address) for address in received]
        if self._first == 0:  # Every lookup is of the same rows.
            offsets, self.received = [0] * len(sizes) + offsets[1:2], self.received[:1]
        if offsets and offsets[-1] > len(self.inbox):
            self.grow_inbox(offsets[-1])
        self.sent = [(address, _layout(address)) for address in graph.nodes[plan.sent].tolist()]
        for view, source in (graph.nodes[list(pair)].tolist() for pair in plan.aliases):
            tensor = _Tensor(view)
            tensor.view_src, tensor.view_offs = source, tensor.view_offs - _Tensor(source).view_offs
        for address, offset in zip(received, offsets, strict=False):
            tensor = _Tensor(address)
            tensor.op, tensor.flags, tensor.view_src, tensor.view_offs = 0, _INPUT, None, 0
            tensor.buffer, tensor.data = self._buffer, self.inbox.ctypes.data + offset
            memset(address + abi.Tensor.src.offset, 0, abi.Tensor.src.size)
        for address, _ in self.sent:  # Nothing may overwrite it, or fuse it into a later node.
            _Tensor(address).flags |= _OUTPUT
            _Tensor(_Tensor(address).view_src or address).flags |= _OUTPUT
        leaves = np.concatenate((graph.leaves[plan.leaves], graph.nodes[plan.received]))
        graph.replace(graph.nodes[plan.nodes], leaves)

    @staticmethod
    def _refusal(first: int, end: int, reason: str) -> PotluckError:
        return BadModelError(
            f"Layers {first}-{end - 1} of this model can't run as a stage: {reason}. "
            "Cut it elsewhere with --split, or run it whole on a device that it fits."
        )


def inbox_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each tensor of these sizes lies in an inbox, and then where the last ends."""
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _layout(address: int) -> Layout:
    """A tensor that NumPy can't describe travels as its bytes."""
    c, tensor = llama(), _Tensor(address)
    if tensor.type not in _DTYPES or not c.ggml_is_contiguous(address):
        return np.dtype(np.uint8), (c.ggml_nbytes(address),)
    shape = tuple(reversed(tensor.ne))
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return np.dtype(_DTYPES[tensor.type]), shape


def _sources(address: int) -> list[int]:
    """A cast names itself as a source."""
    return [source for source in _Tensor(address).src if source and source != address]


def _stored_name(tensor: abi.Tensor) -> str:
    """The weight or cache that a tensor is or is a view of, or "". Only those have buffers yet."""
    if tensor.view_src:
        tensor = _Tensor(tensor.view_src)
    name: bytes = tensor.name if tensor.buffer else b""
    return name.removeprefix(HIDDEN).decode(errors="replace")


@cache
def _operation_name(operation: int) -> bytes:
    return bytes(llama().ggml_op_name(operation))


def _words(address: int, count: int) -> NDArray[np.uint64]:
    return np.frombuffer(memoryview((c_uint64 * count).from_address(address)), np.uint64)
