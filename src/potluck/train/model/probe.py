"""Learns how a model may be trained by running it, in the leader, which can't hold it whole.

`trace` runs it on blank weights, and skips the products with them. Autograd's graph shows what each
layer depends on, and so whether the model can be cut, and what each keeps for its backward pass.

`verify` runs it untouched on a few tokens, and reads each real weight as it is used. That shows
whether a token sees later ones or other examples, and gives the loss that the ranks must reproduce.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from potluck.core.errors import BadModelError, PotluckError
from potluck.train import model as models
from potluck.train.model.section import LEAST_FILLED, run_model
from potluck.train.model.weights import Fetch, matrices
from potluck.train.pipeline import RankRunner
from potluck.train.planner.memory import LayerSizes, ModelSizes
from potluck.train.protocol import Anatomy, ModelSpec, pack_rows, unpack_rows
from potluck.train.rows import Rows

_CPU = torch.device("cpu")
# The longest row that is traced. It is no round number, so attention's scores are known by shape.
_TRACED_TOKENS = 250
_SAMPLE_TOKENS = 16
_LEAK = 1e-4  # As a part of the logits' spread. Rounding in fp32 gives about a hundredth of it.
# How far the ranks' loss may be from the whole model's, in parts of (1 + that loss). Rounding
# SmolLM2-135M to 4 bits moves it by up to 0.6.
_TOLERANCES = {"fp32": 0.005, "bf16": 0.1, "four_bit": 2}
_PRODUCTS = {"mm": 0, "addmm": 1, "bmm": 0, "_grouped_mm": 0}  # Where the left operand is.


def trace(config: dict[str, Any], rows: Rows) -> tuple[Anatomy, ModelSizes]:
    """`rows` are typical of the data."""
    model = models.skeleton(config)
    models.hollow(model, _CPU)
    length = rows.tokens.shape[1]
    found = _Trace(model, min(length, _TRACED_TOKENS), length)
    kept = found.kept
    # A recurrent layer pads each example to whole chunks, so short ones cost more for each token.
    if (example := rows.tokens.size // int((rows.positions == 0).sum())) < found.tokens / 2:
        short = _Trace(model, max(example, 2), max(example, 2)).kept
        kept = kept | Counter({index: size / LEAST_FILLED for index, size in short.items()})
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings()
    outside = set(model.parameters()) - set(found.layers.parameters())
    before = found.first & outside - {embedding}
    after = found.last & outside - before | {embedding, *output.parameters()}
    weights, shapes = dict(model.named_parameters()), models.tensor_shapes(model)
    path, packed = models.layers_path(model), matrices(model)
    buffers = [name for name in shapes if name not in weights and not name.startswith(path)]
    anatomy = Anatomy(
        before=(*buffers, *(name for name, each in weights.items() if each in before)),
        after=(*buffers, *(name for name, each in weights.items() if each in after)),
        divisible=found.divisible and not before & found.last,
        layer_outputs=found.layer_outputs,
    )
    projections = models.projections(model)

    def layer_sizes(index: int, layer: nn.Module) -> LayerSizes:
        sizes = {name: each.numel() for name, each in layer.named_parameters(f"{path}.{index}")}
        by_module, by_name = Counter[str](), Counter[str]()
        for name in packed & sizes.keys():
            by_module[module := name.rpartition(".")[0]] += sizes[name]
            if module in projections:
                by_name[module.rpartition(".")[2]] += sum(projections[module])
        return LayerSizes(
            matrices=by_module.total(),
            others=sum(sizes.values()) - by_module.total(),
            largest=max(sizes.values(), default=0),
            # A projection's copy may stand beside its gradient's. Experts are converted together.
            converted=max((n * (1 + (m in projections)) for m, n in by_module.items()), default=0),
            projections=dict(by_name),
            multiply_adds=found.multiply_adds[index] // found.tokens,
            activations=int(kept[index]),
        )

    return anatomy, ModelSizes(
        layers=tuple(map(layer_sizes, range(len(found.layers)), found.layers)),
        width=embedding.shape[1],
        heads=found.heads,
        query_width=found.query_width,
        vocabulary=output.out_features,
        before=sum(each.numel() for each in before),
        after=sum(each.numel() for each in after),
        stored_bytes=2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4,
        divisible=anatomy.divisible,
    )


class _Trace(TorchDispatchMode):
    """One pass of a hollow model over a row of `tokens`, with sizes scaled to a row of `length`.

    Each layer's output is cut from the graph, so what the next one depends on can be seen alone.
    """

    def __init__(self, model: Any, tokens: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers = model.get_submodule(models.layers_path(model))
        self.tokens, self._length = tokens, length
        self.kept, self.multiply_adds = Counter[int](), Counter[int]()  # By layer.
        self.first, self.last = set[Tensor](), set[Tensor]()  # What the two ends depend on.
        self.heads = self.query_width = self.layer_outputs = 0
        self.divisible = True
        self._done, self._cut = 0, torch.empty(0)  # The layers so far, and the last one's output.
        self._saved: dict[int, Tensor] = {}  # By address, which stays theirs while they are held.
        self._width = model.get_input_embeddings().weight.shape[1]
        if not isinstance(output := model.get_output_embeddings(), nn.Linear):
            raise BadModelError("This model has no plain output matrix. Choose another model.")
        hooks = [layer.register_forward_hook(self._after_layer) for layer in self.layers]
        hooks.append(output.register_forward_pre_hook(self._before_output))
        row = torch.arange(tokens)[None]
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._save, lambda _: row), self:
                run_model(model.requires_grad_(), row % 2, row)
        except Exception as error:  # transformers raises every kind for a bad value.
            raise models.unusable(error) from error
        for hook in hooks:
            hook.remove()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            if not any(right.stride()):  # It is a blank weight.
                self.multiply_adds[self._done] += left.numel() * right.shape[-1]
                return left.new_zeros(*left.shape[:-1], right.shape[-1])
        elif name.startswith("_scaled_dot_product"):
            _, self.heads, _, size = args[0].shape
            self.query_width = self.heads * size
        return func(*args, **kwargs or {})

    def _save(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() not in self._saved:
            self._saved[storage.data_ptr()] = tensor.detach()
            scores = tensor.dim() > 2 and all(0 <= n - self.tokens <= 1 for n in tensor.shape[-2:])
            growth = self._length / self.tokens if scores else 1
            self.kept[self._done] += int(growth * storage.nbytes() / 4 / self.tokens)

    def _after_layer(self, layer: nn.Module, _: Any, output: Any) -> Any:
        hidden, *rest = (output,) if isinstance(output, Tensor) else output
        sources = set(_leaves(hidden)) - set(layer.parameters()) - {self._cut}
        self.first |= sources
        self.divisible &= (
            self.layers[self._done % len(self.layers)] is layer
            and hidden.shape == (1, self.tokens, self._width)
            and not (self._done and sources)
        )
        self.layer_outputs = 0 if isinstance(output, Tensor) else len(output)
        self._done, self._cut = self._done + 1, hidden.detach().requires_grad_()
        self._saved.clear()
        return (self._cut.clone(), *rest) if self.layer_outputs else self._cut.clone()

    def _before_output(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self.last = set(_leaves(inputs[0])) - {self._cut}
        inside = set(self.layers.parameters())
        ends = all(isinstance(each, nn.Parameter) and each not in inside for each in self.last)
        shared = len(inside) < sum(len(list(layer.parameters())) for layer in self.layers)
        self.divisible &= ends and not shared and self._done == len(self.layers)
        self.divisible &= inputs[0].shape[-1] == self._width


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The weights and cuts that it was computed from."""
    seen, waiting = set(), list[Any]([tensor.grad_fn])
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


