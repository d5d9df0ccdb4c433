"""One rank's layers, run by the model's own forward pass.

Every rank runs that pass from its start, so masks, rotary tables and multipliers are the model's
own. Earlier ranks' layers only return the hidden states that this rank was sent, and the pass is
stopped after the rank's last layer, or on the last rank at the output matrix.

The last rank also has the embedding matrix. Tied weights then have one owner, and ranks exchange a
step's embedded rows in place of the whole matrix's gradient.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from potluck.core.training import Precision, Rank
from potluck.train.model import hollow, layers_path, projections, skeleton, tensor_shapes
from potluck.train.model.head import LmHead
from potluck.train.model.weights import Fetch, add_adapters, load_weights
from potluck.train.protocol import ModelSpec

LEAST_FILLED = 0.75  # Unpacked examples run together if each has this part of the longest's length.


class _Reached(BaseException):
    """Stops the model's forward pass. It is no error, so no handler of errors may catch it."""


class Section(nn.Module):
    """A rank's run of layers. It takes tensors from any device, and its hidden states are fp32."""

    def __init__(
        self, spec: ModelSpec, rank: Rank, device: torch.device, fetch: Fetch, *, is_last: bool
    ) -> None:
        super().__init__()
        model, workload, anatomy = skeleton(spec.config), spec.workload, spec.anatomy
        self.device, self.dtype = device, product_type(device, workload.precision)
        self._model, self._anatomy = model, anatomy
        path, embedding = layers_path(model), model.get_input_embeddings()
        layers, output = model.get_submodule(path), model.get_output_embeddings()
        own = range(*rank.layers) if anatomy.divisible else range(len(layers))
        self._is_first = own.start == 0
        self._given = torch.empty(0)  # The input of the pass that is running.
        self._padding: int | None = embedding.padding_idx

        hollow(model, device)
        inside = tuple(f"{path}.{index}." for index in own)
        ends = {*anatomy.before * self._is_first, *anatomy.after * is_last}
        names = [name for name in tensor_shapes(model) if name.startswith(inside) or name in ends]
        linear = {
            name: each for name, each in projections(model).items() if name.startswith(inside)
        }
        self._trainable = load_weights(model, names, workload, device, self.dtype, fetch)
        if workload.lora is not None:
            self._trainable = add_adapters(model, linear, workload.lora, workload.seed, device)
        # These are kept even if an optimiser drops them, since fresh memory is slow to touch.
        self._gradients = [(each, torch.empty_like(each)) for each in self._trainable.values()]

        self._matrix: nn.Parameter = embedding.weight
        self.width: int = self._matrix.shape[1]
        weight, bias = output.weight, output.bias
        del embedding.weight
        embedding.weight, embedding.padding_idx = torch.empty(0, device=device), None
        embedding.forward = partial(self._look_up, embedding, embedding.forward)
        output.forward = _stop
        for layer in layers[: own.start]:
            layer.forward = self._stand_in
        for layer in layers[own.start : own.stop] if rank.recompute else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if is_last:
            finish = self._finisher(model.get_submodule(path.rpartition(".")[0]))
            self.head = LmHead(weight, bias, finish, self.dtype)
        else:
            layers[own.stop - 1].register_forward_hook(lambda _, __, given: _stop(given))

    def trainable(self) -> dict[str, nn.Parameter]:
        """They are in fp32, named as transformers or peft does. No two ranks have the same one."""
        return self._trainable

    def clear_gradients(self) -> None:
        for weight, gradient in self._gradients:
            weight.grad = gradient.zero_()

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens.to(self.device), self._matrix).float()

    def embed_backward(self, tokens: Tensor, gradient: Tensor) -> None:
        """Adds to the embedding's gradient, which autograd would make anew for each micro-batch."""
        tokens, gradient = tokens.to(self.device).flatten(), gradient.to(self.device).flatten(0, 1)
        if self._padding is not None:
            kept = tokens != self._padding
            tokens, gradient = tokens[kept], gradient[kept]
        assert self._matrix.grad is not None
        self._matrix.grad.index_add_(0, tokens, gradient)

    def forward(self, hidden: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """`hidden` is the previous rank's output, or on the first rank the embedded rows."""
        hidden, tokens = hidden.to(self.device), tokens.to(self.device)
        if self._anatomy.packs:
            return self._run(hidden, tokens, positions.to(self.device))
        places, outputs = [], []
        for cells, filled in _unpacked(positions):
            places.append(cells[filled])
            cells, filled = cells.to(self.device), filled.to(self.device)
            output = self._run(hidden.flatten(0, 1)[cells], tokens.flatten()[cells], None)
            outputs.append(output[filled])
        order = torch.cat(places).argsort().to(self.device)
        return torch.cat(outputs)[order].view(*tokens.shape, -1)

    def _run(self, hidden: Tensor, tokens: Tensor, positions: Tensor | None) -> Tensor:
        self._given = hidden
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32):
            try:
                run_model(self._model, tokens, positions)
            except _Reached as reached:
                output: Tensor = reached.args[0]
        return output.float()

    def _look_up(self, embedding: Any, forward: Callable[..., Tensor], tokens: Tensor) -> Tensor:
        """The module still scales its rows, if it does. Its matrix is just this batch's rows."""
        rows = self._given.flatten(0, 1)
        embedding.weight = rows if self._is_first else rows.detach()
        return forward(torch.arange(len(rows), device=self.device).view(tokens.shape))

    def _stand_in(self, *_: object, **__: object) -> Any:
        outputs = self._anatomy.layer_outputs
        return (self._given, *[None] * (outputs - 1)) if outputs else self._given

    @torch.no_grad()
    def _finisher(self, decoder: Any) -> Callable[[Tensor], Tensor] | None:
        """The end of the model's forward pass, as a function of raw logits, if it changes them.

        The decoder's output for one token is kept, and stands in for it from then on.
        """
        token, kept = torch.zeros(1, 1, dtype=torch.long, device=self.device), []
        with decoder.register_forward_hook(lambda _, __, given: kept.append(given)):
            self._run(self.embed(token), token, token)
        output, decode = self._model.get_output_embeddings(), decoder.forward

        def finish(logits: Tensor) -> Tensor:
            self._given = self.embed(token)
            decoder.forward, output.forward = lambda *_, **__: kept[0], lambda _: logits[None]
            try:
                return run_model(self._model, token, token)[0]
            finally:
                decoder.forward, output.forward = decode, _stop

        sample = torch.linspace(-50, 50, output.out_features, device=self.device)[None]
        return None if torch.equal(finish(sample.clone()), sample) else finish


