"""Measuring a device by timing real stages on it.

Each figure has a model in which it dominates: many tiny layers for a layer's overhead, wide heads
on a thin model for attention, and more weights than the caches hold for each family's kernels.
Times are wall-clock means over several scheduler periods, so a CPU quota or a busy machine shows.
"""

import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from potluck.core.errors import DiskError, UnavailableError
from potluck.core.hardware import CPU, Speed
from potluck.core.memory import BATCH_ROWS
from potluck.core.shape import EMBEDDING_MATRIX, Cut, Family, ModelFile, TensorLocation
from potluck.core.units import MIB
from potluck.engine.quantise import quantise
from potluck.engine.skeleton import write_skeleton
from potluck.engine.stage import Stage, StageOptions
from potluck.models.gguf.header import Header, TensorInfo, typed_metadata

_TYPES: dict[Family, Type] = {"q4": Type.Q4_K, "q8": Type.Q8_0, "f16": Type.F16}


class ProbeModel(Struct, frozen=True):
    """A Llama with random weights, of which `layers` are timed as the first stage."""

    family: Family
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int = 0  # All are used, so that rounding can't change the choice.
    distinct_rows: int = 8  # A kernel's speed doesn't depend on the values, so these few repeat.

    @property
    def params(self) -> int:
        return sum(math.prod(matrix.dims) for matrix in self._matrices(self.layers))

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._matrices(self.layers))

    @property
    def attention_params(self) -> int:
        return self.layers * 2 * self.heads * self.head_size

    def write(self, folder: Path) -> ModelFile:
        """Matrices of one shape and type are all loaded from the same bytes."""
        keys = {
            "vocab_size": 1,
            "context_length": 1 << 16,
            "block_count": self.layers + 1,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "expert_count": self.experts,
            "expert_used_count": self.experts,
        }
        general = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
        norms = (f"blk.{n}.{part}_norm" for n in range(self.layers + 1) for part in ("attn", "ffn"))
        tensors = (
            TensorInfo(EMBEDDING_MATRIX, (self.width, 1), Type.F32),
            *(TensorInfo(f"{n}.weight", (self.width,), Type.F32) for n in ("output_norm", *norms)),
            *self._matrices(self.layers + 1),
        )
        locations, random = {}, np.random.default_rng(0)
        for tensor in tensors:
            width, rows = tensor.dims[0], math.prod(tensor.dims[1:])
            if not (path := folder / f"{width}-{rows}-{tensor.type}").exists():
                values = random.standard_normal((min(rows, self.distinct_rows), width), np.float32)
                values = values / width**0.5 if rows > 1 else np.ones_like(values)
                path.write_bytes(quantise(values, tensor.type) * (rows // len(values)))
            locations[tensor.name] = TensorLocation(str(path), 0, None, path.stat().st_mtime_ns)
        header = Header(typed_metadata("", general) | typed_metadata("llama.", keys), tensors)
        write_skeleton(folder / "probe.gguf", header, locations, tokenizes=False)
        return ModelFile(str(folder / "probe.gguf"), locations)

    def _matrices(self, layers: int) -> list[TensorInfo]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = {
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_gate": (self.feed_forward, self.width),
            "ffn_up": (self.feed_forward, self.width),
            "ffn_down": (self.width, self.feed_forward),
        }
        matrices = []
        for layer in range(layers):
            for part, (rows, width) in shapes.items():
                # Q4_K_M, the usual four-bit file, keeps these in six bits in half of its layers.
                finer = self.family == "q4" and layer % 2 and part in ("attn_v", "ffn_down")
                kind = Type.Q6_K if finer else _TYPES[self.family]
                routed = (self.experts,) if self.experts and part.startswith("ffn") else ()
                name = f"blk.{layer}.{part}{'_exps' * len(routed)}.weight"
                matrices.append(TensorInfo(name, (width, rows, *routed), kind))
            if self.experts:
                router = f"blk.{layer}.ffn_gate_inp.weight"
                matrices.append(TensorInfo(router, (self.width, self.experts), Type.F32))
        return matrices


_FAMILIES: tuple[Family, ...] = ("q4", "q8", "f16")
_LONG_S = 0.2  # Two periods of a Linux CPU quota.
_SHORT_S = 0.05
_FAST_PARAMS_PER_S = 3e11
_TOLERANCE = 0.05  # Between two devices' outputs. Rounding activations to 8 bits costs about 0.01.
_TINY = ProbeModel("q8", 16, width=64, feed_forward=64, heads=2, kv_heads=2, head_size=32)
# A driver can get dense layers right and experts wrong, as Mesa 26's software device does.
_SAMPLE = ProbeModel(
    "q4", 2, 256, feed_forward=256, heads=4, kv_heads=2, head_size=64, experts=4, distinct_rows=1024
)


class _Sizes(Struct, frozen=True):
    """The models that one kind of device is measured with."""

    layer: ProbeModel  # Repeated until it weighs `weight_bytes`.
    weight_bytes: int
    prompt_rows: int
    attention: ProbeModel
    depth: int


_ON_CPU = _Sizes(
    layer=ProbeModel("q4", 1, width=1536, feed_forward=4096, heads=24, kv_heads=8, head_size=64),
    weight_bytes=96 * MIB,
    prompt_rows=64,
    attention=ProbeModel("q8", 6, width=64, feed_forward=64, heads=16, kv_heads=8, head_size=64),
    depth=3 * BATCH_ROWS,
)
_ON_GPU = _Sizes(
    layer=ProbeModel("q4", 1, width=4096, feed_forward=8192, heads=32, kv_heads=8, head_size=128),
    weight_bytes=512 * MIB,
    prompt_rows=BATCH_ROWS,
    attention=ProbeModel("q8", 8, width=64, feed_forward=64, heads=32, kv_heads=8, head_size=128),
    depth=16 * BATCH_ROWS,
)


def measure(device: str, threads: int) -> dict[Family, Speed]:
    options = StageOptions(device=device, threads=threads, context=BATCH_ROWS, slots=1)
    sizes = _ON_GPU if device != CPU and _is_fast(options) else _ON_CPU
    with _timer(_TINY, options) as timer:
        overhead_s = timer.mean_s(1, 0, _SHORT_S) / _TINY.layers
    with _timer(sizes.attention, replace(options, context=sizes.depth)) as timer:
        decode_attention, prompt_attention = _attention_rates(timer, sizes)

    speeds = {}
    for family in _FAMILIES:
        layer = replace(sizes.layer, family=family)
        model = replace(layer, layers=max(1, round(sizes.weight_bytes / layer.weight_bytes)))
        with _timer(model, options) as timer:
            step_s = timer.mean_s(1, 0, _LONG_S)
            prompt_s = timer.mean_s(sizes.prompt_rows, 0, _LONG_S, warm=device != CPU)
        attending_s = sizes.prompt_rows**2 / 2 * model.attention_params / prompt_attention
        speeds[family] = Speed(
            decode_bytes_per_s=model.weight_bytes / _less(step_s, model.layers * overhead_s),
            prompt_params_per_s=sizes.prompt_rows * model.params / _less(prompt_s, attending_s),
            decode_attention_per_s=decode_attention,
            prompt_attention_per_s=prompt_attention,
            layer_overhead_s=overhead_s,
        )
    return speeds


def sample_outputs(device: str) -> NDArray[np.float32]:
    """A small model's outputs for a prompt and one token more, which devices should agree on."""
    options = StageOptions(device=device, threads=2, context=BATCH_ROWS, slots=1)
    with _timer(_SAMPLE, options) as timer:
        return np.concatenate([timer.forward(64, 0), timer.forward(1, 64)])


def check_model(gpu: str) -> float:
    """Runs the sample on a GPU. Gives its error relative to the CPU's outputs, or raises."""
    expected = sample_outputs(CPU)
    error = float(np.linalg.norm(sample_outputs(gpu) - expected) / np.linalg.norm(expected))
    if not error <= _TOLERANCE:
        raise UnavailableError(
            f"{gpu} runs a model wrongly (off by {error:.0%}). Update its driver."
        )
    return error


def _is_fast(options: StageOptions) -> bool:
    """A weak or emulated GPU would take minutes over the sizes that a fast one needs."""
    with _timer(_ON_CPU.layer, options) as timer:
        batch_s = timer.mean_s(_ON_CPU.prompt_rows, 0, _SHORT_S)
    return _ON_CPU.prompt_rows * _ON_CPU.layer.params / batch_s > _FAST_PARAMS_PER_S


class _Timer:
    """Times batches of random rows on one stage."""

    def __init__(self, stage: Stage, width: int) -> None:
        self._stage = stage
        self._inputs = np.random.default_rng(0).standard_normal((BATCH_ROWS, width), np.float32)

    def forward(self, rows: int, depth: int) -> NDArray[np.float32]:
        zeros, positions = [0] * rows, range(depth, depth + rows)
        return np.array(self._stage.forward(zeros, positions, zeros, (), [self._inputs[:rows]])[0])

    def once_s(self, rows: int, depth: int) -> float:
        """The time for a batch that follows `depth` cached tokens."""
        self._stage.trim(0, depth)
        start = time.perf_counter()
        self.forward(rows, depth)
        return time.perf_counter() - start

    def mean_s(self, rows: int, depth: int, duration_s: float, *, warm: bool = True) -> float:
        """`warm` leaves out a first run, in which a GPU compiles its kernels."""
        if warm:
            self.once_s(rows, depth)
        times = [self.once_s(rows, depth)]
        while sum(times) + times[-1] / 2 < duration_s:
            times.append(self.once_s(rows, depth))
        return statistics.fmean(times)


def _attention_rates(timer: _Timer, sizes: _Sizes) -> tuple[float, float]:
    """Multiply-adds a second for a lone token and in a batch, from how time grows with depth."""
    shallow_step_s = timer.mean_s(1, 0, _SHORT_S)
    timer.once_s(BATCH_ROWS, 0)
    depths = range(0, sizes.depth, BATCH_ROWS)
    batches_s = [timer.once_s(BATCH_ROWS, depth) for depth in depths]
    deep_step_s = timer.mean_s(1, sizes.depth - 1, _LONG_S)
    work = sizes.attention.attention_params
    return (
        (sizes.depth - 1) * work / _less(deep_step_s, shallow_step_s),
        BATCH_ROWS * depths[-1] * work / _less(batches_s[-1], batches_s[0]),
    )


def _less(total_s: float, part_s: float) -> float:
    """A difference that noise can't bring near zero, and so to an absurd speed."""
    return max(total_s - part_s, total_s / 4)


@contextmanager
def _timer(model: ProbeModel, options: StageOptions) -> Iterator[_Timer]:
    cut = Cut(0, model.layers, model.layers + 1, model.layers + 1, ())
    try:
        with tempfile.TemporaryDirectory(prefix="potluck-") as folder:
            stage = Stage(model.write(Path(folder)), replace(options, cut=cut))
    except OSError as error:
        raise DiskError(f"{error}. Free some disk space, or set TMPDIR.") from error
    with closing(stage):
        yield _Timer(stage, model.width)
