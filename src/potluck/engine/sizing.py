"""What a stage would take on its real back end, found before anything is allocated.

libllama opens the model and makes a context in its `no_alloc` mode. It logs the compute buffers,
and the weights and caches are the leaves of the graphs that it reserves them for.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager

from msgspec import Struct
from msgspec.structs import replace

from potluck.core.hardware import CPU
from potluck.core.shape import ModelFile
from potluck.engine import native
from potluck.engine.stage import StageOptions, load


class StageSize(Struct, frozen=True):
    """In bytes. An embedding model's graphs can't be seen, so it has only its compute buffers."""

    buffers: Counter[str]  # Weights, caches and compute buffers, by device. CPU stands for RAM.
    loading_bytes: int  # The most that weights and their staging copies take in RAM at once.
    surplus_bytes: int  # RAM that the process holds now, and that the stage would not.


@contextmanager
def sized(file: ModelFile, options: StageOptions, *, pooled: bool) -> Iterator[StageSize]:
    """Meanwhile the process holds all that the stage would, but for its buffers."""
    graphs: list[dict[int, native.StoredTensor]] = []
    hook = native.GraphHook(lambda at: graphs.append(native.Graph(at).stored_tensors()))
    with closing(hook):
        model, context = load(file, options, None, pooled=pooled, sizing=hook)
        with closing(model), closing(context):
            # The last two graphs are those of decode and prefill. Earlier ones may be left uncut.
            stored = {at: tensor for graph in graphs[-2:] for at, tensor in graph.items()}
            size = _size(list(stored.values()), context, options.prompt_gpu or options.device)
            yield replace(size, surplus_bytes=0) if pooled or options.cut else size


def _size(tensors: list[native.StoredTensor], context: native.Context, gpu: str) -> StageSize:
    def device_of(memory: str) -> str:
        return CPU if memory.startswith("CPU") or memory.endswith("_Host") else gpu

    buffers, loading_bytes = Counter[str](), 0
    # Tensors that need staging are loaded first, from the largest down.
    for tensor in sorted(tensors, key=lambda tensor: -tensor.staging_bytes):
        if tensor.memory != native.ABSENT:
            buffers[device_of(tensor.memory)] += tensor.nbytes
            loading_bytes = max(loading_bytes, buffers[CPU] + tensor.staging_bytes)
    for (memory, purpose), size in context.buffers.items():
        if purpose == "compute" and memory != native.ABSENT:
            buffers[device_of(memory)] += size
    # A hook enlarges the output buffer, and libllama clears that unless a stand-in device has it.
    output_bytes = sum(size for key, size in context.buffers.items() if key[1] == "output")
    return StageSize(buffers, loading_bytes, output_bytes)