def run_model(model: Any, tokens: Tensor, positions: Tensor | None) -> Tensor:
    """The logits. Given no cache and no mask, most models start an example where positions do."""
    logits: Tensor = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
    return logits


def _stop(given: Any) -> Any:
    raise _Reached(given if isinstance(given, Tensor) else given[0])


def _unpacked(positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches with one example in each row: their cells in the flattened rows, and which count.

    A short example repeats its last cell, which the earlier ones can't see.
    """
    starts = (positions.flatten() == 0).nonzero().flatten().tolist()
    spans = itertools.pairwise([*starts, positions.numel()])
    left = sorted(((end - start, start) for start, end in spans), reverse=True)
    while left:
        longest = left[0][0]
        count = sum(size >= LEAST_FILLED * longest for size, _ in left)
        sizes, firsts = torch.tensor(left[:count]).T[..., None]
        steps, left = torch.arange(longest), left[count:]
        yield firsts + steps.minimum(sizes - 1), steps < sizes


def product_type(device: torch.device, precision: Precision) -> torch.dtype:
    """The type of matrix products. `auto` avoids emulated bf16, which is slower than fp32."""
    wanted = precision == "bf16" or (precision == "auto" and _has_bf16(device))
    return torch.bfloat16 if wanted else torch.float32


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