@torch.no_grad()
def verify(spec: ModelSpec, rows: Rows, fetch: Fetch) -> ModelSpec:
    """Completes the anatomy that `trace` gave. The first row of `rows` supplies the tokens."""
    model = models.skeleton(spec.config)
    models.hollow(model, _CPU)
    for name in models.tensor_shapes(model).keys() & dict(model.named_buffers()):
        model.get_buffer(name).copy_(fetch(name))
    # The first row is one example. The second has two, and ends with the first row's first half.
    # The third differs from the first only in its second half.
    half = _SAMPLE_TOKENS // 2
    text, counting = np.resize(rows.tokens[0], 2 * half), np.arange(2 * half, dtype=np.int32)
    tokens = np.stack([text, np.roll(text, half), np.where(counting < half, text, text == 0)])
    positions, ids = np.stack([counting, counting % half, counting]), torch.tensor(tokens).long()
    try:
        with _ReadWeights(model, fetch):
            logits = run_model(model, ids, torch.tensor(positions).long())
            packed = logits[1, half:]
            # A model with a table of positions may count them otherwise, as RoBERTa does from 2.
            if sum(isinstance(each, nn.Embedding) for each in model.modules()) > 1:
                logits = run_model(model, ids, None)
    except PotluckError:
        raise
    except Exception as error:  # transformers raises every kind for a bad value.
        raise models.unusable(error) from error
    alone = logits[0, :half]
    if (logits[2, :half] - alone).std() > 10 * _LEAK * alone.std():
        raise BadModelError(
            "This model's tokens see those after them, so it would copy its answers and learn "
            "nothing. Choose a causal language model, or set is_decoder in a BERT's config.json."
        )
    # The targets are its own predictions, since on any others a new model scores as a wrong one.
    best, targets = logits[:1].log_softmax(-1).max(-1)
    anatomy = replace(
        spec.anatomy,
        packs=bool((packed - alone).std() <= _LEAK * alone.std()),
        sample=pack_rows(Rows(tokens[:1], targets.int().numpy(), positions[:1])),
        sample_loss=-best.mean().item(),
    )
    return replace(spec, anatomy=anatomy)


class _ReadWeights(TorchDispatchMode):
    """Gives each operation on a hollow model's weight the real one, and holds only the last few."""

    def __init__(self, model: nn.Module, fetch: Fetch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {weight: name for name, weight in model.named_parameters()}
        # Experts may be run one by one, each with a slice of two stacks.
        self._read = functools.lru_cache(2)(lambda name: fetch(name).float())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, self._real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _real(self, weight: nn.Parameter) -> Tensor:
        return self._read(self._names[weight])


def check_loss(runner: RankRunner, spec: ModelSpec) -> None:
    """Every rank of a replica calls it, while the weights are still the base model's."""
    found = runner.evaluate(unpack_rows(spec.anatomy.sample, _SAMPLE_TOKENS))
    if found is None:
        return
    loss, whole, workload = found[0] / found[1], spec.anatomy.sample_loss, spec.workload
    held = "fp32" if workload.precision == "fp32" else "bf16"
    held = "four_bit" if workload.lora and workload.lora.four_bit else held
    if not abs(loss - whole) <= _TOLERANCES[held] * (1 + whole):  # NaN fails too.
        raise BadModelError(
            f"On a sample, the model has a loss of {whole:.3f}, but its stages gave {loss:.3f}, so "
            "they would learn wrongly. Try --precision fp32 without --four-bit, or --mode average."
        )
