"""One seat's layers, run by transformers' own model with the other layers left out.

The last section also has the embedding, the final norm and the head. Tied weights then have one
owner, and seats exchange a step's embedded rows in place of a whole table's gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from potluck.core.training import Rank, Workload
from potluck.train.model.adapters import add_adapters, stored_name
from potluck.train.model.head import Head
from potluck.train.model.precision import product_type
from potluck.train.model.skeleton import skeleton
from potluck.train.model.weights import Fetch, fill


class Section(nn.Module):
    """It takes tensors from any device. Hidden states are fp32 between layers."""

    def __init__(
        self,
        config: dict[str, Any],
        workload: Workload,
        seat: Rank,
        device: torch.device,
        fetch: Fetch,
        *,
        is_last: bool,
    ) -> None:
        super().__init__()
        self.device, self.dtype = device, product_type(device, workload.precision)
        model = skeleton(config)
        decoder, tied = model.model, model.config.tie_word_embeddings
        self.width: int = model.config.hidden_size
        for index in range(len(decoder.layers)):
            if index not in range(*seat.layers):
                decoder.layers[index] = _Elsewhere()
        if workload.lora is not None and range(*seat.layers):
            add_adapters(model, workload.lora)
        if tied or not is_last:
            model.lm_head = None
        if not is_last:
            decoder.embed_tokens, decoder.norm = None, nn.Identity()
        decoder.rotary_emb = type(decoder.rotary_emb)(model.config).to(device)
        fill(model, workload, device, self.dtype, fetch)
        for index in range(*seat.layers) if seat.recompute else ():
            decoder.layers[index] = _Checkpointed(decoder.layers[index])
        self._model: Any = model
        # Kept from step to step, even if an optimiser drops them: fresh memory is slow to touch.
        self._gradients = [(each, torch.empty_like(each)) for each in self.trainable().values()]
        if is_last:
            self.head = Head((decoder.embed_tokens if tied else model.lm_head).weight, self.dtype)

    def trainable(self) -> dict[str, nn.Parameter]:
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
        """Autograd would make a gradient as large as the table for each micro-batch."""
        table = self._model.model.embed_tokens
        tokens, gradient = tokens.to(self.device).flatten(), gradient.to(self.device).flatten(0, 1)
        if table.padding_idx is not None:
            kept = tokens != table.padding_idx
            tokens, gradient = tokens[kept], gradient[kept]
        table.weight.grad.index_add_(0, tokens, gradient)

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype != torch.float32):
            # Given no cache and no mask, it starts an example wherever the positions restart.
            output: Tensor = self._model.model(
                inputs_embeds=hidden.to(self.device),
                position_ids=positions.to(self.device),
                use_cache=False,
            ).last_hidden_state
        return output


class _Elsewhere(nn.Module):
    """In place of another seat's layer, so that the rest keep their numbers."""

    def forward(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return hidden


class _Checkpointed(nn.Module):
    """Keeps only the layer's input, and computes the rest again for the backward pass."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.recomputed = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self.recomputed, *args, use_reentrant=False, **kwargs)
