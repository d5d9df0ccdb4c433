"""One rank's layers, run by transformers' own model with the other layers left out.

The last rank also has the embedding, the final norm and the LM head. Tied weights then have one
owner, and ranks exchange a step's embedded rows in place of the whole embedding's gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from potluck.core.training import Precision, Rank
from potluck.train.model import skeleton
from potluck.train.model.weights import Fetch, add_adapters, load_weights, stored_name
from potluck.train.protocol import ModelSpec
from potluck.train.rows import IGNORED

_LOGIT_TOKENS = 256  # So many tokens' logits are held at once.
_CPU_BLOCK = 2**20  # So many values are converted at once, few enough to stay in the cache.
_GPU_BLOCK = 2**24  # A GPU needs more to be worth a kernel's launch.


class Section(nn.Module):
    """A rank's run of layers. It takes tensors from any device, and its hidden states are fp32."""

    def __init__(
        self, spec: ModelSpec, rank: Rank, device: torch.device, fetch: Fetch, *, is_last: bool
    ) -> None:
        super().__init__()
        model, workload = skeleton(spec.config), spec.workload
        self.device, self.dtype = device, product_type(device, workload.precision)
        decoder, tied = model.model, model.config.tie_word_embeddings
        self.width: int = model.config.hidden_size
        for index in range(len(decoder.layers)):
            if index not in range(*rank.layers):
                decoder.layers[index] = _Skipped()
        if workload.lora is not None and range(*rank.layers):
            add_adapters(model, workload.lora)
        if tied or not is_last:
            model.lm_head = None
        if not is_last:
            decoder.embed_tokens, decoder.norm = None, nn.Identity()
        decoder.rotary_emb = type(decoder.rotary_emb)(model.config).to(device)
        load_weights(model, workload, device, self.dtype, fetch)
        for index in range(*rank.layers) if rank.recompute else ():
            decoder.layers[index] = _Recomputed(decoder.layers[index])
        self._model: Any = model
        # These are kept even if an optimiser drops them, since fresh memory is slow to touch.
        self._gradients = [(each, torch.empty_like(each)) for each in self.trainable().values()]
        if is_last:
            self.head = LmHead((decoder.embed_tokens if tied else model.lm_head).weight, self.dtype)

    def trainable(self) -> dict[str, nn.Parameter]:
        """They are in fp32, named as transformers or peft does. No two ranks have the same one."""
        return {
            stored_name(path.replace(".recomputed.", ".")): weight
            for path, weight in self._model.named_parameters()
            if weight.requires_grad
        }

    def clear_gradients(self) -> None:
        for weight, gradient in self._gradients:
            weight.grad = gradient.zero_()

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self._model.model.embed_tokens(tokens.to(self.device))
        return rows.float()

    def embed_backward(self, tokens: Tensor, gradient: Tensor) -> None:
        """Adds to the embedding's gradient, which autograd would make anew for each micro-batch."""
        embedding = self._model.model.embed_tokens
        tokens, gradient = tokens.to(self.device).flatten(), gradient.to(self.device).flatten(0, 1)
        if embedding.padding_idx is not None:
            kept = tokens != embedding.padding_idx
            tokens, gradient = tokens[kept], gradient[kept]
        embedding.weight.grad.index_add_(0, tokens, gradient)

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32):
            # Given no cache and no mask, it starts an example wherever the positions restart.
            output: Tensor = self._model.model(
                inputs_embeds=hidden.to(self.device),
                position_ids=positions.to(self.device),
                use_cache=False,
            ).last_hidden_state
        return output


class _Skipped(nn.Module):
    """Stands in for another rank's layer, so that the rest keep their numbers."""

    def forward(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return hidden


class _Recomputed(nn.Module):
    """Keeps only the layer's input, and computes the rest again for the backward pass."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.recomputed = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self.recomputed, *args, use_reentrant=False, **kwargs)


class LmHead:
    """Computes the cross-entropy loss from the last hidden states.

    A micro-batch's logits and their gradients can outweigh all its other activations. So they are
    made for a few tokens at a time, only for tokens with a target, and become gradients at once.
    """

    def __init__(self, weight: nn.Parameter, dtype: torch.dtype) -> None:
        self._weight, self._dtype = weight, dtype
        block = _CPU_BLOCK if weight.device.type == "cpu" else _GPU_BLOCK
        vocabulary, width = weight.shape
        entries = max(1, block // width)
        self._blocks = [slice(first, first + entries) for first in range(0, vocabulary, entries)]
        self._softmax_rows = max(1, block // vocabulary)

    def summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._loss(hidden, targets, None)[0]

    def scaled_loss(self, hidden: Tensor, targets: Tensor, scale: float) -> Tensor:
        """Adds to the weight's gradient at once. The result's `backward` reaches the layers."""
        total, gradient = self._loss(hidden, targets, scale)
        # The second term is zero, but its gradient is the one that was just computed.
        carrier = (hidden * gradient).sum()
        return total * scale + (carrier - carrier.detach())

    @torch.no_grad()
    def _loss(self, hidden: Tensor, targets: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        """The sum over counted tokens, and the gradient of `scale` times it, if that is given."""
        states, targets = hidden.flatten(0, 1), targets.to(hidden.device).flatten()
        total = torch.zeros((), device=hidden.device)
        gradient = torch.zeros_like(states)
        counted = (targets != IGNORED).nonzero().flatten()
        for first in range(0, len(counted), _LOGIT_TOKENS):
            chosen = counted[first : first + _LOGIT_TOKENS]
            x = states[chosen].to(self._dtype)
            logits = x.new_empty(len(x), len(self._weight))
            for block in self._blocks:
                logits[:, block] = x @ self._weight[block].to(self._dtype).T
            total += self._score(logits, targets[chosen], scale)
            if scale is not None:
                gradient[chosen] = self._backward(x, logits)
        return total, gradient.view_as(hidden)

    def _score(self, logits: Tensor, targets: Tensor, scale: float | None) -> Tensor:
        """The summed loss. With `scale`, the logits are overwritten by their gradient."""
        total = torch.zeros((), device=logits.device)
        size, targets = self._softmax_rows, targets[:, None]
        for rows, wanted in zip(torch.split(logits, size), torch.split(targets, size), strict=True):
            logs = rows.log_softmax(-1, dtype=torch.float32)
            scores = logs.gather(1, wanted)
            total -= scores.sum()
            if scale is not None:
                rows.copy_(logs.exp_().scatter_(1, wanted, scores.expm1()).mul_(scale))
        return total

    def _backward(self, x: Tensor, logits_gradient: Tensor) -> Tensor:
        x_gradient = torch.zeros_like(x, dtype=torch.float32)
        for block in self._blocks:
            block_gradient = logits_gradient[:, block].contiguous()
            x_gradient += block_gradient @ self._weight[block].to(self._dtype)
            if self._weight.grad is not None:
                self._weight.grad[block] += block_gradient.T @ x
        return x_gradient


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
